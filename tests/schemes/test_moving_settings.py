"""Schedules for α, and new items at a share of the total."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import pertools as pt

ERRORS = np.array([0.5, -4.0, 1.0, 9.0, 2.0])
RANKS = np.array([5.0, 2.0, 4.0, 1.0, 3.0])


@dataclass(frozen=True)
class Shifted(pt.Scheme):
    depends_on = ("priority",)

    def mass(self, items):
        return (1 + items.priority) ** self.alpha


@dataclass(frozen=True)
class Halving(pt.Schedule):
    every: int

    def __call__(self, step):
        return 0.5 ** (step // self.every)


def filled(scheme):
    sampler = pt.Sampler(5, scheme, seed=0)
    sampler.extend(5, ERRORS)
    return sampler


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        (pt.Proportional, np.abs(ERRORS)),
        (pt.RankBased, 1 / RANKS),
        (pt.LAP, np.maximum(np.abs(ERRORS), 1)),
        (Shifted, 1 + np.abs(ERRORS)),
    ],
)
@pytest.mark.parametrize(
    ("schedule", "alphas"),
    [
        (pt.Linear(1, 0, steps=6, jumps=2), [1, 1, 1, 0.5, 0.5, 0.5, 0, 0]),
        (pt.Linear(0, 1, steps=40), [*np.repeat(np.arange(20) / 20, 2), 1, 1]),
        (Halving(2), [1, 1, 0.5, 0.5, 0.25]),
    ],
)
def test_every_mass_follows_alpha_in_its_stated_jumps(kind, base, schedule, alphas):
    sampler = filled(kind(alpha=schedule, eps=0, beta=1, normalize="none"))
    for alpha in alphas:
        assert sampler.alpha == pytest.approx(alpha)
        draw, law = sampler.sample(7), base**alpha / (base**alpha).sum()
        np.testing.assert_allclose(draw.probabilities, law[draw.slots], rtol=1e-12)
        np.testing.assert_allclose(draw.weights, 1 / (5 * law[draw.slots]), rtol=1e-6)


def test_a_moving_alpha_survives_a_checkpoint():
    sampler = filled(pt.Proportional(alpha=pt.Linear(1, 0, steps=8, jumps=4)))
    for _ in range(3):
        sampler.sample(2)
    restored = pickle.loads(pickle.dumps(sampler))
    for _ in range(7):
        np.testing.assert_equal(restored.sample(4), sampler.sample(4))
    assert restored.alpha == 0


@pytest.mark.parametrize("alpha", [0.5, 1.0])
@pytest.mark.parametrize("together", [False, True])
def test_a_new_item_gets_its_share_of_the_total(alpha, together):
    sampler = pt.Sampler(9, pt.Proportional(alpha=alpha, eps=0, initial=pt.ShareOfTotal(4, 1e6)))
    sampler.extend(5, ERRORS)
    ids = sampler.extend(3).id if together else [sampler.add().id for _ in range(3)]
    total = (np.abs(ERRORS) ** alpha).sum()
    np.testing.assert_allclose(sampler.priorities(ids) ** alpha, total / 4 * 1.25 ** np.arange(3))


def test_a_long_warm_up_stops_at_the_cap():
    sampler = pt.Sampler(50_000, pt.Proportional(initial=pt.ShareOfTotal(2, cap=1e3)), seed=0)
    sampler.extend(50_000)
    assert sampler.columns()["priority"].max() == 1e3
    assert np.isfinite(sampler.sample(32).weights).all()


@pytest.mark.parametrize(
    ("kind", "alpha"),
    [(pt.RankBased, 0.7), (Shifted, 1), (pt.Proportional, 0), (pt.LAP, pt.Linear(1, 0, 9))],
)
def test_a_share_of_the_total_needs_a_power_of_the_priority(kind, alpha):
    with pytest.raises(ValueError, match="power of the priority with alpha above 0"):
        kind(alpha=alpha, initial=pt.ShareOfTotal(32, 1e3))
