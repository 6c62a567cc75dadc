import copy
import pickle
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest

import pertools as pt
from pertools import record

FIELDS = ["task", "done", "name", "info.level"]
FUNCTIONS = {"large": lambda data: data["x"] > 0.5}


def item(t):
    level = np.float32([0.5, np.nan, -2][t % 3])
    task = t // 40 + t % 2  # Old tasks die out.
    return {"task": task, "done": t % 7 == 0, "name": "ab"[t % 2], "info": {"level": level},
            "x": t * 0.37 % 1}  # fmt: skip


def labels_of(data):
    levels = [None if np.isnan(level) else level for level in data["info"]["level"].tolist()]
    columns = {name: data[name].tolist() for name in FIELDS[:3]}
    return columns | {"info.level": levels, "large": (data["x"] > 0.5).tolist()}


def grouped(scheme=None, **options):
    recorder = pt.Recorder(by={name: name for name in FIELDS} | FUNCTIONS, **options)
    return pt.ReplayBuffer(12, scheme or pt.Proportional(), seed=0, recorder=recorder)


def play(buffer, start, stop, size=8):
    """Each step's labels of the drawn items, their weights, and the labels of the stored ones."""
    log = []
    for t in range(start, stop):
        buffer.add(item(t))
        batch = buffer.choose(size) if t % 5 == 0 else buffer.sample(size)
        data = buffer.get(batch.ids)
        log.append((labels_of(data), batch.weights.copy(), labels_of(buffer.at(slice(None)))))
        batch.weights[:] = 0
        buffer.update(batch.ids, data["x"] * (1 + 5 * data["done"]))
    return log


@pytest.mark.parametrize(("size", "max_looks"), [(8, 1000), (700, 3)])
def test_counts_equal_those_kept_by_hand(size, max_looks):
    buffer = grouped(pt.Proportional(evict="lowest"), every=25, max_looks=max_looks)
    log = play(buffer, 0, 210, size)
    table = buffer.recorder.groups()
    assert list(table) == ["step", "by", "group", "stored", "draws", "drawn", "weight_mean"]
    steps = table.step.unique().tolist()
    assert steps == ([*range(25, 201, 25), 210] if max_looks > 3 else [100, 200, 210])
    assert table.groupby("by").draws.sum().tolist() == [210 * size] * 5
    for (step, by), rows in table.groupby(["step", "by"]):
        weights, stored = defaultdict(list), Counter(log[step - 1][2][by])
        for labels, batch_weights, _ in log[[0, *steps][steps.index(step)] : step]:
            for label, weight in zip(labels[by], batch_weights.tolist(), strict=True):
                weights[label].append(weight)
        assert set(rows.group) == {*weights, *stored}
        for row in rows.itertuples():
            drawn = weights[row.group]
            assert (row.draws, row.stored) == (len(drawn), stored[row.group] / 12)
            assert row.drawn == len(drawn) / rows.draws.sum()
            assert row.weight_mean == pytest.approx(np.mean(drawn or np.nan), nan_ok=True)


@pytest.mark.parametrize("how", ["pickle", "deepcopy", "checkpoint", "reading"])
def test_groups_go_on_as_if_never_stopped(how, tmp_path):
    whole, buffer = grouped(), grouped()
    play(whole, 0, 90), play(buffer, 0, 43)
    if how == "checkpoint":
        buffer.save(tmp_path / "saved")
        buffer = pt.ReplayBuffer.load(tmp_path / "saved")
    elif how == "reading":
        buffer.recorder.tables()
    else:
        buffer = copy.deepcopy(buffer) if how == "deepcopy" else pickle.loads(pickle.dumps(buffer))
    buffer.recorder.connect(by=FUNCTIONS)
    play(buffer, 43, 90)
    pd.testing.assert_frame_equal(
        buffer.recorder.groups(), whole.recorder.groups(), check_exact=True
    )


