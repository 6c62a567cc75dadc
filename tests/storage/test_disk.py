import copy
import errno
import gc
import os
import pickle
import shutil
import subprocess
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest

import pertools as pt
from tests.buffer.support import (
    assert_same,
    assert_whole,
    contents,
    every_scheme,
    numbered,
    train,
)

ROOT = Path(__file__).parents[2]


def on_disk(folder, *parts, capacity=10, **options):
    return pt.ReplayBuffer(capacity, seed=0, storage=[pt.Disk(folder, **options), *parts])


@every_scheme
def test_a_reopened_buffer_goes_on_like_one_in_memory(scheme, tmp_path):
    memory = pt.ReplayBuffer(10, scheme, seed=0)
    with pt.ReplayBuffer(10, scheme, seed=0, storage=pt.Disk(tmp_path / "a b" / "é")) as disk:
        assert_same(train(disk, 0, 25), train(memory, 0, 25))
    reopened = pt.ReplayBuffer.load(tmp_path / "a b" / "é")
    assert_same(train(reopened, 25, 50), train(memory, 25, 50))


@pytest.mark.parametrize("parts", [[], [pt.Frames()]])
def test_the_files_stop_growing_and_are_valid_at_any_moment(parts, tmp_path):
    """A copy of the folder, taken between two calls, is what a kill there would leave."""
    buffer, sizes, lags = on_disk(tmp_path / "live", *parts, capacity=100), [], []
    for number in range(4500):
        buffer.add(numbered(number), number)
        if number % 500 == 499:
            left = shutil.copytree(tmp_path / "live", tmp_path / str(number))
            sizes.append(sum(file.stat().st_size for file in left.glob("*.bin")))
            with pt.ReplayBuffer.load(left) as reopened:
                lags.append(number + 1 - reopened.sampler.added)
                assert_rows_match_priorities(reopened)
    assert len(set(sizes)) == 1
    assert max(lags) <= 100 + 1024
    assert buffer._store.folder.query("SELECT count(*) FROM objects")[0][0][0] <= 100 + 1024


def assert_rows_match_priorities(buffer):
    if len(buffer):
        items = buffer.get(buffer.ids())
        assert_whole(items)
        assert items["number"].tolist() == buffer.sampler.columns()["error"].tolist()


def start(code, *arguments):
    prelude = "import sys, pertools as pt\nfrom tests.buffer.support import numbered\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def test_a_killed_process_leaves_its_last_flush_and_no_lock(tmp_path):
    code = """
buffer = pt.ReplayBuffer(50, storage=[pt.Frames(), pt.Disk(sys.argv[1], flush_every=0.01)])
for number in range(10**9):
    buffer.add(numbered(number), number)
    if number == 120:
        buffer.flush()
        print(flush=True)
"""
    with start(code, tmp_path) as child:
        try:
            child.stdout.readline()
            with pytest.raises(ValueError, match="in use by another buffer"):
                pt.ReplayBuffer.load(tmp_path)
            time.sleep(0.1)
        finally:
            child.kill()
    buffer = pt.ReplayBuffer.load(tmp_path)
    assert buffer.full
    assert buffer.sampler.added > 120
    assert_rows_match_priorities(buffer)


def test_a_buffer_that_is_dropped_flushes_and_frees_its_folder(tmp_path):
    buffer = pt.ReplayBuffer(5, storage=pt.Disk(tmp_path), recorder=pt.Recorder())
    train(buffer, 0, 8)
    before = contents(buffer)
    del buffer
    assert_same(contents(pt.ReplayBuffer.load(tmp_path)), before)


