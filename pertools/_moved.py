"""Keeps importable the modules that are gone, but that stored files still name.

A pickle names each class and function by the module that defined it, and so do a checkpoint and
a Stable-Baselines3 model. Nothing is imported until such a name is asked for.
"""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# "old.module:name": "new.module:name"
MOVED: dict[str, str] = {}


class GoneModule(ModuleType):
    """Stands in for a module of an earlier release."""

    def __getattr__(self, name: str) -> Any:
        if (present := MOVED.get(f"{self.__name__}:{name}")) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(present)


def register() -> None:
    """Put a stand-in for each of those modules where `import` looks first."""
    for old in MOVED:
        module = old.partition(":")[0]
        sys.modules.setdefault(module, GoneModule(module))
