import copy
import gc
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pertools as pt
from tests.writers.naive import Episodes, assert_holds, flushed, items_of, random_steps, stored

N_STEPS = st.none() | st.builds(pt.NStep, st.integers(1, 6), st.sampled_from([0, 0.5, 0.99, 1]))
SEQUENCES = st.none() | st.integers(1, 7).flatmap(
    lambda length: st.builds(
        pt.Sequences,
        st.just(length),
        st.integers(0, length - 1),
        first_only=st.sampled_from([(), "hidden"]),
    )
)


def step(t, **fields):
    return {"obs": t, "reward": 1.0, "next_obs": t + 1, "terminated": False} | fields


@settings(max_examples=150)
@given(N_STEPS, SEQUENCES, st.integers(1, 4), st.booleans(), st.integers(0, 99))
def test_items_equal_those_cut_from_whole_episodes(n_step, sequences, num_envs, uneven, seed):
    buffer, episodes, rng = pt.ReplayBuffer(999), Episodes(num_envs), np.random.default_rng(seed)
    writer, ids = pt.StepWriter(buffer, n_step, sequences, num_envs=num_envs), []
    skipped = np.zeros(num_envs, int)
    for rows in random_steps(num_envs, 40, seed):
        rows["obs"] -= skipped
        rows["next_obs"] -= skipped
        mask = rng.random(num_envs) < 0.7 if uneven else None
        skipped += ~mask if uneven else 0
        episodes.add(rows, mask)
        ids += writer.add(rows, mask=mask).tolist()
        for array in rows.values():
            array[...] = 0  # The writer must have made its own copy.
        if uneven and (cut := rng.random(num_envs) < 0.05).any():
            ids += writer.end_episode(cut).tolist()
            episodes.cut(cut.nonzero()[0])
    ids += writer.end_episode().tolist()
    assert ids == buffer.ids().tolist()
    assert_holds(buffer, items_of(episodes.cut(), n_step, sequences))


@pytest.mark.parametrize(
    ("flags", "discounts"),
    [
        ({"terminated": True, "truncated": False}, [0.125, 0, 0, 0]),
        ({"terminated": False, "truncated": True}, [0.125, 0.125, 0.25, 0.5]),
        ({"terminated": True, "truncated": True}, [0.125, 0, 0, 0]),
        ({"done": 1.0}, [0.125, 0, 0, 0]),
        ({"done": True, "truncated": True}, [0.125, 0.125, 0.25, 0.5]),
        ({"done": True, "terminated": False, "truncated": False}, [0.125, 0.125, 0.25, 0.5]),
    ],
)
def test_termination_stops_the_bootstrap_and_truncation_does_not(flags, discounts):
    buffer = pt.ReplayBuffer(9)
    writer, sizes = pt.StepWriter(buffer, pt.NStep(3, 0.5)), []
    for t, reward in enumerate([8, 4, 2, 1]):
        ends = {key: value if t == 3 else type(value)(0) for key, value in flags.items()}
        sizes.append(len(writer.add({"obs": t, "reward": reward, "next_obs": t + 1} | ends)))
    assert sizes == [0, 0, 1, 3]
    assert stored(buffer)["reward"].tolist() == [10.5, 5.25, 2.5, 1]
    assert stored(buffer)["next_obs"].tolist() == [3, 4, 4, 4]
    assert stored(buffer)["discount"].tolist() == discounts


def test_fields_may_have_other_names_and_a_reward_several_parts():
    Step = namedtuple("Step", "obs rew obs_next done")
    buffer = pt.ReplayBuffer(9)
    writer = pt.StepWriter(buffer, pt.NStep(2, 0.5, reward="rew", from_last="obs_next"))
    for t in range(2):
        writer.add(Step({"x": t}, np.float32([2, 4 * t]), {"x": t + 1}, [False]))
    items = stored(buffer)
    assert (items["rew"].tolist(), items["obs_next"]["x"].tolist()) == ([[3, 2]], [2])
    assert items["rew"].dtype == items["discount"].dtype == np.float32


def test_a_first_reward_of_0_does_not_fix_its_type():
    buffer = pt.ReplayBuffer(9)
    writer = pt.StepWriter(buffer, pt.NStep(2, 0.5))
    for t, reward in enumerate([0, 1, 0.5, 3]):
        writer.add(step(t, reward=reward))
    assert stored(buffer)["reward"].tolist() == [0.5, 1.25, 2]


