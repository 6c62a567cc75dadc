"""`Objects`, beside a plain buffer of the same data, at capacity 2^20.

Each item is the usual step with one more field, which is kept as an object or as numbers: an array
of 16 numbers, a list of 16 integers, or a dict of three numbers. "Whole steps" keeps each step as
one object, a dict of three arrays and two numbers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

import pertools as pt
from experiments.benchmark.table import Medians, Rows, Target, timed
from experiments.benchmark.timing import Task, apart
from experiments.benchmark.work import STANDARD, lognormal

BATCH, WHOLE = 256, "whole steps"
FORMS: dict[str, Any] = {
    "arrays": lambda rng: rng.random(16),
    "lists": lambda rng: rng.integers(50_000, size=16).tolist(),
    "dicts": lambda rng: {"x": rng.random(), "y": rng.random(), "lives": 3},
    WHOLE: None,
}


def cycle(items: list[Any], storage: Any) -> Task:
    buffer = pt.ReplayBuffer(STANDARD.capacity, seed=0, storage=storage)
    while not buffer.full:
        buffer.extend(items, lognormal(1, len(items))[0])
    return Task(
        lambda errors: buffer.update(buffer.sample(BATCH).ids, errors),
        lambda steps: list(lognormal(steps, BATCH)),
    )


def measure_form(form: str, rounds: int) -> Rows:
    rng, columns = np.random.default_rng(0), STANDARD.items(2**14)
    items = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    fields = () if form == WHOLE else ("extra",)
    for item in items if fields else ():
        item["extra"] = FORMS[form](rng)
    tasks = {
        "plain": cycle(items, None),
        "Objects": cycle(items, pt.Objects(*fields)),
        "copy=False": cycle(items, pt.Objects(*fields, copy=False)),
    }
    yield from timed(form, tasks, rounds, capacity=STANDARD.capacity, batch=BATCH)


def measure(rounds: int) -> Rows:
    for form in FORMS:
        yield from apart(measure_form, form, rounds)


def targets(median: Medians) -> Iterator[Target]:
    for name, label in (("Objects", "`Objects`"), ("copy=False", "`Objects(copy=False)`")):
        costs = [median.ratios(form, name, "plain")[0] for form in FORMS]
        yield Target(f"{label} ÷ plain, {' / '.join(FORMS)}", costs, at_most=3)
