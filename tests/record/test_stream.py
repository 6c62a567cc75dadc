import os
import pickle
import warnings

import pandas as pd
import pytest

import pertools as pt
from pertools import record
from pertools.record import stream


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(stream, "PART_ROWS", 30)


def assert_same(disk, memory):
    assert disk.keys() == memory.keys()
    for name in memory:
        pd.testing.assert_frame_equal(disk[name], memory[name], obj=name)


def test_the_folder_is_complete_when_memory_is_thinned(loop, tmp_path):
    options = {"every": 20, "true_errors": loop.truth}
    thinned = loop(folder=tmp_path / "a", max_batches=4, max_looks=2, max_histograms=2, **options)
    whole = loop(**options)
    thinned.run(50)
    assert len(record.load(tmp_path / "a")["batches"]) == 40
    thinned.recorder.flush()
    thinned.run(55), whole.run(105)
    thinned.recorder.flush()
    assert len(thinned.recorder.batches()) <= 4
    assert_same(record.load(tmp_path / "a"), whole.recorder.tables())
    assert len(pd.read_parquet(tmp_path / "a" / "batches")) == 105


def test_a_flush_at_a_look_repeats_no_step(loop, tmp_path):
    run = loop(every=10, folder=tmp_path)
    run.run(20)
    run.recorder.flush()
    disk = record.load(tmp_path)
    pd.testing.assert_frame_equal(disk["distribution"], run.recorder.distribution())
    assert disk["histograms"].query("quantity == 'weight'")["count"].sum() == 160


def test_resuming_forgets_what_came_after_the_checkpoint(loop, tmp_path):
    run, whole = loop(every=10, folder=tmp_path), loop(every=10)
    run.run(25)
    checkpoint = pickle.dumps(run)
    run.run(60, batch_size=3)
    run.recorder.flush()
    run = pickle.loads(checkpoint)
    run.buffer.recorder.connect(folder=tmp_path)
    run.run(30), whole.run(55)
    run.buffer.recorder.flush()
    assert_same(record.load(tmp_path), whole.recorder.tables())


def test_other_folders_are_left_alone(loop, tmp_path):
    loop(folder=tmp_path / "run").run(1)
    with pytest.raises(ValueError, match="holds another recording"):
        pt.Recorder(folder=tmp_path / "run")
    with pytest.raises(ValueError, match="not an empty folder"):
        pt.Recorder(folder=tmp_path)
    with pytest.raises(ValueError, match="not a recording"):
        record.load(tmp_path)
    (tmp_path / "run" / "recording.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="upgrade pertools"):
        record.load(tmp_path / "run")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_its_parents_folder_alone(loop, tmp_path):
    run = loop(every=10, folder=tmp_path)
    run.run(25)
    run.recorder.flush()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    if (child := os.fork()) == 0:
        try:
            with warnings.catch_warnings(record=True) as caught:
                run.run(30)
                run.recorder.flush()
            os._exit(not any("parent's recording" in str(one.message) for one in caught))
        finally:
            os._exit(2)
    status = os.waitpid(child, 0)[1]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
    assert status == 0


def test_a_reader_on_windows_does_not_end_the_run(loop, tmp_path, monkeypatch):
    refusals, replace = [PermissionError("in use")] * 2, os.replace

    def busy(source, target):
        if refusals:
            raise refusals.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", busy)
    loop(every=10, folder=tmp_path).run(10)
    assert len(record.load(tmp_path)["batches"]) == 10


def test_a_recorder_flushes_after_its_buffer_is_gone(loop, tmp_path):
    run = loop(every=10, folder=tmp_path)
    run.run(25)
    recorder = run.recorder
    del run
    recorder.flush()
    assert record.load(tmp_path)["distribution"].step.tolist() == [10, 20, 25]
