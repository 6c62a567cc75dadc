"""Ends that only the observations show, and steps that cannot be one stream."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pertools as pt
from tests.episodes.support import lengths, linked, returns, store

both_ways = pytest.mark.parametrize("one_by_one", [False, True])


def walk(obs, **more):
    """Steps without a raised flag, each of which leads to the next number."""
    obs = np.array(obs, float)
    return {"obs": obs, "next_obs": obs + 1, "reward": np.ones(len(obs)), "done": obs < 0, **more}


@both_ways
@pytest.mark.parametrize("storage", ["memory", "finite", "device"])
def test_a_dropped_step_truncates_its_episode(storage, one_by_one):
    if storage == "device":
        pytest.importorskip("torch")
    parts = {"memory": None, "finite": pt.Finite(), "device": pt.Device("cpu")}[storage]
    buffer = store(linked(storage=parts), walk([0, 1, 2, 100]), one_by_one)
    assert returns(buffer) == ([1.75, 1.5, 1, 1], [0.125, 0.25, 0.5, 0.5])


@pytest.mark.parametrize(
    "names",
    [
        ("observations", "next_observations"),
        ("obs", "next_observation"),
        ("state", "next_state"),
        ("obs", "obs2"),
        ("obs_t", "obs_tp1"),
        ("obs", "nextObs"),
        ("observation.state", "next.observation.state"),
    ],
)
def test_the_observation_is_found_by_its_usual_names(names):
    steps = dict(zip(names, ([0, 1, 7], [1, 2, 8]), strict=True))
    assert lengths(store(linked(end_flags={}), steps)) == [2, 1]


@both_ways
def test_leaves_are_compared_where_shapes_agree_in_the_narrower_dtype(one_by_one):
    at = np.array([0.1, np.nan, 0.3, 0.4, 0.5])
    steps = {"obs.x": at[:-1], "next_obs.x": at[1:].astype(np.float32)}
    steps |= {"obs.stack": np.zeros((4, 3)), "next_obs.stack": np.ones((4, 1))}
    steps |= {"obs.room": list("aaab"), "next_obs.room": list("aaab")}
    assert lengths(store(linked(end_flags={}), steps, one_by_one)) == [3, 1]


@both_ways
def test_a_link_after_a_marked_end_is_no_gap(one_by_one):
    for marker in ({"done": np.ones(30, bool)}, {"first": np.ones(30)}, {"id": np.arange(30)}):
        flags = {name: {"first": "starts", "id": "episode"}.get(name, name) for name in marker}
        buffer = store(linked(end_flags=flags), walk(np.zeros(30), **marker), one_by_one)
        assert lengths(buffer) == [1] * 30


@both_ways
def test_8_gaps_in_64_links_pass_and_9_do_not(one_by_one):
    steps = np.arange(150)
    assert lengths(store(linked(), walk(steps % 8), one_by_one)) == [8] * 18 + [6]
    crowded = steps + 100 * (steps // 8) - 100 * (steps >= 72) + 1000 * (steps >= 71)
    buffer = linked()
    with pytest.raises(ValueError, match="more than 8 of the last 64"):
        store(buffer, walk(crowded), one_by_one)
    assert len(buffer) == 71 * one_by_one


def test_shuffled_rows_and_a_row_for_each_environment_are_refused():
    buffer = linked()
    with pytest.raises(ValueError, match="'obs' is not the previous step's 'next_obs'"):
        buffer.extend(walk(np.random.default_rng(0).permutation(50)))
    for t in range(2):
        buffer.extend(walk(t + 100 * np.arange(4)))
    with pytest.raises(ValueError, match="a writer for several environments"):
        buffer.extend(walk(2 + 100 * np.arange(4)))
    assert lengths(buffer) == [1] * 8


@both_ways
def test_observations_that_are_augmented_apart_go_unchecked(one_by_one):
    assert lengths(store(linked(check_gaps=False), walk(np.zeros(30)), one_by_one)) == [30]


@pytest.mark.parametrize(
    ("check_gaps", "obs", "expected"), [(True, 2, [3]), (True, 0, [2, 1]), (False, 2, [2, 1])]
)
def test_after_a_refused_step_only_the_observation_shows_that_one_follows(
    check_gaps, obs, expected
):
    buffer = store(linked(storage=pt.Finite(), check_gaps=check_gaps), walk([0, 1]), True)
    with pytest.raises(ValueError, match="reward"):
        store(buffer, walk([2], reward=[np.nan], done=[True]), True)
    assert lengths(store(buffer, walk([obs]), True)) == expected


def test_a_run_resumed_with_a_fresh_environment_begins_an_episode(tmp_path):
    store(linked(), walk([0, 1, 2]), True).save(tmp_path / "buffer")
    for obs, expected in [(0, [3, 1]), (3, [4])]:
        buffer = pt.ReplayBuffer.load(tmp_path / "buffer")
        assert lengths(store(buffer, walk([obs]), True)) == expected


@both_ways
def test_an_episode_that_another_living_thread_has_open_is_refused(one_by_one):
    buffer = linked()
    going, ending = {"done": [False, False]}, {"done": [False, True]}
    with ThreadPoolExecutor(1) as other:
        other.submit(store, buffer, ending, one_by_one).result()
        store(buffer, ending, one_by_one)
        other.submit(store, buffer, going, one_by_one).result()
        with pytest.raises(ValueError, match="a StepWriter of its own"):
            store(buffer, going, one_by_one)
    assert len(buffer) == 6
    assert len(store(buffer, going, one_by_one)) == 8


def test_threads_that_take_turns_are_told_apart_by_their_observations_and_then_refused():
    buffer = linked()
    with ThreadPoolExecutor(1) as other:
        for t in range(4):
            store(buffer, walk([t]), True)
            other.submit(store, buffer, walk([100 + t]), True).result()
        store(buffer, walk([4]), True)
        with pytest.raises(ValueError, match="one for each thread"):
            other.submit(store, buffer, walk([104]), True).result()
    assert lengths(buffer) == [1] * 9
