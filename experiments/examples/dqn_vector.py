"""The CartPole DQN on eight environments at once, with 3-step returns.

Run it with `python -m experiments.examples.dqn_vector`. It needs the torch and gym extras.
"""

import gymnasium as gym

import pertools as pt
from experiments.examples.dqn_cartpole import GAMMA, LEARNING_STARTS, Agent, arguments, report

NUM_ENVS = 8


def train(steps: int, seed: int) -> None:
    envs, agent = gym.make_vec("CartPole-v1", NUM_ENVS, "sync"), Agent(seed)
    scheme = pt.Proportional(beta=pt.Linear(0.4, 1.0, steps=steps // 4))
    buffer = pt.ReplayBuffer(50_000, scheme, seed=seed)
    writer = pt.EnvWriter(buffer, envs, pt.NStep(3, GAMMA))
    obs, _ = envs.reset(seed=seed)
    writer.reset(obs)
    for step in range(NUM_ENVS, steps + 1, NUM_ENVS):
        action = agent.act(obs, exploration=max(0.05, 1 - step / 5000))
        obs, reward, terminated, truncated, info = envs.step(action)
        writer.step(action, obs, reward, terminated, truncated, info)
        if step > LEARNING_STARTS:
            for _ in range(2):
                agent.learn(buffer)
        report(agent.act, step)


if __name__ == "__main__":
    train(**vars(arguments(__doc__)))
