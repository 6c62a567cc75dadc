"""Ablation studies: a workload, arms, a grid and seeds in; tables, figures and a report out."""

from pertools.study.definition import Study
from pertools.study.definition.file import read
from pertools.study.definition.grid import Arm
from pertools.study.definition.suite import suite
from pertools.study.results import Results, load
from pertools.study.running import dry_run, run
from pertools.study.tables import from_tables
from pertools.study.trial import Trial
from pertools.study.workloads import DQN, SB3, Cliffwalk, Custom, NoisyChain, Trace
from pertools.study.workloads.trace import alpha_for_ess, ess_fraction

__all__ = [
    "DQN",
    "SB3",
    "Arm",
    "Cliffwalk",
    "Custom",
    "NoisyChain",
    "Results",
    "Study",
    "Trace",
    "Trial",
    "alpha_for_ess",
    "dry_run",
    "ess_fraction",
    "from_tables",
    "load",
    "read",
    "run",
    "suite",
]
