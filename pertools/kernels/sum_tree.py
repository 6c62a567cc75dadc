"""The calls behind the stand-alone `SumTree`. Their spans are checked, and of any length."""

from ctypes import Structure

from pertools.kernels.trees import Tree, find, repair
from pertools.native.compile import entry
from pertools.native.cpython import release_gil, take_gil
from pertools.native.memory import CHUNK, scratch_floats
from pertools.native.structs import Floats, Ints, part


class Forest(Structure):
    """Three trees over the same leaves."""

    _fields_ = (("sum", Tree), ("min", Tree), ("max", Tree))


@entry
def set_leaves(forest: Forest, indices: Ints, values: Floats) -> None:
    leaves, thread = forest.sum.levels[0], release_gil(len(indices), 0)
    for first in range(0, len(indices), CHUNK):
        some = part(indices, first, min(len(indices) - first, CHUNK))
        for i in range(len(some)):
            leaves[some[i]] = values[first + i]
        repair(forest.sum, some)
        repair(forest.min, some)
        repair(forest.max, some)
    take_gil(thread)


@entry
def find_leaves(forest: Forest, prefix_sums: Floats, out: Ints) -> None:
    targets, thread = scratch_floats(), release_gil(len(out), 0)
    for first in range(0, len(out), CHUNK):
        count = min(len(out) - first, CHUNK)
        for i in range(count):
            targets[i] = prefix_sums[first + i]
        find(forest.sum, targets, part(out, first, count))
    take_gil(thread)
