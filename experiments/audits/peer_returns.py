"""Audits the n-step returns of cpprb, Stable-Baselines3, Tianshou and TorchRL.

python -m experiments.audits.peer_returns

Each adapter gives the discount that the library's own target uses. Flashbax has no n-step returns.
TorchRL needs the environment of experiments/benchmark/run.
"""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pertools.auditing import audit_returns

RESULTS = Path(__file__).parents[1] / "results"
N = 3
GAMMA = 0.9


class Cpprb:
    """It gives no discount, so an agent uses γ^n."""

    def __init__(self, capacity: int, seed: int):
        import cpprb

        fields: dict[str, Any] = {name: {} for name in ("obs", "rew", "next_obs", "done")}
        n_step = {"size": N, "gamma": GAMMA, "rew": "rew", "next": "next_obs"}
        self.buffer = cpprb.PrioritizedReplayBuffer(capacity, fields, Nstep=n_step)

    def add(self, tag: int, reward: float, terminated: bool, truncated: bool) -> None:
        self.buffer.add(obs=tag, rew=reward, next_obs=tag + 1, done=terminated)
        if terminated or truncated:
            self.buffer.on_episode_end()

    def sample(self, k: int) -> Any:
        batch = self.buffer.sample(k)
        discounts = GAMMA**N * (1 - batch["done"])
        return batch["obs"], batch["rew"], batch["next_obs"], discounts


class StableBaselines3:
    def __init__(self, capacity: int, seed: int):
        from gymnasium.spaces import Box
        from stable_baselines3.common.buffers import NStepReplayBuffer

        space = Box(0, np.inf, (1,))
        self.buffer = NStepReplayBuffer(capacity, space, space, "cpu", n_steps=N, gamma=GAMMA)

    def add(self, tag: int, reward: float, terminated: bool, truncated: bool) -> None:
        columns = np.array([[tag], [tag + 1], [0], [reward], [terminated or truncated]])
        obs, next_obs, action, rewards, done = columns
        infos = [{"TimeLimit.truncated": truncated and not terminated}]
        self.buffer.add(obs, next_obs, action, rewards, done, infos)

    def sample(self, k: int) -> Any:
        batch: Any = self.buffer.sample(k)
        discounts = batch.discounts * (1 - batch.dones)
        return batch.observations, batch.rewards, batch.next_observations, discounts


class Tianshou:
    """It gives only finished targets: those for next values of 0 and 1 differ by the discount."""

    def __init__(self, capacity: int, seed: int):
        from tianshou.data import PrioritizedReplayBuffer

        self.buffer: Any = PrioritizedReplayBuffer(capacity, 0.6, 0.4)

    def add(self, tag: int, reward: float, terminated: bool, truncated: bool) -> None:
        from tianshou.data import Batch

        flags = {"terminated": terminated, "truncated": truncated}
        self.buffer.add(Batch(obs=tag, act=0, rew=reward, obs_next=tag + 1, **flags))

    def sample(self, k: int) -> Any:
        import torch
        from tianshou.algorithm import Algorithm

        batch, indices = self.buffer.sample(k)
        next_tags = np.empty(k)

        def values(buffer: Any, last: Any) -> Any:
            next_tags[:] = buffer.obs_next[last]
            return torch.tensor([[0.0, 1.0]] * k, dtype=torch.float64)

        batch = Algorithm.compute_nstep_return(batch, self.buffer, indices, values, GAMMA, N)
        returns, with_one = batch.returns.T
        return batch.obs, returns, next_tags, with_one - returns


class TorchRL:
    """`MultiStepTransform`, with the discount that `TD0Estimator` applies to its items."""

    def __init__(self, capacity: int, seed: int):
        from torchrl.data import LazyTensorStorage, ReplayBuffer
        from torchrl.envs import MultiStepTransform
        from torchrl.objectives.value import TD0Estimator

        transform = MultiStepTransform(N, GAMMA)
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), transform=transform)
        self.estimator = TD0Estimator(gamma=GAMMA, value_network=None)

    def add(self, tag: int, reward: float, terminated: bool, truncated: bool) -> None:
        from tensordict import TensorDict

        flags = {"terminated": terminated, "truncated": truncated, "done": terminated or truncated}
        after = {name: [[x]] for name, x in {"obs": tag + 1, "reward": reward, **flags}.items()}
        self.buffer.extend(TensorDict({"obs": [[tag]], "next": after}, [1]))

    def sample(self, k: int) -> Any:
        batch = self.buffer.sample(k)
        returns = batch["next", "reward"]
        targets = self.estimator.value_estimate(batch, next_value=returns.new_ones(k, 1))
        return batch["obs"], returns, batch["next", "obs"], targets - returns


PEERS: dict[str, Any] = {
    "cpprb": Cpprb,
    "stable_baselines3": StableBaselines3,
    "tianshou": Tianshou,
    "torchrl": TorchRL,
}


def main() -> None:
    tables = []
    for name, peer in PEERS.items():
        report = audit_returns(peer, N, GAMMA)
        print(name, version(name), report, sep="\n", flush=True)
        tables.append(report.table.assign(library=name, version=version(name)))
    columns = ["library", "version", "check", "status", "detail", "draws"]
    pd.concat(tables)[columns].to_csv(RESULTS / "audit_returns.csv", index=False)


if __name__ == "__main__":
    main()
