"""Which item a full buffer gives up. Nothing here knows how items are drawn."""

from pertools.kernels.state import LOWEST, OLDEST, PINNED, RANDOM, SEEN, STORED, State
from pertools.native.compile import hook, kernel
from pertools.native.memory import CHUNK, scratch_ints
from pertools.native.structs import Ints, part, truncate, widen
from pertools.native.vectors import uniform


@kernel
def random_below(state: State, count: int) -> int:
    """A uniform integer, from the sampler's random stream."""
    state.count.random += 1
    return truncate(uniform(state.count.random - 1) * count)


@kernel
def join_queue(state: State, slot: int) -> None:
    queue = state.eviction.queue
    head, own = queue[state.capacity], queue[slot]
    own.older, own.newer = head.older, state.capacity
    queue[head.older].newer = slot
    head.older = slot


@kernel
def leave_queue(state: State, slot: int) -> None:
    queue = state.eviction.queue
    own = queue[slot]
    queue[own.older].newer, queue[own.newer].older = own.newer, own.older


@kernel
def _nth_newest_unpinned(state: State, nth: int) -> int:
    rank = part(scratch_ints(), 0, 1)
    rank[0] = nth
    state.hooks.slots_at_ranks(state.eviction.unpinned, rank)
    return rank[0]


@hook
def random_victim(state: State) -> int:
    """Any item that is neither pinned nor chosen. Trying slots is quick, unless most are pinned."""
    while True:
        if 2 * state.pinned > state.capacity:
            slot = _nth_newest_unpinned(state, random_below(state, state.size - state.pinned))
        else:
            slot = random_below(state, state.capacity)
        if state.records[slot].tag & (STORED | PINNED | SEEN) == STORED:
            return slot


@kernel
def next_victim(state: State) -> int:
    """The slot of the unpinned item that goes next."""
    if state.eviction.rule == LOWEST:
        return state.hooks.find_extreme(state, state.eviction.lowest)
    if state.eviction.rule == RANDOM:
        return state.hooks.random_victim(state)
    if state.count.in_ring:
        return state.count.cursor
    if len(state.eviction.queue):
        return widen(state.eviction.queue[state.capacity].newer)
    return _nth_newest_unpinned(state, state.size - state.pinned - 1)


@hook
def choose_victims(state: State, slots: Ints) -> None:
    """Fill `slots`, of any length, with distinct victims in the order in which they go."""
    if state.eviction.rule == OLDEST:
        for i in range(len(slots)):
            slots[i] = state.size - state.pinned - 1 - i
        for first in range(0, len(slots), CHUNK):
            ranks = part(slots, first, min(len(slots) - first, CHUNK))
            state.hooks.slots_at_ranks(state.eviction.unpinned, ranks)
        return
    lowest = state.eviction.lowest
    for i in range(len(slots)):
        slots[i] = next_victim(state)
        state.records[slots[i]].tag |= SEEN
    for i in range(len(slots)):
        state.records[slots[i]].tag &= ~SEEN
        if lowest.depth:
            state.hooks.widen_bounds(state, lowest, part(slots, i, 1))
