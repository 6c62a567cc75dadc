"""Which fields end an episode, and which must be declared first."""

import numpy as np
import pytest

import pertools as pt
from tests.episodes.support import lengths, linked, returns, store, suggested

T = np.arange(4)
STEPS = {"reward": np.ones(4), "next_obs": T}  # Without an `obs`, no gap can help.
both_ways = pytest.mark.parametrize("one_by_one", [False, True])


def test_a_tuples_flag_must_be_declared():
    steps = [(np.full(2, t), 0, 1.0, np.full(2, t + 1), t == 1) for t in range(4)]
    assert suggested(steps) == {"4": "done"}
    assert lengths(store(linked(end_flags={"4": "done"}), steps)) == [2, 2]


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ({"obs": T}, "<its name>"),
        ({"obs": T > 1, "action": T > 2, "is_demo": T > 0}, "<its name>"),
        ({"finished": T > 2, "is_demo": T > 0, "obs": T}, "finished"),
        ({"over": np.zeros((4, 2), bool)}, "<its name>"),
    ],
)
def test_only_a_likely_flag_is_proposed(steps, name):
    assert suggested(steps) == {name: "done"}


def test_steps_without_a_marker_need_an_empty_declaration_or_their_ends():
    assert lengths(store(linked(end_flags={}), STEPS)) == [4]
    assert lengths(store(linked(end_flags={}), STEPS | {"done": T == 0})) == [1, 3]
    assert suggested(STEPS | {"masks": T}, end_flags={}) == {"masks": "continues"}
    buffer = linked()
    buffer.extend(STEPS, ends=T == 2)
    assert lengths(buffer) == [3, 1]
    assert returns(buffer)[1] == [0.125, 0.25, 0.5, 0.5]


def test_a_scheme_that_spreads_priorities_asks_too_and_a_plain_buffer_does_not():
    steps = {"episode_index": T // 2}
    assert len(pt.ReplayBuffer(9).extend(steps | {"dones": np.zeros((4, 2))})) == 4
    with pytest.raises(ValueError, match="'episode_index': 'episode'"):
        pt.ReplayBuffer(9, pt.PSER()).extend(steps)
    buffer = pt.ReplayBuffer(9, pt.PSER(), end_flags={"episode_index": "episode"})
    ids = buffer.extend(steps, np.full(4, 0.01))
    buffer.update(ids[3:], [100.0])
    assert (buffer.snapshot().priority > 1).tolist() == [False, False, True, True]


@both_ways
@pytest.mark.parametrize(
    ("name", "values", "meaning"),
    [
        ("episode_index", [5, 5, 2, 2], "episode"),
        ("trajectory", ["a", "a", "b", "b"], "episode"),
        ("is_first", T % 2 == 0, "starts"),
        ("episode_starts", [1.0, 0, 1, 0], "starts"),
    ],
)
def test_a_start_or_an_id_truncates_the_episode_before(name, values, meaning, one_by_one):
    steps = STEPS | {name: np.array(values)}
    assert suggested(steps) == suggested(steps | {"done": T < 0}) == {name: meaning}
    buffer = store(linked(end_flags={name: meaning}), steps, one_by_one)
    assert returns(buffer) == ([1.5, 1, 1.5, 1], [0.25, 0.5, 0.25, 0.5])
    assert lengths(store(linked(end_flags={name: None}), steps, one_by_one)) == [4]


@both_ways
@pytest.mark.parametrize(
    ("flags", "declared"),
    [
        ({"terminals": T == 3, "episode_terminals": T % 2}, {"episode_terminals": "done"}),
        ({"terminated": T == 3, "is_truncated": T == 1}, {"is_truncated": "truncated"}),
        ({"dones": T % 2, "masks": 1.0 * (T != 3)}, {"masks": "continues"}),
    ],
)
def test_a_second_flag_tells_a_timeout_from_a_termination(flags, declared, one_by_one):
    assert suggested(STEPS | flags) == declared
    buffer = store(linked(end_flags=declared), STEPS | flags, one_by_one)
    assert returns(buffer) == ([1.5, 1, 1.5, 1], [0.25, 0.5, 0, 0])


def test_terminals_that_only_cut_beside_masks():
    cut = STEPS | {"terminals": 1.0 * (T == 3), "masks": np.ones(4)}
    flags = {"terminals": "truncated", "masks": "continues"}
    assert suggested(cut) == suggested(cut, end_flags={"masks": "continues"}) == flags
    assert returns(store(linked(end_flags=flags), cut))[1] == [0.125, 0.125, 0.25, 0.5]
    success = store(linked(end_flags=flags), cut | {"masks": 1.0 * (T != 1)})
    assert returns(success) == ([1.5, 1, 1.5, 1], [0, 0, 0.25, 0.5])
    agreeing = store(linked(end_flags={"masks": "continues"}), cut | {"masks": T != 3})
    assert returns(agreeing)[1] == [0.125, 0, 0, 0]


@pytest.mark.parametrize("name", ["dones", "terminations", "terminated"])
def test_a_flag_for_each_environment_or_agent_is_refused(name):
    flags = np.zeros((4, 2), bool)
    assert suggested({name: flags, "truncated": T == 3}) == {name: None}
    by_agent = {name: {"a": T == 1, "b": T == 2}}
    assert suggested(by_agent) == {f"{name}.a": None, f"{name}.b": None}
    assert lengths(store(linked(end_flags={name: None}), {name: flags})) == [4]


def test_fields_that_only_resemble_markers_are_left_alone():
    others = {"masks": np.ones((4, 3), bool), "timeout": T * 1.0, "terminal": list("abcd")}
    assert lengths(store(linked(), others | {"done": T == 2})) == [3, 1]


def test_a_declared_field_must_exist():
    with pytest.raises(ValueError, match=r"names the field 'dne'.*did you mean 'done'"):
        linked(end_flags={"dne": "done"}).add({"done": False})


@both_ways
def test_a_flag_within_an_object_tells_a_timeout(one_by_one):
    infos = [{"cut": t == 1} for t in range(4)]
    buffer = linked(end_flags={"info.cut": "truncated"}, storage=pt.Objects("info"))
    store(buffer, STEPS | {"done": T % 2 == 1, "info": infos}, one_by_one)
    assert returns(buffer)[1] == [0.25, 0.5, 0, 0]
    assert buffer.get(buffer.ids(), view=pt.NStep(3, 0.5))["info"].tolist() == infos


@pytest.mark.parametrize("device", [False, True])
def test_a_flag_that_is_set_ends_the_episode(device):
    if device:
        pytest.importorskip("torch")
    buffer = linked(storage=pt.Device("cpu") if device else None)
    ids = buffer.extend(STEPS | {"terminated": T < 0})
    buffer.set(ids[[1, 2, 2]], {"terminated": [True, True, False]})
    assert returns(buffer, gamma=1) == ([2, 1, 2, 1], [0, 0, 1, 1])
    with pytest.raises(ValueError, match="cannot take an end back"):
        buffer.set(ids[1], {"terminated": False})
    buffer.set(ids[3], {"terminated": True})
    buffer.extend(STEPS | {"terminated": T < 0})
    assert lengths(buffer) == [2, 2, 4]


@pytest.mark.parametrize("meaning", ["starts", "episode"])
def test_a_start_or_an_id_cannot_be_set(meaning):
    buffer = store(linked(end_flags={"x": meaning}), {"x": T * 0})
    with pytest.raises(ValueError, match="change a start or an episode's id"):
        buffer.set(buffer.ids(2), {"x": [1]})
    assert not buffer.at(slice(None))["x"].any()
