import numpy as np

import pertools as pt


def linked(capacity=99, scheme=None, **keywords):
    keywords = {"episodes": pt.Episodes(), "seed": 0} | keywords
    return pt.ReplayBuffer(capacity, scheme or pt.Proportional(), **keywords)


def episode(length, reward=0.0):
    """Step t reaches the goal t + 1, and wants 99."""
    t, desired = np.arange(length), np.full((length, 1), 99.0)
    obs, next_obs = (
        {"achieved_goal": at[:, None] + 0.0, "desired_goal": desired} for at in (t, t + 1)
    )
    return {
        "obs": obs,
        "reward": np.full(length, reward),
        "next_obs": next_obs,
        "done": t == length - 1,
    }


def distance(achieved, desired):
    return (achieved - desired)[:, 0]


def filled(steps, **keywords):
    buffer = linked(**keywords)
    buffer.extend(steps)
    return buffer


def random_steps(num_envs, count, seed=0, end_chance=0.08):
    """Steps with a leading axis. Every `obs` is a different number, and `next_obs` the next one."""
    rng = np.random.default_rng(seed)
    for t in range(count):
        obs = np.arange(num_envs) * 10_000 + t + 1
        yield {
            "obs": obs,
            "hidden": rng.random((num_envs, 2), np.float32),
            "reward": rng.normal(size=num_envs),
            "next_obs": obs + 1,
            "terminated": rng.random(num_envs) < end_chance,
            "truncated": rng.random(num_envs) < end_chance,
        }
