"""Items that are images, where the cycle is nearly all copying."""

from collections.abc import Iterator

from experiments.benchmark.contestants import Ours
from experiments.benchmark.peers import FLOOR, rivals
from experiments.benchmark.table import OURS, Medians, Rows, Target, timed
from experiments.benchmark.work import Work


def measure(rounds: int) -> Rows:
    work = Work(2**15, frames=True)
    tasks = {name: make(work).cycle(32) for name, make in {OURS: Ours, **rivals()}.items()}
    yield from timed("cycle", tasks, rounds, capacity=work.capacity, batch=32)


def targets(median: Medians) -> Iterator[Target]:
    cost = median.ratios("cycle", OURS, FLOOR)
    yield Target("cycle of 32 images ÷ their bare gather", cost, at_most=1.3)
