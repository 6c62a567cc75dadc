from itertools import product

import numpy as np
import pytest

import pertools as pt
from tests.buffer.support import SCHEMES, assert_same, contents, episodes, stacked


def frames_held(buffer):
    """Cells in use after a sweep. That frames are shared shows nowhere else but in memory."""
    buffer.flush()
    return sum(pool.used for pool in buffer._store.pools)


def distinct(stacks, axis=0):
    return len({frame.tobytes() for stack in stacks for frame in np.moveaxis(stack, axis, 0)})


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("axis", "depth", "zero_padding"), [(0, 4, False), (0, 4, True), (-1, 4, True), (-1, 3, False)]
)
def test_every_stack_is_what_the_environment_gave(axis, depth, zero_padding, on_disk, tmp_path):
    lengths = np.random.default_rng(0).choice([1, 1, 2, 3, 9, 40], 300)
    steps = list(episodes(lengths, axis=axis, depth=depth, zero_padding=zero_padding))
    buffer = pt.ReplayBuffer(60, seed=0, storage=[pt.Frames(), *[pt.Disk(tmp_path)] * on_disk])
    for number, step in enumerate(steps):
        buffer.add(step | {"number": number})
        if number % 25 == 0:
            for data in (buffer.sample(8).data, buffer.at(slice(None))):
                assert_same(data, stacked([steps[n] | {"number": n} for n in data["number"]]))
    live = [step[key] for step in steps[-60:] for key in ("obs", "next_obs")]
    assert frames_held(buffer) == distinct(live, axis)


@pytest.mark.parametrize("scheme", [s for s in SCHEMES if s.evict == "oldest"], ids=repr)
def test_sharing_frames_changes_no_batch(scheme):
    plain, shared = (pt.ReplayBuffer(30, scheme, seed=0, storage=s) for s in (None, pt.Frames()))
    for step in episodes([5, 1, 30, 20]):
        plain.add(step), shared.add(step)
        batch = plain.sample(min(len(plain), 4))
        assert_same(shared.sample(len(batch.ids)), batch)
        for buffer in (plain, shared):
            buffer.update(batch.ids, batch.data["obs"][:, 0, 0, 0] + 1.0)


def test_stacks_that_share_nothing_take_more_room_and_lose_nothing():
    stacks = np.random.default_rng(0).integers(0, 256, (4000, 2, 4, 5, 5), np.uint8)
    buffer = pt.ReplayBuffer(1500, storage=pt.Frames())
    for start in range(0, 4000, 50):
        buffer.extend(
            {"obs": stacks[start : start + 50, 0], "next_obs": stacks[start : start + 50, 1]}
        )
    assert_same(buffer.at(slice(None)), {"obs": stacks[-1500:, 0], "next_obs": stacks[-1500:, 1]})
    assert frames_held(buffer) == 1500 * 8


def test_room_is_reused_and_an_item_that_removals_keep_alive_keeps_its_frames():
    buffer, steps = pt.ReplayBuffer(10, storage=pt.Frames()), episodes([50] * 100)
    oldest = next(steps)
    buffer.add(oldest)
    for step in steps:
        buffer.remove(buffer.add(step))
    assert_same(buffer.at(0)["obs"], oldest["obs"])
    assert buffer._store.pools[0].limit < 1100


@pytest.mark.parametrize("parts", [[pt.NStep(3, 0.9), None], [None, pt.Sequences(6, overlap=3)]])
def test_interleaved_environments_with_n_steps_or_sequences(parts):
    plain, shared = (pt.ReplayBuffer(40, storage=s) for s in (None, pt.Frames()))
    writers = [pt.StepWriter(buffer, *parts, num_envs=3) for buffer in (plain, shared)]
    for steps in zip(*(episodes([7 + e, 1, 2] * 40, seed=e) for e in range(3)), strict=False):
        for writer in writers:
            writer.add(stacked(steps) | {"reward": np.ones(3)})
    assert_same(contents(shared), contents(plain))
    items = plain.at(slice(None))
    stacks = np.concatenate([items["obs"], items["next_obs"]]).reshape(-1, 4, 8, 9)
    assert frames_held(shared) == distinct(stacks)


@pytest.mark.parametrize(
    ("dtype", "axis"),
    list(product([np.uint8, bool, np.float32], [None, (), 0, 1, -1, (0, 3), (1, 2), (0, 1, 3)])),
)
def test_any_axes_and_dtypes(dtype, axis):
    values = np.random.default_rng(0).integers(0, 2, (7, 2, 5, 7, 3)).astype(dtype)
    buffer = pt.ReplayBuffer(9, storage=pt.Frames("seen.image", axis=axis))
    buffer.add({"seen": {"image": values[0]}})
    buffer.extend({"seen": {"image": values[1:]}})
    back = buffer.at(slice(None))["seen"]["image"]
    assert_same(back, values)
    assert back.flags.c_contiguous


def test_frames_that_differ_in_one_bit_or_a_sign_stay_apart():
    frames = np.concatenate([np.zeros((1, 99)), np.eye(99) * 5e-324, np.eye(99) * -0.0])
    buffer = pt.ReplayBuffer(200, storage=pt.Frames(axis=()))
    buffer.extend(frames)
    assert_same(buffer.at(slice(None)), frames)


def test_frames_need_the_oldest_item_evicted():
    with pytest.raises(ValueError, match='frames need evict="oldest"'):
        pt.ReplayBuffer(4, pt.DictPriority(), storage=pt.Frames())
    buffer = pt.ReplayBuffer(4, storage=pt.Frames())
    with pytest.raises(ValueError, match='frames need evict="oldest"'):
        buffer.set_scheme(pt.RankBased(evict="lowest"))
    assert buffer.scheme == pt.Proportional()


@pytest.mark.parametrize(
    ("part", "item", "message"),
    [
        (pt.Frames(), {"state": np.ones((4, 3, 3))}, "looks for the field 'obs'.*'state'"),
        (pt.Frames(axis=3), {"obs": np.ones((4, 3, 3))}, "no stack of frames along axis"),
        (pt.Frames(), {"obs": 1.0}, r"'obs' has shape \(\)"),
        (pt.Frames(), {"obs": "text"}, "'obs' is no array"),
    ],
)
def test_fields_that_hold_no_frames_are_named(part, item, message):
    with pytest.raises(ValueError, match=message):
        pt.ReplayBuffer(4, storage=part).add(item)


@pytest.mark.parametrize(
    ("shape", "frames"),
    [
        *(((23, 29, lanes), lanes) for lanes in (2, 3, 4, 5, 8, 9, 12, 16, 21)),
        ((4, 23, 29, 3), 12),
        ((23, 29, 3, 4), 12),
        ((2, 23, 29, 2, 3), 12),
    ],
)
def test_colour_stacks_come_back_whole_and_share_their_planes(shape, frames):
    stacks = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    # Reversed channels hold the same planes, so they take no more room.
    items = {"obs": stacks, "next_obs": stacks[..., ::-1]}
    buffer = pt.ReplayBuffer(9, storage=pt.Frames())
    buffer.extend(items)
    assert_same(buffer.at(slice(None)), items)
    assert frames_held(buffer) == 3 * frames
