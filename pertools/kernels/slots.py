"""Which item is in which slot: adding, evicting and removing."""

import math

from pertools.kernels.masses import refresh_members, refresh_one
from pertools.kernels.rows import Rows, write_row
from pertools.kernels.state import (
    ALL_PINNED,
    DRAWABLE,
    FIXED,
    FLAG_BITS,
    HAS_ERROR,
    MAX_SEEN,
    MEAN,
    PINNED,
    SHARE_OF_TOTAL,
    STORED,
    TRACKED,
    UNTIL_FULL,
    State,
    id_in,
    slot_of,
)
from pertools.kernels.trees import find_top, repair
from pertools.kernels.updates import priority_for
from pertools.native.compile import entry, hook, kernel
from pertools.native.cpython import release_gil, take_gil
from pertools.native.memory import CHUNK, scratch_ints
from pertools.native.power import TINY
from pertools.native.structs import Floats, Ints, floats_at, part

REMOVE, HOLD, RELEASE, PIN, UNPIN, END, SET_PRIORITY, RESTORE = range(8)  # what `edit` does


@kernel
def initial_priority(state: State) -> float:
    settings = state.settings
    rule = settings.initial
    if rule == MAX_SEEN:
        return state.count.max_seen
    if rule == FIXED or (rule == UNTIL_FULL and state.size < state.capacity):
        return settings.initial_value
    if rule == SHARE_OF_TOTAL:
        total = state.hooks.faded_total(state) if len(state.fade.records) else state.mass.top
        share = total / settings.initial_value
        priority = math.pow(share, 1 / settings.alpha) if share > 0 else 1.0
        return priority if priority < settings.initial_cap else settings.initial_cap
    if state.size == 0:
        return 1.0
    if rule == MEAN:
        priority = state.priority_sum.top / state.size
    else:
        priority = state.records[state.hooks.find_extreme(state, state.highest)].priority
    return priority if priority > TINY else 0.0


@entry
def next_priority(state: State) -> float:
    """What an item that is added now without an error gets."""
    return initial_priority(state)


@kernel
def _take_slot(state: State) -> int:
    """A free slot, or else that of the item which has to go."""
    counters = state.count
    if counters.free:
        counters.free -= 1
        return state.free_slots[counters.free]
    if counters.used < state.capacity:
        counters.used += 1
        return counters.used - 1
    if state.settings.evict_lowest:
        return state.hooks.find_extreme(state, state.lowest)
    return counters.cursor if counters.in_ring else find_top(state.oldest)


@kernel
def _vacate(state: State, slot: int) -> None:
    record = state.records[slot]
    if record.tag & TRACKED:
        state.hooks.track_departure(state, slot)
    if state.order.is_kept:
        state.hooks.order_departure(state, slot)
    if len(state.links):
        state.hooks.link_departure(state, slot)
    state.pinned -= record.tag & PINNED != 0
    record.tag &= -(1 << FLAG_BITS)
    state.size -= 1


@hook
def insert(state: State, slot: int, error: float, priority: float, flags: int, follows: int) -> int:
    """Record one new item, and return its slot, which the caller must then refresh.

    A negative `slot` leaves the choice to the eviction rule. An `error` of NaN is none, and a
    `priority` of NaN follows from the error.
    """
    counters, has_error = state.count, error == error
    if priority != priority:
        priority = priority_for(state.settings, error) if has_error else initial_priority(state)
    slot = _take_slot(state) if slot < 0 else slot
    record = state.records[slot]
    if record.tag & STORED:
        _vacate(state, slot)
        counters.in_ring &= 1 - state.settings.evict_lowest
    record.tag += 1 << FLAG_BITS | STORED | flags | (HAS_ERROR if has_error else 0)
    record.error, record.priority = error if has_error else 0.0, priority
    record.replays, record.updated = 0, counters.steps
    counters.max_seen = priority if priority > counters.max_seen else counters.max_seen
    counters.added += 1
    counters.cursor = slot + 1 if slot + 1 < state.capacity else 0
    counters.last_id = id_in(record.tag, slot, state.slot_bits)
    if counters.last_id == state.issued_below:
        state.issued_below += 1 if counters.cursor else (1 << state.slot_bits) - slot
    state.size += 1
    state.serials[slot] = counters.added
    if len(state.follows):
        state.follows[slot] = follows
    if flags & PINNED:
        state.pinned, counters.in_ring = state.pinned + 1, 0
    if len(state.fade.records):
        birth = counters.steps if state.fade.by_samples else counters.added
        state.hooks.fade_from(state, slot, birth)
    defaults = state.default_signals
    for signal in range(len(defaults)):
        state.signals[slot * len(defaults) + signal] = defaults[signal]
    if state.tracker:
        state.hooks.track_arrival(state, slot)
    if state.order.is_kept:
        state.hooks.order_arrival(state, slot)
    if len(state.links):
        state.hooks.link_arrival(state, slot, follows)
    return slot


