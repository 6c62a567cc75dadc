"""Each family of hand-written buffers, in a few lines, beside the setting that replaces it."""

from collections import deque

import numpy as np
import pytest
from scipy import stats

import pertools as pt


def assert_draws_follow(buffer, keys, expected):
    """`expected` are the chances of the items that carry these keys."""
    drawn = np.concatenate([buffer.sample(500).data["key"] for _ in range(40)])
    counts = np.array([np.count_nonzero(drawn == key) for key in keys])
    assert counts.sum() == len(drawn)
    assert stats.chisquare(counts, expected * len(drawn)).pvalue > 1e-4


@pytest.mark.parametrize(
    ("eps", "alpha", "draw", "clip", "normalize"),
    [
        (0.01, 0.6, "stratified", None, "batch"),
        (1e-4, 0.5, "iid", None, "buffer"),
        (0.0, 0.6, "iid", None, "batch"),
        (0.01, 0.6, "stratified", 1.0, "buffer"),  # the clipped family
    ],
)
def test_sum_tree_families(eps, alpha, draw, clip, normalize):
    capacity, step, generator = 20, 0.01, np.random.default_rng(0)
    beta = pt.Linear(0.4, 1.0, steps=round(0.6 / step))
    scheme = pt.Proportional(
        eps=eps, alpha=alpha, draw=draw, clip=clip, normalize=normalize, beta=beta
    )
    buffer = pt.ReplayBuffer(capacity, scheme, seed=0)
    priorities, largest, naive_beta = {}, 1.0, 0.4
    for key in range(100):
        priorities.pop(key - capacity, None)
        priorities[key] = largest
        buffer.add({"key": key})
        masses = {k: p**alpha for k, p in priorities.items()}
        chance = {k: mass / sum(masses.values()) for k, mass in masses.items()}
        batch = buffer.sample(6)
        chances = np.array([chance[k] for k in batch.data["key"]])
        least = min(chance.values()) if normalize == "buffer" else chances.min()
        np.testing.assert_allclose(batch.probabilities, chances, rtol=1e-12)
        np.testing.assert_allclose(batch.weights, (chances / least) ** -naive_beta, rtol=1e-6)
        naive_beta = min(1.0, naive_beta + step)
        errors = generator.normal(size=6)
        buffer.update(batch.ids, errors)
        written = [min(abs(error) + eps, clip or np.inf) for error in errors]
        priorities.update(zip(batch.data["key"].tolist(), written, strict=True))
        largest = max(largest, *written)
    masses = np.array(list(priorities.values())) ** alpha
    assert_draws_follow(buffer, priorities, masses / masses.sum())


def test_deque_family():
    generator = np.random.default_rng(1)
    buffer = pt.ReplayBuffer(15, pt.DequePriority(), seed=0)
    keys, priorities = deque(maxlen=15), deque(maxlen=15)
    for key in range(80):
        priorities.append(max(priorities, default=1.0))
        keys.append(key)
        buffer.add({"key": key})
        assert [buffer.at(position)["key"] for position in range(len(keys))] == list(keys)
        chances = np.array(priorities) ** 0.6 / (np.array(priorities) ** 0.6).sum()
        beta = 0.9 if key % 2 else None
        batch = buffer.sample(5, beta=beta)
        positions = [keys.index(k) for k in batch.data["key"]]
        weights = (len(keys) * chances[positions]) ** -(beta or 0.4)
        assert batch.weights.dtype == np.float32
        np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-6)
        errors = generator.normal(size=(5, 3))  # one for each of three environments
        buffer.update(batch.ids, errors, reduce="mean")
        for position, row in zip(positions, errors, strict=True):
            priorities[position] = np.abs(row).mean()
        np.testing.assert_allclose(buffer.priorities[buffer.ids()], priorities, rtol=1e-12)
    masses = np.array(priorities) ** 0.6
    assert_draws_follow(buffer, keys, masses / masses.sum())


def test_deque_family_with_runs_of_steps():
    scheme = pt.DequePriority(beta=pt.Linear(0.4, 1.0, steps=100_000))
    buffer = pt.ReplayBuffer(10, scheme, seed=0)
    writer = pt.StepWriter(buffer, sequences=pt.Sequences(3, overlap=2))
    for step in range(40):
        writer.add({"step": step, "done": step % 8 == 7})
    runs = buffer.sample(200).data
    for steps, mask in zip(runs["step"], runs["mask"], strict=True):
        real = steps[mask.astype(bool)]
        assert (np.diff(real) == 1).all()
        assert real[0] // 8 == real[-1] // 8
    assert buffer.sampler.beta == pytest.approx(0.4 + 0.6 / 100_000)


