import array
import ctypes
from collections import UserDict, deque

import numpy as np
import pytest

from pertools.support.arrays import integers, reals, to_numpy


class Graph:
    """Like a networkx graph, it has a length, an index, and nodes to iterate over."""

    def __len__(self):
        return 2

    def __getitem__(self, node):
        return [{1: {}}, {0: {}}][node]

    def __iter__(self):
        return iter([0, 1])


class LazyFrames(Graph):
    def __array__(self, dtype=None, copy=None):
        return np.array([7, 8])


@pytest.mark.parametrize("value", [Graph(), UserDict({0: 5, 1: 6}), {0, 1}, iter([0, 1]), None])
def test_what_merely_iterates_is_one_object_in_any_nesting(value):
    assert to_numpy(value, "x")[()] is value
    nested = to_numpy([(value, value), deque([value, 3])], "x")
    assert nested.shape == (2, 2)
    assert [part is value for part in nested.flat] == [True, True, True, False]
    with pytest.raises(TypeError, match="real numbers"):
        reals(value, "errors", 2, "item")


@pytest.mark.parametrize(
    "value",
    [
        LazyFrames(),
        deque([7, 8]),
        range(7, 9),
        array.array("i", [7, 8]),
        bytearray([7, 8]),
        (ctypes.c_int * 2)(7, 8),
        np.ma.array([7, 8], mask=False),
    ],
)
def test_arrays_and_sequences_are_numbers(value):
    assert integers(value, "x").tolist() == [7, 8]
    assert to_numpy([value, value], "x").tolist() == [[7, 8], [7, 8]]


def test_masked_values_are_refused_in_any_nesting():
    hidden = np.ma.array([1.0, 2.0], mask=[False, True])
    for value in (hidden, [hidden] * 2, [(hidden,)], deque([hidden]), [1.0, np.ma.masked]):
        with pytest.raises(ValueError, match="x has masked values"):
            to_numpy(value, "x")


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="ragged"):
        to_numpy(endless, "x")