def test_a_copy_says_that_it_lacks_a_function():
    buffer = copy.deepcopy(grouped())
    with pytest.raises(ValueError, match=r"cannot be counted.*connect\(by="):
        play(buffer, 0, 3)
    assert buffer.recorder.groups().groupby("by").draws.sum().to_dict() == dict.fromkeys(FIELDS, 8)


def test_the_folder_has_every_look_and_resumes(tmp_path):
    whole, buffer = grouped(every=10), grouped(every=10, max_looks=2, folder=tmp_path / "run")
    play(whole, 0, 65), play(buffer, 0, 25)
    buffer.save(tmp_path / "saved")
    play(buffer, 25, 50, size=3)
    buffer = pt.ReplayBuffer.load(tmp_path / "saved")
    buffer.recorder.connect(by=FUNCTIONS, folder=tmp_path / "run")
    play(buffer, 25, 65)
    buffer.recorder.flush()
    pd.testing.assert_frame_equal(record.load(tmp_path / "run")["groups"], whole.recorder.groups())


def test_draws_outlast_their_items_and_their_buffer():
    recorder = pt.Recorder(by="task", every=100)
    buffer = pt.ReplayBuffer(4, recorder=recorder)
    buffer.extend({"task": [3, 3]})
    buffer.sample(5)
    buffer.clear()
    del buffer
    (row,) = recorder.groups().itertuples()
    assert (row.group, row.stored, row.draws, row.drawn) == (3, 0, 5, 1)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_field_may_widen_or_lie_on_disk(on_disk, tmp_path):
    recorder = pt.Recorder(by="reward", every=100)
    storage = pt.Disk(tmp_path) if on_disk else None
    with pt.ReplayBuffer(1, recorder=recorder, storage=storage) as buffer:
        for reward, draws in ((1, 2), (0.5, 3), (1.0, 4)):
            buffer.add({"reward": reward, "obs": np.zeros(9)})
            buffer.sample(draws)
    assert recorder.groups()[["group", "stored", "draws"]].values.tolist() == [
        [0.5, 0, 3],
        [1, 1, 6],
    ]


def test_every_nan_is_one_group():
    nans = (np.arange(2000) + 0x7FF8 * 2**48).view(np.float64)
    buffer = pt.ReplayBuffer(2000, recorder=pt.Recorder(by="x"))
    buffer.extend({"x": nans})
    buffer.sample(2000)
    assert buffer.recorder.groups()[["group", "draws"]].values.tolist() == [[None, 2000]]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u8", "f2", ">f4", "f8", "U3"])
def test_labels_of_any_dtype_may_first_come_in_the_middle_of_a_batch(dtype):
    labels = (np.arange(60) % 20 - 7).astype(dtype)
    recorder = pt.Recorder(by={"label": lambda data: labels[data["tag"]]})
    buffer = pt.ReplayBuffer(60, seed=0, recorder=recorder)
    draws = Counter()
    for tag in range(60):
        buffer.add({"tag": tag})
        draws.update(labels[buffer.sample(5).data["tag"]].tolist())
    counted = recorder.groups().groupby("group").draws.sum()
    assert counted[counted > 0].to_dict() == draws


def test_a_bare_sampler_groups_by_functions_of_ids():
    sampler = pt.Sampler(4, recorder=pt.Recorder(by={"odd": lambda ids: ids % 2}))
    sampler.extend(4)
    sampler.sample(8)
    assert sampler.recorder.groups().draws.tolist() == [4, 4]
    with pytest.raises(ValueError, match="no fields"):
        pt.Sampler(4, recorder=pt.Recorder(by=["task"]))


def test_too_many_groups_are_refused_and_the_rest_goes_on():
    recorder = pt.Recorder(by=["t", "most"])
    buffer = pt.ReplayBuffer(300, recorder=recorder)
    buffer.extend({"t": np.arange(300) / 7, "most": np.arange(300) % 256})
    for call in (lambda: buffer.sample(4), recorder.groups):
        with pytest.raises(ValueError, match=r"'t' has more than 256 different values.*bins"):
            call()
    buffer.sample(4)
    assert recorder.tables()["groups"].groupby("by").draws.sum().to_dict() == {"most": 8}


