"""A double DQN that learns CartPole through a prioritized buffer, with `add`, `sample`, `update`.

Run it with `python -m experiments.examples.dqn_cartpole`. It needs the torch and gym extras.
"""

import argparse
import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import pertools as pt

GAMMA = 0.99
LEARNING_STARTS = 1000
EVALUATE_EVERY = 4000


class Agent:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        torch.set_num_threads(1)
        self.online = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        self.target = copy.deepcopy(self.online)
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr=2e-3, fused=True)
        self.rng, self.updates = np.random.default_rng(seed), 0

    def act(self, obs: Any, exploration: float = 0.0) -> Any:
        """For one observation or a batch of them."""
        with torch.no_grad():
            best = self.online(torch.as_tensor(obs)).argmax(-1).numpy()
        explores = self.rng.random(best.shape) < exploration
        return np.where(explores, self.rng.integers(2, size=best.shape), best)[()]

    def learn(self, buffer: pt.ReplayBuffer) -> None:
        batch = buffer.sample(128)
        data = {name: torch.from_numpy(column) for name, column in batch.data.items()}
        with torch.no_grad():
            best = self.online(data["next_obs"]).argmax(1, keepdim=True)
            later = self.target(data["next_obs"]).gather(1, best)[:, 0]
            targets = data["reward"] + data["discount"] * later
        values = self.online(data["obs"]).gather(1, data["action"][:, None])[:, 0]
        # The weights multiply each item's loss before the mean ...
        losses = nn.functional.huber_loss(values, targets, reduction="none")
        self.optimizer.zero_grad()
        (torch.from_numpy(batch.weights) * losses).mean().backward()
        self.optimizer.step()
        # ... and the priority comes from the unweighted error.
        buffer.update(batch.ids, targets - values)
        self.updates += 1
        if self.updates % 50 == 0:
            self.target.load_state_dict(self.online.state_dict())


def greedy_return(policy: Any, seed: int, episodes: int = 20) -> float:
    """The mean return of `policy`, a function of a batch of observations, on fresh episodes."""
    envs = gym.make_vec("CartPole-v1", episodes, "vector_entry_point")
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(policy(obs))
        returns += reward * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def report(policy: Any, step: int) -> None:
    if step % EVALUATE_EVERY == 0:
        print(f"step {step:6,}: mean return {greedy_return(policy, step):5.1f} of 500", flush=True)


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=32_000, help="steps of the environment")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def train(steps: int, seed: int) -> None:
    env, agent = gym.make("CartPole-v1"), Agent(seed)
    scheme = pt.Proportional(beta=pt.Linear(0.4, 1.0, steps=steps // 4))
    buffer = pt.ReplayBuffer(50_000, scheme, seed=seed)
    obs, _ = env.reset(seed=seed)
    for step in range(1, steps + 1):
        action = agent.act(obs, exploration=max(0.05, 1 - step / 5000))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(
            {
                "obs": obs,
                "action": action,
                "reward": np.float32(reward),
                "next_obs": next_obs,
                "discount": np.float32(0 if terminated else GAMMA),
            }
        )
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step > LEARNING_STARTS and step % 4 == 0:
            agent.learn(buffer)
        report(agent.act, step)


if __name__ == "__main__":
    train(**vars(arguments(__doc__)))
