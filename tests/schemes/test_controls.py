"""`normalize="mean"` and `draw="reweighted"` against their closed forms."""

from dataclasses import replace

import numba
import numpy as np
import pytest
from scipy import stats

import pertools as pt

N = 40
ERRORS = np.random.default_rng(0).lognormal(0, 2, N)
SCHEMES = [
    *(kind(beta=0.7) for kind in (pt.Proportional, pt.RankBased, pt.DequePriority)),
    *(kind(beta=0.7) for kind in (pt.DictPriority, pt.LAP, pt.PSER, pt.CER, pt.ReLo)),
    pt.CuriousReplay(beta=0.7, decay=1),
    pt.UniformMixing(beta=0.7, share=0.3),
    pt.Proportional(beta=0.7, fade=pt.Fade(half_life=10)),
    pt.Uniform(),
    pt.ERE(),
]
every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: type(s).__name__)


def filled(scheme, errors=ERRORS, **options):
    buffer = pt.ReplayBuffer(64, scheme, seed=0, end_flags={}, **options)
    buffer.extend({"x": np.arange(len(errors))}, errors)
    return buffer


@every_scheme
@pytest.mark.parametrize("draw, n", [("stratified", 600), ("without_replacement", 9)])
def test_mean_weights_are_the_unscaled_ones_over_their_mean(scheme, draw, n):
    batch = filled(replace(scheme, normalize="mean", draw=draw)).sample(n)
    unscaled = (N * batch.probabilities) ** -scheme.beta
    assert batch.weights == pytest.approx(unscaled / unscaled.mean(), rel=1e-5)


@pytest.mark.parametrize("beta", [0, 1e-9, 1, 100])
def test_mean_weights_hold_at_extremes(beta):
    scheme = pt.UniformMixing(alpha=1, eps=0, share=0.5, beta=beta, normalize="mean")
    weights = filled(scheme, [0, 1e-200, 1, 1e200]).sample(64).weights
    assert weights.mean() == pytest.approx(1)


@every_scheme
@pytest.mark.parametrize("normalize", ["batch", "buffer", "mean"])
def test_reweighting_draws_uniformly_and_weights_by_the_schemes_probability(scheme, normalize):
    usual, n = filled(scheme), 4000
    drawn = usual.sample(n)
    chances = usual.snapshot().probability.to_numpy()
    assert chances[drawn.data["x"]] == pytest.approx(drawn.probabilities)
    buffer = filled(replace(scheme, draw="reweighted", normalize=normalize))
    batch = buffer.sample(n)
    expected = (N * chances[batch.data["x"]]) ** (1 - scheme.beta)
    assert batch.weights == pytest.approx(expected, rel=1e-5)
    assert set(batch.probabilities) == set(buffer.snapshot().probability) == {1 / N}
    assert stats.chisquare(np.bincount(batch.data["x"])).pvalue > 1e-3


@pytest.mark.parametrize("beta", [0, 1, 2])
def test_an_item_that_would_never_be_drawn_weighs_nothing(beta):
    buffer = filled(pt.Proportional(alpha=1, eps=0, beta=beta, draw="reweighted"), [0, 1, 3, 9])
    buffer.sampler.set_drawable([3], False)
    batch = buffer.sample(99)
    expected = np.array([0, 0.75 ** (1 - beta), 2.25 ** (1 - beta)])
    assert batch.weights == pytest.approx(expected[batch.data["x"]])


def test_a_mix_takes_the_mean_over_all_of_its_parts():
    scheme = pt.Proportional(beta=0.5, normalize="mean")
    parts = {"a": filled(scheme), "b": filled(scheme, ERRORS[:7]), "c": filled(pt.Uniform())}
    mix = pt.Mix(parts, seed=0)
    batch = mix.sample(90)
    sizes = np.array([len(parts[name]) for name in mix.parts(batch.ids)])
    unscaled = (sizes * 3 * batch.probabilities) ** -0.5
    assert batch.weights == pytest.approx(unscaled / unscaled.mean(), rel=1e-5)


def test_a_mix_leaves_a_reweighted_part_unscaled():
    part = filled(pt.Proportional(alpha=1, eps=0, beta=0, draw="reweighted"), [1, 3])
    batch = pt.Mix({"a": part, "b": filled(pt.Uniform(), [1])}, seed=0).sample(40)
    assert set(zip(batch.weights, batch.probabilities, strict=True)) == {
        (0.5, 0.25), (1.5, 0.25), (1, 0.5),
    }  # fmt: skip
    with pytest.raises(ValueError, match="one normalize"):
        pt.Mix({"a": part, "b": filled(pt.Proportional())})


def test_the_recorder_expects_uniform_draws_and_sees_the_schemes_bias():
    def recorded(**keywords):
        recorder = pt.Recorder(true_errors=lambda data: ERRORS[data["x"]])
        buffer = filled(pt.Proportional(**keywords), recorder=recorder)
        buffer.sample(80)
        return recorder.items(), recorder.bias().set_index("beta")

    items, bias = recorded(draw="reweighted")
    assert items["expected"].tolist() == pytest.approx([2] * N)
    assert bias["bias"].to_numpy() == pytest.approx(recorded(normalize="none")[1]["bias"], abs=1e-9)
    mass = (ERRORS + pt.Proportional().eps) ** 0.6
    terms = mass / mass.mean() * ERRORS  # what a uniform draw gives at β = 0
    assert bias.loc[0, "variance_ratio"] == pytest.approx(terms.var() / ERRORS.var())
    assert recorded(normalize="mean")[1]["scale"].to_numpy() == pytest.approx(1, abs=0.02)


def test_compiled_code_gets_the_same_weights():
    scheme = pt.Proportional(draw="reweighted")
    compiled = numba.njit(lambda sampler: sampler.sample(8).weights)(filled(scheme).sampler)
    assert compiled.tolist() == filled(scheme).sample(8).weights.tolist()
