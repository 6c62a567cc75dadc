"""What a window reads, what it counts, and how its steps are written back."""

import numpy as np
import pytest

import pertools as pt
from tests.views.support import episode, filled, linked


def counted(count=5, **keywords):
    """Episodes of three steps, whose `t` starts from 1."""
    t = np.arange(1, count + 1)
    return filled({"t": t, "state": np.zeros((count, 2)), "done": t % 3 == 0}, **keywords)


def replays(buffer):
    return buffer.snapshot().replays.tolist()


def test_only_the_named_fields_are_read():
    buffer = filled(episode(3, reward=1.0))
    data = buffer.get(buffer.ids(1), view=pt.Window(3, fields=("reward", "obs.achieved_goal")))
    expected = {"obs": {"achieved_goal": [[[1], [2], [0]]]}, "reward": [[1, 1, 0]]}
    np.testing.assert_equal(data, expected | {"mask": [[True, True, False]]})


def test_ids_are_those_of_the_steps_with_minus_one_as_padding():
    buffer = counted(7, capacity=5)
    c, d, e, f, g = buffer.ids().tolist()
    windows = buffer.get([c, d, e, g], view=pt.Window(2, before=1, ids=True))["ids"]
    assert windows.tolist() == [[-1, c, -1], [-1, d, e], [d, e, f], [-1, g, -1]]


@pytest.mark.parametrize("where", ["memory", "device", "mix"])
def test_a_padded_window_is_written_back_to_its_real_steps_alone(where):
    if where == "device":
        pytest.importorskip("torch")
    source = buffer = counted(storage=pt.Device("cpu") if where == "device" else None)
    if where == "mix":
        source = pt.Mix({"other": counted(), "own": buffer}, shares={"other": 0, "own": 1}, seed=0)
    drawn = source.sample(50).ids
    fourth = drawn[np.asarray(source.get(drawn)["t"]) == 4][:1]
    data = source.get(fourth, view=pt.Window(3, before=1, ids=True))
    source.set(data["ids"], {"state": data["state"] + 7}, mask=data["mask"])
    source.update(data["ids"], [[np.nan, 2, 3, np.nan]], mask=data["mask"])
    assert buffer.at(slice(None))["state"][:, 0].tolist() == [0, 0, 0, 7, 7]
    np.testing.assert_equal(buffer.snapshot().error.tolist(), [np.nan] * 3 + [2, 3])
    assert buffer.stale_updates == 0


@pytest.mark.parametrize("mask", [None, [True, True], [[True, False]]])
def test_an_id_of_minus_one_is_refused_unless_it_is_masked(mask):
    buffer = counted()
    ids = [buffer.ids()[1], -1]
    with pytest.raises((ValueError, KeyError, IndexError), match=r"-1|mask must"):
        buffer.update(ids, [1.0, 1.0], mask=mask)
    with pytest.raises((ValueError, KeyError, IndexError), match=r"-1|mask must"):
        buffer.set(ids, {"t": [9, 9]}, mask=mask)
    assert buffer.at(slice(None))["t"].tolist() == [1, 2, 3, 4, 5]
    assert buffer.snapshot().error.isna().all()


def test_each_real_step_of_a_sampled_window_is_replayed_and_the_drawn_one_observed():
    buffer = counted(8, recorder=pt.Recorder(every=1))
    view = pt.Window(2, before=1)
    buffer.get(buffer.ids(), view=view)
    assert replays(buffer) == [0] * 8
    steps = np.concatenate([buffer.sample(6, view=view).data["t"] for _ in range(5)])
    assert replays(buffer) == np.bincount(steps.ravel(), minlength=9)[1:].tolist()
    observed = buffer.recorder.items().sort_values("id").observed
    assert observed.tolist() == np.bincount(steps[:, 1], minlength=9)[1:].tolist()


def test_curious_replay_counts_the_steps_of_its_windows():
    buffer = linked(10_000, pt.CuriousReplay(), episodes=pt.Episodes(64), recorder=pt.Recorder())
    buffer.extend({"t": np.arange(10_000), "done": np.zeros(10_000, bool)})
    for _ in range(100):
        data = buffer.sample(16, view=pt.Window(64, ids=True)).data
        buffer.update(data["ids"], np.ones((16, 64)), mask=data["mask"])
    counts = np.array(replays(buffer))
    assert counts.mean() == pytest.approx(10.24)
    assert (counts == 0).mean() < 0.01
    assert buffer.recorder.distribution().never_replayed.iloc[-1] < 0.01


def test_before_draws_only_steps_with_their_burn_in():
    buffer = counted(8, capacity=7, episodes=pt.Episodes(before=1))
    windows = buffer.sample(64, view=pt.Window(1, before=1)).data["t"]
    assert np.unique(windows, axis=0).tolist() == [[2, 3], [4, 5], [5, 6], [7, 8]]
