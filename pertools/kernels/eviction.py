"""Which item a full buffer gives up. Nothing here knows how items are drawn."""

from pertools.kernels.state import LOWEST, PINNED, SEEN, State
from pertools.kernels.trees import find_top, repair
from pertools.native.compile import hook, kernel
from pertools.native.memory import CHUNK, scratch_ints
from pertools.native.structs import Ints, part


@kernel
def next_victim(state: State) -> int:
    """The slot of the unpinned item that goes next."""
    if state.eviction.rule == LOWEST:
        return state.hooks.find_extreme(state, state.eviction.lowest)
    return state.count.cursor if state.count.in_ring else find_top(state.eviction.oldest)


@hook
def choose_victims(state: State, slots: Ints) -> None:
    """Fill `slots`, of any length, with those of the lowest priorities, lowest first."""
    lowest = state.eviction.lowest
    for i in range(len(slots)):
        slots[i] = state.hooks.find_extreme(state, lowest)
        state.records[slots[i]].tag |= SEEN
    for i in range(len(slots)):
        state.records[slots[i]].tag &= ~SEEN
        state.hooks.widen_bounds(state, lowest, part(slots, i, 1))


@kernel
def follow_members(state: State, slots: Ints) -> None:
    """Keep the order of eviction, after these slots were filled, emptied, pinned or unpinned."""
    if len(state.eviction.unpinned_serials):
        state.hooks.follow_pins(state, slots)
    elif not state.count.in_ring:
        repair(state.eviction.oldest, slots)


@hook
def follow_pins(state: State, slots: Ints) -> None:
    for i in range(len(slots)):
        is_pinned = state.records[slots[i]].tag & PINNED
        state.eviction.unpinned_serials[slots[i]] = 0.0 if is_pinned else state.serials[slots[i]]
    repair(state.eviction.oldest, slots)


@kernel
def leave_ring(state: State) -> None:
    """Once an item leaves out of turn, the oldest is no longer at the cursor but in a tree."""
    state.count.in_ring = 0
    slots = scratch_ints()
    for first in range(0, state.count.used, CHUNK * 8):
        count = min((state.count.used - first + 7) >> 3, CHUNK)
        for i in range(count):
            slots[i] = first + 8 * i  # One leaf of each node will do.
        repair(state.eviction.oldest, part(slots, 0, count))
