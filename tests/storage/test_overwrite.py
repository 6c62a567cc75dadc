"""`Disk(overwrite=True)` gives up the old buffer only for a new one that was accepted."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import pertools as pt
from tests.buffer.support import assert_same, contents, numbered, train

HUGE = {"obs": np.zeros(10**8, np.uint8)}


@pytest.fixture
def disk(tmp_path):
    """Over a folder that holds frames, text and priorities."""
    with pt.ReplayBuffer(10, seed=0, storage=[pt.Disk(tmp_path / "live"), pt.Frames()]) as buffer:
        train(buffer, 0, 15)
    shutil.copytree(tmp_path / "live", tmp_path / "old")
    return pt.Disk(tmp_path / "live", overwrite=True)


def assert_old(folder):
    old = folder.with_name("old")
    with pt.ReplayBuffer.load(folder) as found, pt.ReplayBuffer.load(old) as expected:
        assert len(found) == 10
        assert_same(contents(found), contents(expected))
    assert sorted(os.listdir(folder)) == sorted(os.listdir(old))


def killed(disk):
    """A copy of the folder is what a kill would leave."""
    return shutil.copytree(disk.folder, disk.folder.with_name("killed"))


def subfolders(disk):
    return [path for path in disk.folder.iterdir() if path.is_dir()]


def test_it_stays_if_the_new_buffer_is_refused(disk):
    with pytest.raises(ValueError, match="GB free"):
        pt.ReplayBuffer(10**7, storage=disk, example=HUGE)
    assert_old(disk.folder)
    watched = pt.ReplayBuffer(5, recorder=pt.Recorder())
    with pytest.raises(ValueError, match="already watches"):
        pt.ReplayBuffer(5, storage=disk, example=numbered(0), recorder=watched.recorder)
    assert_old(disk.folder)


@pytest.mark.parametrize(
    ("capacity", "parts", "arguments", "message"),
    [
        (10**7, [], [HUGE], "GB free"),
        (5, [pt.Frames("image")], [numbered(0)], "lacks"),
        (5, [], [numbered(0), np.nan], "NaN"),
    ],
)
def test_it_stays_if_the_first_item_is_refused(disk, capacity, parts, arguments, message):
    with pt.ReplayBuffer(capacity, storage=[disk, *parts]) as buffer:
        with pytest.raises(ValueError, match=message):
            buffer.add(*arguments)
        assert_old(killed(disk))
    assert_old(disk.folder)


def test_it_stays_if_a_load_is_refused(disk, tmp_path, monkeypatch):
    buffer = pt.ReplayBuffer(100)
    buffer.extend({"obs": np.full((100, 10**4), 7, np.uint8)})
    buffer.save(tmp_path / "saved")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        patch.setattr("pertools.storage.store._INDEX_BYTES", 10**6)
        with pytest.raises(ValueError, match="GB free"):
            pt.ReplayBuffer.load(tmp_path / "saved", storage=disk)
    assert_old(disk.folder)
    data = bytearray((tmp_path / "saved").read_bytes())
    data[data.rindex(bytes([7] * 50))] = 8
    (tmp_path / "saved").write_bytes(data)
    with pytest.raises(pt.CheckpointError, match="damaged"):
        pt.ReplayBuffer.load(tmp_path / "saved", storage=disk)
    assert_old(disk.folder)


def test_it_goes_once_the_new_buffer_holds_items(disk):
    buffer = pt.ReplayBuffer(5, storage=disk)
    with pytest.raises(ValueError, match="NaN"):
        buffer.add({"x": 0}, np.nan)
    buffer.add({"x": 1}), buffer.add({"x": 2})
    assert not subfolders(disk)
    assert pt.ReplayBuffer.load(killed(disk)).at(0) == {"x": 1}
    buffer.close()
    assert pt.ReplayBuffer.load(disk.folder).at(slice(None))["x"].tolist() == [1, 2]


def test_it_goes_for_a_buffer_with_an_example_and_for_one_that_is_closed_empty(disk):
    with pt.ReplayBuffer(5, storage=disk, example={"x": 0}) as buffer:
        assert not subfolders(disk)
        buffer.add({"x": 1})
    pt.ReplayBuffer(5, storage=disk).close()
    assert not subfolders(disk)
    assert len(pt.ReplayBuffer.load(disk.folder)) == 0


def test_it_makes_room_on_a_disk_too_small_for_both(disk, monkeypatch):
    def usage(path):
        return SimpleNamespace(free=total - sum(f.stat().st_size for f in path.rglob("*.*")))

    total = sum(file.stat().st_size for file in disk.folder.iterdir()) + 20_000
    monkeypatch.setattr(shutil, "disk_usage", usage)
    with pt.ReplayBuffer(200, storage=disk) as buffer:
        buffer.add({"x": 1})
        assert not subfolders(disk)
    assert pt.ReplayBuffer.load(disk.folder).at(0) == {"x": 1}


def test_a_kill_between_any_two_moves_leaves_it_whole(disk, monkeypatch):
    copies = []

    def replace(source, target, replace=os.replace):
        copies.append(shutil.copytree(disk.folder, disk.folder.with_name(str(len(copies)))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(ValueError, match="GB free"):
            pt.ReplayBuffer(10**7, storage=disk, example=HUGE)
    assert len(copies) >= 6
    for folder in copies:
        assert_old(folder)


@pytest.mark.parametrize("url", ["gs://bucket/replay", "s3://bucket/replay"])
def test_a_url_is_no_folder(url):
    with pytest.raises(ValueError, match="is a URL"):
        pt.Disk(url)
