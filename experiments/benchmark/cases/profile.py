"""Where a cycle's time goes, and the floors that memory and the interpreter set under it."""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

import pertools as pt
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import Medians, Rows, Target, paired_ratio, row
from experiments.benchmark.timing import Task, race
from experiments.benchmark.work import BATCHES, SIZES, STANDARD, Work

SMALL, LARGE = 2**14, STANDARD.capacity  # At the smaller, all is in the caches.
SCHEMES = ("Proportional", "RankBased")
MEMORY, INTERPRETER = "memory's floor", "interpreter"
LINE, RECORD = 64, 32


@numba.njit
def read_bytes(memory: Any, places: Any) -> int:
    total = 0
    for place in places:
        total += memory[place]
    return total


class BareLines:
    """Reads a byte of each cache line that a cycle needs, at places worked out off the clock.

    No read waits for another, and nothing is computed, copied or written.
    """

    def __init__(self, work: Work) -> None:
        self.capacity, self.rng = work.capacity, np.random.default_rng(0)
        self.row_bytes = sum(value.nbytes for value in work.item().values())
        # The bytes a slot of the tree's three lowest levels, of the rows and of the records.
        self.widths = np.array([1 / 8, 1, 8, self.row_bytes, RECORD])
        memory = np.ones(int(self.widths.sum() * self.capacity) + LINE, np.uint8)
        self.memory = memory[-memory.ctypes.data % LINE :]

    def places(self, steps: int, n: int) -> list[Any]:
        slots = ((np.arange(n) + self.rng.random((steps, n))) * self.capacity / n).astype(int)
        starts = (np.cumsum(self.widths) - self.widths) * self.capacity
        *tree, rows, records = (
            (start + width * slots).astype(np.uint32)
            for start, width in zip(starts, self.widths, strict=True)
        )
        within = np.array([*range(0, self.row_bytes, LINE), self.row_bytes - 1], np.uint32)
        draw = [*tree, (rows[..., None] + within).reshape(steps, -1), records]
        return list(np.hstack([*draw, records, *tree[::-1]]))

    def cycle(self, n: int) -> Task:
        memory = self.memory
        return Task(lambda places: read_bytes(memory, places), lambda steps: self.places(steps, n))


def measure(rounds: int) -> Rows:
    field = {
        (name, size): Ours(Work(size), getattr(pt, name)())
        for name in SCHEMES
        for size in (SMALL, LARGE)
    }
    lines, tiny = BareLines(STANDARD), Ours(Work(8))
    for n in BATCHES:
        tasks = {f"{size} {name}": ours.cycle(n) for (name, size), ours in field.items()}
        tasks |= {f"{LARGE} {MEMORY}": lines.cycle(n), f"8 {INTERPRETER}": tiny.cycle(1)}
        for label, times in race(tasks, rounds):
            size, name = label.split(" ", 1)
            yield row("cycle", name, times, "µs", capacity=int(size), batch=n)


def targets(median: Medians) -> Iterator[Target]:
    def times(name: str, n: int, **capacity: int) -> Any:
        return median.rounds("cycle", name, batch=n, **capacity)

    floors = [
        paired_ratio(times(MEMORY, n) + times(INTERPRETER, n), times(SCHEMES[0], n, capacity=LARGE))
        for n in BATCHES
    ]
    yield Target(f"the memory's floor and the interpreter ÷ the cycle, {SIZES}", floors)

    def wait(n: int) -> Any:
        return np.subtract(*(times(SCHEMES[0], n, capacity=size) for size in (LARGE, SMALL)))

    waits = [paired_ratio(wait(n), times(MEMORY, n)) for n in BATCHES]
    yield Target(f"the cycle's wait for memory ÷ the memory's floor, {SIZES}", waits)
    cached = [paired_ratio(*(times(s, n, capacity=SMALL) for s in SCHEMES[::-1])) for n in BATCHES]
    yield Target(f"RankBased ÷ Proportional in the caches, {SIZES}", cached)
