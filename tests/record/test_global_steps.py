import pickle

import numpy as np
import pytest

import pertools as pt
from pertools import record
from pertools.record import global_steps


def test_tables_callback_and_folder_have_the_users_step(loop, tmp_path, monkeypatch):
    monkeypatch.setattr(global_steps, "_FEWEST_TO_PRUNE", 8)
    logged = []
    run = loop(
        step=lambda: 4 * run.added, every=10, folder=tmp_path, max_batches=8, max_looks=4,
        callback=lambda step, scalars: logged.append(step), by="tag", capacity=20, filled=15,
    )  # fmt: skip
    run.run(95)
    run.recorder.flush()
    assert logged == [4 * (15 + calls) for calls in range(10, 100, 10)]
    for tables in (run.recorder.tables(), record.load(tmp_path)):
        for name in ("batches", "distribution", "histograms", "groups"):
            calls = tables[name].step + (name == "batches")
            assert tables[name].global_step.tolist() == (4 * (15 + calls)).tolist()
    assert len(run.recorder._global_steps.calls) < 40
    ax = pt.plots.over_time(run.recorder)
    assert (ax.get_xlabel(), ax.lines[0].get_xdata()[-1]) == ("global step", 440)


@pytest.mark.parametrize("by_pickle", [False, True])
def test_a_restored_recorder_keeps_its_steps_and_mixes_no_axes(loop, tmp_path, by_pickle):
    run = loop(step=lambda: np.int32(7))
    run.run(2)
    run.buffer.save(tmp_path / "saved")
    copy = pt.ReplayBuffer.load(tmp_path / "saved")
    copy = pickle.loads(pickle.dumps(run.buffer)) if by_pickle else copy
    with pytest.raises(ValueError, match="step="):
        copy.recorder.connect(callback=print)
    copy.sample(1)
    copy.recorder.connect(step=lambda: 9)
    copy.sample(1)
    np.testing.assert_equal(copy.recorder.batches().global_step.to_numpy(), [7, 7, np.nan, 9])


def test_a_step_is_a_function_that_gives_a_whole_number(loop):
    with pytest.raises(TypeError, match="step must be a function"):
        pt.Recorder(step=3)
    with pytest.raises(ValueError, match="whole number"):
        loop(step=lambda: 0.5).run(1)
