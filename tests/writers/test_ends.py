"""Where a StepWriter's episodes end: by markers as datasets have them, by gaps and by refusals."""

import threading

import numpy as np
import pytest

import pertools as pt
from tests.writers.naive import flushed, stored

N_STEP = pt.NStep(3, 0.5)


def written(steps, *parts, **keywords):
    writer = pt.StepWriter(pt.ReplayBuffer(999, **keywords), *parts)
    for step in steps:
        writer.add(step)
    return flushed(writer)


def steps_of(**columns):
    """Steps with reward 1, whose observations follow each other unless they are given."""
    count = len(next(iter(columns.values())))
    columns = {"obs": range(count), "reward": [1.0] * count} | columns
    columns.setdefault("next_obs", [obs + 1 for obs in columns["obs"]])
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def episodes_in(sequences):
    return [
        obs[mask].tolist() for obs, mask in zip(sequences["obs"], sequences["mask"], strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "meaning", "values"),
    [
        ("episode_index", "episode", [7, 7, 8, 8, 8]),
        ("trajectory", "episode", ["a", "a", "b", "b", "b"]),
        ("is_first", "starts", [True, False, True, False, False]),
        ("episode_starts", "starts", [1.0, 0.0, 1.0, 0.0, 0.0]),
        ("episode_terminals", "truncated", [0, 1, 0, 0, 0]),
        ("is_truncated", "truncated", [False, True, False, False, False]),
    ],
)
@pytest.mark.parametrize("beside", [{}, {"terminated": [False] * 5}], ids=["alone", "beside"])
def test_a_marker_is_refused_until_it_is_declared_and_then_cuts(name, meaning, values, beside):
    steps = steps_of(**{name: values}, **beside)
    for parts in [(N_STEP,), (None, pt.Sequences(4))]:
        with pytest.raises(ValueError, match=rf"end_flags=\{{'{name}'"):
            written(steps, *parts)
    items = written(steps, N_STEP, end_flags={name: meaning})
    assert items["reward"].tolist() == [1.5, 1, 1.75, 1.5, 1]
    assert items["discount"].tolist() == [0.25, 0.5, 0.125, 0.25, 0.5]
    items = written(steps, None, pt.Sequences(4), end_flags={name: meaning})
    assert episodes_in(items) == [[0, 1], [2, 3, 4]]


def test_a_writer_that_links_nothing_asks_for_nothing():
    steps = steps_of(obs=range(0, 40, 2), masks=[1] * 20, dones=[[True, False]] * 20)
    assert written(steps)["obs"].tolist() == list(range(0, 40, 2))


def test_without_any_marker_only_end_episode_cuts():
    with pytest.raises(ValueError, match=r"end_flags=\{\}"):
        written(steps_of(obs=[0, 1]), N_STEP)
    assert written(steps_of(obs=[0, 1]), N_STEP, end_flags={})["discount"].tolist() == [0.25, 0.5]


@pytest.mark.parametrize(("mask", "discounts"), [(1, [0.25, 0.5, 0.5]), (0, [0, 0, 0.5])])
def test_jaxrls_masks_tell_a_timeout_from_a_termination(mask, discounts):
    steps = steps_of(dones=[0.0, 1.0, 0.0], masks=[1.0, mask, 1.0])
    with pytest.raises(ValueError, match="'masks': 'continues'"):
        written(steps, N_STEP)
    items = written(steps, N_STEP, end_flags={"masks": "continues"})
    assert (items["reward"].tolist(), items["discount"].tolist()) == ([1.5, 1, 1], discounts)


@pytest.mark.parametrize(
    ("masks", "rewards", "discounts"),
    [
        ([1, 1, 1, 1], [1.75, 1.75, 1.5, 1], [0.125, 0.125, 0.25, 0.5]),
        ([1, 0, 1, 1], [1.5, 1, 1.5, 1], [0, 0, 0.25, 0.5]),
    ],
)
def test_ogbenchs_terminals_are_cuts_and_its_masks_successes(masks, rewards, discounts):
    steps = steps_of(terminals=[0, 0, 0, 1], masks=masks)
    with pytest.raises(ValueError, match="'masks'"):
        written(steps, N_STEP)
    items = written(steps, N_STEP, end_flags={"terminals": "truncated", "masks": "continues"})
    assert (items["reward"].tolist(), items["discount"].tolist()) == (rewards, discounts)


@pytest.mark.parametrize(
    "flags", [{"dones": [[0, 1]]}, {"terminations": [{"red": False, "blue": True}]}], ids=str
)
def test_a_flag_for_each_environment_or_agent_is_refused(flags):
    with pytest.raises(ValueError, match="must be one flag for each step"):
        written(steps_of(truncated=[False], **flags), N_STEP)


def test_d4rls_dropped_step_ends_the_episode_as_truncated():
    steps = steps_of(obs=[0, 1, 2, 100], reward=[1, 1, 1, 1000], terminals=[False] * 4)
    items = written(steps, N_STEP)
    assert items["reward"].tolist() == [1.75, 1.5, 1, 1000]
    assert items["next_obs"].tolist() == [3, 3, 3, 101]
    assert items["discount"].tolist() == [0.125, 0.25, 0.5, 0.5]
    assert episodes_in(written(steps, None, pt.Sequences(4))) == [[0, 1, 2], [100]]


