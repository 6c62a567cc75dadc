"""Exact ranks: a counted B+-tree with sixteen entries to a node.

Removing an entry leaves a gap, so it touches one cache line; an insertion closes the nearest
gap. An inner entry holds the first key that belongs below it and a running count of the slots.
"""

import math

from pertools.kernels.compile import Hook, kernel
from pertools.kernels.ledger import set_masses
from pertools.kernels.memory import LINE, Span, address_of, ints_at, part, prefetch
from pertools.kernels.power import raise_to
from pertools.kernels.simd import (
    WIDE,
    add_from,
    count_bits,
    highest_bit,
    lanes_above,
    lanes_at_least,
    lanes_equal,
    lowest_bit,
    nth_bit,
)
from pertools.kernels.state import CHUNK, DRAWABLE, Node, RankIndex, State, index_at, state_at

MIN_FILL = 5  # entries in any node but the root; this bounds the memory
_MERGED_FILL = 12  # Two nodes with more share their entries, or they would soon split again.
_FULL = (1 << WIDE) - 1
_NODE_BYTES = 5 * LINE
_AHEAD = 12  # insertions whose leaves are on their way from memory


@kernel
def _preceding(node: Node, key: float, serial: float) -> int:
    """The entries that do not come after this key, as bits."""
    lanes, ties = lanes_above(node.key, key), lanes_equal(node.key, key)
    if ties:
        lanes |= ties & lanes_at_least(node.serial, serial)
    return lanes & lanes_above(node.child, 0)


@kernel
def _count_before(counts: Span, cell: int) -> int:
    """The slots below a node's entries that come before this one."""
    return counts[cell - 1] * (cell & 15 != 0)


@kernel
def _count_up(index: RankIndex, leaves: Span, count: int, change: int) -> None:
    """Tell the ancestors of these leaves that each gained or lost a slot. Spends `leaves`."""
    links, counts = index.links, index.counts
    for height in range(index.height):
        # Near the root many leaves share a node, which then passes their changes on as one.
        gathered, gathers, kept = height >= 3, 2 <= height < index.height - 1, 0
        for i in range(count):
            link, amount = links[leaves[i]], change
            if gathered:
                amount, link.owed = link.owed + 0, 0
            add_from(counts, link.cell, amount)
            leaves[kept] = link.cell >> 4
            if gathers:
                parent = links[leaves[kept]]
                kept -= parent.owed != 0
                parent.owed += amount
            kept += 1
        count = kept


@kernel
def _place(node: Node, after: int, key: float, serial: float, child: int) -> tuple[int, int]:
    """Put an entry right behind lane `after` of a node with room. Returns its lane and the gap."""
    gaps = lanes_equal(node.child, 0)
    later = gaps >> (after + 1) << (after + 1)
    lane = after + 1 if later else after
    gap = lowest_bit(later) if later else highest_bit(gaps)
    hole, step = gap, -1 if later else 1
    while hole != lane:
        node.key[hole], node.serial[hole] = node.key[hole + step], node.serial[hole + step]
        node.child[hole] = node.child[hole + step]
        hole += step
    node.key[lane], node.serial[lane], node.child[lane] = key, serial, child
    return lane, gap


@kernel
def _new_node(index: RankIndex, is_leaf: bool) -> int:
    pool = 1 if is_leaf else 0
    node = index.freed[pool]
    if node:
        index.freed[pool] = index.links[node].cell
    else:
        node = index.unused[pool]
        index.unused[pool] += 1
    index.links[node].cell, index.links[node].split_in = 0, 0
    return node


@kernel
def _free_node(index: RankIndex, node: int) -> None:
    pool = 1 if node >= index.first_leaf else 0
    index.links[node].cell, index.links[node].split_in = index.freed[pool], -1
    index.freed[pool] = node


