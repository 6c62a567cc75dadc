"""The lowest and the highest priority, worked out when they are asked for.

A leaf of their trees bounds the priorities of a block of slots. A write can only widen a bound,
which it seldom does, so an update leaves these trees nearly untouched. A search tightens the
bounds that mislead it, at most one for each earlier write.
"""

import math

from pertools.kernels.state import PINNED, SEEN, STORED, Record, State
from pertools.kernels.trees import MIN, Tree, find_top, repair, set_leaf
from pertools.native.compile import hook, kernel
from pertools.native.memory import LINE, prefetch, scratch_ints
from pertools.native.power import TINY
from pertools.native.structs import Ints, Span, address_of, part
from pertools.native.vectors import FAN

BLOCK_BITS = 6  # The bounds of a million slots stay in a core's own cache.


@kernel
def key_of(record: Record) -> float:
    """A tree reads 0 as an empty slot, so a priority of 0 stands as the next best thing."""
    key = record.priority if record.priority > TINY else TINY
    return key if record.tag & STORED else 0.0


@hook
def widen_bounds(state: State, tree: Tree, slots: Ints) -> None:
    """Follow a change of these slots' priorities."""
    records, bounds, kind = state.records, tree.levels[0], tree.kind
    widened, count = scratch_ints(), 0
    for i in range(len(slots)):
        block, key = slots[i] >> BLOCK_BITS, key_of(records[slots[i]])
        is_lower = (key > 0) & ((key < bounds[block]) | (bounds[block] == 0))
        if is_lower if kind == MIN else key > bounds[block]:
            bounds[block], widened[count] = key, block
            count += 1
    if count:
        repair(tree, part(widened, 0, count))


@kernel
def _block(state: State, block: int) -> Span:
    first = block << BLOCK_BITS
    return part(state.records, first, min(state.capacity - first, 1 << BLOCK_BITS))


@kernel
def _prefetch_block(records: Span) -> None:
    for line in range(len(records) >> 1):
        prefetch(address_of(records) + line * LINE)


@hook
def anticipate_lowest(state: State, slot: int) -> None:
    """After an eviction from this slot, start to load what the next eviction reads."""
    tree, records, least = state.eviction.lowest, _block(state, slot >> BLOCK_BITS), math.inf
    for i in range(len(records)):
        key = math.inf if records[i].tag & PINNED else key_of(records[i])
        least = key if key < least else least
    set_leaf(tree, slot >> BLOCK_BITS, least)
    block = find_top(tree)
    for leaf in range(block << BLOCK_BITS, block + 1 << BLOCK_BITS, FAN):
        prefetch(address_of(state.mass.levels[0]) + 8 * leaf)
    _prefetch_block(_block(state, block))


@hook
def find_extreme(state: State, tree: Tree) -> int:
    """The first slot that holds the tree's extreme, or 0 if there is no item.

    The lowest is the next to be evicted, so it passes over items that are pinned or chosen.
    """
    sign, passed_over = (-1.0, PINNED | SEEN) if tree.kind == MIN else (1.0, 0)
    while tree.top > 0:
        block, wanted, extreme = find_top(tree), sign * tree.top, -math.inf
        first, records = block << BLOCK_BITS, _block(state, block)
        if passed_over:  # The highest seldom moves.
            _prefetch_block(records)
        for i in range(len(records)):
            if records[i].tag & (STORED | passed_over) == STORED:
                key = sign * key_of(records[i])
                if key == wanted:
                    return first + i
                extreme = key if key > extreme else extreme
        set_leaf(tree, block, sign * extreme if extreme > -math.inf else 0.0)
    return 0
