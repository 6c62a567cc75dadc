"""The calls behind the stand-alone `SumTree`. Their spans are checked, and of any length."""

from ctypes import Structure, c_int64

from pertools.kernels.trees import Tree, find, repair
from pertools.native.compile import entry, kernel
from pertools.native.cpython import release_gil, take_gil
from pertools.native.memory import CHUNK, prefetch, scratch_floats
from pertools.native.structs import Floats, Ints, address_of, part


class Forest(Structure):
    """Three trees over the same leaves."""

    _fields_ = (
        ("capacity", c_int64),
        *((name, Tree) for name in ("sum", "min", "max")),
        ("busy", c_int64 * 1),  # the lock of compiled callers
    )


@kernel
def write_values(forest: Forest, indices: Ints, values: Floats) -> None:
    leaves = forest.sum.levels[0]
    for first in range(0, len(indices), CHUNK):
        some = part(indices, first, min(len(indices) - first, CHUNK))
        for i in range(len(some)):
            prefetch(address_of(forest.min.levels[1]) + 8 * (some[i] >> 3))
            prefetch(address_of(forest.max.levels[1]) + 8 * (some[i] >> 3))
            leaves[some[i]] = values[first + i] + 0.0  # -0.0 becomes 0.0
        repair(forest.sum, some)
        repair(forest.min, some)
        repair(forest.max, some)


@kernel
def search(forest: Forest, prefix_sums: Floats, out: Ints) -> None:
    targets = scratch_floats()
    for first in range(0, len(out), CHUNK):
        count = min(len(out) - first, CHUNK)
        for i in range(count):
            targets[i] = prefix_sums[first + i]
        find(forest.sum, targets, part(out, first, count))


@entry
def set_leaves(forest: Forest, indices: Ints, values: Floats) -> None:
    thread = release_gil(len(indices), 0)
    write_values(forest, indices, values)
    take_gil(thread)


@entry
def find_leaves(forest: Forest, prefix_sums: Floats, out: Ints) -> None:
    thread = release_gil(len(out), 0)
    search(forest, prefix_sums, out)
    take_gil(thread)
