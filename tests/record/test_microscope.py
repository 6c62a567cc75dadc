import itertools

import numpy as np
import pytest
from scipy import stats

import pertools as pt
from pertools.record.microscope import weighted_estimate

SCHEMES = [
    pt.Proportional(alpha=0.8, clip=2),
    pt.RankBased(),
    pt.DequePriority(),
    pt.Uniform(),
    pt.LAP(),
    pt.ReLo(),
    pt.CuriousReplay(),
    pt.UniformMixing(share=0.3),
    pt.CER(alpha=0.5),
    pt.ERE(min_window=20),
    pt.Proportional(alpha=pt.Linear(0.2, 1, steps=100)),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: type(scheme).__name__)
def test_staleness_is_the_distance_to_a_real_refresh(loop, scheme):
    run = loop(scheme, true_errors=loop.truth)
    run.run(70)
    row, errors = run.recorder.staleness().iloc[-1], run.recorder.errors()
    ids, stale = run.buffer.ids(), run.buffer.snapshot()
    truth = loop.truth(run.buffer.get(ids))
    run.buffer.update(ids, truth)
    fresh = run.buffer.snapshot()
    assert row.rank_correlation == pytest.approx(stats.spearmanr(stale.priority, abs(truth))[0])
    assert row.total_variation == pytest.approx(
        abs(stale.probability - fresh.probability).sum() / 2
    )
    np.testing.assert_array_equal(errors.true_error, truth)
    np.testing.assert_allclose(errors.fresh_priority, fresh.priority)
    np.testing.assert_allclose(errors.fresh_probability, fresh.probability)
    after = run.recorder.staleness().iloc[-1]
    assert (after.total_variation, after.since_update_max) == pytest.approx((0, 0), abs=1e-12)


def test_steps_since_update(loop):
    run = loop(filled=4, true_errors=loop.truth)
    for item in run.buffer.ids()[:3]:
        run.buffer.sample(1)
        run.buffer.update([item], [1.0])
    assert run.recorder.errors().since_update.tolist() == [2, 1, 0, 3]
    row = run.recorder.staleness().iloc[-1]
    assert (row.since_update_mean, row.never_updated) == (1.5, 0.25)


@pytest.mark.parametrize("normalize", ["batch", "buffer", "none"])
@pytest.mark.parametrize("size", [1, 3])
def test_moments_equal_a_sum_over_every_possible_batch(normalize, size):
    p, values = np.array([0.1, 0.5, 0.0, 0.1, 0.3]), np.array([1.0, 7.0, 2.0, 0.5, 3.0])
    batches = np.array(list(itertools.product([0, 1, 3, 4], repeat=size)))
    chance = p[batches].prod(axis=1)
    found = weighted_estimate(p, values, np.array([0, 0.4, 1]), size, normalize)
    for place, beta in enumerate([0, 0.4, 1]):
        raw = (5 * p[batches]) ** -beta
        divisor = {"batch": raw.max(axis=1)[:, None], "buffer": 0.5**-beta, "none": 1}[normalize]
        unit = (raw * values[batches]).mean(axis=1) / (chance @ raw.mean(axis=1))
        expected = {
            "scale": chance @ (raw / divisor).mean(axis=1),
            "total_bias": chance @ (raw / divisor * values[batches]).mean(axis=1) / 2.7 - 1,
            "bias": chance @ unit / 2.7 - 1,
            "variance_ratio": chance @ (unit - chance @ unit) ** 2 / (values.var() / size),
        }
        assert {name: found[name][place] for name in expected} == pytest.approx(expected)


def test_beta_one_is_unbiased_and_the_scale_is_the_mean_weight_drawn(loop):
    run = loop(pt.Proportional(draw="iid"), true_errors=loop.truth)
    run.buffer.update(run.buffer.ids(), loop.truth(run.buffer.get(run.buffer.ids())))
    for _ in range(3000):
        run.buffer.sample(16)
    bias = run.recorder.bias().query("step == 3000").set_index("beta")
    assert bias.bias[0] > bias.bias[0.4] > 0.1
    assert (bias.bias[1], bias.scale_none[1]) == pytest.approx((0, 1), abs=1e-12)
    assert bias.scale[0.4] == pytest.approx(run.recorder.batches().weight_mean.mean(), rel=0.02)


def test_a_large_buffer_is_asked_in_chunks_about_a_sample(loop):
    sizes = []

    def truth(data):
        sizes.append(len(data["tag"]))
        return loop.truth(data)[:, None].tolist()

    run = loop(capacity=9000, filled=9000, true_errors=truth, microscope_items=1500)
    errors = run.recorder.errors()
    assert sizes == [1024, 476]
    assert errors.id.is_unique
    assert stats.kstest(errors.id / 9000, "uniform").statistic < 0.01


@pytest.mark.parametrize(
    ("result", "message"), [(0.5, "one error for each"), (None, "array of numbers")]
)
def test_a_wrong_result_names_the_function(loop, result, message):
    with pytest.raises((TypeError, ValueError), match=f"true_errors.*{message}"):
        loop(true_errors=lambda data: result).run(1)


def test_a_diverged_network_costs_only_the_microscope(loop):
    run = loop(true_errors=lambda data: np.full(len(data["tag"]), np.nan))
    with pytest.warns(RuntimeWarning, match="NaN"):
        run.run(10)
        tables = run.recorder.tables()
    assert tables["staleness"].empty
    assert len(tables["distribution"]) == 3


def test_true_errors_may_be_a_tensor_with_a_gradient(loop):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    run = loop(true_errors=lambda data: torch.ones(len(data["tag"]), requires_grad=True) * 2)
    assert (run.recorder.errors().true_error == 2).all()
