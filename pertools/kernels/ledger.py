"""Which item is in which slot, at what priority, and the trees that follow from that."""

import math

from pertools.kernels.compile import Hook, kernel
from pertools.kernels.memory import AHEAD, Span, address_of, call_hook, ints_at, part, prefetch
from pertools.kernels.power import TINY, raise_to
from pertools.kernels.simd import FAN, count_bits, node_max, node_min
from pertools.kernels.state import (
    ADDED,
    DRAWABLE,
    FIXED,
    FLAG_BITS,
    HAS_ERROR,
    LEFT,
    MAX_SEEN,
    MEAN,
    NO_MASS,
    PRIORITY_POWER,
    RANK_POWER,
    SHARE_OF_TOTAL,
    STORED,
    UNTIL_FULL,
    WATCHED,
    State,
    state_at,
)
from pertools.kernels.trees import find_lowest, repair

# An id is the slot in its low bits, and above them how many items held that slot before.


@kernel
def set_masses(state: State, leaves: Span, masses: Span, count: int) -> None:
    level, positive = state.mass.levels[0], state.positive
    for i in range(count):
        positive += (masses[i] > 0) - (level[leaves[i]] > 0)
        level[leaves[i]] = masses[i]
    state.positive = positive
    repair(state.mass, leaves, count, state.work)
    if state.least_mass.depth:
        repair(state.least_mass, leaves, count, state.work)


@Hook
def follow_keys(state_address: int, count: int, _: int) -> int:
    """The part of `refresh` for the trees of the lowest, highest and mean priority."""
    state = state_at(state_address)
    records, changed, keys = state.records, state.changed, state.keys
    lows, highs, new_lows, new_highs = state.lowered, state.raised, 0, 0
    for ahead in range(count + AHEAD):
        if ahead < count:
            prefetch(address_of(keys) + 8 * changed[ahead])
        if ahead >= AHEAD:
            slot = changed[ahead - AHEAD]
            record, old = records[slot], keys[slot]
            # A tree reads 0 as an empty slot, so a priority of 0 stands as the next best thing.
            key = record.priority if record.priority > TINY else TINY
            key = key if record.tag & STORED else 0.0
            # Most writes leave their node's extremes as they were, and need no climb.
            low, high = node_min(keys, slot & -FAN), node_max(keys, slot & -FAN)
            keys[slot] = key
            lows[new_lows] = highs[new_highs] = slot
            new_lows += (old == low) | (key < low)
            new_highs += (old == high) | (key > high)
    repair(state.lowest_key, lows, new_lows, state.work)
    repair(state.highest_key, highs, new_highs, state.work)
    repair(state.key_sum, changed, count, state.work)
    return 0


@Hook
def follow_records(state_address: int, count: int, _: int) -> int:
    """See `refresh`."""
    state = state_at(state_address)
    records, changed, values = state.records, state.changed, state.values
    if state.law == RANK_POWER:
        call_hook(state.hooks.reindex, state_address, address_of(state.ranks), count)
    elif state.law != NO_MASS:
        from_priority, masses = state.law == PRIORITY_POWER, address_of(state.mass.levels[0])
        for i in range(count):
            prefetch(masses + 8 * changed[i])
            record = records[changed[i]]
            value = record.priority if from_priority else values[i]
            values[i] = value if record.tag & DRAWABLE else 0.0
        if from_priority:
            raise_to(values, count, state.alpha)
        set_masses(state, changed, values, count)
    if len(state.keys):
        call_hook(state.hooks.follow_keys, state_address, count, 0)
    return 0


@kernel
def refresh(state: State, count: int) -> None:
    """Follow the records of the slots in `state.changed`. Given masses are in `state.values`."""
    call_hook(state.hooks.follow_records, address_of(state), count, 0)