@kernel
def _deal(index: RankIndex, left: int, right: int, kept: int) -> None:
    """Of two neighbours' entries, give the first `kept` to the left one and the rest right."""
    moving, counts, links, leaf_of = index.moving, index.counts, index.links, index.leaf_of
    is_leaf, total = left >= index.first_leaf, 0
    for side in range(2):
        number = right if side else left
        node = index.nodes[number]
        lanes = lanes_above(node.child, 0)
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
                links[entry.child].cell = number * WIDE + lane
            elif entry.source != number:
                leaf_of[entry.child - 1] = number
        if not is_leaf:
            for lane in range(total - kept if side else kept, WIDE):
                counts[number * WIDE + lane] = below
        if side == 0:
            cell = links[left].cell
            moved = _count_before(counts, cell) + below - counts[cell]
            add_from(counts, cell, moved)
            add_from(counts, links[right].cell, -moved)
    cell = links[right].cell
    parent = index.nodes[cell >> 4]
    parent.key[cell & 15], parent.serial[cell & 15] = moving[kept].key, moving[kept].serial


@kernel
def _split(index: RankIndex, node: int, kept: int) -> None:
    """Split a full node after `kept` entries or, if its parent is full too, split an ancestor."""
    nodes, links = index.nodes, index.links
    while links[node].cell and lanes_equal(nodes[links[node].cell >> 4].child, 0) == 0:
        lane, node = links[node].cell & 15, links[node].cell >> 4
        kept = MIN_FILL if lane < 2 else WIDE - MIN_FILL if lane >= WIDE - 2 else WIDE // 2
    if node == index.root:
        total = index.counts[node * WIDE + WIDE - 1] if index.height else WIDE
        index.root = _new_node(index, node < 0)
        index.height += 1
        root = nodes[index.root]
        root.child[0], root.key[0] = node, math.inf
        links[node].cell = index.root * WIDE
        for lane in range(WIDE):
            index.counts[index.root * WIDE + lane] = total
    sibling = _new_node(index, node >= index.first_leaf)
    first_cell, after = links[node].cell & -WIDE, links[node].cell & 15
    parent = nodes[first_cell >> 4]
    lane, gap = _place(parent, after, 0.0, 0.0, sibling)
    counts = part(index.counts, first_cell, WIDE)
    total, hole, step = counts[after] + 0, gap, -1 if gap > lane else 1
    while hole != lane:
        counts[hole] = counts[hole + step]
        hole += step
    counts[lane] = total
    for moved in range(min(lane, gap), max(lane, gap) + 1):
        links[parent.child[moved]].cell = first_cell + moved
    _deal(index, node, sibling, kept)
    links[sibling].next, links[node].next = links[node].next, sibling
    links[node].split_in = index.batch


@kernel
def _neighbours(index: RankIndex, node: int) -> tuple[int, int]:
    """The node and a sibling next to it, in their order."""
    lane, children = index.links[node].cell & 15, index.nodes[index.links[node].cell >> 4].child
    others = lanes_above(children, 0) ^ 1 << lane
    if others >> lane:
        return node, children[lane + lowest_bit(others >> lane)] + 0
    return children[highest_bit(others)] + 0, node


@kernel
def _is_sparse(index: RankIndex, node: int) -> bool:
    few = count_bits(lanes_above(index.nodes[node].child, 0)) < MIN_FILL
    return few & (node != index.root) & (index.links[node].split_in >= 0)


@kernel
def _rebalance(index: RankIndex, leaf: int) -> None:
    """Merge a sparse leaf with a neighbour, or even the two out; then its ancestors likewise."""
    nodes, links, node = index.nodes, index.links, leaf
    while _is_sparse(index, node):
        above = links[node].cell >> 4
        left, right = _neighbours(index, node)
        total = count_bits(lanes_above(nodes[left].child, 0))
        total += count_bits(lanes_above(nodes[right].child, 0))
        _deal(index, left, right, total if total <= _MERGED_FILL else total >> 1)
        if total <= _MERGED_FILL:
            children = nodes[above].child
            children[links[right].cell & 15] = 0
            links[left].next = links[right].next
            _free_node(index, right)
            leaf = left if node == leaf else leaf
            if above == index.root and count_bits(lanes_above(children, 0)) == 1:
                children[links[left].cell & 15] = 0
                _free_node(index, above)
                index.root, links[left].cell = left, 0
                index.height -= 1
        # Two sparse leaves can merge into one that is sparse still.
        node = above if _is_sparse(index, above) else leaf


