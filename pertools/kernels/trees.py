"""Sum, min and max trees with eight children to a node, which is one cache line.

A parent is always computed afresh from its children, so sums cannot drift.
"""

from ctypes import Structure, c_double

from pertools.native.compile import kernel
from pertools.native.memory import (
    AHEAD,
    Arena,
    prefetch,
    scratch_floats,
    scratch_ints,
)
from pertools.native.structs import Floats, Ints, address_of, int_fields, part, truncate
from pertools.native.vectors import (
    FAN,
    count_bits,
    descend_eight,
    first_equal,
    node_max,
    node_min,
    node_sum,
    nth_bit,
)

SUM, MIN, MAX = range(3)
MAX_CAPACITY = 2**30
MAX_DEPTH = 10
MAX_MASS = 1e290  # MAX_CAPACITY of these still add up to a finite number.
_CACHED_LEVEL = 2048  # A level with no more values than this is in the cache already.


def padded(count: int) -> int:
    """`count`, rounded up to whole nodes."""
    return -(-count // FAN) * FAN


class Tree(Structure):
    """levels[0] holds the leaves; each later level has one value for eight of the one before.

    A min tree passes over leaves of 0. A tree of depth 0 is not in use, and repairs do nothing.
    """

    _fields_ = (*int_fields("depth kind"), ("top", c_double), ("levels", Floats * MAX_DEPTH))

    def allocate(self, arena: Arena, kind: int, leaves: Floats) -> None:
        """Build the empty levels above `leaves`, which other trees may share."""
        self.kind, self.levels[0], self.depth, width = kind, leaves, 1, leaves.length
        while width > FAN:
            width = padded(width // FAN)
            arena.allocate(self.levels[self.depth], width)
            self.depth += 1

    def allocate_with_leaves(self, arena: Arena, kind: int, count: int) -> None:
        arena.allocate(self.levels[0], padded(count))
        self.allocate(arena, kind, self.levels[0])


class Bitset(Structure):
    """A set of positions, with a sum tree over its words for finding the n-th member."""

    _fields_ = (("words", Ints), ("counts", Tree))

    def allocate(self, arena: Arena, size: int) -> None:
        words = len(arena.allocate(self.words, -(-size // 64)))
        self.counts.allocate_with_leaves(arena, SUM, words)


@kernel
def compact(values: Ints, count: int) -> int:
    """Drop the -1s among the first `count` values, and return how many are left.

    It is a pass of its own because loads stall behind a store whose address waits for memory.
    """
    kept = 0
    for i in range(count):
        values[kept] = value = values[i]
        kept += value >= 0
    return kept


@kernel
def repair(tree: Tree, leaves: Ints) -> None:
    """Bring the tree up to date after these leaves were written. Repeats are harmless."""
    depth, kind, count = tree.depth, tree.kind, len(leaves)
    nodes, above = leaves, scratch_ints()
    for height in range(1, depth):
        children, parents = tree.levels[height - 1], tree.levels[height]
        if kind != SUM:
            # An extreme seldom changes, and what did not change needs no further climb.
            for i in range(count):
                node = nodes[i] >> 3
                start = node * FAN
                value = node_min(children, start) if kind == MIN else node_max(children, start)
                above[i] = node if value != parents[node] else -1
                parents[node] = value
            count = compact(above, count)
        elif count * FAN >= len(children):
            for node in range(len(children) >> 3):
                parents[node] = node_sum(children, node * FAN)
        else:
            for i in range(count):
                node = nodes[i] >> 3
                above[i] = node
                parents[node] = node_sum(children, node * FAN)
        nodes = above
    if depth:
        root = tree.levels[depth - 1]
        if kind == SUM:
            tree.top = node_sum(root, 0)
        else:
            tree.top = node_min(root, 0) if kind == MIN else node_max(root, 0)


@kernel
def set_leaf(tree: Tree, leaf: int, value: float) -> None:
    leaves = part(scratch_ints(), 0, 1)
    leaves[0], tree.levels[0][leaf] = leaf, value
    repair(tree, leaves)


@kernel
def descend(level: Floats, targets: Floats, nodes: Ints) -> None:
    """Move a multiple of eight searches down by one level. `descend_eight` explains the spans."""
    lanes = len(nodes)
    asked = 0 if len(level) > _CACHED_LEVEL else lanes
    for line in range(lanes >> 3):
        while asked < lanes and asked <= line * FAN + AHEAD:
            prefetch(address_of(level) + 8 * nodes[asked])
            asked += 1
        descend_eight(level, nodes, targets, line * FAN)


@kernel
def find(tree: Tree, targets: Floats, found: Ints) -> None:
    """The leaf at each prefix sum in `targets`, which end as the offsets within those leaves.

    All descend together, a level at a time, so that their cache misses overlap. `targets` is
    scratch, with room to round `len(found)` up to a multiple of eight.
    """
    nodes, lanes = scratch_ints(), (len(found) + FAN - 1) & -FAN
    for i in range(lanes):
        nodes[i] = 0
    for i in range(len(found), lanes):
        targets[i] = 0.0
    for height in range(tree.depth - 1, -1, -1):
        descend(tree.levels[height], targets, part(nodes, 0, lanes))
    for i in range(len(found)):
        found[i] = nodes[i] >> 3


@kernel
def find_top(tree: Tree) -> int:
    """The first leaf that holds a min or max tree's `top`."""
    node = 0
    for height in range(tree.depth - 1, -1, -1):
        node = node * FAN + first_equal(tree.levels[height], node * FAN, tree.top)
    return node


@kernel
def set_member(bitset: Bitset, position: int, is_member: bool) -> int:
    """Returns the change in the number of members. After a change, `recount` must follow."""
    word = bitset.words[position >> 6]
    change = is_member - (word >> (position & 63) & 1)
    if change:
        word ^= 1 << (position & 63)
        bitset.words[position >> 6] = word
        bitset.counts.levels[0][position >> 6] = count_bits(word)
    return change


@kernel
def recount(bitset: Bitset, positions: Ints) -> None:
    words = part(scratch_ints(), 0, len(positions))
    for i in range(len(positions)):
        words[i] = positions[i] >> 6
    repair(bitset.counts, words)


@kernel
def select_members(bitset: Bitset, nths: Ints) -> None:
    """Replace each n by the position of the member that has n members below it."""
    offsets = scratch_floats()
    for i in range(len(nths)):
        offsets[i] = nths[i]
    find(bitset.counts, offsets, nths)
    for i in range(len(nths)):
        nths[i] = nths[i] * 64 + nth_bit(bitset.words[nths[i]], truncate(offsets[i]))