@kernel
def refresh_members(state: State, count: int) -> None:
    """`refresh`, for slots that were also filled, emptied, or made drawable or not."""
    records, changed, bits = state.records, state.changed, state.drawable_bits
    words = 0
    for i in range(count):
        slot = changed[i]
        word = bits[slot >> 6]
        change = (records[slot].tag & DRAWABLE != 0) - (word >> (slot & 63) & 1)
        if change:
            bits[slot >> 6] = word ^ 1 << (slot & 63)
            state.drawable_count.levels[0][slot >> 6] = count_bits(bits[slot >> 6])
            state.drawable += change
            state.work[words] = slot >> 6
            words += 1
    if words:
        repair(state.drawable_count, state.work, words, state.work)
    if not state.count.in_ring:
        repair(state.oldest, changed, count, state.work)
    if state.recency.root:
        call_hook(state.hooks.reindex, address_of(state), address_of(state.recency), count)
    refresh(state, count)


@kernel
def initial_priority(state: State) -> float:
    rule = state.initial
    if rule == MAX_SEEN:
        return state.count.max_seen
    if rule == FIXED or (rule == UNTIL_FULL and state.size < state.capacity):
        return state.initial_value
    if rule == SHARE_OF_TOTAL:
        share = state.mass.top / state.initial_value
        priority = math.pow(share, 1 / state.alpha) if share > 0 else 1.0
        return priority if priority < state.initial_cap else state.initial_cap
    if state.size == 0:
        return 1.0
    priority = state.key_sum.top / state.size if rule == MEAN else state.highest_key.top
    return priority if priority > TINY else 0.0


@Hook
def choose_victims(state_address: int, slots_address: int, count: int) -> int:
    """The slots of the lowest priorities, lowest first. Nothing has changed afterwards."""
    state, slots = state_at(state_address), ints_at(slots_address, count)
    keys, lowest = state.keys, state.lowest_key
    for i in range(count):
        slots[i] = find_lowest(lowest)
        keys[slots[i]] = 0.0
        repair(lowest, part(slots, i, 1), 1, state.work)
    for i in range(count):
        priority = state.records[slots[i]].priority
        keys[slots[i]] = priority if priority > TINY else TINY
        repair(lowest, part(slots, i, 1), 1, state.work)
    return 0


@kernel
def next_slot(state: State) -> int:
    """Take a free slot, or name the item that has to go."""
    counters = state.count
    if counters.free:
        counters.free -= 1
        return state.free_slots[counters.free]
    if counters.used < state.capacity:
        counters.used += 1
        return counters.used - 1
    if state.evict_lowest:
        return find_lowest(state.lowest_key)
    return counters.cursor if counters.in_ring else find_lowest(state.oldest)


@kernel
def admit(state: State, slot: int, error: float, priority: float, flags: int) -> int:
    """Write a new item's record over whatever the slot held, and return its id."""
    record, counters = state.records[slot], state.count
    if record.tag & WATCHED:
        call_hook(state.hooks.tap, address_of(state), LEFT, slot)
    if record.tag & STORED == 0:
        state.size += 1
    elif state.evict_lowest:
        counters.in_ring = 0
    earlier = record.tag >> FLAG_BITS
    has_error = error == error
    record.tag = (earlier + 1) << FLAG_BITS | STORED | flags | (HAS_ERROR if has_error else 0)
    record.error = error if has_error else 0.0
    record.priority = priority
    record.replays = 0
    record.updated = counters.steps
    if priority > counters.max_seen:
        counters.max_seen = priority
    counters.added += 1
    counters.cursor = slot + 1 if slot + 1 < state.capacity else 0
    state.serials[slot] = counters.added
    if state.tap:
        call_hook(state.hooks.tap, address_of(state), ADDED, slot)
    return earlier << state.slot_bits | slot


@kernel
def all_issued(state: State, ids: Span) -> bool:
    records, shift, capacity = state.records, state.slot_bits, state.capacity
    mask, issued = (1 << shift) - 1, True
    for i in range(len(ids)):
        slot = ids[i] & mask
        if slot >= capacity:
            return False
        issued &= (ids[i] >= 0) & (ids[i] >> shift < records[slot].tag >> FLAG_BITS)
    return issued


@kernel
def slot_of(records: Span, shift: int, item: int) -> int:
    """The slot of a stored item; -1 for any other id."""
    slot = item & ((1 << shift) - 1)
    if item < 0 or slot >= len(records):
        return -1
    tag = records[slot].tag
    return slot if (tag >> FLAG_BITS == (item >> shift) + 1) & (tag & STORED != 0) else -1
