import copy
import errno
import json
import os
import pickle
import sys
import time
import zipfile
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np
import pytest

import pertools as pt
from pertools.checkpoint import archive
from tests.buffer.support import (
    assert_same,
    assert_whole,
    contents,
    every_scheme,
    train,
)
from tests.storage.test_disk import start


@pytest.fixture(params=["file", "pickle", "deepcopy"])
def clone(request, tmp_path):
    def through_file(buffer, **options):
        buffer.save(tmp_path / "buffer")
        return pt.ReplayBuffer.load(tmp_path / "buffer", **options)

    return {
        "file": through_file,
        "pickle": lambda buffer, **_: pickle.loads(pickle.dumps(buffer)),
        "deepcopy": lambda buffer, **_: copy.deepcopy(buffer),
    }[request.param]


@every_scheme
def test_a_run_continues_bit_for_bit(scheme, clone):
    storage = [pt.Frames()] * (scheme.evict == "oldest")
    buffer = pt.ReplayBuffer(12, scheme, seed=0, min_size=2, storage=storage)
    train(buffer, 0, 30)
    buffer.remove(buffer.ids([2, 7]))
    buffer.update([0], [1.0])
    twin = clone(buffer)
    assert twin.scheme == scheme
    assert_same(contents(twin), contents(buffer))
    assert_same(train(twin, 30, 60), train(buffer, 30, 60))


@pytest.mark.parametrize("example", [None, {"obs": np.zeros((2, 3, 3)), "reward": 0}])
def test_an_empty_buffer_keeps_its_settings(example, clone):
    twin = clone(pt.ReplayBuffer(3, example=example, storage=[pt.Frames(axis=0), pt.Finite()]))
    twin.add({"obs": np.ones((2, 3, 3)), "reward": 0})
    twin = clone(twin)
    twin.add({"obs": np.ones((2, 3, 3)), "reward": 0.5})
    assert clone(twin).at([0, 1])["reward"].tolist() == [0, 0.5]
    with pytest.raises(ValueError, match="finite"):
        twin.add({"obs": np.ones((2, 3, 3)), "reward": np.nan})
    with pytest.raises(ValueError, match="oldest"):
        twin.set_scheme(pt.DictPriority())


class Step(NamedTuple):
    obs: dict
    pair: tuple


def test_nesting_keys_and_classes_come_back(clone):
    class Local(NamedTuple):
        nothing: np.ndarray
        wide: complex

    buffer = pt.ReplayBuffer(3)
    buffer.add(Step({0: 1.0, "$": np.float16(2), ("a", 1): True, "../x": {}}, (Local([], 1j),)))
    assert_same(clone(buffer).at(0), buffer.at(0))


def test_a_named_tuple_whose_class_is_gone_keeps_its_fields(tmp_path):
    buffer = pt.ReplayBuffer(3)
    buffer.add(Step({"x": 1}, (2,)))
    buffer.save(tmp_path / "buffer")
    edit(tmp_path / "buffer", lambda m: m["buffer"]["items"]["structure"].update(type="this:Old"))
    item = pt.ReplayBuffer.load(tmp_path / "buffer").at(0)
    assert (type(item).__name__, item.obs, item.pair) == ("Old", {"x": 1}, (2,))
    assert "this" not in sys.modules


def feed(writer, start, stop):
    for t in range(start, stop):
        obs = np.array([t, t - 99], np.float32)
        step = {"obs": obs, "reward": obs / 3, "next_obs": obs + 1, "note": [f"a{t}", f"b{t}"]}
        writer.add(step | {"terminated": [t % 9 == 8, False], "truncated": [False, t % 5 == 4]})
        if len(writer.buffer):
            batch = writer.buffer.sample(2)
            writer.buffer.update(batch.ids, batch.data["reward"])


@pytest.mark.parametrize("rebuilt", [False, True])
def test_pending_steps_and_the_recorder_come_along(clone, rebuilt):
    def new_writer(buffer):
        return pt.StepWriter(buffer, pt.NStep(3, 0.9), num_envs=2)

    buffer = pt.ReplayBuffer(20, pt.PSER(), seed=0, recorder=pt.Recorder())
    feed(writer := new_writer(buffer), 0, 12)
    twin = clone(buffer)
    feed(new_writer(twin) if rebuilt else twin.writers["StepWriter"], 12, 20)
    feed(writer, 12, 20)
    assert list(twin.writers) == ["StepWriter"]
    assert_same(contents(twin), contents(buffer))
    assert twin.recorder.batches().equals(buffer.recorder.batches())


