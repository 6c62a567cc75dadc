"""Items that break other libraries: each is refused with its cause, or simply works."""

from typing import NamedTuple

import numpy as np
import pytest

import pertools as pt
from tests.buffer.support import assert_same, contents


@pytest.fixture(params=["memory", "disk", "frames"])
def make(request, tmp_path):
    storage = {"memory": None, "disk": pt.Disk(tmp_path), "frames": pt.Frames("obs")}
    return lambda capacity=4, **options: pt.ReplayBuffer(
        capacity, seed=0, storage=storage[request.param], **options
    )


def item(**changes):
    plain = {"obs": np.arange(3.0), "pixels": np.array([1, 2, 3], np.uint8), "reward": 0.5}
    return plain | changes


BAD = [
    (item(obs=np.ones(1)), r"'obs' must have shape"),
    (item(obs=np.ones(6)), r"'obs' must have shape"),
    (item(obs=np.ones((3, 2))), r"'obs' must have shape"),
    (item(obs=1.0), r"'obs' must have shape"),
    (item(reward=[0.5]), r"'reward' must have shape"),
    (item(obs=[[1, 2], [3]]), r"'obs' is ragged"),
    (item(pixels=[0.7, 300, -1]), r"'pixels' is uint8, which cannot hold 0.7"),
    (item(pixels=[0, 300, 1]), r"cannot hold 300"),
    (item(pixels=[0, 3, -1]), r"cannot hold -1"),
    (item(pixels=[0, np.nan, 1]), r"cannot hold nan"),
    (item(obs=[1, 2, 3j]), r"'obs' is float64, which cannot hold 3j"),
    (item(reward="0.5"), r"'reward' must be numbers"),
    (item(reward=None), r"'reward' must be numbers"),
    (item(reward=10**30), r"'reward' must be numbers of at most 64 bits"),
    (item(obs={"x": 1}), r"'obs' must be numbers"),
    (item(goal=1), r"extra field 'goal'"),
    ({"obs": np.ones(3), "reward": 1.0}, r"missing the field 'pixels'"),
]


def test_a_bad_item_is_refused_and_changes_nothing(make):
    buffer = make(2)
    buffer.add(item()), buffer.add(item(reward=2.0))
    before = contents(buffer)
    for bad, message in BAD:
        several = {key: [value, value] for key, value in bad.items()}
        for call, given in ((buffer.add, bad), (buffer.extend, several), (buffer.check, several)):
            with pytest.raises((ValueError, TypeError), match=message):
                call(given)
    with pytest.raises(TypeError, match="must be a dict"):
        buffer.add((np.ones(3), np.ones(3, np.uint8), 1.0))
    with pytest.raises(ValueError, match=r"'reward' must have shape \(2,\)"):
        buffer.extend({"obs": np.ones((2, 3)), "pixels": np.ones((2, 3)), "reward": [1.0]})
    with pytest.raises(ValueError, match="NaN"):
        buffer.add(item(obs=np.full(3, 9.0)), np.nan)
    assert_same(contents(buffer), before)


def test_a_refused_first_item_does_not_fix_the_layout(make):
    buffer = make()
    with pytest.raises(ValueError, match="NaN"):
        buffer.add({"obs": np.ones(9), "note": "a"}, np.nan)
    buffer.check({"obs": np.ones((2, 7))})
    buffer.add(item(note="b"))
    assert buffer.at(0)["obs"].tolist() == [0, 1, 2]


def test_an_integer_scalar_widens_and_a_refusal_does_not(make):
    buffer = make()
    buffer.add(item(reward=0)), buffer.add(item(reward=3))
    with pytest.raises(ValueError, match="NaN"):
        buffer.add(item(reward=0.5), np.nan)
    assert buffer.sample(1).data["reward"].dtype == np.int64
    buffer.add(item(reward=0.5))
    assert buffer.at(slice(None))["reward"].tolist() == [0, 3, 0.5]


def test_an_example_fixes_the_dtypes_and_floats_are_rounded(make):
    buffer = make(example={"obs": np.zeros(5, np.float32), "action": np.int8(0)})
    assert len(buffer) == 0
    buffer.add({"obs": np.full(5, 0.1), "action": 3})
    assert_same(buffer.at(0), {"obs": np.full(5, 0.1, np.float32), "action": np.int8(3)})
    with pytest.raises(ValueError, match="int8, which cannot hold 300"):
        buffer.add({"obs": np.zeros(5), "action": 300})
    with pytest.raises(ValueError, match="float32, which cannot hold 1e"):
        buffer.add({"obs": np.full(5, 1e200), "action": 0})


def test_odd_arrays_just_work(make):
    frozen = np.arange(3.0)
    frozen.setflags(write=False)
    unaligned = np.frombuffer(b"x" + frozen.tobytes(), offset=1)
    odd = [frozen.astype(">f8"), [0, 1, 2], (0, 1, 2), range(3), np.arange(0, 3, 0.5)[::2]]
    buffer = make(np.int32(10))
    for obs in [*odd, frozen, unaligned]:
        buffer.add(dict(reversed(item(obs=obs).items())) if len(buffer) else item(obs=obs))
    data = buffer.sample(np.int64(30)).data
    assert_same(data["obs"], np.tile(frozen, (30, 1)))
    assert all(a.flags.c_contiguous and a.flags.writeable for a in data.values())


