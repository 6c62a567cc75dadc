"""Items from whole episodes, written from the definitions with plain loops."""

import numpy as np


def n_step_items(episode, part):
    items = []
    for t, step in enumerate(episode):
        ahead = episode[t : t + part.n]
        last = {key: ahead[-1][key] for key in ("next_obs", "terminated", "truncated")}
        reward = sum(part.gamma**k * np.float64(later["reward"]) for k, later in enumerate(ahead))
        discount = 0.0 if last["terminated"] else part.gamma ** len(ahead)
        items.append(step | last | {"reward": reward, "discount": discount})
    return items


def sequence_items(episode, part):
    items, start = [], 0
    while episode:
        steps = episode[start : start + part.length]
        item = {"mask": np.arange(part.length) < len(steps)}
        for key in steps[0]:
            padding = [np.zeros_like(steps[0][key])] * (part.length - len(steps))
            values = [step[key] for step in steps]
            item[key] = values[0] if key in part.first_only else np.stack(values + padding)
        items.append(item)
        if start + part.length >= len(episode):
            break
        start += part.length - part.overlap
    return items


def items_of(episodes, n_step=None, sequences=None):
    if n_step:
        episodes = [n_step_items(episode, n_step) for episode in episodes]
    if sequences:
        episodes = [sequence_items(episode, sequences) for episode in episodes]
    return [item for episode in episodes for item in episode]


def assert_holds(buffer, items):
    """The buffer holds these items in any order. An item's first `obs` tells it from the rest."""
    stored = buffer.get(buffer.ids())
    assert stored.keys() == items[0].keys()
    order = np.argsort(stored["obs"].reshape(len(buffer), -1)[:, 0])
    items = sorted(items, key=lambda item: np.ravel(item["obs"])[0])
    for key, column in stored.items():
        expected = np.array([item[key] for item in items])
        assert column.shape == expected.shape, key
        np.testing.assert_allclose(column[order], expected, rtol=1e-6, atol=1e-6, err_msg=key)


def random_steps(num_envs, count, seed=0, end_chance=0.08):
    """Steps with a leading axis. Every `obs` is a different number."""
    rng = np.random.default_rng(seed)
    for t in range(count):
        obs = np.arange(num_envs) * 10_000 + t + 1
        terminated, truncated = rng.random((2, num_envs)) < end_chance
        yield {
            "obs": obs,
            "hidden": rng.random((num_envs, 2), np.float32),
            "reward": rng.normal(size=num_envs),
            "next_obs": np.where(terminated | truncated, -obs, obs + 1),
            "terminated": terminated,
            "truncated": truncated,
        }


def stored(buffer):
    return buffer.get(buffer.ids())


def flushed(writer):
    """All items of a writer's buffer, once its running episodes are cut."""
    writer.end_episode()
    return stored(writer.buffer)


class Episodes:
    """Sorts steps with a leading axis into episodes."""

    def __init__(self, num_envs):
        self.running, self.ended = [[] for _ in range(num_envs)], []

    def add(self, step, mask=None):
        for env, episode in enumerate(self.running):
            if mask is None or mask[env]:
                episode.append({key: rows[env].copy() for key, rows in step.items()})
                if episode[-1]["terminated"] or episode[-1]["truncated"]:
                    self.cut([env])

    def cut(self, envs=None):
        for env in range(len(self.running)) if envs is None else envs:
            self.ended.append(self.running[env])
            self.running[env] = []
        return self.ended