def pairs(buffer, name=None):
    return pt.StepWriter(buffer, sequences=pt.Sequences(2), name=name)


def add(writer, value):
    writer.add({"value": value, "done": False})


def test_writers_find_their_own_steps_by_name(clone):
    buffer = pt.ReplayBuffer(9)
    add(pairs(buffer), 1), add(pairs(buffer), 2), add(pairs(buffer, "third"), 3)
    with pytest.raises(ValueError, match="already has a writer named 'third'"):
        pairs(buffer, "third")
    twin = clone(buffer)
    with pytest.raises(ValueError, match=r"saved with a StepWriter of .*'length': 2"):
        pt.StepWriter(twin, sequences=pt.Sequences(3))
    add(twin.writers["StepWriter"], 10)  # Now in use, so the next new writer is the second.
    add(pairs(twin), 20), add(pairs(twin, "third"), 30), add(pairs(twin), 40)
    assert twin.at(slice(None))["value"].tolist() == [[1, 10], [2, 20], [3, 30]]
    twin.clear()
    add(twin.writers["StepWriter-3"], 50), add(twin.writers["StepWriter-3"], 60)
    assert twin.at(slice(None))["value"].tolist() == [[50, 60]]


class Labelled(pt.ReplayBuffer):
    pass


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_agent_is_copied_with_its_parts_still_joined(duplicate):
    buffer = Labelled(9, recorder=pt.Recorder())
    buffer.label = writer = pairs(buffer)
    add(writer, 1)
    new_writer, new_buffer, new_recorder = duplicate((writer, buffer, buffer.recorder))
    assert (new_writer.buffer, new_buffer.recorder) == (new_buffer, new_recorder)
    assert type(new_buffer) is Labelled
    assert new_buffer.label is new_buffer.writers["StepWriter"] is new_writer
    add(new_writer, 2)
    assert (len(new_buffer), len(buffer), len(copy.copy(buffer))) == (1, 0, 0)


def test_a_scheme_of_ones_own_is_found_or_given(tmp_path):
    @dataclass(frozen=True)
    class Flat(pt.Scheme):
        level: float = 1.0

        def mass(self, items):
            return items.priority + self.level

    buffer = pt.ReplayBuffer(9, Flat(level=2.0), seed=0)
    train(buffer, 0, 9)
    buffer.save(tmp_path / "buffer")
    with pytest.raises(pt.CheckpointError, match=r"Flat.*scheme=\.\.\."):
        pt.ReplayBuffer.load(tmp_path / "buffer")
    with pytest.raises(ValueError, match="set_scheme"):
        pt.ReplayBuffer.load(tmp_path / "buffer", scheme=Flat(level=3.0))
    twin = pt.ReplayBuffer.load(tmp_path / "buffer", scheme=Flat(level=2.0))
    assert_same(train(twin, 9, 15), train(buffer, 9, 15))


class Key(Enum):
    OBS = 1


@pytest.mark.parametrize("item", [{"info": {1, 2}}, {Key.OBS: 1.0}])
def test_only_objects_are_unpickled_and_only_on_request(item, tmp_path, monkeypatch):
    arrays, objects = pt.ReplayBuffer(9, recorder=pt.Recorder()), pt.ReplayBuffer(9)
    train(arrays, 0, 9), objects.add(item)
    arrays.save(tmp_path / "arrays"), objects.save(tmp_path / "objects")
    with monkeypatch.context() as patch:
        for name in ("load", "loads", "Unpickler"):
            patch.delattr(pickle, name)
        assert len(pt.ReplayBuffer.load(tmp_path / "arrays")) == 9
        with pytest.raises(pt.CheckpointError, match="allow_pickle=True"):
            pt.ReplayBuffer.load(tmp_path / "objects")
    assert pt.ReplayBuffer.load(tmp_path / "objects", allow_pickle=True).at(0) == item


def test_any_tree_of_plain_values_and_arrays_comes_back(tmp_path):
    arrays = [np.eye(3)[:, ::2].T, np.zeros((0, 2)), np.array(3), np.array(["a", "bc"])]
    objects = np.array([["a", None], [1.5, 2**70]], object)
    tree = {"a": arrays, 1: (np.float32(2), Step({}, ()), objects, -np.inf, "\ud800")}
    archive.write(tmp_path / "tree", tree)
    with archive.read(tmp_path / "tree", allow_pickle=False) as back:
        assert_same(back, tree)


