"""`Frames` on stacks of four 84×84 colour images, beside a plain buffer of the same stacks.

The capacity is 2^13 steps, and a cycle is of 32.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

import pertools as pt
from experiments.benchmark.table import Medians, Rows, Target, timed
from experiments.benchmark.timing import Task
from experiments.benchmark.work import lognormal

BATCH, CAPACITY = 32, 2**13
STACKINGS: dict[str, Any] = {
    "4×84×84×3": np.stack,
    "84×84×12": lambda images: np.concatenate(images, -1),
    "84×84×3×4": lambda images: np.stack(images, -1),
}


def steps(stacking: str) -> Iterator[dict[str, Any]]:
    """No two images are alike."""
    rng, stack = np.random.default_rng(0), STACKINGS[stacking]
    images = list(rng.integers(256, size=(4, 84, 84, 3), dtype=np.uint8))
    obs = stack(images)
    while True:
        images = [*images[1:], np.frombuffer(rng.bytes(84 * 84 * 3), np.uint8).reshape(84, 84, 3)]
        step = {"obs": obs, "next_obs": stack(images), "reward": 0.0}
        obs = step["next_obs"]
        yield step


def tasks(stacking: str, storage: Any) -> tuple[Task, Task]:
    buffer, stream = pt.ReplayBuffer(CAPACITY, seed=0, storage=storage), steps(stacking)
    for step in islice(stream, CAPACITY):
        buffer.add(step)
    add = Task(buffer.add, lambda count: list(islice(stream, count)))
    return add, Task(
        lambda errors: buffer.update(buffer.sample(BATCH).ids, errors),
        lambda count: list(lognormal(count, BATCH)),
    )


def measure(rounds: int) -> Rows:
    for stacking in STACKINGS:
        both = {"Frames": tasks(stacking, pt.Frames()), "plain": tasks(stacking, None)}
        for i, call in enumerate(("add", "cycle")):
            field = {name: pair[i] for name, pair in both.items()}
            yield from timed(f"{call}, {stacking}", field, rounds, capacity=CAPACITY)


def targets(median: Medians) -> Iterator[Target]:
    for call, label in (("cycle", "cycle of 32"), ("add", "`add`")):
        costs = [median.ratios(f"{call}, {name}", "Frames", "plain")[0] for name in STACKINGS]
        yield Target(f"`Frames` ÷ plain, {label}, colour stacks of {' / '.join(STACKINGS)}", costs)