def test_a_nan_reward_spoils_no_other_episode():
    buffer = pt.ReplayBuffer(9)
    writer = pt.StepWriter(buffer, pt.NStep(3, 0.5))
    for t, reward in enumerate([1, np.nan, 1, 1]):
        writer.add(step(t, reward=reward, terminated=t >= 2))
    np.testing.assert_equal(stored(buffer)["reward"], [np.nan, np.nan, 1, 1])


def test_text_and_objects_are_copied_and_carried():
    buffer, note = pt.ReplayBuffer(9), {1}
    writer = pt.StepWriter(buffer, pt.NStep(2, 0.5))
    for t in range(3):
        writer.add(step(t, mission=f"go {t}", next_mission=f"go {t + 1}", note=note))
        note.add(t + 2)
    items = stored(buffer)
    assert items["mission"].tolist() == ["go 0", "go 1"]
    assert items["next_mission"].tolist() == ["go 2", "go 3"]
    assert items["note"].tolist() == [{1}, {1, 2}]


def test_a_writer_that_is_restored_between_episodes_still_takes_text():
    writer = pt.StepWriter(pt.ReplayBuffer(9))
    writer.add(step(0, mission="go"))
    writer.end_episode()
    writer = copy.deepcopy(writer)
    writer.add(step(1, mission="stop"))
    assert stored(writer.buffer)["mission"].tolist() == ["go", "stop"]


def test_fields_that_the_buffer_keeps_as_objects_may_change_shape():
    buffer = pt.ReplayBuffer(9, storage=pt.Objects("info", "path"))
    writer = pt.StepWriter(buffer, pt.NStep(2, 0.5), pt.Sequences(2))
    for t in range(3):
        writer = copy.deepcopy(writer)
        writer.add(step(t, info={t: t}, path=[0] * t, mission=f"go {t}", terminated=t == 2))
    items = stored(writer.buffer)
    assert [list(steps) for steps in items["info"]] == [[{0: 0}, {1: 1}], [{2: 2}, None]]
    assert [list(steps) for steps in items["path"]] == [[[], [0]], [[0, 0], None]]
    assert [list(steps) for steps in items["mission"]] == [["go 0", "go 1"], ["go 2", ""]]


def test_tensors_are_taken():
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    buffer = pt.ReplayBuffer(9)
    writer = pt.StepWriter(buffer, pt.NStep(2, 0.5), num_envs=2)
    obs = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    for t in range(2):
        rows = step(obs * t, reward=torch.tensor([2.0, 4.0]), terminated=torch.zeros(2).bool())
        writer.add(rows, errors=obs[:, 0] * 5)
    assert stored(buffer)["next_obs"].tolist() == [[2, 2, 2]] * 2
    assert stored(buffer)["reward"].tolist() == [3, 6]
    assert buffer.sampler.columns()["error"].tolist() == [5, 5]


def test_a_sequence_starts_with_r2d2s_mix_of_its_steps_errors():
    buffer = pt.ReplayBuffer(9, pt.Proportional(eps=0))
    writer = pt.StepWriter(buffer, sequences=pt.Sequences(3, 1))
    for t, error in enumerate([1, -4, 1, 2]):
        writer.add(step(t, terminated=t == 3), error)
    writer.add(step(0, terminated=True))
    columns = buffer.sampler.columns()
    np.testing.assert_allclose(columns["error"], [0.9 * 4 + 0.1 * 2, 0.9 * 2 + 0.1 * 1.5, np.nan])


@pytest.mark.parametrize(
    ("parts", "errors"),
    [((pt.NStep(4, 1),), [np.nan, 7, 7] * 2), ((None, pt.Sequences(2, 1)), [np.nan] * 2 + [7] * 2)],
)
def test_an_item_keeps_its_error_beside_one_that_has_none(parts, errors):
    buffer = pt.ReplayBuffer(9, episodes=pt.Episodes())
    writer = pt.StepWriter(buffer, *parts, num_envs=2)
    for t, error in enumerate([None, [7, 7], [7, 7]]):
        writer.add(step(np.array([t, 10 + t]), reward=[1, 1], terminated=[t == 2] * 2), error)
    np.testing.assert_allclose(buffer.snapshot()["error"], errors)
    if len(parts) == 1:
        writer.add(step(np.array([3, 13]), reward=[1, 1], terminated=[True, True]))
        windows = buffer.get(buffer.ids([0, 3]), view=pt.Window(4))
        assert windows["obs"].tolist() == [[0, 1, 2, 0], [10, 11, 12, 0]]


