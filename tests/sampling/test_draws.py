"""Do the draws follow the sampling distribution? Every test is seeded."""

import itertools

import numpy as np
import pytest
from scipy.stats import chisquare

import pertools as pt

ERRORS = np.random.default_rng(0).lognormal(sigma=1.5, size=70)
KINDS = [pt.Proportional, pt.RankBased, pt.DequePriority, pt.DictPriority]


def filled(scheme, errors, capacity=None, seed=0):
    sampler = pt.Sampler(capacity or len(errors), scheme, seed=seed)
    sampler.extend(len(errors), errors)
    return sampler


def law(kind, alpha):
    base = 1 / (np.argsort(np.argsort(-ERRORS)) + 1) if kind is pt.RankBased else ERRORS
    return base**alpha / (base**alpha).sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("draw", "n"), [("iid", 1000), ("stratified", 300)])
def test_draws_fit_the_law_and_not_a_slightly_wrong_alpha(kind, draw, n):
    # Stratified counts vary less than multinomial ones, so for them the test errs toward passing.
    alpha, counts = kind().alpha, np.zeros(70)
    for seed in range(10):
        sampler = filled(kind(draw=draw, eps=0), ERRORS, 100, seed)
        counts += np.bincount(np.concatenate([sampler.sample(n).slots for _ in range(60_000 // n)]))
    assert chisquare(counts, law(kind, alpha) * counts.sum()).pvalue > 1e-3
    assert chisquare(counts, law(kind, alpha + 0.02) * counts.sum()).pvalue < 1e-6


@pytest.mark.parametrize("scheme", [pt.Uniform(), pt.Proportional(eps=0, draw="iid")], ids=str)
def test_uniform_draws_step_over_removed_and_held_items(scheme):
    sampler = filled(scheme, np.zeros(700), 1000)
    ids = sampler.ids()
    sampler.remove(ids[::3])
    sampler.set_drawable(ids[100:400], False)
    live = np.setdiff1d(np.arange(700), [*range(0, 700, 3), *range(100, 400)])
    counts = np.bincount(sampler.sample(100_000).slots, minlength=700)
    assert np.flatnonzero(counts).tolist() == live.tolist()
    assert chisquare(counts[live]).pvalue > 1e-3


def test_a_stratified_batch_has_one_draw_from_each_slice():
    sampler, edges = filled(pt.Proportional(eps=0), ERRORS), law(pt.Proportional, 0.6).cumsum()
    for n in (1, 3, 64, 65, 700):
        slots = np.sort(sampler.sample(n).slots)
        assert (edges[slots] >= np.arange(n) / n).all()
        assert (np.append(0, edges)[slots] <= np.arange(1, n + 1) / n).all()


def test_independent_draws_are_independent_in_pairs():
    sampler = filled(pt.Proportional(alpha=1, eps=0, draw="iid"), [1, 2, 3, 4])
    pairs, p = sampler.sample(200_000).slots.reshape(-1, 2), np.arange(1, 5) / 10
    assert chisquare(np.bincount(pairs @ [4, 1]), np.outer(p, p).ravel() * 1e5).pvalue > 1e-3


@pytest.mark.parametrize(
    ("kind", "settings", "mass"),
    [
        (pt.Proportional, {"alpha": 1}, [1, 2, 3, 4]),
        (pt.RankBased, {"alpha": 1}, [1 / 4, 1 / 3, 1 / 2, 1]),
        (pt.Uniform, {}, [1, 1, 1, 1]),
        (pt.Proportional, {"alpha": 3}, [1, 8, 27, 64]),
        (pt.UniformMixing, {"alpha": 3, "share": 0.2}, 0.8 * np.array([1, 8, 27, 64]) / 100 + 0.05),
    ],
)
def test_without_replacement_draws_one_after_another(kind, settings, mass):
    sampler = filled(kind(draw="without_replacement", eps=0, **settings), [1, 2, 3, 4])
    p, orders = np.divide(mass, sum(mass)), list(itertools.permutations(range(4), 3))
    chance = [p[a] * p[b] / (1 - p[a]) * p[c] / (1 - p[a] - p[b]) for a, b, c in orders]
    of_set = [0.0] * 4  # by the item that is left out
    for order, own in zip(orders, chance, strict=True):
        of_set[6 - sum(order)] += own
    shuffled = [of_set[6 - sum(order)] / 6 for order in orders]
    seen = [orders.index(tuple(sampler.sample(3).slots)) for _ in range(20_000)]
    assert chisquare(np.bincount(seen), np.multiply(shuffled, 20_000)).pvalue > 1e-3


def test_without_replacement_reaches_the_smallest_beside_the_largest():
    errors = 10.0 ** np.arange(-150, 150)
    sampler = filled(pt.Proportional(alpha=1, eps=0, draw="without_replacement"), errors)
    assert sorted(sampler.sample(300).slots) == list(range(300))


def test_small_items_are_drawn_at_their_rate_everywhere_in_a_million():
    size = 2**20
    priorities = np.where(np.arange(size) % 2, 0.02, 1.0)
    sampler = filled(pt.Proportional(alpha=1, eps=0, draw="iid"), priorities)
    for _ in range(16):
        sampler.sample(2**19)
    unseen = (sampler.columns()["replays"][1::2] == 0).reshape(4, -1).mean(axis=1)
    np.testing.assert_allclose(unseen, np.exp(-(2**23) * 0.02 / priorities.sum()), atol=0.005)


def test_one_item_is_returned_and_two_both_appear():
    assert filled(pt.Proportional(), [1e-3], 5).sample(9).slots.tolist() == [0] * 9
    assert set(filled(pt.Proportional(), [1e-3, 2e-3], 5).sample(9).slots) == {0, 1}


def test_weights_of_errors_24_orders_apart_equal_the_closed_form():
    errors = 10.0 ** np.arange(-12, 13)
    scheme = pt.UniformMixing(alpha=1, beta=1, eps=0, normalize="none", share=0.5)
    draw = filled(scheme, errors).sample(100)
    assert len(set(draw.slots)) == 25
    chance = 0.5 * errors / errors.sum() + 0.5 / 25
    np.testing.assert_allclose(draw.weights, 1 / (25 * chance[draw.slots]), rtol=1e-6)


def test_a_seed_gives_the_same_draws_and_leaves_numpy_alone():
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, same, other = (filled(pt.DequePriority(), ERRORS, seed=s).sample(50) for s in (1, 1, 2))
    assert first.ids.tolist() == same.ids.tolist() != other.ids.tolist()
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002


def test_a_kept_batch_is_unchanged_by_later_calls():
    buffer = pt.ReplayBuffer(70, seed=0)
    buffer.extend({"x": ERRORS}, ERRORS)
    kept = buffer.sample(32)
    arrays = [kept.data["x"], kept.ids, kept.weights, kept.probabilities]
    copies = [array.copy() for array in arrays]
    for _ in range(5):
        buffer.update(buffer.sample(32).ids, ERRORS[:32])
        buffer.extend({"x": -ERRORS})
    assert all((array == copy).all() for array, copy in zip(arrays, copies, strict=True))
    assert [array.dtype for array in arrays[1:]] == [np.int64, np.float32, np.float64]
