"""Stable-Baselines3's DQN learns CartPole with prioritized replay, on four environments.

Run it with `python -m experiments.examples.sb3_cartpole`. It needs the sb3 extra.
"""

import torch
from stable_baselines3.common.env_util import make_vec_env

import pertools as pt
from experiments.examples.dqn_cartpole import LEARNING_STARTS, arguments, report
from pertools.integrations.sb3 import PrioritizedDQN


def train(steps: int, seed: int) -> None:
    torch.set_num_threads(1)
    model = PrioritizedDQN(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=4, seed=seed),
        scheme=pt.Proportional(beta=pt.Linear(0.4, 1.0, steps=steps // 4)),
        n_steps=3,
        policy_kwargs={"net_arch": [128, 128]},
        learning_rate=2e-3,
        buffer_size=50_000,
        learning_starts=LEARNING_STARTS,
        batch_size=128,
        train_freq=1,
        target_update_interval=200,
        exploration_fraction=5000 / steps,
        seed=seed,
        device="cpu",
    )

    def watch(*_: object) -> bool:
        report(lambda obs: model.predict(obs, deterministic=True)[0], model.num_timesteps)
        return True

    model.learn(steps, callback=watch)


if __name__ == "__main__":
    train(**vars(arguments(__doc__)))