@pytest.mark.parametrize(
    ("by", "message"),
    [
        (["tsak"], "no field 'tsak'.*'task'"),
        (["obs"], "'obs' must give one label for each"),
        ({"f": lambda data: 1}, "'f' must give one label for each"),
        ({"f": lambda data: [{1}] * len(data["task"])}, "numbers, bools or text"),
        (len, "a dict that names functions"),
        ([0], "field names"),
    ],
)
def test_a_bad_by_names_the_cause(by, message):
    with pytest.raises((TypeError, ValueError), match=message):
        buffer = pt.ReplayBuffer(4, recorder=pt.Recorder(by=by))
        buffer.add({"task": 1, "obs": [1.0, 2.0]})
        buffer.sample(2)


def test_without_by_there_are_no_groups():
    assert "groups" not in pt.Recorder().tables()
    assert pt.Recorder(by=["task"]).groups().empty
    with pytest.raises(ValueError, match="by="):
        pt.Recorder().groups()


@pytest.mark.parametrize("on_device", [False, True])
def test_the_parts_of_a_mix_record_the_steps_that_their_windows_start_at(on_device):
    if on_device:
        pytest.importorskip("torch", reason="needs the torch extra")

    def part(seed):
        by = {"task": "task", "late": lambda data: data["t"] > 24}
        recorder = pt.Recorder(by=by, true_errors=lambda data: data["t"] + 1.0, every=7)
        buffer = pt.ReplayBuffer(
            20, pt.Proportional(eps=0), seed=seed, recorder=recorder, episodes=pt.Episodes(3),
            storage=pt.Device("cpu") if on_device else None,
        )  # fmt: skip
        t = np.arange(30)
        buffer.extend({"t": t, "task": t % 5, "terminated": t % 5 == 4}, t + 1.0)
        return buffer

    parts, starts = {"a": part(0), "b": part(1)}, defaultdict(list)
    mix = pt.Mix(parts, shares={"a": 1, "b": 3}, seed=0)
    for _ in range(30):
        batch = mix.sample(10, view=pt.Window(3))
        first = np.asarray(batch.data["t"][:, 0])
        mix.update(batch.ids, first + 1.0)
        for name, t in zip(mix.parts(batch.ids), first.tolist(), strict=True):
            starts[name].append(t)
    for name, buffer in parts.items():
        tables, drawn = buffer.recorder.tables(), np.array(starts[name])
        tasks, late = (tables["groups"][tables["groups"].by == by] for by in ("task", "late"))
        assert tasks.groupby("group").draws.sum().tolist() == [*np.bincount(drawn % 5), 0, 0]
        assert late.groupby("group").draws.sum().tolist() == np.bincount(drawn > 24).tolist()
        assert (tasks.stored == 0.2).all()
        assert tables["batches"].batch_size.sum() == len(drawn)
        assert tables["distribution"][["size", "looked"]].values.tolist() == [[20, 12]] * 5
        assert tables["staleness"].total_variation.max() < 1e-12


def test_the_parts_of_a_mix_record_the_weights_that_the_learner_gets():
    def part(errors):
        buffer = pt.ReplayBuffer(9, pt.Proportional(), seed=0, recorder=pt.Recorder(by="task"))
        buffer.extend({"task": [0, 0, 0]}, errors)
        return buffer

    parts = {"even": part([1, 1, 1]), "skewed": part([1, 3, 20])}
    mix = pt.Mix(parts, shares={"even": 1, "skewed": 1}, seed=0)
    batch = mix.sample(64)
    for name, buffer in parts.items():
        mean = batch.weights[np.array(mix.parts(batch.ids)) == name].mean()
        assert mean < 0.9  # Scaled apart, the even part's weights would all be 1.
        assert buffer.recorder.batches().weight_mean.tolist() == pytest.approx([mean])
        assert buffer.recorder.groups().weight_mean.tolist() == pytest.approx([mean])
