"""A `Mix` of two full buffers in equal shares, beside one such buffer."""

from collections.abc import Iterator

import pertools as pt
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import Medians, Rows, Target, timed
from experiments.benchmark.work import STANDARD


def measure(rounds: int) -> Rows:
    one, other = Ours(STANDARD), Ours(STANDARD)
    mix = pt.Mix({"one": one.buffer, "other": other.buffer}, seed=0)
    alone = one.cycle(256)
    mixed = alone._replace(step=lambda errors: mix.update(mix.sample(256).ids, errors))
    tasks = {"one buffer": alone, "Mix": mixed}
    yield from timed("cycle", tasks, rounds, capacity=STANDARD.capacity, batch=256)


def targets(median: Medians) -> Iterator[Target]:
    cost = median.ratios("cycle", "Mix", "one buffer", 256)
    yield Target("a `Mix` of two ÷ one buffer, cycle of 256", cost, at_most=2)
