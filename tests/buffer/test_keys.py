"""`key=` and `find`. tests/combined/ crosses them with everything else."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest

import pertools as pt


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_each_value_of_an_integer_dtype_is_its_own_key(dtype):
    limits = np.iinfo(dtype)
    keys = np.array([limits.max, limits.min, 1, limits.max - 1], dtype)
    buffer = pt.ReplayBuffer(9, key="k")
    ids = [buffer.add({"x": 0.0, "k": key}) for key in keys]
    assert [buffer.add({"x": 1.0, "k": key}) for key in keys] == ids
    assert buffer.extend({"x": np.ones(4), "k": keys}).tolist() == ids
    assert copy.copy(buffer).find(keys).tolist() == ids
    assert [buffer.find(int(key)).item() for key in keys] == ids
    assert buffer.find([-1, 2]).tolist() == [-1, -1]
    assert (len(buffer), buffer.added, buffer.offered) == (4, 4, 12)


def test_keys_stay_apart_when_their_field_widens():
    buffer = pt.ReplayBuffer(9, key="k")
    ids = [buffer.add({"k": key}) for key in (np.uint8(255), np.uint8(7), -1, 2**40, -1, 255)]
    assert ids[4:] == [ids[2], ids[0]]
    assert buffer.find([255, 7, -1, 2**40]).tolist() == ids[:4]


@pytest.mark.parametrize("evict", ["oldest", "random"])
def test_find_agrees_with_a_dict_after_many_evictions(evict):
    buffer, rng = pt.ReplayBuffer(1000, pt.Uniform(evict=evict), key="k"), np.random.default_rng(0)
    for _ in range(30):
        buffer.extend({"k": rng.integers(3000, size=700) << 32})
        buffer.remove(buffer.ids()[::7])
        stored = dict(zip(buffer.at(slice(None))["k"] >> 32, buffer.ids(), strict=True))
        assert len(stored) == len(buffer)
        wanted = [stored.get(key, -1) for key in range(3000)]
        assert buffer.find(np.arange(3000) << 32).tolist() == wanted


@dataclass(frozen=True)
class Averaging(pt.Scheme):
    def priority(self, items):
        return (items.priority + np.abs(items.error)) / 2


def test_a_schemes_own_priority_sees_the_overwritten_item():
    buffer = pt.ReplayBuffer(2, Averaging(), key="k")
    buffer.add({"k": 1}, 8.0)
    # Key 1 is overwritten twice, evicted by key 3, and then new again.
    buffer.extend({"k": [1, 2, 1]}, [8.0, 2.0, 2.0])
    assert buffer.snapshot().priority.tolist() == [4, 1]
    buffer.extend({"k": [3, 1, 3]}, [4.0, 6.0, 4.0])
    assert buffer.at(slice(None))["k"].tolist() == [3, 1]
    assert buffer.snapshot().priority.tolist() == [3, 3]


def test_an_overwrite_needs_no_room_and_keeps_the_pin():
    buffer = pt.ReplayBuffer(2, key="k")
    ids = buffer.extend({"k": [1, 2, 1], "x": [0.0, 0.0, 1.0]}, pinned=True)
    assert buffer.add({"k": 2, "x": 2.0}) == ids[1]
    with pytest.raises(ValueError, match="pinned"):
        buffer.extend({"k": [1, 3], "x": [9.0, 9.0]})
    assert buffer.at(slice(None))["x"].tolist() == [1, 2]
    assert buffer.snapshot().pinned.all()


def test_text_keys_survive_a_folder_and_a_refused_call_changes_nothing(tmp_path):
    with pt.ReplayBuffer(4, key="name", storage=pt.Disk(tmp_path / "items")) as buffer:
        assert buffer.find("a").tolist() == [-1]
        a, b, again = buffer.extend({"name": ["a", "b", "a"], "x": [1.0, 2.0, 3.0]})
        assert again == a
        with pytest.raises(ValueError, match="errors"):
            buffer.extend({"name": ["a", "c"], "x": [9.0, 9.0]}, [1.0, np.nan])
        with pytest.raises(ValueError, match="cannot change the key"):
            buffer.set([a], {"name": ["b"]})
        with pytest.raises(TypeError, match="holds text"):
            buffer.find([1])
    with pt.ReplayBuffer.load(tmp_path / "items") as buffer:
        assert buffer.find(["b", "c", "a", "a\0", "\ud800"]).tolist() == [b, -1, a, -1, -1]
        assert buffer.at(slice(None))["x"].tolist() == [3, 2]
        buffer.remove(a)
        assert buffer.add({"name": "a", "x": 4.0}) not in (a, b)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.ReplayBuffer(4, key="x", episodes=pt.Episodes()), "episodes"),
        (lambda: pt.ReplayBuffer(4, key="x").set_scheme(pt.PSER()), "spreads"),
        (lambda: pt.ReplayBuffer(4, key=["x"]), "name of a field"),
        (lambda: pt.ReplayBuffer(4, key="x").add({"x": 0.5}), "integer or text"),
        (lambda: pt.ReplayBuffer(4, key="x").add({"x": [1, 2]}), "integer or text"),
        (lambda: pt.ReplayBuffer(4, key="x", example={"y": 1}), "no field 'x'"),
        (lambda: pt.ReplayBuffer(4, key="x", example={"x": 1}).add({"x": 0.5}), "integers"),
        (lambda: pt.ReplayBuffer(4, key="x", example={"x": 1}).find("1"), "integers"),
        (lambda: pt.ReplayBuffer(4, key="x", example={"x": 1}).find([[1, 2]]), "shape"),
        (lambda: pt.ReplayBuffer(4).find(1), "needs a key"),
    ],
)
def test_what_cannot_be_a_key_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
