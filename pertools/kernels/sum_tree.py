"""The calls behind the stand-alone `SumTree`. Python has checked their arrays."""

from ctypes import Structure, c_double, c_int64

from pertools.kernels.compile import INT, OBJECT, entry
from pertools.kernels.cpython import release_gil, take_gil
from pertools.kernels.memory import address_of, part, struct_at
from pertools.kernels.state import CHUNK, Tree
from pertools.kernels.trees import find, repair
from pertools.kernels.upkeep import floats_in, ints_in


class Forest(Structure):
    """Three trees over the same leaves."""

    _fields_ = (
        *((name, Tree) for name in ("sum", "min", "max")),
        ("work", c_int64 * CHUNK),
        ("targets", c_double * CHUNK),
    )


_forest_at = struct_at(Forest)


@entry(INT, INT, OBJECT, OBJECT)
def set_leaves(address: int, index_array: object, value_array: object) -> int:
    forest = _forest_at(address)
    indices, values = ints_in(address_of(index_array)), floats_in(address_of(value_array))
    leaves, thread = forest.sum.levels[0], release_gil(len(indices), 0)
    for first in range(0, len(indices), CHUNK):
        count = min(len(indices) - first, CHUNK)
        some = part(indices, first, count)
        for i in range(count):
            leaves[some[i]] = values[first + i]
        repair(forest.sum, some, count, forest.work)
        repair(forest.min, some, count, forest.work)
        repair(forest.max, some, count, forest.work)
    take_gil(thread)
    return 0


@entry(INT, INT, OBJECT, OBJECT)
def find_leaves(address: int, target_array: object, out_array: object) -> int:
    forest = _forest_at(address)
    targets, out = floats_in(address_of(target_array)), ints_in(address_of(out_array))
    thread = release_gil(len(out), 0)
    for first in range(0, len(out), CHUNK):
        count = min(len(out) - first, CHUNK)
        for i in range(count):
            forest.targets[i] = targets[first + i]
        find(forest.sum, forest.targets, part(out, first, count), count, forest.work)
    take_gil(thread)
    return 0
