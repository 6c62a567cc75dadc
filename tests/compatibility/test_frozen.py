"""What version 0.1 stored opens whole, and goes on with the same sampling distribution."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import pertools as pt
from tests.compatibility import frozen
from tests.compatibility.frozen import STORED_AT
from tests.sampling import naive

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


def redraw(monkeypatch, batches):
    """Have each draw give the ids that the release drew, with today's probabilities and weights."""
    batches = iter(batches)

    def sample(owner, n):
        sampler = getattr(owner, "sampler", owner)
        ids, every = np.array(next(batches)), sampler.columns()["probability"]
        chances = sampler.columns(ids)["probability"]
        weights = naive.weights(chances, every[every > 0], sampler.beta, sampler.scheme.normalize)
        draw(sampler, n)
        return pt.Draw(sampler.slots(ids), ids, weights.astype(np.float32), chances)

    draw = pt.Sampler.sample
    monkeypatch.setattr(pt.Sampler, "sample", sample)
    monkeypatch.setattr(pt.ReplayBuffer, "sample", sample)


def before_it_was_stored(table):
    steps = table["step"]
    return {
        name: values[: sum(step < STORED_AT for step in steps)] for name, values in table.items()
    }


def assert_goes_on(loaded, name, monkeypatch):
    expected, go_on = EXPECTED[name], (frozen.BUFFERS | frozen.PICKLES)[name][1]
    if name.startswith("sampler"):
        drawn = expected[0] if name == "sampler_recorded" else expected
        redraw(monkeypatch, [draw["ids"]["values"] for _, draw in drawn])
        if name == "sampler_recorded":
            assert_same(frozen.plain(loaded.recorder.batches()), before_it_was_stored(expected[1]))
        return assert_same(frozen.play_sampler(loaded), drawn)
    if name == "laber":
        data, ids = expected[:2]
        assert loaded.multiple == 2 and len(loaded.sample(4).ids) == 4
        return assert_same(frozen.plain(loaded.buffer.get(ids["values"])), data)
    if "drawn" in expected:
        redraw(monkeypatch, [batch[0] for batch in expected["drawn"] if batch])
        found = go_on(loaded)
        if "replays" in (getattr(loaded, "buffer", loaded).scheme.depends_on or ()):
            # The draws that were really made have changed later masses.
            found["drawn"], expected = (
                found["drawn"][:1],
                expected | {"drawn": expected["drawn"][:1]},
            )
        if "recorder" in expected:
            tables = {key: expected["recorder"][key] for key in ("distribution", "staleness")}
            tables["batches"] = before_it_was_stored(expected["recorder"]["batches"])
            found["recorder"]["batches"] = before_it_was_stored(found["recorder"]["batches"])
            expected = expected | {"recorder": tables}
        return assert_same(found, expected)
    return assert_same(go_on(loaded), expected)


@pytest.mark.parametrize("name", frozen.BUFFERS)
def test_a_checkpoint(name, tmp_path, monkeypatch):
    (tmp_path / "saved").write_bytes(stored(f"{name}.checkpoint"))
    holds_objects = name in ("objects", "mixed")
    buffer = pt.ReplayBuffer.load(tmp_path / "saved", allow_pickle=holds_objects)
    assert_goes_on(buffer, name, monkeypatch)


@pytest.mark.parametrize("name", frozen.BUFFERS | frozen.PICKLES)
def test_a_pickle(name, monkeypatch):
    assert_goes_on(pickle.loads(stored(f"{name}.pickle")), name, monkeypatch)


@pytest.mark.parametrize("name", ["mixed", "next_step"])
def test_a_disk_folder(name, tmp_path, monkeypatch):
    folder = shutil.copytree(FOLDER / f"{name}.disk", tmp_path / "copy")
    with pt.ReplayBuffer.load(folder, allow_pickle=True) as buffer:
        assert_goes_on(buffer, name, monkeypatch)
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
    planned = {key: EXPECTED["study"]["runs"][key] for key in ("arm", "seed", "status")}
    assert_same(frozen.study_tables(again)["runs"], planned)
    assert "normalized" not in again.table("runs")


@pytest.mark.parametrize("name", frozen.AGENTS)
def test_a_prioritized_dqn_and_its_replay_buffer(name, monkeypatch):
    pytest.importorskip("stable_baselines3")
    import gymnasium

    from pertools.integrations.sb3 import PrioritizedDQN

    model = PrioritizedDQN.load(FOLDER / f"{name}.zip", gymnasium.make("CartPole-v1"), "cpu")
    model.load_replay_buffer(FOLDER / f"{name}.pkl", truncate_last_traj=False)
    with monkeypatch.context() as patch:
        redraw(patch, [batch[0] for batch in EXPECTED[name]["drawn"]])
        assert_same(frozen.go_on_with_agent(model), EXPECTED[name], rel=1e-4)
    steps, added = model.buffer.sampler.steps, model.buffer.sampler.added
    model.learn(16, reset_num_timesteps=False)
    assert model.num_timesteps == 64
    assert model.buffer.sampler.steps == steps + 4
    assert model.buffer.sampler.added >= added + 14  # Up to two steps stay pending.
