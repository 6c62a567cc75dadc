"""The writing of one step of all environments as n-step items, beside cpprb's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import pertools as pt
from experiments.benchmark.table import OURS, Medians, Rows, Target, timed
from experiments.benchmark.timing import Task

NEEDS = ("cpprb",)
SHAPES = [(1, 3), (1, 10), (8, 3), (64, 3)]  # environments, n
CAPACITY, GAMMA, OBS, EPISODE = 2**17, 0.99, 17, 200
Step = dict[str, Any]


def steps_of(num_envs: int) -> list[Step]:
    """One episode's worth, in which every environment ends once, each at a time of its own."""
    rng, ends = np.random.default_rng(0), EPISODE - 1 - np.arange(num_envs) * EPISODE // num_envs
    obs = rng.random((EPISODE, num_envs, OBS), np.float32)
    return [
        {
            "obs": obs[t],
            "action": rng.integers(4, size=num_envs),
            "reward": rng.random(num_envs, np.float32),
            "next_obs": obs[(t + 1) % EPISODE],
            "done": ends == t,
        }
        for t in range(EPISODE)
    ]


def row(step: Step, env: int) -> Step:
    return {name: column[env] for name, column in step.items()}


def task(write: Callable[[Any], object], steps: list[Any]) -> Task:
    return Task(write, lambda count: [steps[t % EPISODE] for t in range(count)])


def ours(num_envs: int, n: int) -> Task:
    buffer, steps = pt.ReplayBuffer(CAPACITY), steps_of(num_envs)
    if num_envs == 1:
        return task(pt.StepWriter(buffer, pt.NStep(n, GAMMA)).add, [row(s, 0) for s in steps])
    return task(pt.StepWriter(buffer, pt.NStep(n, GAMMA), num_envs=num_envs).add, steps)


def theirs(num_envs: int, n: int) -> Task:
    """cpprb's n-step has no environment axis, so each environment gets a `NstepBuffer`."""
    import cpprb
    from cpprb.PyReplayBuffer import NstepBuffer

    fields = {"obs": {"shape": OBS}, "action": {"dtype": np.int64}, "reward": {}, "done": {}}
    fields["next_obs"] = {"shape": OBS}
    n_step = {"size": n, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
    steps = [[row(step, env) for env in range(num_envs)] for step in steps_of(num_envs)]
    if num_envs == 1:
        buffer = cpprb.PrioritizedReplayBuffer(CAPACITY, fields, Nstep=n_step)

        def write(rows: list[Step]) -> None:
            buffer.add(**rows[0])
            if rows[0]["done"]:
                buffer.on_episode_end()

        return task(write, steps)
    buffer = cpprb.PrioritizedReplayBuffer(CAPACITY, fields)
    fronts = [NstepBuffer(fields, n_step) for _ in range(num_envs)]

    def write_each(rows: list[Step]) -> None:
        for front, step in zip(fronts, rows, strict=True):
            if (items := front.add(**step)) is not None:
                buffer.add(**items)
            if step["done"]:
                buffer.add(**front.on_episode_end())

    return task(write_each, steps)


def measure(rounds: int) -> Rows:
    for num_envs, n in SHAPES:
        tasks = {OURS: ours(num_envs, n), "cpprb": theirs(num_envs, n)}
        yield from timed(f"{n}-step", tasks, rounds, capacity=CAPACITY, batch=num_envs)


def targets(median: Medians) -> Iterator[Target]:
    yield Target(
        "cpprb ÷ pertools, 3-step items from 1 / 8 / 64 environments",
        median.ratios("3-step", "cpprb", OURS, 1, 8, 64),
    )
    yield Target("cpprb ÷ pertools, 10-step items from 1", median.ratios("10-step", "cpprb", OURS))