@kernel
def add_item(state: State, error: float) -> int:
    """The usual add: one drawable item, whose priority and mass the kernels work out.

    Returns its id, or ALL_PINNED.
    """
    if state.pinned == state.capacity:
        return ALL_PINNED
    slot = state.hooks.insert(state, -1, error, math.nan, DRAWABLE, state.count.last_id)
    refresh_one(state, slot, floats_at(0, 0))
    return state.count.last_id


@kernel
def add_items(
    state: State,
    rows: Rows,
    ids: Ints,
    errors: Floats,
    priorities: Floats,
    masses: Floats,
    ends: Floats,
    follows: Ints,
    flags: int,
) -> None:
    """Store the staged rows, any number of them, and fill `ids`. The other spans may be empty.

    There must be a slot that is not pinned.
    """
    n, counters, slots, count = len(ids), state.count, scratch_ints(), 0
    initial = state.settings.initial
    # The trees follow a chunk at a time, unless the next item's slot or priority is read off them.
    by_rule = len(errors) == 0 and initial != MAX_SEEN and initial != FIXED
    in_turn = counters.in_ring and not (state.settings.evict_lowest or flags & PINNED)
    chunk = CHUNK if in_turn and not by_rule and len(state.links) == 0 else 1
    first_kept, first_victim = max(n - state.capacity + state.pinned, 0), n
    for i in range(n):
        if i == first_kept and state.settings.evict_lowest and n > 1:
            # Chosen beforehand, so that items of one call never evict each other.
            first_victim = min(i + state.capacity - state.size, n)
            state.hooks.choose_victims(state, part(ids, first_victim, n - first_victim))
        slot = state.hooks.insert(
            state,
            ids[i] if i >= first_victim else -1,
            errors[i] if len(errors) else math.nan,
            priorities[i] if len(priorities) else math.nan,
            flags if i >= first_kept else flags & ~PINNED,
            follows[i] if len(follows) else counters.last_id,
        )
        ids[i], slots[count], count = counters.last_id, slot, count + 1
        if count == chunk or i + 1 == n:
            given = part(masses, i + 1 - count, count) if len(masses) else masses
            refresh_members(state, part(slots, 0, count), given)
            count = 0
        write_row(rows, slot, i)
        if len(ends) and ends[i]:
            _end_episode(state, ids[i], slot)


@kernel
def _end_episode(state: State, item: int, slot: int) -> None:
    if len(state.links):
        state.hooks.link_end(state, slot)
    if item == state.count.last_id and not state.across:
        state.count.last_id = -1


@kernel
def _hold(state: State, slot: int, held: bool) -> None:
    if len(state.links):
        state.links[slot].held = held
        state.hooks.refresh_runs(state, slot)
    else:
        record = state.records[slot]
        record.tag = record.tag & ~DRAWABLE if held else record.tag | DRAWABLE


@kernel
def _leave_ring(state: State) -> None:
    """Once an item leaves out of turn, the oldest is no longer at the cursor but in a tree."""
    state.count.in_ring, slots = 0, scratch_ints()
    for first in range(0, state.count.used, CHUNK * 8):
        count = min((state.count.used - first + 7) >> 3, CHUNK)
        for i in range(count):
            slots[i] = first + 8 * i  # One leaf of each node will do.
        repair(state.oldest, part(slots, 0, count))


@kernel
def _remove(state: State, slot: int) -> None:
    counters = state.count
    if counters.in_ring:
        _leave_ring(state)
    _vacate(state, slot)
    state.serials[slot] = 0.0
    state.free_slots[counters.free] = slot
    counters.free += 1


@entry
def edit(state: State, action: int, ids: Ints, priorities: Floats) -> None:
    """Do one thing to each stored item among the ids, of which there may be any number."""
    counters, changed, count = state.count, scratch_ints(), 0
    thread = release_gil(len(ids), 0)
    for i in range(len(ids)):
        slot = slot_of(state.records, state.slot_bits, ids[i])
        if slot >= 0:
            record = state.records[slot]
            if action == REMOVE:
                _remove(state, slot)
            elif action == HOLD:
                _hold(state, slot, True)
            elif action == RELEASE:
                _hold(state, slot, False)
            elif action == PIN:
                state.pinned += record.tag & PINNED == 0
                record.tag, counters.in_ring = record.tag | PINNED, 0
            elif action == UNPIN:
                state.pinned -= record.tag & PINNED != 0
                record.tag &= ~PINNED
            elif action == RESTORE and len(state.fade.records):
                state.hooks.fade_from(state, slot, state.fade.records[slot].birth)
            elif action == END:
                _end_episode(state, ids[i], slot)
            elif action == SET_PRIORITY:
                record.tag &= ~HAS_ERROR
                record.priority, record.updated = priorities[i], counters.steps
                counters.max_seen = max(counters.max_seen, priorities[i])
            changed[count] = slot
            count += 1
        elif action == SET_PRIORITY:
            counters.stale_updates += 1
        if count == CHUNK or i + 1 == len(ids):
            refresh_members(state, part(changed, 0, count), floats_at(0, 0))
            count = 0
    if state.size == 0:
        counters.used, counters.free, counters.cursor, counters.in_ring = 0, 0, 0, 1
    take_gil(thread)
