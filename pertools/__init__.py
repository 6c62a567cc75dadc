"""Exact, fast prioritized experience replay, with tools to record, ablate and audit it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pertools import _moved

__version__ = "0.3.0"

_moved.register()

# Names load on first use, so that importing the package costs neither Numba nor pandas.
_HOMES = {
    "schemes": (
        "CER", "ERE", "LAP", "PSER", "BatchPlan", "CuriousReplay", "DequePriority", "DictPriority",
        "Fade", "Items", "LearnerLoss", "Linear", "Proportional", "RankBased", "ReLo", "Schedule",
        "Scheme", "ShareOfTotal", "Uniform", "UniformMixing", "UntilFull",
    ),
    "sampling": ("Draw", "Episodes", "Placement", "Sampler", "SumTree"),
    "buffer": ("Batch", "LaBER", "Mix", "ReplayBuffer"),
    "storage": ("Device", "Disk", "Finite", "Frames", "Objects"),
    "checkpoint": ("CheckpointError",),
    "writers": ("EnvWriter", "Sequences", "StepWriter", "sequence_errors"),
    "views": ("Hindsight", "NStep", "Window"),
    "serving": ("serve",),
    "record": ("Recorder",),
    "auditing": ("AuditReport", "assert_sampler", "audit"),
}  # fmt: skip
_MODULES = {"plots": "plots", "presets": "schemes.presets", "study": "study"}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

# Spelt out, since type checkers evaluate nothing.
__all__ = [
    "CER",
    "ERE",
    "LAP",
    "PSER",
    "AuditReport",
    "Batch",
    "BatchPlan",
    "CheckpointError",
    "CuriousReplay",
    "DequePriority",
    "Device",
    "DictPriority",
    "Disk",
    "Draw",
    "EnvWriter",
    "Episodes",
    "Fade",
    "Finite",
    "Frames",
    "Hindsight",
    "Items",
    "LaBER",
    "LearnerLoss",
    "Linear",
    "Mix",
    "NStep",
    "Objects",
    "Placement",
    "Proportional",
    "RankBased",
    "ReLo",
    "Recorder",
    "ReplayBuffer",
    "Sampler",
    "Schedule",
    "Scheme",
    "Sequences",
    "ShareOfTotal",
    "StepWriter",
    "SumTree",
    "Uniform",
    "UniformMixing",
    "UntilFull",
    "Window",
    "assert_sampler",
    "audit",
    "plots",
    "presets",
    "sequence_errors",
    "serve",
    "study",
]  # fmt: skip


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if TYPE_CHECKING:
    from pertools import plots, study
    from pertools.auditing import AuditReport, assert_sampler, audit
    from pertools.buffer import Batch, LaBER, Mix, ReplayBuffer
    from pertools.checkpoint import CheckpointError
    from pertools.record import Recorder
    from pertools.sampling import Draw, Episodes, Placement, Sampler, SumTree
    from pertools.schemes import (
        CER,
        ERE,
        LAP,
        PSER,
        BatchPlan,
        CuriousReplay,
        DequePriority,
        DictPriority,
        Fade,
        Items,
        LearnerLoss,
        Linear,
        Proportional,
        RankBased,
        ReLo,
        Schedule,
        Scheme,
        ShareOfTotal,
        Uniform,
        UniformMixing,
        UntilFull,
        presets,
    )
    from pertools.serving import serve
    from pertools.storage import Device, Disk, Finite, Frames, Objects
    from pertools.views import Hindsight, NStep, Window
    from pertools.writers import EnvWriter, Sequences, StepWriter, sequence_errors
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            value = import_module(f"{__name__}.{_MODULES[name]}")
        elif name in _HOME_OF:
            value = getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
        else:
            raise AttributeError(f"module 'pertools' has no attribute {name!r}")
        globals()[name] = value
        return value
