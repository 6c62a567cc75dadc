import copy
from collections import namedtuple
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

import pertools as pt
from pertools.buffer.buffer import contents_of
from pertools.storage import map_leaves
from tests.views.support import distance, episode, filled, linked, random_steps


@pytest.mark.parametrize("n", [1, 3, 50])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_the_n_step_view_equals_every_item_that_the_writer_has_made(n, dtype):
    part, stored, viewed = pt.NStep(n, 0.97, from_last="hidden"), pt.ReplayBuffer(999), linked(999)
    writers = [pt.StepWriter(stored, part, num_envs=3), pt.StepWriter(viewed, num_envs=3)]
    for rows in random_steps(3, 200):  # more rows than a kernel takes at a time
        for writer in writers:
            writer.add(rows | {"reward": (rows["reward"] * 9).astype(dtype)})
    items, steps = stored.at(slice(None)), viewed.at(slice(None))
    id_of = dict(zip(steps["obs"], viewed.ids(), strict=True))
    data = viewed.get([id_of[obs] for obs in items["obs"]], view=part)
    assert list(data) == list(items)
    for key, column in items.items():
        exact = column.dtype != np.float64  # BLAS may order a sum by the size of the batch.
        np.testing.assert_allclose(data[key], column, 0, 0 if exact else 1e-13, strict=True)


@pytest.mark.parametrize("width", [0, 3, 40_000])
def test_n_step_items_of_nested_and_empty_fields(width):
    images = np.random.default_rng(0).random((5, width))
    nothing = np.zeros((4, 0))
    obs, next_obs = ({"none": nothing, "image": part} for part in (images[:-1], images[1:]))
    buffer = filled({"obs": obs, "reward": np.ones(4), "next_obs": next_obs, "done": [0, 0, 1, 0]})
    view = pt.NStep(2, 0.5)
    data = buffer.get(buffer.ids(), view=view)
    np.testing.assert_equal(data["obs"], obs)
    np.testing.assert_equal(data["next_obs"], {"none": nothing, "image": images[[2, 3, 3, 4]]})
    assert data["reward"].tolist() == [1.5, 1.5, 1, 1]
    assert buffer.get([], view=view)["discount"].shape == (0,)


@pytest.mark.parametrize("dtype", [bool, np.float32, np.float64, np.int8])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
@pytest.mark.parametrize(
    ("flags", "discounts"),
    [
        ({"done": [0, 1, 2]}, [0.5, 0, 0]),
        ({"done": [0, 1, 1], "truncated": [0, 1, 0]}, [0.5, 0.5, 0]),
        ({"done": [0, 1, 1], "terminated": [0, 1, 0]}, [0.5, 0, 0.5]),
        ({"terminal": [1, 0, 0], "terminated": [0, 1, 0]}, [0, 0, 0.5]),
        ({"truncated": [0, 1, 0]}, [0.5, 0.5, 0.5]),
    ],
)
def test_the_discount_is_0_just_after_a_termination(flags, discounts, shape, dtype):
    buffer = pt.ReplayBuffer(3, episodes=pt.Episodes())
    steps = {name: np.reshape(values, shape).astype(dtype) for name, values in flags.items()}
    ids = buffer.extend({"reward": np.ones(3, np.float32), "next_obs": np.arange(3), **steps})
    assert buffer.get(ids, view=pt.NStep(1, 0.5))["discount"].tolist() == discounts


def test_an_offline_dataset_enters_with_one_extend():
    t = np.arange(6)
    dataset = {"observations": t, "rewards": 2.0**t, "next_observations": t + 1}
    buffer = filled(dataset | {"terminals": t == 1, "timeouts": t == 3})
    data = buffer.get(buffer.ids(), view=pt.NStep(3, 0.5, reward="rewards"))
    assert data["rewards"].tolist() == [2, 2, 8, 8, 32, 32]
    assert data["discount"].tolist() == [0, 0, 0.25, 0.5, 0.25, 0.5]
    assert data["next_observations"].tolist() == [2, 2, 4, 4, 6, 6]


