"""Finds the item at a position in O(log N), once the slots no longer form a ring.

Items are listed in the order of their arrival, and a bitset says which are still stored.
"""

from pertools.kernels.state import State
from pertools.kernels.trees import select_members, set_leaf, set_member
from pertools.native.compile import entry, hook
from pertools.native.memory import CHUNK
from pertools.native.structs import Ints, part
from pertools.native.vectors import count_bits


@entry
def start_order(state: State, oldest_first: Ints) -> None:
    """Fill an order that is all zeros with the stored slots, and keep it from now on."""
    order, size = state.order, len(oldest_first)
    for index in range(size):
        order.slots[index], order.indices[oldest_first[index]] = oldest_first[index], index
    for word in range((size + 63) >> 6):
        bits = -1 if size - 64 * word >= 64 else (1 << (size & 63)) - 1
        order.stored.words[word] = bits
        set_leaf(order.stored.counts, word, count_bits(bits))
    order.length, order.is_kept = size, 1


@hook
def order_arrival(state: State, slot: int) -> None:
    order = state.order
    if order.length == len(order.slots):
        order.is_kept = 0  # It starts afresh if it is asked again.
        return
    order.slots[order.length], order.indices[slot] = slot, order.length
    set_member(order.stored, order.length, True)
    order.length += 1


@hook
def order_departure(state: State, slot: int) -> None:
    set_member(state.order.stored, state.order.indices[slot], False)


@entry
def slots_at_positions(state: State, positions: Ints) -> None:
    """Replace any number of positions, 0 the oldest, by their slots."""
    for first in range(0, len(positions), CHUNK):
        select_members(
            state.order.stored, part(positions, first, min(len(positions) - first, CHUNK))
        )
    for i in range(len(positions)):
        positions[i] = state.order.slots[positions[i]]
