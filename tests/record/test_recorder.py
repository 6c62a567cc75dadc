import copy
import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pertools as pt
from pertools.record.snapshots import EXACT_ITEMS


def assert_same_tables(first, second):
    assert first.keys() == second.keys()
    for name in first:
        pd.testing.assert_frame_equal(first[name], second[name], check_exact=True, obj=name)


def test_batches_describe_each_sample_call(loop):
    run = loop(pt.Proportional(beta=pt.Linear(0.4, 1, steps=100)))
    batches = run.run(100)
    table = run.recorder.batches()
    assert table.step.tolist() == list(range(100))
    assert table["size"].tolist() == [min(151 + step, 200) for step in range(100)]
    assert table.beta[0] == 0.4
    for row, batch in zip(table.itertuples(), batches, strict=True):
        w = batch.weights.astype(float)
        assert [
            row.weight_min,
            row.weight_mean,
            row.weight_max,
            row.weight_std,
            row.weight_ess,
        ] == (
            pytest.approx([w.min(), w.mean(), w.max(), w.std(), w.sum() ** 2 / (w @ w)], abs=1e-6)
        )
        assert row.unique == len(set(batch.ids))
        assert row.age_mean == pytest.approx(150 + row.step - batch.data["tag"].mean())


def test_the_last_look_equals_plain_formulas(loop):
    run = loop(capacity=300)
    run.run(50)
    items, row = run.buffer.snapshot(), run.recorder.distribution().iloc[-1]
    p = items.probability.to_numpy()
    assert (row.step, row["size"], row.looked) == (50, 200, 200)
    assert row.entropy == pytest.approx(stats.entropy(p))
    assert (row.ess, row.ess_fraction) == pytest.approx((1 / (p @ p), 1 / (200 * p @ p)))
    assert row.gini == pytest.approx(np.abs(p[:, None] - p).mean() / (2 * p.mean()))
    assert row.top1_mass == pytest.approx(np.sort(p)[-2:].sum())
    assert row.never_replayed == (items.replays == 0).mean()
    assert row.age_drawn == pytest.approx(p @ items.age)
    assert row.priority_median == pytest.approx(items.priority.median())
    lorenz = run.recorder.lorenz()
    assert lorenz.replays[50] == pytest.approx(np.sort(items.replays)[:100].sum() / 400)


def test_histograms_lose_no_draw_when_thinned(loop):
    run = loop(max_histograms=4)
    batches = run.run(333)
    table = run.recorder.histograms()
    assert table.step.unique().tolist() == [128, 256, 333]
    weights = np.concatenate([batch.weights for batch in batches[128:256]])
    for row in table.query("step == 256 and quantity == 'weight'").itertuples():
        assert row.count == ((weights >= row.low) & (weights < row.high)).sum()
    totals = table.groupby("quantity")["count"].sum()
    assert totals[["weight", "age", "age_uniform"]].tolist() == pytest.approx([333 * 8] * 3)
    priorities = run.buffer.snapshot().priority
    last = table.query("step == 333 and quantity == 'priority'")
    assert last["count"].sum() == 200
    for row in last.itertuples():
        assert row.count == priorities.between(row.low, row.high, inclusive="left").sum()


def test_uniform_replay_draws_the_uniform_ages(loop):
    run = loop(pt.Uniform(), capacity=400, filled=0, every=300)
    run.run(1000, batch_size=64)
    counts = run.recorder.histograms().pivot_table("count", "low", "quantity", "sum")
    counts = counts[["age", "age_uniform"]].dropna()
    assert stats.chisquare(counts.age, counts.age_uniform).pvalue > 1e-3


def test_items_follow_each_life(loop):
    run = loop(capacity=20, filled=0)
    drawn = [batch.data["tag"] for batch in run.run(100, batch_size=2)]
    items = run.recorder.items()
    assert items.stored.sum() == 20 < len(items)
    for item in items.itertuples():
        born = run.tags[item.id]
        steps = [step for step, tags in enumerate(drawn) for tag in tags if tag == born]
        assert item.observed == len(steps)
        assert item.lifetime == min(20, 100 - born)
        assert item.first_replay == pytest.approx(steps[0] - born if steps else np.nan, nan_ok=True)


@pytest.mark.parametrize("scheme", [pt.Proportional(), pt.RankBased(), pt.DictPriority(), pt.CER()])
def test_recording_and_reading_disturb_nothing(loop, scheme):
    options = {"true_errors": loop.truth, "max_batches": 50, "max_looks": 8}
    quiet, read, bare = loop(scheme, **options), loop(scheme, **options), loop(scheme)
    bare.buffer = pt.ReplayBuffer(200, scheme, seed=0)
    bare.buffer.extend({"tag": np.arange(150)})
    for _ in range(10):
        ids = [[batch.ids for batch in run.run(13)] for run in (quiet, read, bare)]
        assert np.array_equal(ids[0], ids[2])
        assert np.array_equal(ids[1], ids[2])
        read.recorder.tables()
    assert_same_tables(quiet.recorder.tables(), read.recorder.tables())


