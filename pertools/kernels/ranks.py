"""Exact ranks: a counted B+-tree with sixteen entries to a node.

Removing an entry leaves a gap, so it touches one cache line; an insertion closes the nearest
gap. An inner entry holds the first key that belongs below it and a running count of the slots.
"""

import math
from ctypes import Structure, c_double, c_int32, c_int64

from pertools.kernels.trees import MAX_DEPTH, compact
from pertools.native.compile import hook, kernel
from pertools.native.memory import AHEAD, LINE, Arena, prefetch, scratch_ints
from pertools.native.structs import (
    Floats,
    Int32s,
    Ints,
    address_of,
    float_fields,
    int_fields,
    part,
    span_of,
    widen,
)
from pertools.native.vectors import (
    WIDE,
    add_from,
    clear_lanes,
    count_bits,
    floats_above,
    floats_at_least,
    highest_bit,
    insert_float,
    insert_int,
    ints_above,
    ints_equal,
    lowest_bit,
    nth_bit,
)

MIN_FILL = 5  # entries in any node but the root; this bounds the memory
_MERGED_FILL = 12  # Two nodes with more share their entries, or they would soon split again.
_FULL = (1 << WIDE) - 1
_AHEAD = max(AHEAD // 4, 12)  # insertions whose leaves are on their way from memory


class Node(Structure):
    """Entries in order, with gaps where `child` is 0. A leaf's child is a slot plus 1."""

    _fields_ = (("child", c_int32 * WIDE), ("key", c_double * WIDE), ("serial", c_double * WIDE))


class NodeLink(Structure):
    _fields_ = (
        ("is_free", c_int32),
        ("next", c_int32),  # the leaf to its right
    )


class MovedEntry(Structure):
    _fields_ = (*float_fields("key serial"), *int_fields("child count source"))


class RankIndex(Structure):
    """The slots with `tag & mask == flag`, by falling key and then newest first. Node 0 is none."""

    _fields_ = (
        *int_fields("flag mask by_priority root height first_leaf"),
        ("unused", c_int64 * 2),  # [inner nodes, leaves]
        ("freed", c_int64 * 2),
        ("nodes", span_of(Node)),
        ("links", span_of(NodeLink)),
        ("cells", Int32s),  # of each node, its parent · WIDE + its lane there; 0 for the root
        ("counts", Int32s),
        ("leaf_of", Int32s),
        ("moving", MovedEntry * (2 * WIDE + 1)),  # scratch of `_redistribute`
    )

    def allocate(self, arena: Arena, capacity: int, flag: int, without: int = 0) -> None:
        """Room for the sparsest tree that the capacity allows."""
        leaves = capacity // MIN_FILL + 2
        inner = leaves // (MIN_FILL - 1) + 2 * MAX_DEPTH
        arena.allocate(self.nodes, inner + leaves)
        arena.allocate(self.links, inner + leaves)
        arena.allocate(self.cells, inner + leaves)
        arena.allocate(self.counts, inner * WIDE)
        arena.allocate(self.leaf_of, capacity)
        self.first_leaf = self.root = inner
        self.flag, self.mask = flag, flag | without
        self.unused[0], self.unused[1] = 1, inner + 1


@kernel
def _preceding(node: Node, key: float, serial: float) -> int:
    """The entries that do not come after this key, as bits."""
    lanes = floats_at_least(node.key, key) & ints_above(node.child, 0)
    if node.key[highest_bit(lanes | 1)] == key:  # If any of them ties, the last does.
        lanes &= floats_above(node.key, key) | floats_at_least(node.serial, serial)
    return lanes


@kernel
def _count_before(counts: Int32s, cell: int) -> int:
    """The slots below a node's entries that come before this one."""
    return counts[cell - 1] * (cell & 15 != 0)


@kernel
def _count_up(index: RankIndex, leaves: Ints, count: int, change: int) -> None:
    """Tell the ancestors of these leaves that each gained or lost a slot. Overwrites `leaves`."""
    counts, cells = index.counts, index.cells
    for _ in range(index.height):
        for i in range(count):
            cell = cells[leaves[i]]
            add_from(counts, cell, change)
            leaves[i] = cell >> 4


@kernel
def _place(node: Node, after: int, key: float, serial: float, child: int) -> tuple[int, int]:
    """Put an entry right behind lane `after` of a node with room. Returns its lane and the gap."""
    gaps = ints_equal(node.child, 0)
    later = gaps >> (after + 1) << (after + 1)
    lane = after + 1 if later else after
    gap = lowest_bit(later) if later else highest_bit(gaps)
    insert_float(node.key, lane, gap, key)
    insert_float(node.serial, lane, gap, serial)
    insert_int(node.child, lane, gap, child)
    return lane, gap


@kernel
def _new_node(index: RankIndex, is_leaf: bool) -> int:
    pool = 1 if is_leaf else 0
    node = index.freed[pool]
    if node:
        index.freed[pool] = index.cells[node]
    else:
        node = index.unused[pool]
        index.unused[pool] += 1
    index.cells[node], index.links[node].is_free = 0, 0
    return node


@kernel
def _free_node(index: RankIndex, node: int) -> None:
    pool = 1 if node >= index.first_leaf else 0
    index.cells[node], index.links[node].is_free = index.freed[pool], 1
    index.freed[pool] = node


@kernel
def _redistribute(index: RankIndex, left: int, right: int, kept: int) -> None:
    """Of two neighbours' entries, give the first `kept` to the left one and the rest right."""
    moving, counts, cells, leaf_of = index.moving, index.counts, index.cells, index.leaf_of
    is_leaf, total = left >= index.first_leaf, 0
    for side in range(2):
        number = right if side else left
        node = index.nodes[number]
        lanes = ints_above(node.child, 0)
        while lanes:
            entry, lane = moving[total], lowest_bit(lanes)
            entry.key, entry.serial = node.key[lane], node.serial[lane]
            entry.child, entry.source, entry.count = node.child[lane], number, 1
            total, lanes = total + 1, lanes & (lanes - 1)
            node.child[lane] = 0
            if not is_leaf:
                cell = number * WIDE + lane
                entry.count = counts[cell] - _count_before(counts, cell)
    for side in range(2):
        number, first = (right, kept) if side else (left, 0)
        node, below = index.nodes[number], 0
        for lane in range(total - kept if side else kept):
            entry = moving[first + lane]
            node.key[lane], node.serial[lane] = entry.key, entry.serial
            node.child[lane] = entry.child
            below += entry.count
            if not is_leaf:
                counts[number * WIDE + lane] = below
                cells[entry.child] = number * WIDE + lane
            elif entry.source != number:
                leaf_of[entry.child - 1] = number
        if not is_leaf:
            for lane in range(total - kept if side else kept, WIDE):
                counts[number * WIDE + lane] = below
        if side == 0:
            cell = cells[left]
            moved = _count_before(counts, cell) + below - counts[cell]
            add_from(counts, cell, moved)
            add_from(counts, cells[right], -moved)
    cell = cells[right]
    parent = index.nodes[cell >> 4]
    parent.key[cell & 15], parent.serial[cell & 15] = moving[kept].key, moving[kept].serial


@kernel
def _split(index: RankIndex, node: int, kept: int) -> None:
    """Split a full node after `kept` entries or, if its parent is full too, split an ancestor."""
    nodes, links, cells = index.nodes, index.links, index.cells
    while cells[node] and ints_equal(nodes[cells[node] >> 4].child, 0) == 0:
        lane, node = cells[node] & 15, cells[node] >> 4
        kept = MIN_FILL if lane < 2 else WIDE - MIN_FILL if lane >= WIDE - 2 else WIDE // 2
    if node == index.root:
        total = index.counts[node * WIDE + WIDE - 1] if index.height else WIDE
        index.root = _new_node(index, node < 0)
        index.height += 1
        root = nodes[index.root]
        root.child[0], root.key[0] = node, math.inf
        cells[node] = index.root * WIDE
        for lane in range(WIDE):
            index.counts[index.root * WIDE + lane] = total
    sibling = _new_node(index, node >= index.first_leaf)
    first_cell, after = cells[node] & -WIDE, cells[node] & 15
    parent = nodes[first_cell >> 4]
    lane, gap = _place(parent, after, 0.0, 0.0, sibling)
    counts = part(index.counts, first_cell, WIDE)
    insert_int(counts, lane, gap, counts[after])
    for moved in range(min(lane, gap), max(lane, gap) + 1):
        cells[parent.child[moved]] = first_cell + moved
    _redistribute(index, node, sibling, kept)
    links[sibling].next, links[node].next = links[node].next, sibling


@kernel
def _neighbours(index: RankIndex, node: int) -> tuple[int, int]:
    """The node and a sibling next to it, in their order."""
    lane, children = index.cells[node] & 15, index.nodes[index.cells[node] >> 4].child
    others = ints_above(children, 0) ^ 1 << lane
    if others >> lane:
        return node, widen(children[lane + lowest_bit(others >> lane)])
    return widen(children[highest_bit(others)]), node


@kernel
def _is_sparse(index: RankIndex, node: int) -> bool:
    few = count_bits(ints_above(index.nodes[node].child, 0)) < MIN_FILL
    return few & (node != index.root) & (index.links[node].is_free == 0)


@kernel
def _rebalance(index: RankIndex, leaf: int) -> None:
    """Merge a sparse leaf with a neighbour, or even the two out; then its ancestors likewise."""
    nodes, links, cells, node = index.nodes, index.links, index.cells, leaf
    while _is_sparse(index, node):
        above = cells[node] >> 4
        left, right = _neighbours(index, node)
        total = count_bits(ints_above(nodes[left].child, 0))
        total += count_bits(ints_above(nodes[right].child, 0))
        _redistribute(index, left, right, total if total <= _MERGED_FILL else total >> 1)
        if total <= _MERGED_FILL:
            children = nodes[above].child
            children[cells[right] & 15] = 0
            links[left].next = links[right].next
            _free_node(index, right)
            leaf = left if node == leaf else leaf
            if above == index.root and count_bits(ints_above(children, 0)) == 1:
                children[cells[left] & 15] = 0
                _free_node(index, above)
                index.root, cells[left] = left, 0
                index.height -= 1
        # Two sparse leaves can merge into one that is sparse still.
        node = above if _is_sparse(index, above) else leaf


@kernel
def _prefetch_keys(node: Node) -> None:
    prefetch(address_of(node.child))
    prefetch(address_of(node.key))
    prefetch(address_of(node.key) + LINE)


@kernel
def _prefetch_node(index: RankIndex, number: int) -> None:
    node = index.nodes[number]
    _prefetch_keys(node)
    prefetch(address_of(node.serial))
    prefetch(address_of(node.serial) + LINE)
    prefetch(address_of(index.cells) + 4 * number)


@kernel
def remove_slots(index: RankIndex, slots: Ints) -> None:
    """Slots that are not in the index are passed over."""
    nodes, cells, leaf_of = index.nodes, index.cells, index.leaf_of
    count, leaves = len(slots), scratch_ints()
    for i in range(count):
        leaves[i] = leaf_of[slots[i]]
    sparse_leaves = scratch_ints()
    for i in range(-2 * _AHEAD, count):
        if i + 2 * _AHEAD < count:
            prefetch(address_of(nodes[leaves[i + 2 * _AHEAD]]))
            prefetch(address_of(cells) + 4 * leaves[i + 2 * _AHEAD])
        if i < 0:
            continue
        leaf = leaves[i]
        prefetch(address_of(index.counts) + 4 * cells[leaf])
        children = nodes[leaf].child
        found = ints_equal(children, slots[i] + 1)  # Not if it was never here, or is named twice.
        turns_sparse = (found != 0) & (count_bits(ints_above(children, 0)) == MIN_FILL)
        leaves[i], sparse_leaves[i] = leaf if found else -1, leaf if turns_sparse else -1
        clear_lanes(children, found)
        leaf_of[slots[i]] = 0
    _count_up(index, leaves, compact(leaves, count), -1)
    sparse = compact(sparse_leaves, count)
    for i in range(sparse):
        _rebalance(index, sparse_leaves[i])


@kernel
def _descend(index: RankIndex, keys: Floats, serials: Floats, path: Ints) -> None:
    """Fill `path` with the leaves where these keys belong, level by level."""
    nodes, count = index.nodes, len(path)
    for i in range(count):
        path[i] = index.root
    for height in range(index.height, 0, -1):
        for i in range(count):
            node = nodes[path[i]]
            path[i] = node.child[highest_bit(_preceding(node, keys[i], serials[i]))]
            if 1 < height <= 3:  # The levels above those are in the cache.
                _prefetch_keys(nodes[path[i]])


@kernel
def _starts_by(index: RankIndex, leaf: int, key: float, serial: float) -> bool:
    """Whether a leaf's range of keys starts at or before this one. Leaf 0 starts after all."""
    cell = index.cells[leaf]
    parent = index.nodes[cell >> 4]
    first, newest = parent.key[cell & 15], parent.serial[cell & 15]
    return (leaf != 0) & ((first > key) | ((first == key) & (newest >= serial)))


@kernel
def insert_slots(index: RankIndex, slots: Ints, keys: Floats, serials: Floats) -> None:
    nodes, links, leaf_of, count = index.nodes, index.links, index.leaf_of, len(slots)
    path = part(scratch_ints(), 0, count)
    # Leaves that this call has split, as bits by their number modulo 4,096. A false hit only costs
    # another descent.
    cells, was_split = index.cells, scratch_ints()
    for word in range(64):
        was_split[word] = 0
    _descend(index, keys, serials, path)
    for i in range(min(count, _AHEAD)):
        _prefetch_node(index, path[i])
    leaf, uncounted, waiting = 0, scratch_ints(), 0
    for i in range(count):
        if i + _AHEAD < count:
            _prefetch_node(index, path[i + _AHEAD])
        prefetch(address_of(index.counts) + 4 * cells[path[i]])
        key, serial = keys[i], serials[i]
        if leaf_of[slots[i]]:  # The batch names this slot twice.
            continue
        if not was_split[path[i] >> 6 & 63] >> (path[i] & 63) & 1:
            leaf = path[i]
        elif not _starts_by(index, leaf, key, serial) or _starts_by(
            index, links[leaf].next, key, serial
        ):  # The path is stale, and the key is not in the last key's leaf as sorted keys are.
            _descend(index, part(keys, i, 1), part(serials, i, 1), part(path, i, 1))
            leaf = path[i]
        while ints_above(nodes[leaf].child, 0) == _FULL:
            # The side that sorted keys leave behind is left as full as it can be.
            before = count_bits(_preceding(nodes[leaf], key, serial))
            kept = MIN_FILL if before == 0 else WIDE - MIN_FILL if before == WIDE else WIDE // 2
            _count_up(index, uncounted, waiting, 1)
            waiting = 0
            _split(index, leaf, kept)
            was_split[leaf >> 6 & 63] |= 1 << (leaf & 63)
            if _starts_by(index, links[leaf].next, key, serial):
                leaf = widen(links[leaf].next)
        node = nodes[leaf]
        _place(node, highest_bit(_preceding(node, key, serial)), key, serial, slots[i] + 1)
        leaf_of[slots[i]], uncounted[waiting] = leaf, leaf
        waiting += 1
    _count_up(index, uncounted, waiting, 1)


@hook
def slots_at_ranks(index: RankIndex, ranks: Ints) -> None:
    """Replace ranks, counted from 0, by their slots."""
    nodes, counts, path, count = index.nodes, index.counts, scratch_ints(), len(ranks)
    for i in range(count):
        path[i] = index.root
    for height in range(index.height, 0, -1):
        for i in range(count):
            node, rank = path[i], ranks[i]
            lane = lowest_bit(ints_above(part(counts, node * WIDE, WIDE), rank))
            child = nodes[node].child[lane]
            path[i], ranks[i] = child, rank - _count_before(counts, node * WIDE + lane)
            if height <= 3:  # The levels above those are in the cache.
                prefetch(address_of(nodes[child]))
                prefetch(address_of(counts) + (child * LINE if height > 1 else 0))
    for i in range(count):
        children = nodes[path[i]].child
        ranks[i] = children[nth_bit(ints_above(children, 0), ranks[i])] - 1


@hook
def ranks_of_slots(index: RankIndex, slots: Ints) -> None:
    """Replace slots by their ranks, counted from 0. A slot that is not drawable gets 0."""
    for i in range(len(slots)):
        node, rank = widen(index.leaf_of[slots[i]]), 0
        if node:
            children = index.nodes[node].child
            rank = count_bits(ints_above(children, 0) & (ints_equal(children, slots[i] + 1) - 1))
            for _ in range(index.height):
                cell = index.cells[node]
                rank += _count_before(index.counts, cell)
                node = cell >> 4
        slots[i] = rank
