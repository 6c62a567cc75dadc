"""Objects come back as `copy.deepcopy` would give them, whichever way they are copied."""

import copy
import enum
import itertools
import pickle
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import pertools as pt

Pair = namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED")


@dataclass(frozen=True)
class Plain:
    content: object


@dataclass(slots=True)
class Slotted:
    content: object


class Forgetful:
    def __init__(self):
        self.cache = [1]

    def __getstate__(self):
        return {"cache": []}


class Tokens(list):
    pass


def circle():
    looped = [1.5]
    looped.append(looped)
    return looped


def twice():
    shared = [1.5]
    return {"one": shared, "other": (shared,)}


VALUES = [
    *(None, 1.5, (1, "a"), np.float32(2), Colour.RED, [], [1.5], {"a": 1.5}, {1, 2}, ([1.5],)),
    *(np.arange(3), np.ones((2, 3), order="F"), np.array([[1.5], None], object), bytearray(b"a")),
    *(np.zeros(2, "f4,i4")[0], np.ma.masked_less([1, 2], 2), {"obs": np.ones(2), "r": [[1.5]]}),
    *(Plain([np.ones(2)]), Slotted([1.5]), Forgetful(), Pair([1.5], 2), Tokens([1.5])),
    *(OrderedDict(a=[1.5]), {Plain(1): 2}, circle(), twice()),
]


def changeable(value, found):
    """The ids of all lists, dicts, sets, arrays and instances within a value."""
    if id(value) in found or isinstance(value, int | float | str | np.number | Colour | None):
        return found
    if not isinstance(value, tuple):
        found.add(id(value))
    parts = [getattr(value, name, None) for name in ("content", "cache")]
    if isinstance(value, dict):
        parts += [*value, *value.values()]
    elif isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        parts += list(value)
    for part in parts:
        changeable(part, found)
    return found


def form(value):
    """Its types, contents, order in memory and which of its parts are one."""
    return pickle.dumps(pickle.loads(pickle.dumps(value)))


def assert_copies(values):
    buffer = pt.ReplayBuffer(2, storage=pt.Objects("x"))
    ids = [buffer.add({"x": value}) for value in values]
    first, second = buffer.get(ids)["x"], buffer.get(ids)["x"]
    for given, one, other in zip(values, first, second, strict=True):
        assert form(one) == form(copy.deepcopy(given))
        parts = [changeable(value, set()) for value in (given, one, other)]
        assert len(set.union(*parts)) == sum(map(len, parts))


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_copy_is_equal_and_shares_nothing(value):
    assert_copies([value])


def test_a_field_may_hold_any_two_kinds():
    for values in itertools.permutations(VALUES, 2):
        assert_copies(values)