def test_a_gap_ends_only_its_own_environments_episode():
    writer = pt.StepWriter(pt.ReplayBuffer(9, episodes=pt.Episodes()), num_envs=2)
    for obs in np.array([[0, 10], [1, 11], [2, 50]]):
        writer.add({"obs": obs, "next_obs": obs + 1, "done": [False, False]})
    windows = writer.buffer.get(writer.buffer.ids()[:2], view=pt.Window(3))
    assert episodes_in(windows) == [[0, 1, 2], [10, 11]]


@pytest.mark.parametrize("check_gaps", [True, False])
@pytest.mark.parametrize("as_view", [True, False])
def test_a_refused_terminal_step_still_ends_its_episode(check_gaps, as_view):
    keywords = {"storage": pt.Finite(), "episodes": pt.Episodes(), "check_gaps": check_gaps}
    writer = pt.StepWriter(pt.ReplayBuffer(9, **keywords), None if as_view else N_STEP)
    steps = steps_of(obs=[0, 1, 2, 100], reward=[1, 1, np.nan, 1000], terminated=[0, 0, 1, 0])
    writer.add(steps[0]), writer.add(steps[1])
    with pytest.raises(ValueError, match="finite"):
        writer.add(steps[2])
    writer.add(steps[3]), writer.end_episode()
    items = writer.buffer.get(writer.buffer.ids(), view=N_STEP if as_view else None)
    assert items["reward"].tolist() == [1.5, 1, 1000]
    assert items["discount"].tolist() == [0.25, 0.5, 0.5]


@pytest.mark.parametrize(("obs", "rewards"), [(2, [1.75, 1.5, 1]), (100, [1.5, 1, 1])])
@pytest.mark.parametrize("as_view", [True, False])
def test_a_resumed_run_goes_on_only_if_its_environment_does(obs, rewards, as_view, tmp_path):
    part, steps = None if as_view else N_STEP, steps_of(obs=[0, 1, obs], done=[False] * 3)
    writer = pt.StepWriter(pt.ReplayBuffer(9, episodes=pt.Episodes()), part)
    writer.add(steps[0]), writer.add(steps[1])
    writer.buffer.save(tmp_path / "buffer")
    buffer = pt.ReplayBuffer.load(tmp_path / "buffer")
    writer = pt.StepWriter(buffer, part)
    writer.add(steps[2]), writer.end_episode()
    assert buffer.get(buffer.ids(), view=N_STEP if as_view else None)["reward"].tolist() == rewards


@pytest.mark.parametrize(
    "order",
    [np.random.default_rng(0).permutation(40) * 2, np.arange(40).reshape(2, 20).T.ravel()],
    ids=["shuffled", "interleaved"],
)
def test_steps_out_of_order_are_refused_and_none_is_joined(order):
    steps = steps_of(obs=order, done=[False] * 40)
    writer = pt.StepWriter(pt.ReplayBuffer(99), N_STEP)
    for step in steps[:9]:
        writer.add(step)
    with pytest.raises(ValueError, match=r"more than 8 of the last 64.*check_gaps=False"):
        writer.add(steps[9])
    assert flushed(writer)["reward"].tolist() == [1] * 9
    assert written(steps, N_STEP, check_gaps=False)["reward"].tolist() == [1.75] * 38 + [1.5, 1]


def test_8_gaps_in_64_steps_are_taken_and_9_are_not():
    def with_gaps_every(period):
        return steps_of(obs=[t + t // period for t in range(200)], done=[False] * 200)

    assert written(with_gaps_every(8), None, pt.Sequences(9))["mask"].sum(1).tolist() == [8] * 25
    with pytest.raises(ValueError, match="more than 8 of the last 64"):
        written(with_gaps_every(7), None, pt.Sequences(9))


@pytest.mark.parametrize("actors", [1, 2])
def test_each_writer_is_one_stream_whichever_thread_calls(actors):
    """No observations are there to compare, and both threads stay alive between their turns."""
    buffer, barrier = pt.ReplayBuffer(99, episodes=pt.Episodes()), threading.Barrier(2, timeout=30)
    writers = [pt.StepWriter(buffer) for _ in range(actors)]

    def act(own):
        for t in range(6):
            if t % 2 == own:
                writers[own % actors].add({"obs": t, "done": False})
            barrier.wait()

    thread = threading.Thread(target=act, args=(1,))
    thread.start()
    act(0)
    thread.join()
    windows = buffer.get(buffer.ids()[:actors], view=pt.Window(9))
    assert episodes_in(windows) == [list(range(own, 6, actors)) for own in range(actors)]


@pytest.mark.parametrize(("from_last", "pieces"), [((), [5, 6, 7]), ("next_piece", [7, 7, 7])])
def test_a_next_piece_comes_from_the_step_that_from_last_says(from_last, pieces):
    steps = steps_of(next_piece=[5, 6, 7], done=[0, 0, 1])
    with pytest.raises(ValueError, match=r"from_last=\('next_piece',\)"):
        written(steps, N_STEP)
    assert written(steps, pt.NStep(3, 0.5, from_last=from_last))["next_piece"].tolist() == pieces


def test_a_scheme_that_begins_to_link_steps_joins_no_earlier_episode():
    buffer = pt.ReplayBuffer(9, pt.Proportional(eps=0, initial=0))
    writer = pt.StepWriter(buffer)
    writer.add({"done": True})
    buffer.set_scheme(pt.PSER(eps=0, eta=0, rho=0.5, initial=0))
    writer.add({"done": False})
    buffer.update(writer.add({"done": False}), [1.0])
    assert buffer.snapshot()["priority"].tolist() == [0, 0.5, 1]
    assert len(stored(buffer)["done"]) == 3