def test_sequence_errors_look_at_real_steps_alone():
    errors = np.array([[1, -3, np.nan], [0.5, 0.5, -2], [7, 7, 7]])
    mask = np.array([[1, 1, 0], [1, 1, 1], [0, 0, 0]])
    np.testing.assert_allclose(pt.sequence_errors(errors, mask), [2.9, 1.9, 0])
    np.testing.assert_allclose(pt.sequence_errors(errors[1:, :, None], eta=0), [1, 7])
    with pytest.raises(ValueError, match="step 2 of sequence 0 holds nan"):
        pt.sequence_errors(errors)
    with pytest.raises(ValueError, match=r"shape \(sequences, steps\)"):
        pt.sequence_errors(errors[0])
    with pytest.raises(ValueError, match="mask must have the errors' shape"):
        pt.sequence_errors(errors, mask[0])


SCHEMES = [
    getattr(pt, name)()
    for name in pt.schemes.spec.BUILT_IN
    if issubclass(getattr(pt, name), pt.Scheme)
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: type(scheme).__name__)
def test_every_scheme_draws_whole_sequences_after_the_wrap(scheme):
    parts = pt.NStep(2, 0.9), pt.Sequences(4, overlap=2 * (scheme.evict == "oldest"))
    buffer, episodes, drawn = pt.ReplayBuffer(7, scheme, seed=0), Episodes(3), []
    writer = pt.StepWriter(buffer, *parts, num_envs=3)
    for rows in random_steps(3, 60):
        writer.add(rows)
        episodes.add(rows)
        if len(buffer):
            batch = buffer.sample(3)
            buffer.update(batch.ids, pt.sequence_errors(batch.data["reward"], batch.data["mask"]))
            drawn.append(batch.data)
    expected = {item["obs"][0]: item for item in items_of(episodes.cut(), *parts)}
    for data in drawn:
        for key, column in data.items():
            np.testing.assert_allclose(column, [expected[obs[0]][key] for obs in data["obs"]])


@pytest.mark.parametrize("n_step", [None, pt.NStep(4, 0.9)])
def test_pser_spreads_along_each_environments_own_episode(n_step):
    buffer, episodes = pt.ReplayBuffer(999, pt.PSER(eps=0, eta=0, rho=0.5, initial=0)), Episodes(3)
    writer = pt.StepWriter(buffer, n_step, num_envs=3)
    for rows in random_steps(3, 30):
        writer.add(rows)
        episodes.add(rows)
    writer.end_episode()
    id_of = dict(zip(stored(buffer)["obs"].tolist(), buffer.ids(), strict=True))
    for episode in episodes.cut():
        ids = [id_of[step["obs"]] for step in episode]
        for t in range(len(ids)):
            buffer.update(ids[t : t + 1], [1.0])
            columns = buffer.sampler.columns()
            lifted = {i: p for i, p in zip(columns["id"], columns["priority"], strict=True) if p}
            assert lifted == {ids[t - back]: 0.5**back for back in range(min(t, 5) + 1)}
            buffer.sampler.set_priorities(ids, np.zeros(len(ids)))


@pytest.mark.parametrize(
    ("change", "keywords", "message"),
    [
        ({"hidden": np.zeros((2, 3))}, {}, r"'hidden' must have shape \(2, 2\)"),
        ({"reward": 1.0}, {}, r"'reward' must have shape \(2,\), not \(\)"),
        ({"reward": [1.0, 2.0, 3.0]}, {}, r"'reward' must have shape \(2,\), not \(3,\)"),
        ({"reward": ["a", "b"]}, {}, "'reward' must be numbers"),
        ({"hidden": np.full((2, 2), 1e300)}, {}, "float32, which cannot hold"),
        ({"goal": [1, 2]}, {}, "extra field 'goal'"),
        ({"obs": [0.5, 1.5]}, {"errors": [1, np.nan]}, "position 1 holds NaN"),
        ({"obs": [0.5, 1.5], "reward": [np.inf, 0]}, {}, "finite"),
        ({}, {"errors": 1.0}, "one number for each environment"),
        ({}, {"mask": [0, 1]}, "2 booleans"),
    ],
)
def test_bad_input_changes_nothing(change, keywords, message):
    buffers = [pt.ReplayBuffer(99, storage=pt.Finite()) for _ in range(2)]
    writers = [pt.StepWriter(buffer, pt.NStep(3, 0.9), num_envs=2) for buffer in buffers]
    for t, rows in enumerate(random_steps(2, 12)):
        if t:
            with pytest.raises((ValueError, TypeError), match=message):
                writers[0].add(rows | change, **keywords)
        for writer in writers:
            writer.add(rows)
    np.testing.assert_equal(*map(flushed, writers))
    assert stored(writers[0].buffer)["obs"].dtype == np.int64


