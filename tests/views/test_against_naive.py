"""Views against plain lists of each environment's steps."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pertools as pt
from pertools.schemes.spec import BUILT_IN
from pertools.storage import map_leaves
from tests.views.support import random_steps
from tests.writers.naive import n_step_items

SCHEMES = {
    name: getattr(pt, name)() for name in BUILT_IN if issubclass(getattr(pt, name), pt.Scheme)
}


class Model:
    """Each step is known by its `obs`. `stored` says which ones the buffer still has."""

    def __init__(self, num_envs, episodes):
        self.lists, self.episodes = [[] for _ in range(num_envs)], episodes
        self.ended, self.stored = set(), set()

    def add(self, rows, mask):
        for env in np.flatnonzero(mask):
            step = {key: column[env] for key, column in rows.items()}
            self.lists[env].append(step)
            if step["terminated"] or step["truncated"]:
                self.ended.add(step["obs"])

    def cut(self, mask):
        self.ended |= {
            self.lists[env][-1]["obs"] for env in np.flatnonzero(mask) if self.lists[env]
        }

    def around(self, obs, across=False):
        """The steps stored in a row before this one, and those from it on."""
        steps = self.lists[obs // 10_000]
        names = [step["obs"] for step in steps]
        first = last = at = names.index(obs)

        def joined(t):
            stored = t >= 0 and t + 1 < len(names) and {names[t], names[t + 1]} <= self.stored
            return stored and (across or names[t] not in self.ended)

        while joined(first - 1):
            first -= 1
        while joined(last):
            last += 1
        return steps[first:at], steps[at : last + 1]

    def can_be_drawn(self, obs):
        earlier, later = self.around(obs, self.episodes.across)
        return len(earlier) >= self.episodes.before and len(later) >= self.episodes.horizon

    def window(self, obs, view):
        earlier, later = self.around(obs, self.episodes.across)
        earlier = ([None] * view.before + earlier)[len(earlier) :]
        steps = earlier + (later + [None] * view.length)[: view.length]
        fields = {k: [s[k] if s else np.zeros_like(v) for s in steps] for k, v in later[0].items()}
        return fields | {"mask": [step is not None for step in steps]}

    def n_step(self, obs, view):
        return n_step_items(self.around(obs)[1], view)[0]

    def goals(self, obs, goal):
        earlier, later = self.around(obs)
        steps = {"future": later, "final": later[-1:], "episode": earlier + later}[goal]
        return {step["next_obs"] for step in steps}


def on_host(data):
    return map_leaves(np.asarray, data)


def assert_rows(data, expected):
    assert data.keys() == expected[0].keys()
    for key, column in data.items():
        wanted = [row[key] for row in expected]
        tolerance = 1e-6 if column.dtype == np.float32 else 1e-12
        np.testing.assert_allclose(np.asarray(column), wanted, tolerance, 1e-12, err_msg=key)


def hindsight(goal):
    names = {"achieved": "next_obs", "desired": "goal"}
    return pt.Hindsight(lambda achieved, desired: achieved - desired, 1, goal, **names)


def check(buffer, model, rng):
    ids = buffer.ids()
    names = buffer.get(ids)["obs"].tolist()
    model.stored = set(names)
    window, n_step = pt.Window(*rng.integers([1, 0], 6)), pt.NStep(rng.integers(1, 6), rng.random())
    assert_rows(buffer.get(ids, view=window), [model.window(obs, window) for obs in names])
    assert_rows(buffer.get(ids, view=n_step), [model.n_step(obs, n_step) for obs in names])
    for goal in ("future", "final", "episode"):
        data = on_host(buffer.get(ids, view=hindsight(goal)))
        assert all(new in model.goals(o, goal) for o, new in zip(names, data["goal"], strict=True))
        assert (data["reward"] == data["next_obs"] - data["goal"]).all()
    drawable = np.array([model.can_be_drawn(obs) for obs in names])
    assert ((buffer.sampler.columns()["probability"] > 0) <= drawable).all()
    if type(buffer.scheme) is pt.Uniform:
        expected = drawable / max(drawable.sum(), 1)
        np.testing.assert_allclose(buffer.sampler.columns()["probability"], expected)
    if drawable.any():
        batch = buffer.sample(5, view=window)
        drawn = buffer.get(batch.ids)["obs"].tolist()
        assert all(map(model.can_be_drawn, drawn))
        assert_rows(batch.data, [model.window(obs, window) for obs in drawn])
        buffer.update(batch.ids, rng.lognormal(size=5))


def play(buffer, episodes, num_envs, seed, duplicate=copy.deepcopy, steps=40):
    """A writer has `num_envs` environments, and one more stores its steps with a plain `add`."""
    model, rng = Model(num_envs + 1, episodes), np.random.default_rng(seed)
    pt.StepWriter(buffer, num_envs=num_envs)
    for t, rows in enumerate(random_steps(num_envs + 1, steps, seed)):
        buffer = duplicate(buffer) if t == steps // 2 else buffer
        writer, mask = buffer.writers["StepWriter"], rng.random(num_envs + 1) < 0.8
        rows["reward"] = rows["reward"].astype(np.float32 if seed % 2 else float)
        rows["obs"] = rows["obs"] - t + [len(own) for own in model.lists]  # Masked ones wait.
        rows["next_obs"] = rows["obs"] + 1
        rows["goal"] = np.zeros(num_envs + 1, int)
        errors = rng.lognormal(size=num_envs + 1)
        writer.add({key: column[:-1] for key, column in rows.items()}, errors[:-1], mask=mask[:-1])
        if mask[-1]:
            buffer.add({key: column[-1] for key, column in rows.items()}, errors[-1])
        model.add(rows, mask)
        cut = rng.random(num_envs + 1) < 0.04
        writer.end_episode(cut[:-1])
        if cut[-1]:
            buffer.end_episode()
        model.cut(cut)
        if len(buffer) and t % 8 == 1:  # At most half of the slots stay pinned.
            buffer.pin(buffer.ids(), False)
            buffer.pin(rng.choice(buffer.ids(), rng.integers(buffer.capacity // 2)))
        if len(buffer) and rng.random() < 0.15:
            buffer.remove(rng.choice(buffer.ids(), 1))
        if len(buffer) and t % 4 == 3:
            check(buffer, model, rng)


@settings(max_examples=40)
@given(
    st.sampled_from([pt.Uniform(), pt.Proportional(), pt.Proportional(evict="lowest")]),
    st.builds(pt.Episodes, st.integers(1, 4), st.booleans(), st.integers(0, 2)),
    st.integers(4, 30),
    st.integers(1, 4),
    st.integers(0, 999),
)
def test_views_equal_those_cut_from_lists_of_steps(scheme, episodes, capacity, num_envs, seed):
    if scheme.evict == "lowest":
        episodes = pt.Episodes(across=episodes.across)
    play(pt.ReplayBuffer(capacity, scheme, seed=0, episodes=episodes), episodes, num_envs, seed)


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_every_scheme_with_a_recorder(scheme):
    episodes = pt.Episodes(1 if scheme.evict == "lowest" else 2)
    recorder = pt.Recorder(every=2)
    buffer = pt.ReplayBuffer(20, scheme, seed=0, episodes=episodes, recorder=recorder)
    play(buffer, episodes, 3, 0, lambda buffer: pickle.loads(pickle.dumps(buffer)))
    assert len(recorder.batches())


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_checkpoint_and_a_folder_keep_the_links(on_disk, tmp_path):
    def reopened(buffer):
        buffer.close() if on_disk else buffer.save(tmp_path / "buffer")
        return pt.ReplayBuffer.load(tmp_path / "buffer")

    episodes, storage = (
        pt.Episodes(3, across=True),
        pt.Disk(tmp_path / "buffer") if on_disk else None,
    )
    play(pt.ReplayBuffer(25, seed=0, episodes=episodes, storage=storage), episodes, 3, 1, reopened)


def test_items_on_a_device():
    pytest.importorskip("torch")
    episodes = pt.Episodes(2)
    play(pt.ReplayBuffer(20, seed=0, episodes=episodes, storage=pt.Device("cpu")), episodes, 2, 2)
