"""Faded probabilities against the closed form, worked out with exact exponents."""

import copy
import math
from fractions import Fraction

import numpy as np
import pytest

import pertools as pt


def faded_law(masses, ages, half_life):
    exponents = [
        Fraction(math.log2(mass)) - int(age) / Fraction(half_life) if mass else None
        for mass, age in zip(masses, ages, strict=True)
    ]
    top = max(e for e in exponents if e is not None)
    law = np.array([0.0 if e is None else 2.0 ** float(max(e - top, -2000)) for e in exponents])
    return law / law.sum()


def assert_exact(sampler, half_life, age="age"):
    columns = sampler.columns()
    masses = columns["priority"] ** sampler.alpha * columns["drawable"]
    law = faded_law(masses, columns[age], half_life)
    np.testing.assert_allclose(columns["probability"], law, rtol=1e-11, atol=1e-212)
    draw, by_slot = sampler.sample(16), dict(zip(columns["slot"], law, strict=True))
    drawn = np.array([by_slot[slot] for slot in draw.slots])
    np.testing.assert_allclose(draw.probabilities, drawn, rtol=1e-11)
    np.testing.assert_allclose(draw.weights, (drawn.min() / drawn) ** sampler.beta, rtol=1e-6)


@pytest.mark.parametrize("half_life", [0.3, 7.0])
def test_it_is_exact_after_a_hundred_thousand_half_lives(half_life):
    rng = np.random.default_rng(0)
    sampler = pt.Sampler(400, pt.Proportional(alpha=1, eps=0, fade=pt.Fade(half_life)), seed=0)
    for count in rng.integers(1, 60_000, 30):
        sampler.extend(count, 10 ** rng.uniform(-100, 100, count))
        assert_exact(sampler, half_life)
    assert sampler.added > 1e5 * half_life


@pytest.mark.parametrize("way", ["remove", "hold", "zero"])
def test_items_that_had_faded_to_nothing_come_back_when_the_new_ones_go(way):
    sampler = pt.Sampler(9000, pt.Proportional(alpha=1, eps=0, fade=pt.Fade(1)), seed=0)
    ids = sampler.extend(9000, np.arange(9000) % 7 + 1.0).id
    assert sampler.columns(ids[:10])["probability"].sum() == 0
    {
        "remove": sampler.remove,
        "hold": lambda ids: sampler.set_drawable(ids, False),
        "zero": lambda ids: sampler.update(ids, np.zeros(len(ids))),
    }[way](ids[10:])
    assert_exact(sampler, 1)


def test_the_sample_clock_counts_draws_since_the_add_and_survives_a_copy():
    sampler = pt.Sampler(50, pt.Proportional(fade=pt.Fade(0.5, "sample")), seed=0)
    for step in range(1200):
        sampler.add(step % 5 + 1.0), sampler.add()
        sampler.sample(1)
    assert sampler.columns()["sample_age"].tolist() == np.repeat(np.arange(25, 0, -1), 2).tolist()
    twin = copy.deepcopy(sampler)
    np.testing.assert_equal(twin.sample(99), sampler.sample(99))
    assert_exact(twin, 0.5, "sample_age")


def test_a_look_changes_no_draw():
    looked, unseen = (pt.Sampler(64, pt.Proportional(fade=pt.Fade(0.7)), seed=0) for _ in range(2))
    for _ in range(5):
        for _ in range(9):
            looked.extend(200), unseen.extend(200)
            looked.columns()
        np.testing.assert_equal(looked.sample(50), unseen.sample(50))


def test_a_share_of_the_total_is_of_the_faded_total():
    scheme = pt.Proportional(alpha=1, eps=0, fade=pt.Fade(1), initial=pt.ShareOfTotal(4, 1e9))
    sampler = pt.Sampler(3, scheme)
    sampler.extend(5000, np.full(5000, 8.0))
    assert sampler.priorities(sampler.add().id) == pytest.approx((8 + 4 + 2) / 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.RankBased(fade=pt.Fade(9)), "RankBased draws by rank"),
        (lambda: pt.ERE(fade=pt.Fade(9)), "ERE's draws use no mass"),
        (lambda: pt.UniformMixing(share=1, fade=pt.Fade(9)), "use no mass"),
        (lambda: pt.Proportional(fade=100), r"Fade\(half_life\)"),
        (lambda: pt.Fade(0), "half_life"),
        (lambda: pt.Fade(9, "samples"), "did you mean 'sample'"),
    ],
)
def test_what_cannot_fade_says_so(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
