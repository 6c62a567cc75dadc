"""Keeps importable the modules that are gone, but that stored files still name.

A pickle names each class and function by the module that defined it, and so do a checkpoint and
a Stable-Baselines3 model. Nothing is imported until such a name is asked for.
"""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Each module that is gone, with the one that now has its names.
_PUBLISHED = ("cer", "curious", "ere", "lap", "mixing", "pser", "relo")
MOVED = {
    "pertools.auditing.evidence": "pertools.auditing.report",
    "pertools.batch": "pertools.buffer",
    "pertools.checkpoint.contents": "pertools.buffer.buffer",
    "pertools.laber": "pertools.buffer",
    "pertools.priorities": "pertools.buffer.priorities",
    "pertools.study.grid": "pertools.study.definition.grid",
    "pertools.study.runner": "pertools.study.running",
    "pertools.schemes.initial": "pertools.schemes",
    "pertools.schemes.schedules": "pertools.schemes",
    **{f"pertools.schemes.published.{name}": "pertools.schemes" for name in _PUBLISHED},
    "pertools.writers.nstep": "pertools.views",
    "pertools.writers.sequences": "pertools.writers",
}


class GoneModule(ModuleType):
    """Stands in for a module of an earlier release."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools ask every module for its `__file__`.
            raise AttributeError(name)
        return resolve_name(f"{MOVED[self.__name__]}:{name}")


def register() -> None:
    """Put a stand-in for each of those modules where `import` looks first."""
    for module in MOVED:
        sys.modules.setdefault(module, GoneModule(module))
