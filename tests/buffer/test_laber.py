import pickle
from collections import namedtuple

import numpy as np
import pytest
from scipy import stats

import pertools as pt

ERRORS = np.array([0.0, -1.0, 2.0, 0.5, -4.0, 0.0, 8.0, 0.25])
Pair = namedtuple("Pair", "tag extra")


def filled(scheme=None, seed=0):
    buffer = pt.ReplayBuffer(len(ERRORS), scheme or pt.Uniform(), seed=seed)
    buffer.extend({"tag": np.arange(len(ERRORS))})
    return buffer


def errors_of(data):
    return ERRORS[data["tag"]]


def test_probabilities_and_weights_are_conditional_on_the_large_batch():
    buffer, seen = filled(), []
    laber = pt.LaBER(buffer, lambda data: seen.append(data) or errors_of(data), multiple=3)
    batch = laber.sample(5)
    large, drawn = np.abs(errors_of(seen[0])), np.abs(errors_of(batch.data))
    assert len(large) == 15
    assert set(batch.data["tag"]) <= set(seen[0]["tag"])
    np.testing.assert_allclose(batch.probabilities, drawn / large.sum(), rtol=1e-12)
    np.testing.assert_allclose(batch.weights, large.mean() / drawn, rtol=1e-6)
    np.testing.assert_array_equal(buffer.get(batch.ids)["tag"], batch.data["tag"])
    assert [part.dtype for part in batch[1:]] == [np.int64, np.float32, np.float64]


def test_draws_follow_the_fresh_errors():
    # The large batch is the whole buffer, so the conditional law is the law.
    laber = pt.LaBER(filled(pt.Uniform(draw="without_replacement")), errors_of)
    tags = np.concatenate([laber.sample(2).data["tag"] for _ in range(5000)])
    counts, law = np.bincount(tags, minlength=8), np.abs(ERRORS) / np.abs(ERRORS).sum()
    assert not counts[law == 0].any()
    assert stats.chisquare(counts[law > 0], law[law > 0] * len(tags)).pvalue > 1e-3


def test_the_weighted_mean_is_that_of_uniform_replay():
    laber = pt.LaBER(filled(), errors_of, multiple=2)
    batches = [laber.sample(4) for _ in range(4000)]
    means = [np.mean(batch.weights * errors_of(batch.data)) for batch in batches]
    assert stats.ttest_1samp(means, ERRORS.mean()).pvalue > 1e-3


@pytest.mark.parametrize("size", [0.0, 5e-324, 1e290])
def test_equal_errors_of_any_size_give_uniform_draws(size):
    batch = pt.LaBER(filled(), lambda data: np.full(len(data["tag"]), size)).sample(64)
    np.testing.assert_allclose(batch.weights, 1)
    np.testing.assert_allclose(batch.probabilities, 1 / 256)
    assert len(set(batch.ids)) == 8


def test_nested_items_keep_their_structure():
    buffer = pt.ReplayBuffer(8, pt.Uniform(), seed=0)
    buffer.extend(Pair(np.arange(8), {"both": (np.arange(8) * 2, np.eye(8))}))
    data = pt.LaBER(buffer, lambda data: ERRORS[data.tag, None]).sample(6).data
    np.testing.assert_array_equal(data.extra["both"][0], data.tag * 2)
    np.testing.assert_array_equal(data.extra["both"][1], np.eye(8)[data.tag])


@pytest.mark.parametrize("seed", [None, 7])
def test_a_restored_buffer_continues_bit_for_bit(seed, tmp_path):
    laber = pt.LaBER(filled(), errors_of, seed=seed)
    laber.sample(9)
    laber.buffer.save(tmp_path / "buffer")
    loaded = pt.LaBER(pt.ReplayBuffer.load(tmp_path / "buffer"), errors_of, seed=seed)
    copied = pickle.loads(pickle.dumps(laber))
    for _ in range(5):
        expected = laber.sample(16)
        np.testing.assert_equal(loaded.sample(16), expected)
        np.testing.assert_equal(copied.sample(16), expected)


def test_the_seed_changes_the_second_draw():
    first, second = (pt.LaBER(filled(), errors_of, seed=seed).sample(32).ids for seed in (1, 2))
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ([1.0, 2.0, np.nan, 3.0], "position 2 holds NaN"),
        ([1.0, -np.inf, 1.0, 3.0], "position 1 holds -inf"),
        ([1.0], "expected length 4"),
        (0.5, "one scalar"),
    ],
)
def test_bad_errors_are_named(errors, message):
    with pytest.raises(ValueError, match=f"errors_of.*{message}"):
        pt.LaBER(filled(), lambda data: errors).sample(1)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match=r"build it with Uniform\(\)"):
        pt.LaBER(filled(pt.Proportional()), errors_of)
    with pytest.raises(ValueError, match="multiple must be at least 1"):
        pt.LaBER(filled(), errors_of, multiple=0)
    with pytest.raises(TypeError, match="errors_of must be a function"):
        pt.LaBER(filled(), ERRORS)
    laber = pt.LaBER(filled(), errors_of)
    with pytest.raises(ValueError, match="batch size must be a whole number"):
        laber.sample(0.5)
    laber.buffer.set_scheme(pt.RankBased())
    with pytest.raises(ValueError, match="follows RankBased"):
        laber.sample(1)
