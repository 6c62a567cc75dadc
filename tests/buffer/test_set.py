"""`set` overwrites fields of stored items, in every storage."""

import shutil
from typing import NamedTuple

import numpy as np
import pytest

import pertools as pt
from tests.buffer.support import assert_same, contents, numbered, stacked

STORAGES = {
    "memory": lambda folder: None,
    "objects": lambda folder: pt.Objects("note"),
    "frames": lambda folder: pt.Frames(),
    "disk": lambda folder: pt.Disk(folder),
    "frames on disk": lambda folder: [pt.Frames(), pt.Disk(folder)],
}


@pytest.fixture(params=STORAGES)
def buffer(request, tmp_path):
    buffer = pt.ReplayBuffer(8, seed=0, storage=STORAGES[request.param](tmp_path / "live"))
    buffer.extend([numbered(number) for number in range(8)], np.arange(8.0))
    return buffer


def test_set_agrees_with_a_dict_of_items(buffer, tmp_path):
    random, issued = np.random.default_rng(0), buffer.ids().tolist()
    model = {item_id: numbered(number) for number, item_id in enumerate(issued)}
    for number in range(8, 60):
        issued.append(buffer.add(numbered(number)))
        model[issued[-1]] = numbered(number)
        if number % 9 == 0:
            buffer.remove(issued[-3])
        ids = random.choice(issued[-12:], 4)  # Some have left, and some come twice.
        names = random.choice(list(numbered(0)), 2, replace=False).tolist()
        new = [{name: numbered(n)[name] for name in names} for n in random.integers(99, 999, 4)]
        before = buffer.sampler.state()
        buffer.set(ids, stacked(new))
        assert_same(buffer.sampler.state(), before)
        for item_id, fields in zip(ids.tolist(), new, strict=True):
            model[item_id] |= fields
    buffer.save(tmp_path / "saved")
    expected = stacked([model[item_id] for item_id in buffer.ids().tolist()])
    loaded = pt.ReplayBuffer.load(tmp_path / "saved", allow_pickle=True)
    for data in (buffer.at(slice(None)), loaded.at(slice(None))):
        for name, values in expected.items():
            assert data[name].tolist() == values.tolist(), name


def test_a_refused_set_changes_nothing(buffer):
    ids, before = buffer.ids([0, 1]), contents(buffer)
    good = {"number": [0.5, 1.5], "note": ["a", "b"]}
    for given, fields, message in [
        (ids, good | {"stat": [1, 2]}, "no field 'stat': did you mean 'state'"),
        (ids, good | {"state": np.ones((2, 4))}, r"'state' must have shape \(2, 5\)"),
        (ids, good | {"state": np.ones(5)}, r"'state' must have shape \(2, 5\)"),
        (ids, good | {"obs": np.full((2, 3, 6, 7), 300)}, "cannot hold 300"),
        (ids, good | {"note": ["a"]}, "must hold 2 values"),
        (ids, [1, 2], "must be a dict"),
        ([0, 10**9], good, "never issued"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            buffer.set(given, fields)
    buffer.set(ids[:0], {"number": []}), buffer.set(ids, {})
    assert_same(contents(buffer), before)


def test_one_id_needs_no_leading_axis_and_an_integer_field_widens(buffer):
    buffer.set(1, {"number": 0.5, "state": np.ones(5), "note": "new"})
    buffer.set(2, {name: buffer.get(1)[name] for name in ("number", "state", "note")})
    data = buffer.at([1, 2, 3])
    assert (data["number"].tolist(), list(data["note"][:2])) == ([0.5, 0.5, 3], ["new"] * 2)
    assert data["state"][:, 0].tolist() == [1, 1, 3]


class Step(NamedTuple):
    obs: dict
    state: tuple


def test_nested_fields_and_whole_items():
    buffer = pt.ReplayBuffer(4, storage=pt.Finite())
    ids = buffer.extend([Step({"image": 0.0, "speed": 0.0}, (0.0, 0.0))])
    buffer.set(ids, {"obs": {"image": [1]}, "obs.speed": [2], "state": ([3], [4])})
    assert buffer.at(0) == Step({"image": 1, "speed": 2}, (3, 4))
    with pytest.raises(ValueError, match="finite"):
        buffer.set(ids, {"state": {1: [np.nan]}})
    whole = pt.ReplayBuffer(4, storage=pt.Objects())
    whole.set(whole.extend([{"a": 1}, {"a": 2}])[1:], [{"b": 3}])
    assert list(whole.at([0, 1])) == [{"a": 1}, {"b": 3}]


def test_on_disk_the_files_stop_growing_and_a_kill_leaves_whole_items(tmp_path):
    buffer = pt.ReplayBuffer(100, storage=pt.Disk(tmp_path / "live"))
    ids = buffer.extend({"number": np.zeros(100), "state": np.zeros((100, 5))})
    buffer.flush()
    size = sum(file.stat().st_size for file in (tmp_path / "live").glob("*.bin"))
    for number in range(1, 46):
        buffer.set(ids, {"number": np.full(100, number), "state": np.full((100, 5), number)})
    assert sum(file.stat().st_size for file in (tmp_path / "live").glob("*.bin")) == size
    left = pt.ReplayBuffer.load(shutil.copytree(tmp_path / "live", tmp_path / "left")).get(ids)
    assert 0 < left["number"][0] < 45
    assert (left["state"] == left["number"][:, None]).all()
