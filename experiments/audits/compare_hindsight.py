"""Hindsight replay through our view beside Stable-Baselines3's, on its bit-flipping task.

    python -m experiments.audits.compare_hindsight

A DQN learns to set 10 bits in 1,500 steps, and its score is the share of successes in its last 50
training episodes. This rewrites experiments/results/hindsight.csv, which analysis/agents.py
summarizes. It needs the sb3 extra.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger

import pertools as pt
from pertools.integrations.sb3 import PrioritizedDQN

RESULT = Path(__file__).parents[1] / "results" / "hindsight.csv"
BITS, STEPS, SEEDS = 10, 1500, 10
ARMS: dict[str, tuple[Any, dict[str, Any]]] = {
    "HerReplayBuffer": (DQN, {}),
    "uniform": (PrioritizedDQN, {"scheme": pt.Uniform()}),
    "proportional": (PrioritizedDQN, {"scheme": pt.Proportional()}),
}


def success(arm: str, seed: int) -> float:
    kind, replay = ARMS[arm]
    model = kind(
        "MultiInputPolicy",
        make_vec_env(lambda: BitFlippingEnv(BITS), n_envs=2),
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": 5},
        buffer_size=10_000,
        learning_rate=2e-3,
        train_freq=1,
        gradient_steps=2,
        learning_starts=20,
        target_update_interval=100,
        batch_size=32,
        exploration_final_eps=0.02,
        stats_window_size=50,
        seed=seed,
        device="cpu",
        **replay,
    )
    model.set_logger(Logger(None, []))
    return float(np.mean(model.learn(STEPS).ep_success_buffer))


def main() -> None:
    torch.set_num_threads(1)
    rows = [(arm, seed, success(arm, seed)) for arm in ARMS for seed in range(SEEDS)]
    pd.DataFrame(rows, columns=["arm", "seed", "score"]).to_csv(RESULT, index=False)


if __name__ == "__main__":
    main()