@pytest.mark.parametrize(
    ("keywords", "change", "message"),
    [
        ({"storage": pt.Finite()}, {"reward": np.nan}, "reward"),
        ({"example": step(0, obs=np.uint8(0), discount=0.0)}, {"obs": 300}, "cannot hold 300"),
        ({"example": step(0, obs=np.float32(0), discount=0.0)}, {"obs": 2**24 + 1}, "cannot hold"),
    ],
)
def test_what_the_buffer_would_refuse_later_is_refused_at_once(keywords, change, message):
    buffer = pt.ReplayBuffer(9, **keywords)
    writer = pt.StepWriter(buffer, pt.NStep(3, 1))
    for t in range(4):
        with pytest.raises(ValueError, match=message):
            writer.add(step(t) | change)
        writer.add(step(t))
    assert stored(buffer)["obs"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("parts", "first", "message"),
    [
        ((None, pt.Sequences(2)), {"obs": 0}, "none of the fields .* mark where an episode ends"),
        ((pt.NStep(2, 1),), step(0, terminated=[False, False]), "writer with num_envs"),
        ((), (0, 1.0, False), "a step is a dict"),
        ((pt.NStep(2, 1),), {"rew": 1, "next_obs": 1, "done": 0}, "no field 'reward' to add up"),
        ((pt.NStep(2, 1),), {"reward": 1, "obs2": 1, "done": 0}, "from_last"),
        ((pt.NStep(2, 1),), step(0, discount=1), "adds the field 'discount'"),
        ((None, pt.Sequences(2)), step(0, mask=[1, 1]), "adds the field 'mask'"),
        ((None, pt.Sequences(2, first_only="ob")), step(0), "did you mean 'obs'"),
    ],
)
def test_a_first_step_that_cannot_work_is_refused(parts, first, message):
    writer = pt.StepWriter(pt.ReplayBuffer(9), *parts)
    with pytest.raises((ValueError, TypeError), match=message):
        writer.add(first)
    assert writer.steps == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pt.NStep(0, 0.9), "n must be at least 1"),
        (lambda: pt.NStep(3, 1.5), "gamma must be at most 1"),
        (lambda: pt.Sequences(4, overlap=4), "less than the length"),
        (lambda: pt.Sequences(4, first_only=3), "names of fields"),
        (lambda: pt.StepWriter(pt.ReplayBuffer(9), 3), r"n_step=NStep\(n, gamma\)"),
        (lambda: pt.StepWriter(pt.ReplayBuffer(9), num_envs=0), "num_envs must be at least 1"),
        (lambda: pt.StepWriter(pt.Sampler(9)), "writes to a ReplayBuffer"),
        (
            lambda: pt.StepWriter(pt.ReplayBuffer(9, pt.DictPriority()), None, pt.Sequences(4, 1)),
            "overlapping sequences need evict='oldest'",
        ),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_closed_buffer_takes_no_step(tmp_path):
    with pt.ReplayBuffer(9, storage=pt.Disk(tmp_path)) as buffer:
        writer = pt.StepWriter(buffer, sequences=pt.Sequences(2))
        for t in range(4):
            writer.add(step(t))
    with pytest.raises(ValueError, match="closed"):
        writer.add(step(4))


def test_clearing_the_buffer_drops_the_pending_steps():
    buffer = pt.ReplayBuffer(9)
    writer = pt.StepWriter(buffer, pt.NStep(3, 1))
    writer.add(step(0))
    buffer.clear()
    writer.add(step(1, terminated=True))
    assert stored(buffer)["obs"].tolist() == [1]


def two_episodes(flags, **keywords):
    """Reward and discount of a step with reward 1 and these flags, before one with reward 100."""
    buffer = pt.ReplayBuffer(9, **keywords)
    writer = pt.StepWriter(buffer, pt.NStep(2, 0.5))
    writer.add({"obs": 0, "reward": 1, "next_obs": 1} | flags)
    writer.add({"obs": 1, "reward": 100, "next_obs": 2} | lowered(flags))
    return stored(buffer)["reward"][0], stored(buffer)["discount"][0]


