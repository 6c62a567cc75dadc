"""`Sampler`, which holds no data, beside the tree in Rust of discrete-dists."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

import pertools as pt
from experiments.benchmark.contestants import Contestant
from experiments.benchmark.table import OURS, Medians, Rows, Target, row
from experiments.benchmark.timing import race
from experiments.benchmark.work import ALPHA, BATCHES, BETA, SIZES, STANDARD, lognormal

CAPACITY, HUGE, PEER = STANDARD.capacity, 32_768, "discrete-dists"


class Bare(Contestant):
    def __init__(self) -> None:
        self.sampler = pt.Sampler(CAPACITY, pt.Proportional(alpha=ALPHA, beta=BETA), seed=0)
        self.sampler.extend(CAPACITY, lognormal(1, CAPACITY)[0])

    def cycler(self, n: int) -> Any:
        sampler = self.sampler
        return lambda errors: sampler.update(sampler.sample(n).ids, errors)


class DiscreteDists(Contestant):
    def __init__(self) -> None:
        from discrete_dists.prioritized import Prioritized
        from discrete_dists.rust import Rng

        self.tree, self.rng = Prioritized(CAPACITY, ALPHA), Rng(0)
        self.tree.update(np.arange(CAPACITY), lognormal(1, CAPACITY)[0])

    def cycler(self, n: int) -> Any:
        tree, rng = self.tree, self.rng
        return lambda errors: tree.update(tree.sample_with_weights(rng, n, BETA, True)[0], errors)


def measure(rounds: int) -> Rows:
    field = {OURS: Bare(), **({PEER: DiscreteDists()} if find_spec("discrete_dists") else {})}
    # One race, since a target compares two batch sizes.
    tasks = {f"{n} {name}": c.cycle(n) for n in (*BATCHES, HUGE) for name, c in field.items()}
    for label, times in race(tasks, rounds):
        n, name = label.split()
        yield row("cycle", name, times, "µs", capacity=CAPACITY, batch=int(n))


def targets(median: Medians) -> Iterator[Target]:
    lead = median.ratios("cycle", PEER, OURS, *BATCHES, HUGE)
    yield Target(f"discrete-dists ÷ `Sampler`, cycle of {SIZES} / 32,768", lead)