def test_two_buffers_never_share_a_folder(tmp_path):
    first = on_disk(tmp_path / "one")
    first.add(numbered(1))
    (tmp_path / "alias").symlink_to(tmp_path / "one")
    for folder in ("one", "alias"):
        with pytest.raises(ValueError, match="in use by another buffer"):
            on_disk(tmp_path / folder, overwrite=True)
    first.close(), first.close()
    for call in (lambda: first.add(numbered(2)), lambda: first.sample(1), first.flush):
        with pytest.raises(ValueError, match="closed"):
            call()
    with pytest.raises(ValueError, match=r"already holds a buffer.*load.*overwrite"):
        on_disk(tmp_path / "one")
    assert len(pt.ReplayBuffer.load(tmp_path / "one")) == 1
    (tmp_path / "one" / "notes.txt").write_text("mine")
    assert len(on_disk(tmp_path / "one", overwrite=True)) == 0
    assert (tmp_path / "one" / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(ValueError, match=r"other files, such as 'thesis\.tex'"):
        on_disk(tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="holds no buffer"):
        pt.ReplayBuffer.load(tmp_path)
    with pytest.raises(ValueError, match="is a file"):
        on_disk(tmp_path / "thesis.tex")
    assert os.listdir(tmp_path) == ["thesis.tex"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_cannot_write_to_its_parents_folder(tmp_path):
    buffer = on_disk(tmp_path)
    if (child := os.fork()) == 0:
        try:
            buffer.add(numbered(0))
        except ValueError as error:
            os._exit(7 * ("belongs to the process" in str(error)))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    with pytest.raises(ValueError, match="in use"):
        pt.ReplayBuffer.load(tmp_path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_that_exits_leaves_the_folder_and_its_lock_alone(tmp_path):
    code = """
import os
buffer = pt.ReplayBuffer(5000, storage=pt.Disk(sys.argv[1]))
buffer.add({"note": "first"})
wait, go = os.pipe()
if (child := os.fork()) == 0:
    os.read(wait, 1)
    buffer.close()
    del buffer
    sys.exit(0)
buffer.extend({"note": [f"note {i}" * 20 for i in range(2000)]})
buffer.flush()
files = lambda: {f.name: f.stat().st_mtime_ns for f in os.scandir(sys.argv[1])}
before = files()
os.write(go, b"!")
assert os.waitpid(child, 0)[1] == 0
assert files() == before
try:
    pt.ReplayBuffer.load(sys.argv[1])
except ValueError as error:
    print(error)
buffer.add({"note": "last"})  # Only the flush at exit writes this.
"""
    with start(code, tmp_path) as parent:
        assert "in use" in parent.stdout.read()
        assert parent.wait() == 0
    notes = pt.ReplayBuffer.load(tmp_path).at(slice(None))["note"].tolist()
    assert notes == ["first", *(f"note {i}" * 20 for i in range(2000)), "last"]


CHANGES = {
    "add": lambda b, ids: b.add(numbered(9)),
    "extend": lambda b, ids: b.extend([]),
    "sample": lambda b, ids: b.sample(1),
    "choose": lambda b, ids: b.choose(1),
    "update": lambda b, ids: b.update(ids, [9.0]),
    "recompute": lambda b, ids: b.recompute(lambda data: data["number"]),
    "priorities": lambda b, ids: b.priorities.update({ids[0]: 9.0}),
    "set": lambda b, ids: b.set(ids, {"number": [9]}),
    "pin": lambda b, ids: b.pin(ids),
    "remove": lambda b, ids: b.remove(ids),
    "clear": lambda b, ids: b.clear(),
    "end_episode": lambda b, ids: b.end_episode(),
    "set_scheme": lambda b, ids: b.set_scheme(pt.RankBased()),
    "reseed": lambda b, ids: b.reseed(1),
    "set_drawable": lambda b, ids: b.sampler.set_drawable(ids, False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_closed_buffer_refuses_every_change(name, tmp_path):
    with on_disk(tmp_path) as buffer:
        ids = [buffer.add(numbered(0))]
    before = buffer.sampler.state()
    with pytest.raises(ValueError, match="closed"):
        CHANGES[name](buffer, ids)
    assert_same(buffer.sampler.state(), before)


@pytest.mark.skipif(sys.platform != "linux", reason="lists a process's maps")
def test_no_file_is_replaced_or_deleted_while_it_is_open_or_mapped(tmp_path, monkeypatch):
    """Windows refuses both."""

    def as_on_windows(call):
        def checked(*paths, **options):
            process = psutil.Process()
            busy = {file.path for file in (*process.open_files(), *process.memory_maps())}
            assert not busy & {os.path.realpath(path) for path in paths}
            return call(*paths, **options)

        return checked

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, as_on_windows(getattr(os, name)))
    buffer = on_disk(tmp_path / "live")
    with pytest.raises(ValueError, match="NaN") as refusal:  # It keeps the refused add's frames.
        buffer.add(numbered(0), np.nan)
    buffer.add(numbered(1))
    buffer.save(tmp_path / "saved")
    buffer.close()
    with pt.ReplayBuffer.load(
        tmp_path / "saved", storage=pt.Disk(tmp_path / "live", overwrite=True)
    ):
        assert refusal.traceback
    for file in (tmp_path / "live").glob("pertools-*"):
        file.unlink()


@pytest.mark.parametrize("kind", ["memory", "frames", "disk"])
def test_a_dropped_buffer_is_freed_without_the_cycle_collector(kind, tmp_path):
    storage = {"memory": None, "frames": pt.Frames(), "disk": pt.Disk(tmp_path / "live")}[kind]
    gc.disable()
    try:
        buffer = pt.ReplayBuffer(9, storage=storage)
        buffer.recorder = pt.Recorder()
        train(buffer, 0, 12)
        buffer.save(tmp_path / "saved")
        references = [weakref.ref(part) for part in (buffer, buffer.sampler, buffer._store)]
        del buffer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_copy_of_the_index_is_not_taken_for_litter(tmp_path):
    on_disk(tmp_path).close()
    shutil.copy(tmp_path / "pertools-index.zip", tmp_path / "pertools-index.zip.bak")
    on_disk(tmp_path, overwrite=True).close()
    assert (tmp_path / "pertools-index.zip.bak").exists()


def test_a_buffer_too_large_for_the_disk_says_so_at_once(tmp_path):
    example = {"obs": np.zeros(10**8, np.uint8)}
    with pytest.raises(ValueError, match=r"needs 1,062,501.\d+ GB in .* GB free"):
        pt.ReplayBuffer(10**7, storage=pt.Disk(tmp_path), example=example)
    assert on_disk(tmp_path).add(numbered(0)) == 0


def test_a_buffer_larger_than_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("pertools.support.checks.memory_limit", lambda: 10**6)
    images = np.random.default_rng(0).integers(0, 256, (300, 100, 100), np.uint8)
    with pytest.raises(ValueError, match="Disk"):
        pt.ReplayBuffer(300).extend(images)
    buffer = on_disk(tmp_path / "first", capacity=300)
    buffer.extend(images)
    buffer.save(tmp_path / "saved")
    for call in (lambda: copy.deepcopy(buffer), lambda: pt.ReplayBuffer.load(tmp_path / "saved")):
        with pytest.raises(ValueError, match="GB of memory"):
            call()
    loaded = pt.ReplayBuffer.load(tmp_path / "saved", storage=pt.Disk(tmp_path / "second"))
    assert_same(loaded.at(slice(None)), images)


def test_a_flush_on_a_full_disk_keeps_the_last_one_and_the_buffer(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    buffer = on_disk(tmp_path / "live", flush_every=0)
    buffer.add(numbered(0), 0), buffer.add(numbered(1), 1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            buffer.add(numbered(2), 2)
    assert len(pt.ReplayBuffer.load(shutil.copytree(tmp_path / "live", tmp_path / "copy"))) == 1
    buffer.add(numbered(3), 3)
    assert len(buffer) == 3
    assert_rows_match_priorities(buffer)


@pytest.mark.parametrize("parts", [[], [pt.Frames()]])
def test_checkpoints_and_copies_stay_valid_when_the_folder_moves_on(parts, tmp_path):
    buffer = on_disk(tmp_path / "live", *parts)
    train(buffer, 0, 15)
    buffer.save(tmp_path / "saved")
    pickled, copied = pickle.dumps(buffer), copy.deepcopy(buffer)
    expected = train(buffer, 15, 40)
    buffer.close()
    restarted = pt.Disk(tmp_path / "live", overwrite=True)
    loaded = [pt.ReplayBuffer.load(tmp_path / "saved", storage=s) for s in (None, restarted)]
    for twin in (*loaded, pickle.loads(pickled), copied):
        assert_same(train(twin, 15, 40), expected)


def test_objects_in_a_folder_need_the_opt_in(tmp_path):
    with on_disk(tmp_path) as buffer:
        buffer.add({1, 2})
    with pytest.raises(pt.CheckpointError, match="allow_pickle=True"):
        pt.ReplayBuffer.load(tmp_path)
    assert pt.ReplayBuffer.load(tmp_path, allow_pickle=True).at(0) == {1, 2}


@pytest.mark.parametrize("pattern", ["*cells-0-0.bin", "*.sqlite", "*.zip"])
def test_a_damaged_folder_is_refused(pattern, tmp_path):
    with on_disk(tmp_path) as buffer:
        train(buffer, 0, 5)
    with pytest.raises(pt.CheckpointError, match="load its folder"):
        pt.ReplayBuffer.load(next(tmp_path.glob("*.zip")))
    os.truncate(next(tmp_path.glob(pattern)), 0)
    with pytest.raises(ValueError, match="damaged"):
        pt.ReplayBuffer.load(tmp_path)