@pytest.mark.parametrize("on_disk", [False, True])
def test_dict_family(on_disk, tmp_path):
    capacity, generator = 12, np.random.default_rng(2)
    storage = [pt.Objects(), pt.Disk(tmp_path)] if on_disk else pt.Objects()
    buffer = pt.ReplayBuffer(capacity, pt.DictPriority(), seed=0, min_size=6, storage=storage)
    items, priorities, ids = [], [], []  # by slot
    for call in range(30):
        new = [{"key": (call, i), "moves": list(range(i))} for i in range(3)]
        new_ids = buffer.extend(new).tolist()
        if len(items) < capacity:
            items, priorities, ids = items + new, priorities + [100.0] * 3, ids + new_ids
        else:
            lowest, largest = np.argsort(priorities, kind="stable")[:3], max(priorities)
            for slot, item, new_id in zip(lowest, new, new_ids, strict=True):
                items[slot], priorities[slot], ids[slot] = item, largest, new_id
        assert buffer.priorities == dict(zip(ids, priorities, strict=True))
        if len(items) < 6:
            with pytest.raises(ValueError, match="min_size"):
                buffer.choose(4)
            continue
        chosen = buffer.choose(4)
        slots = [ids.index(i) for i in chosen.ids]
        masses = np.array(priorities) ** 0.3
        np.testing.assert_allclose(chosen.probabilities, masses[slots] / masses.sum(), rtol=1e-12)
        assert (chosen.weights == 1).all()
        assert list(buffer.get(chosen.ids)) == [items[slot] for slot in slots]
        for slot in slots:  # Small whole numbers, so that many are equal.
            priorities[slot] = buffer.priorities[ids[slot]] = float(generator.integers(1, 4))


def test_uniform_family_with_an_environment_axis():
    buffer, ring = pt.ReplayBuffer(10, pt.Uniform(), seed=0), deque(maxlen=10)
    steps = np.random.default_rng(3).normal(size=(25, 4, 2))  # time, environment, feature
    for key in range(7):
        buffer.add({"key": key, "obs": steps[key]})
    buffer.extend({"key": np.arange(7, 25), "obs": steps[7:]})
    ring.extend(range(25))
    batch = buffer.sample(50)
    assert np.array_equal(batch.data["obs"], steps[batch.data["key"]])
    buffer.update(batch.ids, np.arange(50.0))
    assert (buffer.sample(50).weights == 1).all()
    assert_draws_follow(buffer, ring, np.full(10, 0.1))


def test_uniform_family_without_replacement_and_as_a_switch():
    buffer = pt.ReplayBuffer(10, seed=0)
    buffer.extend({"key": np.arange(10)}, np.arange(10.0) ** 4)
    buffer.set_scheme(pt.Uniform(draw="without_replacement"))
    batches = [buffer.sample(4).data["key"] for _ in range(1000)]
    assert all(len(set(keys)) == 4 for keys in batches)
    assert stats.chisquare(np.bincount(np.concatenate(batches))).pvalue > 1e-4


@pytest.mark.parametrize(
    ("initial", "error", "expected"),
    [
        ("max_seen", -3.0, 3.0),
        ("max_seen", None, 50.0),
        ("max_stored", None, 9.0),
        (pt.ShareOfTotal(batch_size=2, cap=100.0), None, ((2 + 3) / 2) ** 2),
        (pt.ShareOfTotal(batch_size=2, cap=5.0), None, 5.0),
    ],
)
def test_a_new_items_priority(initial, error, expected):
    buffer = pt.ReplayBuffer(5, pt.Proportional(alpha=0.5, eps=0, initial=initial))
    ids = buffer.extend({"key": [0, 1]}, [50.0, 9.0])
    buffer.update(ids[:1], [4.0])
    assert buffer.priorities[buffer.add({"key": 2}, error)] == pytest.approx(expected)


def test_weights_of_plain_inverse_probability_or_none():
    buffer = pt.ReplayBuffer(4, pt.Proportional(beta=1, normalize="none"), seed=0)
    buffer.extend({"key": np.arange(4)}, [1, 2, 3, 4])
    batch = buffer.sample(20)
    np.testing.assert_allclose(batch.weights * len(buffer), 1 / batch.probabilities, rtol=1e-6)
    assert (buffer.sample(20, beta=0).weights == 1).all()


def test_removing_clearing_and_asking_whether_full():
    buffer = pt.ReplayBuffer(3, seed=0)
    ids = buffer.extend({"key": np.arange(3), "goal": np.eye(3)})
    assert buffer.full
    buffer.remove(ids[1])
    assert not buffer.full
    assert set(buffer.sample(50).data["key"]) == {0, 2}
    assert np.array_equal(buffer.at(slice(None))["goal"], np.eye(3)[[0, 2]])
    buffer.clear()
    assert len(buffer) == 0
    assert buffer.add({"key": 5, "goal": np.ones(3)}) not in ids


def test_addressing_by_position():
    buffer = pt.ReplayBuffer(5)
    buffer.extend({"key": np.arange(8), "obs": {"x": np.arange(16).reshape(8, 2)}})
    assert buffer.at(-1)["obs"]["x"].tolist() == [14, 15]
    assert buffer.at([0, -2])["key"].tolist() == [3, 6]
    assert buffer.at(slice(-3, None))["key"].tolist() == [5, 6, 7]
    with pytest.raises(ValueError, match="position 5 is outside 5 items"):
        buffer.at(5)
    with pytest.raises(TypeError, match="integers"):
        buffer.at(1.5)