def edit(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    change(manifest := json.loads(members["checkpoint.json"]))
    with zipfile.ZipFile(path, "w") as new:
        for name, data in (members | {"checkpoint.json": json.dumps(manifest)}).items():
            new.writestr(name, data)


@pytest.fixture
def saved(tmp_path):
    buffer = pt.ReplayBuffer(6, seed=0, storage=pt.Frames())
    train(buffer, 0, 9)
    buffer.save(tmp_path / "buffer")
    return buffer, tmp_path / "buffer"


def test_a_truncated_file_is_refused(saved):
    _, path = saved
    size = path.stat().st_size
    for length in [size - 1, *range(size - 30, 0, -211), 1, 0]:
        os.truncate(path, length)
        with pytest.raises(pt.CheckpointError, match="truncated or damaged"):
            pt.ReplayBuffer.load(path)


def test_a_flipped_bit_is_refused_or_lies_where_it_changes_nothing(saved):
    buffer, path = saved
    good, refused = path.read_bytes(), 0
    for place in range(0, len(good), 29):
        path.write_bytes(good[:place] + bytes([good[place] ^ 1 << place % 8]) + good[place + 1 :])
        try:
            assert_same(contents(pt.ReplayBuffer.load(path)), contents(buffer))
        except pt.CheckpointError:
            refused += 1
    assert refused > len(good) / 29 * 0.7


def test_newer_foreign_and_inconsistent_files_are_named(saved, tmp_path):
    _, path = saved
    edit(path, lambda m: m["buffer"]["items"]["fields"][1].update(shape=[3, 6, 70]))
    with pytest.raises(ValueError, match="damaged"):
        pt.ReplayBuffer.load(path, storage=pt.Disk(tmp_path / "folder"))
    assert not list((tmp_path / "folder").glob("pertools-*"))
    edit(path, lambda m: m.update(version=99))
    with pytest.raises(pt.CheckpointError, match=r"version 99.*upgrade pertools"):
        pt.ReplayBuffer.load(path)
    np.savez(tmp_path / "other.npz", a=1), (tmp_path / "other.pkl").write_bytes(pickle.dumps(1))
    for name in ("other.npz", "other.pkl"):
        with pytest.raises(pt.CheckpointError, match="not a pertools checkpoint"):
            pt.ReplayBuffer.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        pt.ReplayBuffer.load(tmp_path / "absent")


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_full_disk_leaves_the_last_checkpoint(saved, share):
    resource = pytest.importorskip("resource", reason="needs a limit on file sizes")
    buffer, path = saved
    good, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    buffer.update(buffer.ids(0), [3.0])
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(len(good) * share), limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            buffer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == good
    assert os.listdir(path.parent) == [path.name]


def test_a_kill_while_saving_leaves_a_good_checkpoint(tmp_path):
    code = """
buffer = pt.ReplayBuffer(20)
for number in range(10**9):
    buffer.add(numbered(number))
    buffer.save(sys.argv[1])
    print(flush=True) if number == 3 else None
"""
    with start(code, tmp_path / "buffer") as child:
        try:
            child.stdout.readline()
            deadline = time.monotonic() + 10
            while len(os.listdir(tmp_path)) < 2 and time.monotonic() < deadline:
                pass
        finally:
            child.kill()
    buffer = pt.ReplayBuffer.load(tmp_path / "buffer")
    assert len(buffer) >= 4
    assert_whole(buffer.at(slice(None)))
    buffer.save(tmp_path / "buffer")
    assert os.listdir(tmp_path) == ["buffer"]


def test_paths(saved, tmp_path):
    buffer, path = saved
    buffer.save(str(tmp_path / "new" / "folders" / "é x.npz"))
    assert len(pt.ReplayBuffer.load(tmp_path / "new" / "folders" / "é x.npz")) == 6
    (tmp_path / "latest").symlink_to(path)
    path.chmod(0o600)
    buffer.save(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(ValueError, match="is a folder"):
        buffer.save(tmp_path)
    with pytest.raises(TypeError, match="path of a file"):
        buffer.save(None)