@pytest.mark.parametrize("form", ["tuple", "tuples", "frame", "arrow", "nested"])
def test_end_flags_are_found_in_every_form_of_step(form):
    t, Info = np.arange(1, 5), namedtuple("Info", "over")
    columns = {"t": t, "done": t == 2}
    steps, key, flags = {
        "tuple": ((t, t == 2), 0, {"1": "done"}),
        "tuples": ([(np.array(n), n == 2) for n in t], 0, {"1": "done"}),
        "frame": (pd.DataFrame(columns), "t", None),
        "arrow": (pa.table(columns), "t", None),
        "nested": ({"t": t, "info": Info(t == 2)}, "t", {"info.over": "done"}),
    }[form]
    buffer = linked(end_flags=flags)
    ids = [buffer.add(step) for step in steps] if form == "tuples" else buffer.extend(steps)
    assert buffer.get(ids, view=pt.Window(2))[key].tolist() == [[1, 2], [2, 0], [3, 4], [4, 0]]


def test_the_n_step_view_takes_no_extra_field_of_an_env_writer_for_a_flag(tmp_path):
    part, stored, viewed = pt.NStep(2, 0.5), pt.ReplayBuffer(9), linked()
    for buffer, n_step in ((stored, part), (viewed, None)):
        writer = pt.EnvWriter(buffer, None, n_step, autoreset="disabled")
        writer.reset(0)
        for t in range(4):
            writer.step(0, t + 1, 1.0, False, t == 3, terminal=t % 2 == 1)
    viewed.save(tmp_path / "buffer")
    for buffer in (viewed, pt.ReplayBuffer.load(tmp_path / "buffer")):
        np.testing.assert_equal(buffer.get(buffer.ids(), view=part), stored.at(slice(None)))


@pytest.mark.parametrize("view", [pt.Window(3, 1), pt.NStep(3, 0.5), pt.Hindsight(distance)])
def test_a_view_changes_no_draw(view):
    plain, viewed = filled(episode(30)), filled(episode(30))
    for _ in range(3):
        expected, batch = plain.sample(8), viewed.sample(8, view=view)
        np.testing.assert_equal(tuple(batch[1:]), tuple(expected[1:]))
        for buffer in (plain, viewed):
            buffer.update(batch.ids, np.arange(8))
    assert len(viewed.get([], view=view)["reward"]) == 0


@pytest.mark.parametrize(("goal", "reachable"), [("future", range(3, 7)), ("episode", range(1, 7))])
def test_goals_are_picked_uniformly_for_a_share_of_the_rows(goal, reachable):
    buffer, calls = filled(episode(6, reward=7.0)), []
    buffer.extend(episode(9))
    view = pt.Hindsight(lambda *goals: calls.append(goals) or distance(*goals), 0.7, goal)
    data = buffer.get(np.repeat(buffer.ids()[2], 6000), view=view)
    relabelled, goals = data["relabelled"], data["obs"]["desired_goal"][:, 0]
    assert stats.binomtest(relabelled.sum(), 6000, 0.7).pvalue > 1e-3
    values, counts = np.unique(goals[relabelled], return_counts=True)
    assert values.tolist() == list(reachable)
    assert stats.chisquare(counts).pvalue > 1e-3
    assert (data["next_obs"]["desired_goal"][:, 0] == goals).all()
    assert (goals[~relabelled] == 99).all()
    assert (data["reward"] == np.where(relabelled, 3 - goals, 7)).all()
    assert not data["done"].any()
    assert [len(achieved) for achieved, _ in calls] == [relabelled.sum()]
    assert (buffer.at(2)["obs"]["desired_goal"], buffer.at(2)["reward"]) == (99, 7)


def test_relabelling_goes_on_from_a_checkpoint_and_differs_between_calls(tmp_path):
    def goals(buffer):
        data = buffer.get(buffer.ids(), view=pt.Hindsight(distance))
        return data["obs"]["desired_goal"].tolist()

    buffer = filled(episode(30))
    first = goals(buffer)
    buffer.save(tmp_path / "buffer")
    twins = [pt.ReplayBuffer.load(tmp_path / "buffer"), copy.deepcopy(buffer)]
    assert first != goals(buffer) == goals(twins[0]) == goals(twins[1])
    assert goals(filled(episode(30))) == first != goals(filled(episode(30), seed=1))


