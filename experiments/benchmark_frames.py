"""Frames stored once, beside cpprb's compression. Nothing else should be running.

Run it with `python -m experiments.benchmark_frames`. It needs the peers extra and 9 GB.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import pandas as pd
import psutil

import pertools as pt
from experiments.benchmark.timing import Task, race
from experiments.benchmark.work import lognormal

EPISODE, BATCH, TIMED_CAPACITY = 1000, 32, 2**16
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


def gigabytes(name: str, capacity: int) -> tuple[float, float]:
    """Once the buffer has wrapped: what it added to the process, and all that the process holds."""
    filled(name, BATCH, BATCH)[0].cycle(np.ones(BATCH))  # loads the code
    before = psutil.Process().memory_info().rss
    contestant, _ = filled(name, capacity, capacity + capacity // 10)
    contestant.cycle(np.ones(BATCH))
    after = psutil.Process().memory_info().rss
    return (after - before) / 1e9, after / 1e9


def times(rounds: int) -> Iterator[tuple[str, str, float]]:
    field = {name: filled(name, TIMED_CAPACITY, TIMED_CAPACITY) for name in CONTESTANTS}
    adds, cycles = {}, {}
    for name, (contestant, stream) in field.items():
        adds[name] = Task(contestant.add, lambda n, s=stream: list(islice(s, n)))  # type: ignore[misc]
        cycles[name] = Task(contestant.cycle, lambda n: list(lognormal(n, BATCH)))
    for measure, tasks in (("add_us", adds), ("cycle_us", cycles)):
        for name, values in race(tasks, rounds):
            yield name, measure, float(np.median(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=10**6, help="for the memory's measure")
    parser.add_argument("--rounds", type=int, default=21, help="turns for each contestant")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark_frames.csv"))
    options = parser.parse_args()
    table = pd.DataFrame(index=pd.Index(CONTESTANTS, name="contestant"))
    for name in list(CONTESTANTS)[1:]:
        with ProcessPoolExecutor(1) as fresh:
            sizes = fresh.submit(gigabytes, name, options.capacity).result()
        table.loc[name, ["buffer_gb", "process_gb"]] = sizes
    for name, measure, median in times(options.rounds):
        table.loc[name, measure] = median
    options.out.parent.mkdir(parents=True, exist_ok=True)
    table.round(2).to_csv(options.out)
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
