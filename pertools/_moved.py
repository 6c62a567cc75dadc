"""Keeps importable the modules that are gone, but that stored files still name.

A pickle names each class and function by the module that defined it, and so do a checkpoint and
a Stable-Baselines3 model. Nothing is imported until such a name is asked for.
"""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# "old.module:name": "new.module:name"
MOVED: dict[str, str] = {
    "pertools.auditing.evidence:Counts": "pertools.auditing.report:Counts",
    "pertools.batch:Batch": "pertools.buffer:Batch",
    "pertools.checkpoint.contents:restore": "pertools.buffer.buffer:restore",
    "pertools.laber:LaBER": "pertools.buffer:LaBER",
    "pertools.priorities:Priorities": "pertools.buffer.priorities:Priorities",
    "pertools.study.grid:Arm": "pertools.study:Arm",
    "pertools.study.grid:Point": "pertools.study.definition.grid:Point",
    "pertools.study.runner:PlannedRun": "pertools.study.running:PlannedRun",
    "pertools.schemes.initial:ShareOfTotal": "pertools.schemes:ShareOfTotal",
    "pertools.schemes.initial:UntilFull": "pertools.schemes:UntilFull",
    "pertools.schemes.schedules:Linear": "pertools.schemes:Linear",
    "pertools.schemes.schedules:Schedule": "pertools.schemes:Schedule",
    "pertools.schemes.published.cer:CER": "pertools.schemes:CER",
    "pertools.schemes.published.curious:CuriousReplay": "pertools.schemes:CuriousReplay",
    "pertools.schemes.published.ere:ERE": "pertools.schemes:ERE",
    "pertools.schemes.published.lap:LAP": "pertools.schemes:LAP",
    "pertools.schemes.published.mixing:UniformMixing": "pertools.schemes:UniformMixing",
    "pertools.schemes.published.pser:PSER": "pertools.schemes:PSER",
    "pertools.schemes.published.relo:ReLo": "pertools.schemes:ReLo",
    "pertools.writers.nstep:NStep": "pertools.views:NStep",
    "pertools.writers.sequences:Sequences": "pertools.writers:Sequences",
    "pertools.writers.sequences:sequence_errors": "pertools.writers:sequence_errors",
}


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
