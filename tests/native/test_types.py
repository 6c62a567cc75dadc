"""Compiled code takes no argument of another type than it was written for."""

import numba
import numpy as np
import pytest

import pertools as pt
from pertools.kernels import sum_tree, trees


@pytest.mark.parametrize(
    "values",
    [[1.0, 2.0], np.ones(2, np.float32), np.ones(2, np.int64), np.ones(4)[::2], np.ones(2, ">f8")],
    ids=["list", "float32", "int64", "strided", "byte-swapped"],
)
def test_an_entry_refuses_what_is_not_its_kind_of_array(values):
    tree = pt.SumTree(2)
    tree.set(0, 1.0)
    forest, out = tree._forest, np.empty(2, np.int64)
    sum_tree.find_leaves.run(forest, np.ones(2), out)
    with pytest.raises(TypeError, match="contiguous array of float64"):
        sum_tree.find_leaves.run(forest, values, out)


def test_an_entry_refuses_another_structure():
    with pytest.raises(TypeError, match="must be a Forest"):
        sum_tree.set_leaves.run(trees.Tree(), None, None)


def test_a_kernel_refuses_arrays_for_spans():
    with pytest.raises(numba.TypingError):
        numba.njit(lambda values: trees.node_sum(values, 0))(np.ones(8))
