"""The measurements, one case a module. Adding a module here is all that it takes.

A case has `measure(rounds)`, which yields rows and runs in a process of its own, and
`targets(median)`, which yields the lines that the manual shows of them. `NEEDS` may name the
libraries without which it is passed over. It imports those inside its functions, so that the
stored table prints anywhere.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import pandas as pd

from experiments.benchmark.table import Medians, Target

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


def targets_of(table: pd.DataFrame) -> Iterator[tuple[str, Target]]:
    """The targets of every case in the table, each with its case's name."""
    for name in sorted(set(table.case) & set(NAMES), key=lambda name: (name != "peers", name)):
        for target in load(name).targets(Medians(table[table.case == name])):
            yield name, target
