"""The lowest and highest priority over many blocks of slots, against a plain array."""

import numpy as np
import pytest

import pertools as pt


@pytest.mark.parametrize("capacity", [64, 130, 5000])
@pytest.mark.parametrize("levels", [3, 10**9], ids=["ties", "distinct"])
def test_the_lowest_leaves_and_a_new_item_gets_the_highest(capacity, levels):
    rng, sampler = np.random.default_rng(0), pt.Sampler(capacity, pt.DictPriority())
    priorities, pinned = rng.integers(levels, size=capacity) * 1.0, np.zeros(capacity, bool)
    ids = sampler.extend(capacity, priorities).id
    for step in range(300):
        order = np.argsort(priorities)
        # A change of an extreme is what leaves a bound too wide.
        some = np.unique([*order[:3], *order[-3:], *rng.integers(capacity, size=10)])
        some = order if step % 100 == 50 else some
        priorities[some] = rng.integers(levels, size=len(some))
        sampler.update(ids[some], priorities[some])
        pinned[order[:2]] = is_pinned = bool(rng.random() < 0.3)
        sampler.pin(ids[order[:2]], is_pinned)

        count = 1 if step % 2 else 7
        victims = np.argsort(np.where(pinned, np.inf, priorities), kind="stable")[:count]
        new = sampler.add() if count == 1 else sampler.extend(count)
        assert np.ravel(new.slot).tolist() == victims.tolist()
        ids[victims], priorities[victims] = new.id, priorities.max()
        assert np.array_equal(sampler.priorities(ids), priorities)
