"""A `Mix` in equal shares, beside one buffer of 2^20 items. Its full parts hold 2^21 in all.

Under `NStep`, each of two parts has 2^20 steps from 8 environments, in episodes of 50.
"""

from collections.abc import Iterator
from typing import Any

import pertools as pt
from experiments.benchmark.cases.views import GAMMA, Viewed
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import Medians, Rows, Target, timed
from experiments.benchmark.timing import Task
from experiments.benchmark.work import STANDARD, lognormal

BATCH, ONE, N_STEP = 256, "one buffer", "2 parts, 3-step"
BOUNDS = {2: 1.8, 10: 2.5, 100: 6}


def full_part(capacity: int, seed: int) -> pt.ReplayBuffer:
    buffer, items = pt.ReplayBuffer(capacity, seed=seed), STANDARD.items(2**14)
    while not buffer.full:
        buffer.extend(items, lognormal(1, 2**14)[0])
    return buffer


def cycle(parts: list[pt.ReplayBuffer], view: Any = None) -> Task:
    mix = pt.Mix({str(p): part for p, part in enumerate(parts)}, seed=0)
    return Task(
        lambda errors: mix.update(mix.sample(BATCH, view=view).ids, errors),
        lambda steps: list(lognormal(steps, BATCH)),
    )


def measure(rounds: int) -> Rows:
    tasks = {ONE: Ours(STANDARD).cycle(BATCH)}
    for count in BOUNDS:
        capacity = 2 * STANDARD.capacity // count
        tasks[f"{count} parts"] = cycle([full_part(capacity, p) for p in range(count)])
    linked = [Viewed(50, pt.Episodes(), None).buffer for _ in range(2)]
    tasks[N_STEP] = cycle(linked, pt.NStep(3, GAMMA))
    yield from timed("cycle", tasks, rounds, capacity=STANDARD.capacity, batch=BATCH)


def targets(median: Medians) -> Iterator[Target]:
    for count, bound in BOUNDS.items():
        cost = median.ratios("cycle", f"{count} parts", ONE)
        yield Target(f"a `Mix` of {count} parts ÷ one buffer", cost, at_most=bound)
    cost = median.ratios("cycle", N_STEP, ONE)
    yield Target("a `Mix` of 2 with `NStep(3)` ÷ one buffer", cost, at_most=3.5)