def test_whole_rewards_are_not_rounded_and_goals_may_be_nested():
    t = np.arange(3)
    goals = {"at": {"x": t, "name": ["a", "b", "c"]}, "to": {"name": [""] * 3, "x": t * 0}}
    buffer = filled(goals | {"r": t * 0}, end_flags={})
    names = {"achieved": "at", "desired": "to", "reward_field": "r"}
    view = pt.Hindsight(lambda at, to: (at["x"] - to["x"]) / 4, 1, "final", **names)
    data = buffer.get(buffer.ids(), view=view)
    assert (data["r"].tolist(), data["to"]["name"].tolist()) == ([-0.5, -0.25, 0], ["c"] * 3)


def test_every_storage_gives_the_same_views(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(14, 5, 5), dtype=np.uint8)
    stacks = np.stack([frames[:-1], frames[1:]], 1)
    steps = episode(12, 1.0) | {"note": [f"step {t}" for t in range(12)]}
    steps["obs"]["image"], steps["next_obs"]["image"] = stacks[:-1], stacks[1:]
    views = pt.Window(3, 2), pt.NStep(3, 0.5), pt.Hindsight(distance)

    def shaped(storage):
        buffer = filled(steps, capacity=8, storage=storage)
        return [buffer.sample(20, view=view).data for view in views]

    expected, shared = shaped(None), pt.Frames("obs.image", "next_obs.image")
    assert set(expected[0]["note"][~expected[0]["mask"]]) == {""}
    for storage in (shared, pt.Disk(tmp_path / "a"), [shared, pt.Disk(tmp_path / "b")]):
        np.testing.assert_equal(shaped(storage), expected)


def test_objects_are_padded_with_none_and_tuples_become_dicts():
    Step = namedtuple("Step", "path done")
    buffer = linked(storage=pt.Objects("path"))
    ids = [buffer.add(Step([t] * t, t == 1)) for t in range(3)]
    data = buffer.get(ids, view=pt.Window(2))
    assert data["path"].tolist() == [[[], [1]], [[1], None], [[2, 2], None]]
    buffer = filled(np.arange(1, 4), end_flags={})
    assert buffer.get(buffer.ids(), view=pt.Window(2))["item"].tolist() == [[1, 2], [2, 3], [3, 0]]


def test_a_view_follows_a_field_that_widens():
    buffer, view = linked(end_flags={}), pt.NStep(2, 0.5)
    first = buffer.add({"reward": 1, "next_obs": 1})
    assert buffer.get([first], view=view)["reward"].tolist() == [1]
    buffer.add({"reward": 0.5, "next_obs": 2})
    assert buffer.get([first], view=view)["reward"].tolist() == [1.25]


def test_items_that_a_writer_has_shaped_are_linked_too():
    buffer = linked(episodes=pt.Episodes(across=True))
    writer = pt.StepWriter(buffer, pt.NStep(3, 1), num_envs=2)
    for t in range(1, 8):
        step = {"obs": [t, -t], "reward": [1, 1], "next_obs": [t + 1, -t - 1]}
        step["done"] = [t in (4, 7), t == 7]
        writer.add(step)
    windows = buffer.get(buffer.ids()[:2], view=pt.Window(8))["obs"]
    assert windows.tolist() == [[*range(1, 8), 0], [*range(-1, -8, -1), 0]]


