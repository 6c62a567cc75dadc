"""A scheme's own `fade` and `signals`, which earlier versions stored under those names."""

import pickle
from dataclasses import make_dataclass
from pathlib import Path

import pytest

import pertools as pt
from tests.compatibility import own

HERE = Path(__file__).parent
every_file = pytest.mark.parametrize(
    "path",
    [
        HERE / release / f"own_clashing.{suffix}"
        for release in ("release_0.1", "release_0.2")
        for suffix in ("checkpoint", "pickle")
    ],
)


def load(path):
    is_pickle = path.suffix == ".pickle"
    return pickle.loads(path.read_bytes()) if is_pickle else pt.ReplayBuffer.load(path)


@every_file
def test_the_stored_values_go_to_the_renamed_fields_and_are_saved_there(path, tmp_path):
    load(path).save(tmp_path / "again")
    for buffer in (load(path), load(tmp_path / "again")):
        assert buffer.scheme == own.Clashing(own_fade=0.8, own_signals=3)
        assert buffer.scheme.fade is None


@every_file
def test_a_class_that_is_not_renamed_yet_is_refused_with_the_step(path, monkeypatch):
    fields = [("fade", float, 0.9), ("signals", int, 2)]
    before = make_dataclass("Clashing", fields, bases=(pt.Scheme,), frozen=True)
    monkeypatch.setattr(own, "Clashing", before)
    with pytest.raises((TypeError, ValueError), match="rename it to own_fade"):
        load(path)


@pytest.mark.parametrize(
    ("fade", "meant"), [({"type": "Fade", "half_life": 3}, pt.Fade(3)), ("none", None)]
)
def test_a_study_can_give_such_a_class_the_shared_fade(fade, meant):
    arm = {"type": "tests.compatibility.own:Clashing", "fade": fade}
    (point,) = pt.study.Study("cliffwalk", [arm]).points
    assert point.scheme == own.Clashing(fade=meant)


@pytest.mark.parametrize("name", ["max_replays", "revisit"])
def test_an_own_field_from_before_a_keyword_of_turnover_is_not_taken_for_it(name):
    state = pt.Sampler(4).state() | {"version": 3}
    before = make_dataclass("Own", [(name, int, 1)], bases=(pt.Scheme,), frozen=True)
    with pytest.raises(ValueError, match=f"{name} to own_{name}"):
        pt.Sampler.from_state(state, before())
    renamed = make_dataclass("Own", [(f"own_{name}", int, 1)], bases=(pt.Scheme,), frozen=True)
    scheme = renamed.__new__(renamed)
    scheme.__setstate__({name: 7})
    assert getattr(pt.Sampler.from_state(state, scheme).scheme, f"own_{name}") == 7