def test_extend_with_no_items_or_more_than_the_capacity(make):
    buffer = make()
    assert len(buffer.extend({"obs": np.zeros((0, 3))})) == 0
    obs = np.arange(9000.0).reshape(3000, 3)
    assert len(buffer.extend({"obs": obs})) == 3000
    assert len(buffer.extend({"obs": []})) == 0
    assert_same(buffer.at(slice(None))["obs"], obs[-4:])
    with pytest.raises(ValueError, match="leading axis"):
        buffer.extend({"obs": 1.0})


def test_items_and_batches_are_copies(make):
    buffer, given = make(1), item()
    buffer.add(given)
    given["obs"][:] = -1
    kept = buffer.sample(2)
    buffer.sample(2).data["obs"][:] = -2
    assert buffer.at(0)["obs"].tolist() == [0, 1, 2]
    for _ in range(1500):
        buffer.add(given)
    assert kept.data["obs"].tolist() == [[0, 1, 2]] * 2


class Step(NamedTuple):
    obs: dict
    pair: tuple


def test_nesting_comes_back_as_it_was(make):
    step = Step({"image": np.ones((2, 3, 3), np.uint8), "speed": np.float16(2)}, (np.True_, 3j))
    buffer = make()
    buffer.add(step)
    assert_same(buffer.at(0), step._replace(pair=(np.True_, np.complex128(3j))))
    assert buffer.sample(5).data.obs["image"].shape == (5, 2, 3, 3)


def test_a_buffer_that_cannot_fit_says_how_much_it_needs():
    example = {"obs": np.zeros((4, 1000, 1000), np.uint8)}
    with pytest.raises(ValueError, match=r"needs 40,000.0 GB.*Disk"):
        pt.ReplayBuffer(10**7, example=example)
    with pytest.raises(ValueError, match=r"needs 10,078.\d GB.*Disk"):  # 1/128 is spare.
        pt.ReplayBuffer(10**7, storage=pt.Frames()).add(example)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_refused_on_request(value):
    lenient, rewards, strict = (
        pt.ReplayBuffer(4, storage=part) for part in (None, pt.Finite("reward"), pt.Finite())
    )
    lenient.add(item(reward=value))
    rewards.add(item(obs=[0, value, 0]))
    with pytest.raises(ValueError, match="'reward' must be finite"):
        rewards.add(item(reward=value))
    with pytest.raises(ValueError, match=r"'obs' must be finite, but holds \S+ at \[1, 2\]"):
        strict.extend({"obs": [[0, 0, 0], [0, 0, value]], "note": ["a", "b"]})
    assert (len(lenient), len(rewards), len(strict)) == (1, 1, 0)
    with pytest.raises(ValueError, match="did you mean 'reward'"):
        pt.ReplayBuffer(4, storage=pt.Finite("rewards")).add(item())


def test_a_message_names_a_few_of_a_thousand_wrong_keys():
    buffer = pt.ReplayBuffer(4)
    buffer.add({f"right{i}": 0.0 for i in range(1000)})
    with pytest.raises(ValueError, match=r"'right0'.* and 992 more.*'wrong0'") as caught:
        buffer.add({f"wrong{i}": 0.0 for i in range(1000)})
    assert len(str(caught.value)) < 1000


def test_reseed_starts_the_stream_of_a_new_buffer():
    used, new = pt.ReplayBuffer(99, seed=0), pt.ReplayBuffer(99, seed=5)
    used.extend(np.arange(99)), new.extend(np.arange(99))
    used.sample(7)
    used.reseed(5)
    assert_same(used.sample(20), new.sample(20))


@pytest.mark.parametrize("storage", [pt.Frames, "folder", [pt.Frames(), 3]])
def test_a_storage_that_is_none_of_ours_is_refused(storage):
    with pytest.raises(TypeError, match="storage must be Frames"):
        pt.ReplayBuffer(4, storage=storage)


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("name", ["done", "terminated", "truncated"])
@pytest.mark.parametrize("flag", [bool, float, np.float32, lambda end: [end]])
def test_priorities_never_spread_across_an_episodes_end(flag, name, several):
    buffer = pt.ReplayBuffer(6, pt.PSER(eps=0, initial=1e-3))
    steps = [{name: flag(step == 1)} for step in range(5)]
    if several:
        buffer.extend({name: [step[name] for step in steps]})
    else:
        for step in steps:
            buffer.add(step)
    buffer.update(buffer.ids(-1), [10.0])
    assert list(buffer.priorities.values()) == pytest.approx([1e-3, 1e-3, 1.6, 4, 10])


@pytest.mark.parametrize("storage", [None, pt.Objects()])
def test_a_done_field_that_is_no_flag_must_be_declared_and_then_ends_nothing(storage):
    scheme = pt.PSER(eps=0, initial=1e-3)
    with pytest.raises(ValueError, match=r"end_flags=\{'done': None\}"):
        pt.ReplayBuffer(6, scheme, storage=storage).add({"done": "no", "truncated": True})
    buffer = pt.ReplayBuffer(6, scheme, storage=storage, end_flags={"done": None})
    buffer.add({"done": "no", "truncated": True})
    buffer.add({"done": "no", "truncated": False})
    buffer.update([buffer.add({"done": "no", "truncated": False})], [10.0])
    assert list(buffer.priorities.values()) == pytest.approx([1e-3, 4, 10])
