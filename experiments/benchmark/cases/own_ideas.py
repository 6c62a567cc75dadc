"""Fading, pins and a signal beside plain `Proportional`, and positions after a removal."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import pertools as pt
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import Medians, Rows, Target, timed
from experiments.benchmark.timing import Task
from experiments.benchmark.work import STANDARD, Work

BATCH, PINS = 256, 10**5


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals: ClassVar = {"std": 1.0}
    depends_on = ("priority", "std")

    def mass(self, items: pt.Items) -> Any:
        return (items.priority / (items.std + 0.1)) ** self.alpha


class WithSignal(Ours):
    def cycler(self, n: int) -> Any:
        buffer = self.buffer
        return lambda errors: buffer.update(buffer.sample(n).ids, errors, signals={"std": errors})


def remove_and_look_up(work: Work) -> Task:
    contestant = Ours(work)
    buffer, item = contestant.buffer, contestant.item

    def step(position: int) -> None:
        buffer.remove(buffer.ids(position))
        buffer.add(item)

    rng = np.random.default_rng(0)
    return Task(step, lambda steps: rng.integers(work.capacity, size=steps).tolist())


def measure(rounds: int) -> Rows:
    plain, pinned = Ours(STANDARD), Ours(STANDARD)
    pinned.buffer.pin(pinned.buffer.ids()[:PINS])
    faded = Ours(STANDARD, pt.Proportional(fade=pt.Fade(STANDARD.capacity / 10)))
    field = {"Proportional": plain, "Fade": faded, "pins": pinned}
    steps = {name: contestant.agent_step(BATCH) for name, contestant in field.items()}
    yield from timed("agent step", steps, rounds, batch=BATCH)
    cycles = {
        "Proportional": plain.cycle(BATCH),
        "signal": WithSignal(STANDARD, Doubt()).cycle(BATCH),
    }
    yield from timed("cycle", cycles, rounds, batch=BATCH)
    sizes = {"2^10": remove_and_look_up(Work(2**10)), "2^20": remove_and_look_up(STANDARD)}
    yield from timed("position", sizes, rounds, batch=1)


def targets(median: Medians) -> Iterator[Target]:
    for name, label in (("Fade", "with `Fade`"), ("pins", "with 10^5 items pinned")):
        cost = median.ratios("agent step", name, "Proportional", BATCH)
        yield Target(f"{label}, `add` + cycle of 256", cost, at_most=1.5)
    cost = median.ratios("cycle", "signal", "Proportional", BATCH)
    yield Target("a scheme that reads one signal, cycle of 256", cost, at_most=2)
    cost = median.ratios("position", "2^20", "2^10", 1)
    yield Target("`ids` of one position, `remove` and `add`: capacity 2^20 ÷ 2^10", cost, at_most=2)
