"""Atari-sized stacks whose frames are stored once, beside cpprb's compression."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import psutil

import pertools as pt
from experiments.benchmark.table import Medians, Rows, Target, row, timed
from experiments.benchmark.timing import Task
from experiments.benchmark.work import lognormal

NEEDS = ("cpprb",)
EPISODE, BATCH, CAPACITY = 1000, 32, 2**16
Step = dict[str, Any]


def steps(axis: int) -> Iterator[Step]:
    """Stacks of four 84×84 frames, no two alike. An episode starts with one frame four times."""
    rng = np.random.default_rng(0)
    while True:
        film = rng.integers(256, size=(EPISODE + 4, 84, 84), dtype=np.uint8)
        film[:3] = film[3]
        stacks = [np.stack(list(film[t : t + 4]), axis) for t in range(EPISODE + 1)]
        for t in range(EPISODE):
            yield {"obs": stacks[t], "next_obs": stacks[t + 1], "done": t == EPISODE - 1}


class Ours:
    def __init__(self, capacity: int) -> None:
        self.buffer = pt.ReplayBuffer(capacity, storage=pt.Frames())

    def add(self, step: Step) -> None:
        self.buffer.add(step)

    def cycle(self, errors: Any) -> None:
        self.buffer.update(self.buffer.sample(BATCH).ids, errors)


class Cpprb:
    """It can only compress a stack along its last axis."""

    def __init__(self, capacity: int) -> None:
        import cpprb

        fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "done": {}}
        self.buffer = cpprb.PrioritizedReplayBuffer(
            capacity, fields, next_of="obs", stack_compress="obs"
        )

    def add(self, step: Step) -> None:
        self.buffer.add(**step)
        if step["done"]:
            self.buffer.on_episode_end()

    def cycle(self, errors: Any) -> None:
        self.buffer.update_priorities(self.buffer.sample(BATCH)["indexes"], errors)


CONTESTANTS: dict[str, tuple[Any, int]] = {
    "pertools, 4×84×84": (Ours, 0),
    "pertools, 84×84×4": (Ours, -1),
    "cpprb, 84×84×4": (Cpprb, -1),
}


def filled(name: str, capacity: int, count: int) -> tuple[Any, Iterator[Step]]:
    make, axis = CONTESTANTS[name]
    contestant, stream = make(capacity), steps(axis)
    for step in islice(stream, count):
        contestant.add(step)
    return contestant, stream


def measure(rounds: int) -> Rows:
    adds, cycles = {}, {}
    for name in CONTESTANTS:
        filled(name, BATCH, BATCH)[0].cycle(np.ones(BATCH))  # Loads the code.
        before = psutil.Process().memory_info().rss
        contestant, stream = filled(name, CAPACITY, CAPACITY + CAPACITY // 10)
        held = psutil.Process().memory_info().rss - before
        yield row("memory", name, [held / CAPACITY / 1e3], "kB a step", capacity=CAPACITY)
        adds[name] = Task(contestant.add, lambda n, s=stream: list(islice(s, n)))  # type: ignore[misc]
        cycles[name] = Task(contestant.cycle, lambda n: list(lognormal(n, BATCH)))
    yield from timed("add", adds, rounds, capacity=CAPACITY, batch=1)
    yield from timed("cycle", cycles, rounds, capacity=CAPACITY, batch=BATCH)


def targets(median: Medians) -> Iterator[Target]:
    _, ours, cpprb = CONTESTANTS
    held = [median("memory", name) for name in (ours, cpprb)]
    yield Target("kB a step of 84×84×4 stacks, `Frames` / cpprb's `stack_compress`", held)
    times = [*median.ratios("add", cpprb, ours), *median.ratios("cycle", cpprb, ours)]
    yield Target("cpprb ÷ `Frames`, `add` / cycle of 32", times)
