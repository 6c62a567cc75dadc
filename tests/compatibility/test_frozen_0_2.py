"""What version 0.2 stored opens whole, and takes further steps as it would have."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import pytest

import pertools as pt
from tests.compatibility import frozen_0_2 as frozen
from tests.compatibility.test_frozen import assert_same

FOLDER = Path(__file__).parent / "release_0.2"
EXPECTED = json.loads((FOLDER / "continuations.json").read_text())
CASES = frozen.BUFFERS | frozen.MIXES | frozen.PICKLES


def stored(name):
    if name.startswith(("device.", "values.")):
        pytest.importorskip("torch")
    if name.startswith("recorded."):
        return gzip.decompress((FOLDER / f"{name}.gz").read_bytes())
    return (FOLDER / name).read_bytes()


@pytest.mark.parametrize("name", frozen.BUFFERS | frozen.MIXES)
def test_a_checkpoint(name, tmp_path):
    (tmp_path / "saved").write_bytes(stored(f"{name}.checkpoint"))
    loaded = (pt.Mix if name in frozen.MIXES else pt.ReplayBuffer).load(tmp_path / "saved")
    assert_same(CASES[name][1](loaded), EXPECTED[name])


@pytest.mark.parametrize("name", CASES)
def test_a_pickle(name):
    assert_same(CASES[name][1](pickle.loads(stored(f"{name}.pickle"))), EXPECTED[name])


@pytest.mark.parametrize("name", ["pins", "linked_writer"])
def test_a_disk_folder(name, tmp_path):
    folder = shutil.copytree(FOLDER / f"{name}.disk", tmp_path / "copy")
    with pt.ReplayBuffer.load(folder) as buffer:
        assert_same(CASES[name][1](buffer), EXPECTED[name])
    with pt.ReplayBuffer.load(folder) as buffer:
        assert_same(frozen.contents(buffer, frozen.BOTH), EXPECTED[name]["later"])


def test_a_recording():
    assert_same(frozen.recording_tables(FOLDER / "recording"), EXPECTED["recording"])


def test_a_study_with_tasks_and_tuning(tmp_path):
    results = pt.study.load(shutil.copytree(FOLDER / "results", tmp_path / "results"))
    assert_same(frozen.study_tables(results), EXPECTED["study"])
    planned = pt.study.dry_run(FOLDER / "study.toml")
    assert {run.task for run in planned} == {"short", "long"}


@pytest.mark.parametrize("name", frozen.AGENTS)
def test_an_agent_and_its_replay_buffer(name, tmp_path):
    pytest.importorskip("stable_baselines3")
    kind, env = frozen.agent_class_and_env(name)
    moved = {}
    if name == "ddpg":
        moved["storage"] = pt.Disk(shutil.copytree(FOLDER / "ddpg.disk", tmp_path / "disk"))
    model = kind.load(FOLDER / f"{name}.zip", env, "cpu", **moved)
    if moved:
        assert_same(frozen.go_on_with_agent(model), EXPECTED[name])
    assert list(model.buffer.sampler.progress) == EXPECTED[name]["progress"]
    model.load_replay_buffer(FOLDER / f"{name}.pkl", truncate_last_traj=False)
    assert_same(frozen.go_on_with_agent(model), EXPECTED[name])
    steps = model.buffer.sampler.steps
    model.learn(8, reset_num_timesteps=False)
    assert model.num_timesteps == 56
    assert model.buffer.sampler.steps > steps


def test_a_combination_that_is_now_refused_names_the_call_that_mends_it():
    buffer = pt.ReplayBuffer.load(FOLDER / "horizon_lowest.checkpoint")
    with pytest.raises(ValueError, match=r'evict="lowest".*set_scheme'):
        buffer.sample(2)
    buffer.set_scheme(pt.DictPriority(evict="oldest"))
    assert buffer.sample(2, view=pt.Window(2)).data["mask"].all()

    mix = pt.Mix.load(FOLDER / "mix_disagreeing.checkpoint")
    with pytest.raises(ValueError, match=r"one normalize.*set_scheme"):
        mix.sample(2)
    mix.buffers["online"].set_scheme(pt.Proportional())
    assert mix.sample(8).weights.max() == 1
