"""Which item a full buffer gives up. Nothing here knows how items are drawn."""

from pertools.kernels.state import LOWEST, SEEN, State
from pertools.native.compile import hook, kernel
from pertools.native.memory import scratch_ints
from pertools.native.structs import Ints, part


@kernel
def next_victim(state: State) -> int:
    """The slot of the unpinned item that goes next."""
    if state.eviction.rule == LOWEST:
        return state.hooks.find_extreme(state, state.eviction.lowest)
    if state.count.in_ring:
        return state.count.cursor
    rank = part(scratch_ints(), 0, 1)
    rank[0] = state.size - state.pinned - 1
    state.hooks.slots_at_ranks(state.eviction.unpinned, rank)
    return rank[0]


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
