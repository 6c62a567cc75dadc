"""The cycle, `add` and an agent's step, beside every peer."""

from collections.abc import Iterator

import numpy as np

from experiments.benchmark.contestants import Ours
from experiments.benchmark.peers import FLOOR, NUMPY, PEERS, rivals
from experiments.benchmark.table import OURS, Medians, Rows, Target, timed
from experiments.benchmark.work import BATCHES, SIZES, STANDARD


def measure(rounds: int) -> Rows:
    field = {name: make(STANDARD) for name, make in {OURS: Ours, **rivals()}.items()}
    capacity = STANDARD.capacity
    for n in (1, 8, 32, 256, 1024, 4096):
        cycles = {name: contestant.cycle(n) for name, contestant in field.items()}
        yield from timed("cycle", cycles, rounds, capacity=capacity, batch=n)
    del field[NUMPY], field[FLOOR]
    adds = {name: contestant.add() for name, contestant in field.items()}
    yield from timed("add", adds, rounds, capacity=capacity, batch=1)
    steps = {name: contestant.agent_step(32) for name, contestant in field.items()}
    yield from timed("agent step", steps, rounds, capacity=capacity, batch=32)


def targets(median: Medians) -> Iterator[Target]:
    def lead(measure: str, n: int) -> list[float]:
        """NaN unless every peer ran, since the absent one may be the fastest."""
        return [np.min([median.ratios(measure, peer, OURS, n) for peer in PEERS])]

    for n, bound in zip(BATCHES, (13, 11, 5), strict=True):
        yield Target(f"fastest peer ÷ pertools, cycle of {n}", lead("cycle", n), at_least=bound)
    yield Target("fastest peer ÷ pertools, `add`", lead("add", 1), at_least=15)
    yield Target("fastest peer ÷ pertools, agent step", lead("agent step", 32), at_least=10)
    over_cpprb = median.ratios("cycle", "cpprb", OURS, 4096)
    yield Target("cpprb ÷ pertools, cycle of 4096", over_cpprb, at_least=10)
    over_numpy = median.ratios("cycle", NUMPY, OURS, *BATCHES)
    yield Target(f"NumPy uniform sampling ÷ pertools, cycle of {SIZES}", over_numpy, at_least=1)
