"""What earlier releases stored opens whole."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import pertools as pt
from pertools import record
from tests.compatibility.stored import CAPACITY, GAMMA, SCHEMES, STEPS, frames, play
from tests.compatibility.test_frozen import redraw


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


@pytest.mark.parametrize(
    "name", [*(f"{name}.checkpoint" for name in SCHEMES), "rank.pickle", "rank.disk"]
)
def test_a_buffer_has_its_items_and_goes_on_as_it_would_have(folder, name, monkeypatch):
    path = folder / name
    is_pickle = path.suffix == ".pickle"
    with pickle.loads(path.read_bytes()) if is_pickle else pt.ReplayBuffer.load(path) as buffer:
        assert buffer.scheme == SCHEMES[path.stem]
        items, t = buffer.at(slice(None)), np.arange(STEPS - 1 - CAPACITY, STEPS - 1)
        assert np.array_equal(items["obs"], [frames(step) for step in t])
        assert np.array_equal(items["next_obs"], [frames(step + 2) for step in t])
        assert np.array_equal(items["reward"], t + GAMMA * (t + 1))
        assert items["note"].tolist() == [f"step №{step}" for step in t]
        expected = json.loads((folder / "continuations.json").read_text())[path.stem]
        redraw(monkeypatch, [ids for ids, _ in expected])
        np.testing.assert_allclose(play(buffer, STEPS, STEPS + 5), expected, rtol=1e-6)


def test_objects(folder):
    buffer = pt.ReplayBuffer.load(folder / "objects.checkpoint", allow_pickle=True)
    assert buffer.at(slice(None)).tolist() == [{1, 2}, None]
    assert list(buffer.priorities.values()) == [3, 4]


def test_a_recorder_and_its_folder(folder):
    saved = pt.ReplayBuffer.load(folder / "proportional.checkpoint").recorder.batches()
    for batches in (saved, record.load(folder / "recording")["batches"]):
        np.testing.assert_allclose(batches.beta, 0.4 + 0.6 * np.arange(STEPS - 1) / 50)


def test_a_study_file_and_its_results(folder):
    planned = pt.study.dry_run(folder / "study.toml")
    results = pt.study.load(folder / "results")
    runs = results.table("runs")
    assert sorted(zip(runs.arm, runs.seed, strict=True)) == sorted((r.arm, r.seed) for r in planned)
    assert runs.status.tolist() == ["ok"] * 6
    assert runs.arm.iloc[-1] in results.report().read_text(encoding="utf-8")
