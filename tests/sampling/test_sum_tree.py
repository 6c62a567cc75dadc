import math
import pickle

import numpy as np
import pytest

import pertools as pt
from experiments.audits.soak import soak

CAPACITIES = [1, 2, 7, 8, 9, 63, 64, 65, 513, 5000]


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_it_equals_a_running_sum(capacity):
    rng, tree, values = np.random.default_rng(capacity), pt.SumTree(capacity), np.zeros(capacity)
    for _ in range(30):
        indices = rng.integers(capacity, size=rng.integers(1, 600))
        new = rng.integers(0, 50, len(indices)) * rng.integers(2, size=len(indices))
        tree.set(indices, new)
        for index, value in zip(indices, new, strict=True):
            values[index] = value
        assert tree.get(np.arange(capacity)).tolist() == values.tolist()
        assert (tree.total, tree.max) == (values.sum(), values.max())
        assert tree.min == values[values > 0].min(initial=np.inf)
        if values.any():
            sums = rng.integers(2 * values.sum(), size=300) / 2  # Half lie on a boundary.
            assert (tree.find(sums) == np.searchsorted(values.cumsum(), sums, "right")).all()
            assert tree.find(sums[0]) == np.searchsorted(values.cumsum(), sums[0], "right")
            assert tree.find(tree.total) == np.flatnonzero(values)[-1]


def test_a_leaf_of_value_zero_is_never_found():
    tree = pt.SumTree(4)
    tree.set(range(4), [0, 0.1, 0.1, 0.1])
    assert tree.find([0.0]).tolist() == [1]
    rng = np.random.default_rng(0)
    for capacity in rng.integers(2, 300, 2000):
        values = 10 ** rng.uniform(-20, 20, capacity) * (rng.random(capacity) < 0.4)
        values[rng.integers(capacity)] = rng.random()
        tree = pt.SumTree(capacity)
        tree.set(np.arange(capacity), values)
        edges = np.append(values.cumsum(), tree.total)
        sums = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
        sums = sums.clip(0, tree.total)
        found = tree.find(sums)
        assert (values[found] > 0).all()
        assert [tree.find(one) for one in sums[::40]] == found[::40].tolist()


def test_32_values_rewritten_a_million_times_keep_their_total():
    rng, tree = np.random.default_rng(0), pt.SumTree(32)
    for _ in range(1000):
        tree.set(rng.integers(32, size=1000), 10 ** rng.uniform(-12, 12, 1000))
    tree.set(np.arange(32), values := rng.random(32) * 1e-12)
    assert tree.total == pytest.approx(math.fsum(values), rel=1e-15, abs=0)


def test_a_short_soak_drifts_a_running_total_and_not_ours():
    from_fresh, of_total, of_probability, by_differences = soak(400_000, 10_000).values()
    assert from_fresh == 0
    assert max(of_total, of_probability) < 1e-15 < 1 < by_differences


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tree: tree.set([0, 5], [1, 1]), "index 5 is outside"),
        (lambda tree: tree.set([-1], [1]), "index -1 is outside"),
        (lambda tree: tree.set([1.5], [1]), "integers"),
        (lambda tree: tree.set([0, 1], [1, np.nan]), "position 1 holds NaN"),
        (lambda tree: tree.set([0, 1], [1, -2]), "position 1 holds -2"),
        (lambda tree: tree.set([0], [1e308]), "position 0"),
        (lambda tree: tree.set([0, 1], [1]), "one number for each index"),
        (lambda tree: tree.get([7]), "outside"),
        (lambda tree: tree.find([3.1]), "at most the total"),
        (lambda tree: tree.find([np.nan]), "NaN"),
        (lambda tree: pt.SumTree(2).find([0]), "empty"),
        (lambda tree: pt.SumTree(0), "capacity"),
        (lambda tree: pt.SumTree(10**12), "at most"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    tree = pt.SumTree(5)
    tree.set([2], [3])
    with pytest.raises((ValueError, TypeError), match=message):
        call(tree)
    assert (tree.get(range(5)).tolist(), tree.total) == ([0, 0, 3, 0, 0], 3)


def test_a_pickled_tree_is_a_tree_of_its_own():
    tree = pt.SumTree(20)
    tree.set([3, 19], [1, 2])
    copy = pickle.loads(pickle.dumps(tree))
    copy.set(0, 4)
    assert (tree.total, copy.total, copy.min, copy.capacity) == (3, 7, 1, 20)