def lowered(flags):
    return {k: lowered(v) if isinstance(v, dict) else v * False for k, v in flags.items()}


@pytest.mark.parametrize(
    ("flags", "discount"),
    [
        ({"done": False, "timeouts": True}, 0.5),
        ({"dones": 1.0, "timeouts": 1.0}, 0.5),
        ({"dones": 1.0, "timeouts": 0.0}, 0),
        ({"terminals": True, "timeouts": False}, 0),
        ({"terminations": False, "truncations": True}, 0.5),
        ({"is_last": True, "is_terminal": False}, 0.5),
        ({"is_last": True, "is_terminal": True}, 0),
        ({"terminal": np.uint8(1)}, 0),
        ({"done": 1.0, "truncation": 1.0}, 0.5),
        ({"done": False, "next": {"done": True, "terminated": False}}, 0.5),
        ({"next.done": True}, 0),
    ],
)
def test_the_end_flags_of_datasets_and_libraries_are_known(flags, discount):
    assert two_episodes(flags) == (1, discount)
    for bulk in (False, True):
        buffer = pt.ReplayBuffer(9, pt.PSER(eps=0, eta=0, rho=0.5, initial=0))
        items = [lowered(flags), flags, lowered(flags), lowered(flags)]
        if "timeouts" in flags or not bulk:
            columns = {key: np.array([item[key] for item in items]) for key in flags}
            buffer.extend(columns) if bulk else [buffer.add(item) for item in items]
            buffer.update(buffer.ids()[-1:], [1.0])
            assert buffer.sampler.columns()["priority"].tolist() == [0, 0, 0.5, 1]


@pytest.mark.parametrize("other", [{"timeout": 1.0}, {"timeouts": 3}, {"terminal": "tty"}])
def test_a_field_that_is_only_named_like_a_flag_ends_nothing(other):
    assert two_episodes({"done": False} | other) == (51, 0.25)


def test_other_end_flags_can_be_named(tmp_path):
    names = {"lost": "terminated", "late": "truncated", "timeouts": None}
    for lost, late, expected in [(1, 0, (1, 0)), (0, 1, (1, 0.5)), (0, 0, (51, 0.25))]:
        flags = {"lost": lost, "late": late, "timeouts": True}
        assert two_episodes(flags, end_flags=names) == expected
    pt.ReplayBuffer(9, end_flags=names).save(tmp_path / "buffer")
    assert pt.ReplayBuffer.load(tmp_path / "buffer").end_flags.named == names
    with pytest.raises(ValueError, match="did you mean 'lost'"):
        two_episodes({"lost": True}, end_flags={"loss": "terminated"})
    with pytest.raises(ValueError, match="did you mean 'terminated'"):
        pt.ReplayBuffer(9, end_flags={"lost": "terminal"})
    with pytest.raises(TypeError, match="give each field its meaning"):
        pt.ReplayBuffer(9, end_flags=["lost"])


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (["obs"], ["obs_next"]),
        (["goal", "time_to_next"], ["goal_next", "next_obs"]),
        (["obs_t", "action"], ["obs_tp1", "next_action"]),
        (["obs", "action"], ["obsNext", "Next_action"]),
        (["obs", "action"], ["new_obs", "next_action"]),
        (["obs", "action", "action2"], ["obs2", "next_action"]),
        (["s"], ["s_prime"]),
        (["obs", "obs2"], ["next_obs", "next_obs2"]),
        (["obs", "state", "state2"], ["next"]),
    ],
)
def test_what_follows_a_step_comes_from_the_last(first, last):
    buffer = pt.ReplayBuffer(9, check_gaps=False)
    writer = pt.StepWriter(buffer, pt.NStep(2, 0.5))
    for t in range(2):
        writer.add(dict.fromkeys(first + last, t) | {"reward": 1, "done": False})
    assert {key for key in first + last if stored(buffer)[key][0] == 1} == set(last)


def test_a_dropped_buffer_is_freed_at_once_and_a_dropped_writer_is_kept():
    gc.disable()
    try:
        buffer = pt.ReplayBuffer(9)
        pt.StepWriter(buffer, pt.NStep(2, 0.5)).add(step(0))
        writer, alive = buffer.writers["StepWriter"], weakref.ref(buffer)
        del buffer
        writer.add(step(1))
        assert stored(alive())["reward"].tolist() == [1.5]
        del writer
        assert alive() is None
    finally:
        gc.enable()