@kernel
def _prefetch_node(index: RankIndex, node: int, lines: int) -> None:
    for line in range(lines):
        prefetch(address_of(index.nodes) + node * _NODE_BYTES + line * LINE)
    prefetch(address_of(index.links[node]))


@kernel
def _remove(index: RankIndex, slots: Span, count: int) -> None:
    nodes, links, leaf_of, leaves = index.nodes, index.links, index.leaf_of, index.path
    for i in range(count):
        leaves[i] = leaf_of[slots[i]]
    sparse, sparse_leaves, removed = 0, index.pending, 0
    for i in range(-_AHEAD, count):
        if i + _AHEAD < count:
            _prefetch_node(index, leaves[i + _AHEAD], 1)
        if i < 0:
            continue
        leaf = leaves[i]
        prefetch(address_of(index.counts) + 4 * links[leaf].cell)
        children = nodes[leaf].child
        lane = lanes_equal(children, slots[i] + 1)
        if lane:  # Not if the slot was never here, or is named twice.
            sparse_leaves[sparse], leaves[removed] = leaf, leaf
            removed += 1
            sparse += count_bits(lanes_above(children, 0)) == MIN_FILL
            children[lowest_bit(lane)] = 0
            leaf_of[slots[i]] = 0
    _count_up(index, leaves, removed, -1)
    for i in range(sparse if index.height else 0):
        left, right = _neighbours(index, sparse_leaves[i])
        _prefetch_node(index, left, 5)
        _prefetch_node(index, right, 5)
    for i in range(sparse):
        _rebalance(index, sparse_leaves[i])


@kernel
def _descend(index: RankIndex, first: int, count: int) -> None:
    """The leaves where these of the index's waiting keys belong, level by level."""
    nodes, path, keys, serials = index.nodes, index.path, index.keys, index.serials
    for i in range(first, first + count):
        path[i] = index.root
    for height in range(index.height, 0, -1):
        lead = _AHEAD if height <= 2 else 0  # The levels above those are in the cache.
        for i in range(first - lead, first + count):
            if lead and i + lead < first + count:
                for line in range(3):
                    prefetch(address_of(nodes[path[i + lead]]) + line * LINE)
            if i >= first:
                node = nodes[path[i]]
                path[i] = node.child[highest_bit(_preceding(node, keys[i], serials[i]))]


@kernel
def _starts_by(index: RankIndex, leaf: int, key: float, serial: float) -> bool:
    """Whether a leaf's range of keys starts at or before this one. Leaf 0 starts after all."""
    cell = index.links[leaf].cell
    parent = index.nodes[cell >> 4]
    first, newest = parent.key[cell & 15], parent.serial[cell & 15]
    return (leaf != 0) & ((first > key) | ((first == key) & (newest >= serial)))


@kernel
def _insert(index: RankIndex, slots: Span, count: int) -> None:
    nodes, links, path, leaf_of = index.nodes, index.links, index.path, index.leaf_of
    index.batch = index.batch % (2**31 - 1) + 1
    _descend(index, 0, count)
    for i in range(min(count, _AHEAD)):
        _prefetch_node(index, path[i], 5)
    leaf, uncounted, waiting = 0, index.pending, 0
    for i in range(count):
        if i + _AHEAD < count:
            _prefetch_node(index, path[i + _AHEAD], 5)
        prefetch(address_of(index.counts) + 4 * links[path[i]].cell)
        key, serial = index.keys[i], index.serials[i]
        if leaf_of[slots[i]]:  # The batch names this slot twice.
            continue
        if links[path[i]].split_in != index.batch:
            leaf = path[i]
        elif not _starts_by(index, leaf, key, serial) or _starts_by(
            index, links[leaf].next, key, serial
        ):  # The path is stale, and the key is not in the last key's leaf as sorted keys are.
            _descend(index, i, 1)
            leaf = path[i]
        while lanes_above(nodes[leaf].child, 0) == _FULL:
            # The side that sorted keys leave behind is left as full as it can be.
            before = count_bits(_preceding(nodes[leaf], key, serial))
            kept = MIN_FILL if before == 0 else WIDE - MIN_FILL if before == WIDE else WIDE // 2
            _count_up(index, uncounted, waiting, 1)
            waiting = 0
            _split(index, leaf, kept)
            if _starts_by(index, links[leaf].next, key, serial):
                leaf = links[leaf].next + 0
        node = nodes[leaf]
        _place(node, highest_bit(_preceding(node, key, serial)), key, serial, slots[i] + 1)
        leaf_of[slots[i]], uncounted[waiting] = leaf, leaf
        waiting += 1
    _count_up(index, uncounted, waiting, 1)


