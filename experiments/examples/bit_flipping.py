"""A DQN that must flip bits until they match a goal, with and without hindsight.

The task is that of Andrychowicz et al. (2017). Only a full match is rewarded, which chance hardly
ever finds. Run it with `python -m experiments.examples.bit_flipping`. It needs the torch extra.
"""

import argparse
import copy
import itertools
from typing import Any

import numpy as np
import torch
from torch import nn

import pertools as pt

NUM_ENVS, BATCH, GAMMA, EXPLORATION = 16, 128, 0.9, 0.1
SCHEMES = {"uniform": pt.Uniform(), "prioritized": pt.Proportional(alpha=0.6, beta=0.4)}


def reward_of(achieved: Any, desired: Any) -> Any:
    return (achieved == desired).all(-1) - 1.0


def inputs(obs: Any) -> torch.Tensor:
    bits = np.concatenate([obs["achieved_goal"], obs["desired_goal"]], -1)
    return torch.from_numpy(bits).float() * 2 - 1


def start(rng: np.random.Generator, count: int, bits: int) -> dict[str, Any]:
    state, goal = rng.random((2, count, bits)) < 0.5
    return {"achieved_goal": state, "desired_goal": goal}


def flipped(obs: Any, action: Any) -> dict[str, Any]:
    state = obs["achieved_goal"]
    return obs | {"achieved_goal": state ^ (np.arange(state.shape[1]) == action[:, None])}


def greedy(network: nn.Module, obs: Any) -> Any:
    with torch.no_grad():
        return network(inputs(obs)).argmax(1).numpy()


def success_rate(network: nn.Module, rng: np.random.Generator, bits: int) -> float:
    """The share of 500 new goals that the greedy policy reaches within `bits` flips."""
    obs, reached = start(rng, 500, bits), np.zeros(500, bool)
    for _ in range(bits):
        obs = flipped(obs, greedy(network, obs))
        reached |= reward_of(obs["achieved_goal"], obs["desired_goal"]) == 0
    return float(reached.mean())


def train(scheme: pt.Scheme, hindsight: bool, bits: int, updates: int, seed: int) -> float:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    network = nn.Sequential(nn.Linear(2 * bits, 128), nn.ReLU(), nn.Linear(128, bits))
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 5e-3)
    buffer = pt.ReplayBuffer(100_000, scheme, seed=seed, episodes=pt.Episodes())
    writer = pt.StepWriter(buffer, num_envs=NUM_ENVS)
    view = pt.Hindsight(reward_of) if hindsight else None
    obs, age = start(rng, NUM_ENVS, bits), np.zeros(NUM_ENVS, int)
    for update in range(updates):
        explores = rng.random(NUM_ENVS) < EXPLORATION
        action = np.where(explores, rng.integers(bits, size=NUM_ENVS), greedy(network, obs))
        next_obs, age = flipped(obs, action), age + 1
        reward = reward_of(next_obs["achieved_goal"], next_obs["desired_goal"]).astype(np.float32)
        done = (reward == 0) | (age == bits)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        writer.add(step | {"done": done})
        fresh, age = start(rng, NUM_ENVS, bits), age * ~done
        obs = {key: np.where(done[:, None], fresh[key], next_obs[key]) for key in obs}

        batch = buffer.sample(BATCH, view=view)
        data, rewards = batch.data, torch.from_numpy(batch.data["reward"])
        with torch.no_grad():
            # `done` was for the old goal. The reward tells whether this row's goal is reached.
            later = (rewards < 0) * target(inputs(data["next_obs"])).amax(1)
        values = network(inputs(data["obs"]))[np.arange(BATCH), data["action"]]
        errors = rewards + GAMMA * later - values
        optimizer.zero_grad()
        (torch.from_numpy(batch.weights) * errors**2).mean().backward()
        optimizer.step()
        buffer.update(batch.ids, errors)
        if update % 50 == 0:
            target.load_state_dict(network.state_dict())
    return success_rate(network, rng, bits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=15)
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"The share of goals reached, for each of {options.seeds} seeds:")
    for name, hindsight in itertools.product(SCHEMES, (True, False)):
        settings = SCHEMES[name], hindsight, options.bits, options.updates
        rates = " ".join(f"{train(*settings, seed):.2f}" for seed in range(options.seeds))
        print(f"{name:12} {'with' if hindsight else 'without':7} hindsight: {rates}", flush=True)


if __name__ == "__main__":
    main()
