"""What sixteen times the capacity costs."""

from collections.abc import Iterator

from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import Medians, Rows, Target, timed
from experiments.benchmark.work import BATCHES, SIZES, STANDARD, Work


def measure(rounds: int) -> Rows:
    field = {"2^20": Ours(STANDARD), "2^24": Ours(Work(2**24))}
    for n in BATCHES:
        yield from timed("cycle", {name: c.cycle(n) for name, c in field.items()}, rounds, batch=n)


def targets(median: Medians) -> Iterator[Target]:
    cost = median.ratios("cycle", "2^24", "2^20", *BATCHES)
    yield Target(f"capacity 2^24 ÷ 2^20, cycle of {SIZES}", cost, at_most=2.5)