@kernel
def _resize_law(state: State) -> None:
    """The mass tree is indexed by rank, so it changes only when the number of items does."""
    ranks, masses = state.ranks.path, state.ranks.keys
    while state.ranked != state.drawable:
        count = min(abs(state.drawable - state.ranked), CHUNK)
        growing = state.drawable > state.ranked
        first = state.ranked if growing else state.ranked - count
        for i in range(count):
            ranks[i], masses[i] = first + i, first + i + 1 if growing else 0
        raise_to(masses, count, -state.alpha)
        set_masses(state, ranks, masses, count)
        state.ranked += count if growing else -count


@Hook
def reindex(state_address: int, index_address: int, count: int) -> int:
    """Move the slots in `state.changed` to where their records now put them."""
    state, index = state_at(state_address), index_at(index_address)
    changed, staying, kept = state.changed, state.work, 0
    for i in range(count):
        index.serials[i] = state.serials[changed[i]]
    _remove(index, changed, count)
    for i in range(count):
        record = state.records[changed[i]]
        staying[kept], index.serials[kept] = changed[i], index.serials[i]
        index.keys[kept] = record.priority if index.by_priority else 0.0
        kept += record.tag & DRAWABLE != 0
    _insert(index, staying, kept)
    if index.by_priority:
        _resize_law(state)
    return 0


@Hook
def select(index_address: int, address: int, count: int) -> int:
    """Replace up to CHUNK ranks, counted from 0, by their slots."""
    index, ranks = index_at(index_address), ints_at(address, count)
    nodes, counts, path = index.nodes, index.counts, index.path
    for i in range(count):
        path[i] = index.root
    for _ in range(index.height):
        for i in range(min(count, _AHEAD)):
            prefetch(address_of(nodes[path[i]]))
            prefetch(address_of(counts) + path[i] * LINE)
        for i in range(count):
            if i + _AHEAD < count:
                prefetch(address_of(nodes[path[i + _AHEAD]]))
                prefetch(address_of(counts) + path[i + _AHEAD] * LINE)
            node, rank = path[i], ranks[i]
            lane = lowest_bit(lanes_above(part(counts, node * WIDE, WIDE), rank))
            child = nodes[node].child[lane]
            path[i], ranks[i] = child, rank - _count_before(counts, node * WIDE + lane)
    for i in range(min(count, 2 * _AHEAD)):
        prefetch(address_of(nodes[path[i]]))
    for i in range(count):
        if i + 2 * _AHEAD < count:
            prefetch(address_of(nodes[path[i + 2 * _AHEAD]]))
        children = nodes[path[i]].child
        ranks[i] = children[nth_bit(lanes_above(children, 0), ranks[i])] - 1
    return 0


@Hook
def rank_of(index_address: int, address: int, count: int) -> int:
    """Replace slots by their ranks, counted from 0. A slot that is not drawable gets 0."""
    index, slots = index_at(index_address), ints_at(address, count)
    for i in range(count):
        node, rank = index.leaf_of[slots[i]] + 0, 0
        if node:
            children = index.nodes[node].child
            rank = count_bits(lanes_above(children, 0) & (lanes_equal(children, slots[i] + 1) - 1))
            for _ in range(index.height):
                cell = index.links[node].cell
                rank += _count_before(index.counts, cell)
                node = cell >> 4
        slots[i] = rank
    return 0
