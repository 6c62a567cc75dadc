import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

import pertools as pt
from pertools.record.microscope import weighted_estimate
from pertools.record.snapshots import EXACT_ITEMS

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
    pt.Proportional(fade=pt.Fade(30)),
    pt.Uniform(fade=pt.Fade(0.1)),
    pt.UniformMixing(share=0.3, fade=pt.Fade(9, clock="sample")),
    pt.CuriousReplay(fade=pt.Fade(50)),
    pt.RankBased(revisit=0.3),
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


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals = {"std": 1.0, "bonus": 0.0}  # noqa: RUF012
    depends_on = ("priority", "std")

    def priority(self, items):
        return np.abs(items.error) + items.bonus

    def mass(self, items):
        return (items.priority / items.std) ** self.alpha


@pytest.mark.parametrize("scheme", [Doubt(fade=pt.Fade(40)), pt.RankBased(), pt.CER(alpha=0.5)])
def test_the_tables_are_right_with_signals_pins_and_a_horizon(scheme):
    rng, expected = np.random.default_rng(0), {}
    recorder = pt.Recorder(true_errors=lambda data: np.tan(data["t"]))
    buffer = pt.ReplayBuffer(60, scheme, seed=0, recorder=recorder, episodes=pt.Episodes(3))
    for t in range(200):
        buffer.add({"t": t, "terminated": t % 11 == 10}, pinned=t < 9)
        if t > 5:
            batch = buffer.sample(8)
            for row in buffer.snapshot().itertuples():
                expected[row.id] = expected.get(row.id, 0) + 8 * row.probability
            signals = {"std": rng.uniform(0.2, 3, 8), "bonus": rng.random(8)}
            buffer.update(batch.ids, rng.normal(size=8), signals=signals)
    tables, stale = recorder.tables(), buffer.snapshot().query("drawable")
    truth = np.tan(buffer.get(stale.id)["t"])
    buffer.update(stale.id, truth)
    fresh, p = buffer.snapshot().query("drawable"), stale.probability
    assert len(stale) < 55 and stale.age.max() == 199
    np.testing.assert_allclose(tables["errors"].fresh_probability, fresh.probability)
    row = tables["staleness"].iloc[-1]
    assert row.total_variation == pytest.approx(abs(p - fresh.probability).sum() / 2)
    assert tables["bias"].bias.iloc[-11] == pytest.approx(p @ abs(truth) / abs(truth).mean() - 1)
    row = tables["distribution"].iloc[-1]
    assert (row.ess_fraction, row.age_uniform) == pytest.approx(
        (1 / (len(p) * p @ p), stale.age.mean())
    )
    items = tables["items"]
    np.testing.assert_allclose(items.expected, [expected.get(key, 0) for key in items.id])


@pytest.mark.parametrize("scheme", [pt.Proportional(), pt.CuriousReplay()], ids=repr)
def test_expected_draws_follow_a_few_items_among_many_that_change(scheme):
    rng, sampler, expected = np.random.default_rng(0), pt.Sampler(100, scheme, seed=0), {}
    tracker = sampler.watch(items=6)
    for step in range(400):
        if step % 3 == 0:
            sampler.extend(2, rng.lognormal(size=2))
        if step % 50 == 49:
            sampler.remove(tracker.items()["id"][-1])
        columns = sampler.columns()
        for item, probability in zip(columns["id"], columns["probability"], strict=True):
            expected[item] = expected.get(item, 0) + 2 * probability
        sampler.update(sampler.sample(2).ids, rng.lognormal(size=2))
    items = tracker.items()
    assert len(items) > 6
    np.testing.assert_allclose(items["expected"], [expected.get(item, 0) for item in items["id"]])


def test_a_sample_of_a_large_buffer_does_not_miss_the_items_that_a_fade_leaves():
    size, rng = EXACT_ITEMS + 10_000, np.random.default_rng(0)
    stored, truth = rng.lognormal(size=(2, size))
    truth[-100:] *= 3
    recorder = pt.Recorder(true_errors=lambda ids: truth[ids], every=1, exact=False)
    sampler = pt.Sampler(size, pt.Proportional(fade=pt.Fade(10)), seed=0, recorder=recorder)
    ids = sampler.extend(size, stored).id
    sampler.sample(4), sampler.sample(4)
    stale, row = sampler.snapshot().probability, recorder.staleness().iloc[0]
    assert recorder.distribution().ess[0] == pytest.approx(1 / (stale @ stale))
    assert recorder.bias().bias[0] == pytest.approx(stale @ truth / truth.mean() - 1, rel=0.15)
    assert stats.kstest(recorder.errors().id / size, "uniform").statistic < 0.01
    sampler.update(ids, truth)
    distance = abs(stale - sampler.snapshot().probability).sum() / 2
    assert (row.looked, row.total_variation) == pytest.approx((2048 + 160, distance), rel=0.01)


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
    ("result", "message"), [(0.5, "one number for each"), (None, "real numbers")]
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
