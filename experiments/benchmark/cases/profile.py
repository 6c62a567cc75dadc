"""Where a cycle's time goes. At 2^14 all is in the caches, so the rest waits for memory."""

from collections.abc import Iterator

import pertools as pt
from experiments.benchmark.contestants import BareGather, Ours
from experiments.benchmark.peers import FLOOR
from experiments.benchmark.table import Medians, Rows, Target, row
from experiments.benchmark.timing import Task, race
from experiments.benchmark.work import STANDARD, Work

SMALL, LARGE = 2**14, STANDARD.capacity


def measure(rounds: int) -> Rows:
    tasks: dict[str, Task] = {}
    for size in (SMALL, LARGE):
        tasks[f"{size} sample {FLOOR}"] = BareGather(Work(size)).cycle(256)
        for name in ("Proportional", "DictPriority", "RankBased"):
            ours = Ours(Work(size), getattr(pt, name)())
            tasks[f"{size} sample {name}"] = ours.sample(256)
            tasks[f"{size} cycle {name}"] = ours.cycle(256)
    for label, times in race(tasks, rounds):
        slots, call, name = label.split(" ", 2)
        yield row(call, name, times, "µs", capacity=int(slots), batch=256)


def targets(median: Medians) -> Iterator[Target]:
    small, large = (median("cycle", "Proportional", capacity=size) for size in (SMALL, LARGE))
    yield Target("share of a cycle of 256 that waits for memory", [1 - small / large])
