"""Times the writing of n-step items beside cpprb's, in turns. Nothing else should be running.

Run it with `python -m experiments.benchmark_nstep`. It needs the peers extra.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import pandas as pd
from cpprb.PyReplayBuffer import NstepBuffer

import pertools as pt
from experiments.benchmark.timing import Task, race

CAPACITY, GAMMA, OBS, EPISODE = 2**17, 0.99, 17, 200
Step = dict[str, Any]


def steps_of(num_envs: int) -> list[Step]:
    """One episode's worth, in which every environment ends once, each at a time of its own."""
    rng, ends = np.random.default_rng(0), EPISODE - 1 - np.arange(num_envs) * EPISODE // num_envs
    return [
        {
            "obs": rng.random((num_envs, OBS), np.float32),
            "action": rng.integers(4, size=num_envs),
            "reward": rng.random(num_envs, np.float32),
            "next_obs": rng.random((num_envs, OBS), np.float32),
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="turns for each contestant")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark_nstep.csv"))
    options, rows = parser.parse_args(), []
    for num_envs, n in [(1, 3), (1, 10), (8, 3), (64, 3)]:
        tasks = {"pertools": ours(num_envs, n), "cpprb": theirs(num_envs, n)}
        times = dict(race(tasks, options.rounds))
        ratios = np.quantile(np.divide(times["cpprb"], times["pertools"]), [0.25, 0.5, 0.75])
        medians = {f"{name}_us": np.median(rounds) for name, rounds in times.items()}
        quartiles = dict(zip(("ratio_q1", "ratio", "ratio_q3"), ratios, strict=True))
        rows.append({"envs": num_envs, "n": n, **medians, **quartiles})
    table = pd.DataFrame(rows).round(2)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.out, index=False)
    print("Microseconds for one step of all environments; a ratio is cpprb's time over ours.")
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