def test_a_long_run_is_thinned_evenly_and_stays_bounded():
    recorder = pt.Recorder(max_batches=1000, max_looks=20)
    buffer = pt.ReplayBuffer(10, recorder=recorder)
    buffer.extend({"x": np.arange(10)})
    sizes = []
    for calls in (10_000, 70_000):
        for _ in range(calls):
            buffer.sample(1)
        sizes.append(len(pickle.dumps(recorder.state())))
    assert sizes[1] < 1.5 * sizes[0]
    assert recorder.batches().step.tolist() == list(range(0, 80_000, 128))
    assert recorder.distribution().step.tolist() == [*range(4096, 80_000, 4096), 80_000]


def test_spacing_of_looks(loop):
    default, fixed = loop(), loop(every=70)
    default.run(200), fixed.run(200)
    assert default.recorder.distribution().step.tolist() == [1, *range(8, 201, 8)]
    assert fixed.recorder.distribution().step.tolist() == [70, 140, 200]


@pytest.mark.parametrize("exact", [False, True])
def test_a_huge_buffer_is_sampled_during_the_run_and_exact_when_read(exact):
    size = 2 * EXACT_ITEMS
    recorder = pt.Recorder(exact=exact)
    buffer = pt.ReplayBuffer(size, seed=0, recorder=recorder)
    # A fixed stride would see only the large or only the small errors.
    errors = np.random.default_rng(0).lognormal(size=size) * (1 + 9 * (np.arange(size) % 2))
    buffer.extend({"x": np.zeros(size, np.int8)}, errors)
    for _ in range(1025):
        buffer.sample(1)
    during, now = recorder.distribution().itertuples()
    assert (during.step, now.looked) == (1024, size)
    assert (during.looked == size) == exact
    for name in ("entropy", "ess", "ess_fraction", "gini", "top1_mass", "age_drawn"):
        assert getattr(during, name) == pytest.approx(getattr(now, name), rel=0.06)


@pytest.mark.parametrize("how", ["pickle", "deepcopy", "checkpoint"])
def test_a_restored_recorder_goes_on_as_if_never_stopped(loop, how, tmp_path):
    run = loop(true_errors=lambda data: loop.truth(data), max_batches=40)
    run.run(43)
    run.recorder.batches()
    run.run(2)
    twin = copy.copy(run)
    if how == "checkpoint":
        run.buffer.save(tmp_path / "buffer")
        twin.buffer = pt.ReplayBuffer.load(tmp_path / "buffer")
    else:
        clone = copy.deepcopy if how == "deepcopy" else lambda b: pickle.loads(pickle.dumps(b))
        twin.buffer = clone(run.buffer)
    twin.buffer.recorder.connect(true_errors=loop.truth)
    run.run(50), twin.run(50)
    assert twin.buffer.recorder is not run.recorder
    assert_same_tables(run.recorder.tables(), twin.buffer.recorder.tables())


def test_a_recorder_pickled_alone_keeps_its_tables(loop):
    run = loop()
    run.run(21)
    assert_same_tables(pickle.loads(pickle.dumps(run.recorder)).tables(), run.recorder.tables())


def test_a_bare_sampler_gives_ids_to_true_errors():
    recorder = pt.Recorder(true_errors=lambda ids: ids + 0.5)
    sampler = pt.Sampler(5, recorder=recorder)
    ids = sampler.extend(5).id
    sampler.set_drawable(ids[:2], False)
    sampler.sample(3)
    assert recorder.errors().true_error.tolist() == (ids[2:] + 0.5).tolist()
    assert recorder.distribution().ess.tolist() == pytest.approx([3])


def test_the_callback_gets_each_look(loop):
    calls = []
    run = loop(every=10, true_errors=loop.truth, callback=lambda *call: calls.append(call))
    run.run(25)
    tables = run.recorder.tables()
    assert [step for step, _ in calls] == [10, 20]
    scalars = calls[1][1]
    assert scalars["distribution/gini"] == tables["distribution"].gini[1]
    assert scalars["staleness/total_variation"] == tables["staleness"].total_variation[1]
    assert scalars["batches/weight_mean"] == pytest.approx(
        tables["batches"].weight_mean[10:20].mean()
    )


