"""Training with each prioritized Stable-Baselines3 class, beside its parent with its own buffer.

A step is one rollout and its gradient step, as `learn` takes them, on one thread: four steps of
CartPole for DQN and one of Pendulum for the others. All have two layers of 64, where the buffer's
share is larger than with the default networks of SAC, TD3 and DDPG, and their default batch size.
Ours follow `Proportional()`. Each buffer starts with 2,000 random steps.
"""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from experiments.benchmark.table import OURS, Medians, Rows, Target, timed
from experiments.benchmark.timing import Contender

NEEDS = ("stable_baselines3",)
ALGORITHMS = ("DQN", "SAC", "TD3", "DDPG")
PARENT, CAPACITY, RANDOM_STEPS = "Stable-Baselines3", 100_000, 2000


def contender(kind: Any, env: str) -> Contender:
    from stable_baselines3.common.logger import Logger

    sizes = {"buffer_size": CAPACITY, "learning_starts": RANDOM_STEPS}
    model = kind("MlpPolicy", env, policy_kwargs={"net_arch": [64, 64]}, device="cpu", **sizes)
    model.set_logger(Logger(None, []))
    model.learn(RANDOM_STEPS)

    def turn(steps: int) -> float:
        steps += steps % 2  # TD3 trains its actor on every other step.
        model.learn(2 * model.train_freq.frequency, reset_num_timesteps=False)  # warms the caches
        start = perf_counter()
        model.learn(steps * model.train_freq.frequency, reset_num_timesteps=False)
        return (perf_counter() - start) / steps

    return turn


def measure(rounds: int) -> Rows:
    import stable_baselines3
    import torch

    from pertools.integrations import sb3

    torch.set_num_threads(1)
    for name in ALGORITHMS:
        env = "CartPole-v1" if name == "DQN" else "Pendulum-v1"
        kinds = {OURS: getattr(sb3, f"Prioritized{name}"), PARENT: getattr(stable_baselines3, name)}
        tasks = {label: contender(kind, env) for label, kind in kinds.items()}
        yield from timed(name, tasks, 6 * rounds, capacity=CAPACITY)


def targets(median: Medians) -> Iterator[Target]:
    yield Target(
        f"training speed of {' / '.join(ALGORITHMS)}, prioritized ÷ parent",
        [median.ratios(name, PARENT, OURS)[0] for name in ALGORITHMS],
        at_least=0.95,
    )