def test_pandas_rows_are_matched_by_their_labels():
    rows = [pd.Series({"x": 1.0, "v": 2.0}), pd.Series({"v": 4.0, "x": 3.0})]
    steps, envs = (
        pt.StepWriter(pt.ReplayBuffer(9)),
        pt.EnvWriter(pt.ReplayBuffer(9), autoreset="disabled"),
    )
    envs.reset(rows[0])
    for row in rows:
        steps = copy.deepcopy(steps)
        steps.add({"obs": row, "done": False})
    envs = copy.deepcopy(envs)
    envs.step(0, rows[1], 1.0, False, False)
    assert stored(steps.buffer)["obs"].tolist() == [[1, 2], [3, 4]]
    assert stored(envs.buffer)["next_obs"].tolist() == [[3, 4]]


@dataclass(frozen=True)
class Doubt(pt.Scheme):
    signals = {"std": 9.0}  # noqa: RUF012
    depends_on = ("priority", "std")

    def mass(self, items):
        return items.priority / items.std


def test_an_item_has_the_signals_and_the_pin_of_its_first_step(tmp_path):
    buffer = pt.ReplayBuffer(9, Doubt())
    pt.StepWriter(buffer, pt.NStep(3, 1))
    for t in range(4):
        buffer.save(tmp_path / "buffer")
        buffer = pt.ReplayBuffer.load(tmp_path / "buffer")
        writer, signals = buffer.writers["StepWriter"], None if t == 2 else {"std": t + 1, "x": 0}
        with pytest.raises(ValueError, match="signal 'std' must be finite"):
            writer.add(step(t), signals={"std": np.nan})
        writer.add(step(t, reward=t / 2 or 0, done=t == 3), signals=signals, pinned=t in (0, 2))
    assert buffer.snapshot()["std"].tolist() == [1, 2, 9, 4]
    assert buffer.snapshot()["pinned"].tolist() == [True, False, True, False]


@pytest.mark.parametrize("scheme", [Doubt(), pt.Proportional()], ids=["declared", "undeclared"])
def test_an_env_writers_signals_are_never_a_field_and_its_pinned_always_is(scheme):
    buffer = pt.ReplayBuffer(9, scheme)
    writer = pt.EnvWriter(buffer, autoreset="disabled", pinned=True)
    writer.reset(0)
    writer.step(0, 1, 1.0, False, False, signals={"std": 2.0}, pinned=False)
    item, snapshot = buffer.at(0), buffer.snapshot()
    assert (item["pinned"], snapshot["pinned"][0]) == (False, True)
    assert "signals" not in item
    if type(scheme) is Doubt:
        assert snapshot["std"][0] == 2


def test_a_clients_signals_reach_a_scheme_that_was_just_set():
    buffer = pt.ReplayBuffer(9)
    with pt.serve(buffer) as server, server.client() as client:
        writer = pt.StepWriter(client)
        writer.add({"x": 1}, signals={"std": 2.0})
        client.flush()
        buffer.set_scheme(Doubt())
        writer.add({"x": 1}, signals={"std": 2.0})
        client.flush()
    assert buffer.snapshot()["std"].tolist() == [9, 2]


def test_memory_follows_the_episodes_and_not_n():
    buffer = pt.ReplayBuffer(9)
    writer = pt.StepWriter(buffer, pt.NStep(100_000, 0.5), num_envs=2)
    for t in range(3):  # Room for 100,000 such steps would be 100 GB.
        obs = np.full((2, 500, 500), t, np.uint8)
        writer.add(step(obs, reward=[1, 4], terminated=[t == 2] * 2))
    assert stored(buffer)["reward"].tolist() == [1.75, 1.5, 1, 7, 6, 4]


@pytest.mark.parametrize(
    "parts",
    [(pt.NStep(100_000, 0.99), None), (pt.NStep(70, 0.99), pt.Sequences(90, 40))],
    ids=["n_step", "both"],
)
def test_a_writer_makes_room_as_its_episodes_grow(parts):
    writer, episodes = pt.StepWriter(pt.ReplayBuffer(999), *parts, num_envs=2), Episodes(2)
    for t, rows in enumerate(random_steps(2, 300, end_chance=0)):
        rows["terminated"][0] = t in (9, 200)
        writer = copy.deepcopy(writer) if t == 100 else writer
        writer.add(rows, errors=np.full(2, 3.0))
        episodes.add(rows)
    writer.end_episode()
    assert_holds(writer.buffer, items_of(episodes.cut(), *parts))
    np.testing.assert_allclose(writer.buffer.snapshot()["error"], 3)