@pytest.mark.parametrize(
    ("view", "more", "message"),
    [
        (pt.Window(2), {"mask": 0}, "Window adds the field 'mask'"),
        (pt.Window(2, ids=True), {"ids": 0}, "Window adds the field 'ids'"),
        (pt.Window(2, fields="rewards"), {}, "'rewards'"),
        (pt.NStep(2, 1), {"discount": 0}, "NStep adds the field 'discount'"),
        (pt.Hindsight(distance), {"relabelled": 0}, "Hindsight adds the field 'relabelled'"),
        (pt.NStep(2, 1, reward="rewards"), {}, "no field 'rewards'.*did you mean 'reward'"),
        (pt.NStep(2, 1, from_last="s2"), {}, "NStep looks for the field 's2'"),
        (pt.Hindsight(distance, achieved="at"), {}, r"the field 'at'.*Hindsight\(achieved="),
        (pt.Hindsight(distance, desired="goal"), {}, "no field 'goal'"),
        (pt.Hindsight(distance, desired="goal"), {"goal": 0.0}, "'goal' is float64 of shape"),
        (pt.Hindsight(distance, reward_field="r"), {}, "no field 'r' to replace"),
        (pt.Sequences(2), {}, "Window"),
    ],
)
def test_a_view_that_does_not_fit_is_refused_before_the_draw(view, more, message):
    steps = episode(9) | {key: np.full(9, value) for key, value in more.items()}
    buffer, twin = (filled(steps, end_flags={"mask": None}) for _ in range(2))
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.sample(4, view=view)
    assert buffer.sample(4).ids.tolist() == twin.sample(4).ids.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: filled(episode(9), episodes=None).sample(1, view=pt.Window(2)), "episodes="),
        (lambda: filled(episode(3), episodes=pt.Episodes(4)).sample(1), "horizon"),
        (lambda: filled(episode(9)).sample(9, view=pt.Hindsight(lambda *_: 0.0)), "rows at once"),
        (lambda: pt.Window(0), "length must be at least 1"),
        (lambda: pt.Window(2, -1), "before must be at least 0"),
        (lambda: pt.Hindsight("reward"), "must be a function"),
        (lambda: pt.Hindsight(distance, 4), "share must be at most 1"),
        (lambda: pt.Hindsight(distance, goal="futur"), "did you mean 'future'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("view", [pt.Window(3, 1), pt.NStep(3, 0.5), pt.Hindsight(distance, 1)])
def test_a_mix_keeps_each_row_within_its_own_part(view):
    parts = {"short": filled(episode(4, 1.0)), "long": filled(episode(30, 2.0))}
    mix = pt.Mix(parts, shares={"short": 0.5, "long": 0.5}, seed=0)
    view = replace(view, goal="final") if type(view) is pt.Hindsight else view
    batch = mix.sample(40, view=view)
    steps, names = mix.get(batch.ids)["obs"]["achieved_goal"][:, 0], mix.parts(batch.ids)
    for row, (t, name) in enumerate(zip(steps, names, strict=True)):
        own = parts[name].get(parts[name].ids(int(t)), view=view)
        np.testing.assert_equal(map_leaves(itemgetter([row]), batch.data), own)
    assert set(names) == set(parts)


@pytest.mark.parametrize("n", [3, 40])
@pytest.mark.parametrize("second_means", ["terminated", "truncated"])
def test_n_step_returns_from_a_mix_follow_each_part_s_own_links_and_flags(n, second_means):
    parts = {}
    for name, capacity, meaning in (("a", 6, "terminated"), ("b", 19, second_means)):
        parts[name] = linked(capacity, end_flags={"over": meaning})
        t = np.arange(50.0) + 100 * len(parts)  # Both rings have wrapped around.
        parts[name].extend({"obs": t, "reward": t, "next_obs": t + 1, "over": t % 5 == 4})
    mix = pt.Mix({"empty": linked(3), **parts}, {"empty": 0, "a": 1, "b": 2}, seed=0)
    data = mix.sample(300, view=pt.NStep(n, 0.5)).data
    for t, reward, after, discount in zip(
        data["obs"], data["reward"], data["next_obs"], data["discount"], strict=True
    ):
        steps = min(n, 5 - int(t) % 5)
        is_terminal = after % 5 == 0 and (t < 200 or second_means == "terminated")
        assert reward == sum((t + k) / 2**k for k in range(steps))
        assert (after, discount) == (t + steps, 0 if is_terminal else 0.5**steps)


@pytest.mark.parametrize("part", [{"n_step": pt.NStep(2, 1)}, {"sequences": pt.Sequences(2)}])
@pytest.mark.parametrize("view", [pt.Hindsight(distance), pt.NStep(2, 1)])
def test_items_that_are_more_than_a_step_are_refused(part, view):
    writer = pt.StepWriter(linked(), **part)
    for t in range(4):
        writer.add(map_leaves(itemgetter(t), episode(4)))
    for buffer in (writer.buffer, copy.deepcopy(writer.buffer)):
        with pytest.raises(ValueError, match="store single steps"):
            buffer.sample(1, view=view)


@pytest.mark.parametrize("episodes", [pt.Episodes(2), pt.Episodes(before=1)])
def test_a_horizon_is_refused_under_eviction_of_the_lowest(episodes):
    lowest = pt.Proportional(evict="lowest")
    with pytest.raises(ValueError, match="crowd out"):
        linked(scheme=lowest, episodes=episodes)
    buffer = filled(episode(5), episodes=episodes)
    with pytest.raises(ValueError, match="crowd out"):
        buffer.set_scheme(lowest)
    assert buffer.scheme == pt.Proportional()


@pytest.mark.parametrize("view", [pt.NStep(3, 1), pt.Hindsight(distance, 0)])
def test_a_horizon_that_hides_the_last_steps_is_refused(view):
    steps = episode(8) | {"reward": np.arange(8) // 7}
    with pytest.raises(ValueError, match="last steps are never drawn"):
        filled(steps, episodes=pt.Episodes(4)).sample(1, view=view)
    buffer = filled(steps, episodes=pt.Episodes(4, across=True))
    buffer.extend(episode(8))
    assert buffer.sample(64, view=view).data["reward"].max() == 1


def test_only_fields_that_are_plainly_the_next_steps_come_from_the_last():
    t = np.arange(3)
    steps = {"obs": t, "next_obs": t + 1, "action": t, "next_action": t + 1, "next_piece": t}
    buffer = filled(steps | {"reward": t, "done": t == 2})
    with pytest.raises(ValueError, match=r"from_last=\('next_piece',\)"):
        buffer.sample(1, view=pt.NStep(3, 1))
    for from_last, piece in [((), 0), ("next_piece", 2)]:
        data = buffer.get(buffer.ids(0), view=pt.NStep(3, 1, from_last=from_last))
        assert (data["next_obs"], data["next_action"], data["next_piece"]) == (3, 3, piece)


def test_n_step_needs_room_only_for_the_steps_that_exist():
    t = np.arange(50)
    buffer = filled({"reward": np.ones(50), "next_obs": t, "done": t % 5 == 4})
    data = buffer.get(np.tile(buffer.ids(), 4000), view=pt.NStep(100_000, 1))  # else 160 GB
    assert (data["reward"] == np.tile(5 - t % 5, 4000)).all()
    assert not data["discount"].any()


@pytest.mark.parametrize("dtype", [np.float32, np.int32, bool])
def test_n_step_gives_a_device_without_float64_none(dtype, monkeypatch):
    torch = pytest.importorskip("torch")

    class Mps(str):
        type = "mps"

    class WithoutFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    t = np.arange(3)
    steps = {"reward": np.ones(3, dtype), "next_obs": t, "done": t == 2}
    buffer = filled(steps, storage=pt.Device("cpu"))
    monkeypatch.setattr(contents_of(buffer).store, "device", Mps("cpu"))
    with WithoutFloat64():
        data = buffer.get(buffer.ids(), view=pt.NStep(2, 0.5))
    assert data["reward"].tolist() == [1.5, 1.5, 1]
    assert data["discount"].tolist() == [0.25, 0, 0]


@pytest.mark.parametrize("desired", [np.uint16, np.uint32, np.float32])
def test_unsigned_goals_on_a_device_are_as_in_memory(desired):
    pytest.importorskip("torch")
    at = np.arange(65_000, 65_005, dtype=np.uint16)
    steps = {"obs": at[:-1], "next_obs": at[1:], "goal": np.zeros(4, desired)}
    buffer = filled(steps | {"reward": np.zeros(4), "done": [0, 1, 0, 1]}, storage=pt.Device("cpu"))
    names = {"achieved": "next_obs", "desired": "goal"}
    view = pt.Hindsight(lambda at, to: to.numpy() - at.numpy(), 1, "final", **names)
    data = buffer.get(buffer.ids(), view=view)
    assert data["goal"].tolist() == [65_002, 65_002, 65_004, 65_004]
    assert data["reward"].tolist() == [1, 0, 1, 0]


def test_steps_that_start_no_run_have_no_probability_and_are_left_out_of_n():
    scheme = pt.Proportional(alpha=1, beta=0.5, eps=0, normalize="none")
    buffer, errors = linked(scheme=scheme, episodes=pt.Episodes(3)), np.arange(1.0, 7)
    buffer.extend(episode(6), errors)
    batch = buffer.sample(50, view=pt.Window(3))
    expected = errors[batch.data["obs"]["achieved_goal"][:, 0, 0].astype(int)] / errors[:4].sum()
    np.testing.assert_allclose(batch.probabilities, expected)
    np.testing.assert_allclose(batch.weights, (4 * expected) ** -0.5, 1e-6)
    assert batch.data["mask"].all()
