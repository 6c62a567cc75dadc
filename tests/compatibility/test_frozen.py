"""What version 0.1 stored opens whole, and goes on as it would have."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import pytest

import pertools as pt
from tests.compatibility import frozen

FOLDER = Path(__file__).parent / "release_0.1"
EXPECTED = json.loads((FOLDER / "continuations.json").read_text())


def assert_same(found, expected, where="", rel=1e-6):
    """`found` may have gained keys. Its floats may round as another processor's do."""
    if isinstance(expected, dict):
        for key, part in expected.items():
            assert key in found, f"{where} has lost {key}"
            assert_same(found[key], part, f"{where}/{key}", rel)
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for place, part in enumerate(expected):
            assert_same(found[place], part, f"{where}/{place}", rel)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=rel, abs=rel * 1e-3, nan_ok=True), where
    else:
        assert found == expected, where


def stored(name):
    if "recorded." in name:
        return gzip.decompress((FOLDER / f"{name}.gz").read_bytes())
    return (FOLDER / name).read_bytes()


@pytest.mark.parametrize("name", frozen.BUFFERS)
def test_a_checkpoint(name, tmp_path):
    (tmp_path / "saved").write_bytes(stored(f"{name}.checkpoint"))
    holds_objects = name in ("objects", "mixed")
    buffer = pt.ReplayBuffer.load(tmp_path / "saved", allow_pickle=holds_objects)
    assert_same(frozen.BUFFERS[name][1](buffer), EXPECTED[name])


@pytest.mark.parametrize("name", frozen.BUFFERS | frozen.PICKLES)
def test_a_pickle(name):
    _, go_on = (frozen.BUFFERS | frozen.PICKLES)[name]
    assert_same(go_on(pickle.loads(stored(f"{name}.pickle"))), EXPECTED[name])


@pytest.mark.parametrize("name", sorted(frozen.BUFFERS.keys() - {"curious_alpha_1"}))
def test_the_same_program_draws_the_same(name):
    """The exception is a scheme whose first priority was wrong, and has been corrected."""
    make, go_on = frozen.BUFFERS[name]
    assert_same(go_on(make())["drawn"], EXPECTED[name]["drawn"])


@pytest.mark.parametrize("name", ["mixed", "next_step"])
def test_a_disk_folder(name, tmp_path):
    folder = shutil.copytree(FOLDER / f"{name}.disk", tmp_path / "copy")
    with pt.ReplayBuffer.load(folder, allow_pickle=True) as buffer:
        assert_same(frozen.BUFFERS[name][1](buffer), EXPECTED[name])
    with pt.ReplayBuffer.load(folder, allow_pickle=True) as buffer:
        assert_same(frozen.plain(buffer.at(slice(-4, None))), EXPECTED[name]["items_later"])


@pytest.mark.parametrize("name", ["priorities.csv", "priorities.txt"])
def test_a_priority_table(name):
    buffer = pt.ReplayBuffer.load(FOLDER / "rank.checkpoint")
    buffer.priorities[buffer.ids()] = 77.0
    buffer.priorities.read(FOLDER / name)
    assert list(buffer.priorities.values()) == EXPECTED["rank"]["stored"]["priority"]


def test_a_study_of_ones_own_code_opens_and_runs_again(tmp_path):
    results = shutil.copytree(FOLDER / "results", tmp_path / "results")
    assert_same(frozen.study_tables(pt.study.load(results)), EXPECTED["study"])
    again = pt.study.run(FOLDER / "study.toml", results, report=False)
    assert_same(frozen.study_tables(again), EXPECTED["study"])
    assert "normalized" not in again.table("runs")


@pytest.mark.parametrize("name", frozen.AGENTS)
def test_a_prioritized_dqn_and_its_replay_buffer(name):
    pytest.importorskip("stable_baselines3")
    import gymnasium

    from pertools.integrations.sb3 import PrioritizedDQN

    model = PrioritizedDQN.load(FOLDER / f"{name}.zip", gymnasium.make("CartPole-v1"), "cpu")
    model.load_replay_buffer(FOLDER / f"{name}.pkl", truncate_last_traj=False)
    assert_same(frozen.go_on_with_agent(model), EXPECTED[name], rel=1e-4)
    steps, added = model.buffer.sampler.steps, model.buffer.sampler.added
    model.learn(16, reset_num_timesteps=False)
    assert model.num_timesteps == 64
    assert model.buffer.sampler.steps == steps + 4
    assert model.buffer.sampler.added >= added + 14  # Up to two steps stay pending.