def test_empty_buffers_and_zero_priorities(loop):
    assert all(table.empty for table in pt.Recorder().tables().values())
    run = loop(pt.Proportional(eps=0), true_errors=lambda data: 0 * data["tag"])
    run.buffer.update(run.buffer.ids(), np.zeros(150))
    run.buffer.sample(4)
    tables = run.recorder.tables()
    assert tables["distribution"].ess_fraction.tolist() == pytest.approx([1])
    assert tables["histograms"].query("quantity == 'priority'").high.tolist() == [0]
    assert tables["staleness"].total_variation.tolist() == pytest.approx([0])
    run.buffer.clear()
    assert len(run.recorder.tables()["batches"]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be at least 1"),
        ({"max_batches": 1.5}, "max_batches must be a whole number"),
        ({"true_errors": [1.0]}, "true_errors must be a function"),
        ({"exact": "no"}, "exact must be True or False"),
        ({"folder": 3}, "the path of a file or folder"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pt.Recorder(**options)


def test_misuse_names_the_fix(loop):
    recorder = loop().recorder
    with pytest.raises(ValueError, match="already watches"):
        pt.ReplayBuffer(5, recorder=recorder)
    with pytest.raises(ValueError, match="true_errors="):
        recorder.staleness()
    with pytest.raises(ValueError, match="folder="):
        recorder.flush()


@pytest.mark.parametrize("order", ["add sample update", "sample update add", "add update sample"])
def test_the_last_row_is_taken_at_the_same_point_of_the_loop_as_the_others(order):
    errors = np.random.default_rng(0).lognormal(size=4000)
    errors[0] = 300  # New items start there, and the first update brings them down.
    recorder = pt.Recorder(every=50, true_errors=lambda data: errors[data["tag"]])
    buffer = pt.ReplayBuffer(500, pt.Proportional(alpha=1), seed=0, recorder=recorder)
    buffer.extend({"tag": np.arange(600)}, errors[:600])
    buffer.update(buffer.ids([0]), [300])
    batch = buffer.sample(32)
    for tag in range(600, 1025):
        for call in order.split():
            if call == "add":
                buffer.add({"tag": tag})
            elif call == "sample":
                batch = buffer.sample(32)
            else:
                buffer.update(batch.ids, errors[batch.data["tag"]])
    *earlier, last = recorder.distribution().ess_fraction[-5:]
    assert last == pytest.approx(np.mean(earlier), rel=0.15)
    *earlier, last = recorder.staleness().total_variation[-5:]
    assert last == pytest.approx(np.mean(earlier), abs=0.03)


def test_a_look_whose_update_never_comes_keeps_its_step(loop):
    run = loop(every=10)
    run.run(15)
    for _ in range(20):
        run.buffer.sample(4)
    assert run.recorder.distribution().step.tolist() == [10, 20, 30, 35]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_dropped_buffer_is_freed_at_once_and_its_tables_still_read(loop, no_collector):
    run = loop(true_errors=loop.truth)
    run.run(21)
    recorder, before = run.recorder, run.recorder.tables()
    parts = [weakref.ref(part) for part in (run.buffer, run.buffer.sampler)]
    del run
    assert [part() for part in parts] == [None, None]
    assert_same_tables(recorder.tables(), before)
    with pytest.raises(ValueError, match="already watches"):
        pt.ReplayBuffer(5, recorder=recorder)


class Agent:
    def __init__(self, buffer=None):
        recorder = pt.Recorder(true_errors=self.errors, callback=self.log, every=5)
        self.buffer, self.steps = buffer or pt.ReplayBuffer(9, recorder=recorder), []

    def errors(self, data):
        return data["x"]

    def log(self, step, scalars):
        self.steps.append(step)


def train(buffer):
    for step in range(12):
        buffer.add({"x": float(step)})
        buffer.update(buffer.sample(2).ids, [1, 2])


def test_an_agent_that_gives_its_methods_is_collected_with_its_buffer():
    agent = Agent()
    train(agent.buffer)
    assert agent.steps == [5, 10]
    recorder = agent.buffer.recorder
    buffer = weakref.ref(agent.buffer)
    del agent
    assert recorder.staleness().step.tolist() == [5, 10, 12]
    assert recorder.errors().true_error.tolist() == list(range(3, 12))
    del recorder
    gc.collect()
    assert buffer() is None


def test_an_object_that_only_the_recorder_holds_is_kept():
    buffer = pt.ReplayBuffer(9, recorder=pt.Recorder(every=5))
    buffer.add({"x": 0.0})
    buffer.recorder.connect(true_errors=Agent(buffer).errors)
    train(buffer)
    assert buffer.recorder.staleness().step.tolist() == [5, 10, 12]


def test_a_large_buffers_few_likely_items_are_not_missed():
    size = 2 * EXACT_ITEMS
    recorder = pt.Recorder(every=1)
    sampler = pt.Sampler(size, pt.RankBased(alpha=0.7), seed=0, recorder=recorder)
    sampler.extend(size, np.random.default_rng(0).permutation(size))
    sampler.sample(1), sampler.sample(1)
    masses = np.arange(1, size + 1) ** -0.7
    during = recorder.distribution().iloc[0]
    assert during.ess == pytest.approx(masses.sum() ** 2 / (masses @ masses))
    assert during.priority_max == pytest.approx(size - 1)
