"""Which item is in which slot: adding, evicting and removing."""

import math

from pertools.kernels.episodes import may_be_drawn
from pertools.kernels.eviction import next_victim
from pertools.kernels.masses import refresh_members, refresh_one
from pertools.kernels.rows import Rows, write_row
from pertools.kernels.state import (
    ALL_PINNED,
    DRAWABLE,
    FIXED,
    FLAG_BITS,
    HAS_ERROR,
    LOWEST,
    MAX_SEEN,
    MEAN,
    OLDEST,
    PINNED,
    SHARE_OF_TOTAL,
    STORED,
    TRACKED,
    UNTIL_FULL,
    State,
    Streams,
    id_in,
    slot_of,
)
from pertools.kernels.updates import priority_for
from pertools.native.compile import entry, hook, kernel
from pertools.native.cpython import release_gil, take_gil
from pertools.native.memory import CHUNK, scratch_ints
from pertools.native.power import TINY
from pertools.native.structs import Bytes, Floats, Ints, floats_at, part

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
    return next_victim(state)


@kernel
def _vacate(state: State, slot: int) -> None:
    record = state.records[slot]
    if record.tag & TRACKED:
        state.hooks.track_departure(state, slot)
    if len(state.links):
        state.hooks.link_departure(state, slot)
    state.pinned -= record.tag & PINNED != 0
    record.tag &= -(1 << FLAG_BITS)
    state.size -= 1


@hook
def insert(state: State, slot: int, error: float, priority: float, flags: int) -> int:
    """Record one new item, and return its slot, which the caller must then link and refresh.

    A negative `slot` leaves the choice to the eviction rule. An `error` of NaN is none, and a
    `priority` of NaN follows from the error.
    """
    counters = state.count
    has_error = error == error
    if priority != priority:
        priority = priority_for(state.settings, error) if has_error else initial_priority(state)
    slot = _take_slot(state) if slot < 0 else slot
    record = state.records[slot]
    if record.tag & STORED:
        _vacate(state, slot)
        counters.in_ring &= state.eviction.rule == OLDEST
    record.tag += 1 << FLAG_BITS | STORED | flags | (HAS_ERROR if has_error else 0)
    record.error, record.priority = error if has_error else 0.0, priority
    record.replays, record.updated = 0, counters.steps
    counters.max_seen = priority if priority > counters.max_seen else counters.max_seen
    counters.added += 1
    counters.cursor = slot + 1 if slot + 1 < state.capacity else 0
    new_id = id_in(record.tag, slot, state.slot_bits)
    state.largest_id = new_id if new_id > state.largest_id else state.largest_id
    if new_id == state.issued_below:
        state.issued_below += 1 if counters.cursor else (1 << state.slot_bits) - slot
    state.size += 1
    state.serials[slot] = counters.added
    if flags & PINNED:
        state.pinned += 1
        counters.in_ring = 0
    if len(state.fade.records):
        birth = counters.steps if state.fade.by_samples else counters.added
        state.hooks.fade_from(state, slot, birth)
    defaults = state.default_signals
    for signal in range(len(defaults)):
        state.signals[slot * len(defaults) + signal] = defaults[signal]
    if state.tracker:
        state.hooks.track_arrival(state, slot)
    return slot


@kernel
def add_item(state: State, error: float) -> int:
    """The usual add: one drawable item, whose priority and mass the kernels work out.

    Returns its id, or ALL_PINNED.
    """
    if state.pinned == state.capacity:
        return ALL_PINNED
    slot = state.hooks.insert(state, -1, error, math.nan, DRAWABLE)
    if len(state.links):
        state.hooks.link_arrival(state, slot, state.stream[0], state.stream[0].last, 0)
    refresh_one(state, slot, floats_at(0, 0))
    return id_in(state.records[slot].tag, slot, state.slot_bits)


@kernel
def add_items(
    state: State,
    rows: Rows,
    ids: Ints,
    errors: Floats,
    priorities: Floats,
    masses: Floats,
    flags: int,
    marks: Bytes,
    streams: Streams,
    stream_of: Ints,
    follows: Ints,
) -> None:
    """Store the bound rows, any number of them, and fill `ids`. The other spans may be empty.

    Each item follows the last of its stream, unless there are `follows`. There must be a slot that
    is not pinned, and if any item is pinned, one for each item.
    """
    n, initial, rule = len(ids), state.settings.initial, state.eviction.rule
    # The trees follow a chunk at a time, unless the next item's slot or priority is read off them.
    by_rule = len(errors) == 0 and initial != MAX_SEEN and initial != FIXED
    in_turn = state.count.in_ring and rule == OLDEST and not state.eviction.unpinned.root
    chunk = CHUNK if in_turn and not by_rule and not len(state.horizon_runs.members) else 1
    first_kept = max(n - state.capacity + state.pinned, 0)
    first_victim = n
    slots, count = scratch_ints(), 0
    for i in range(n):
        if i == first_kept and rule == LOWEST and n > 1:
            # Chosen beforehand, so that items of one call never evict each other.
            first_victim = min(i + state.capacity - state.size, n)
            state.hooks.choose_victims(state, part(ids, first_victim, n - first_victim))
        own_marks = marks[i] if len(marks) else 0
        slot = state.hooks.insert(
            state,
            ids[i] if i >= first_victim else -1,
            errors[i] if len(errors) else math.nan,
            priorities[i] if len(priorities) else math.nan,
            flags | own_marks & PINNED,
        )
        if len(state.links):
            stream = streams[stream_of[i] if len(stream_of) else 0]
            earlier = follows[i] if len(follows) else stream.last
            state.hooks.link_arrival(state, slot, stream, earlier, own_marks)
        ids[i] = id_in(state.records[slot].tag, slot, state.slot_bits)
        slots[count] = slot
        count += 1
        if count == chunk or i + 1 == n:
            given = part(masses, i + 1 - count, count) if len(masses) else masses
            refresh_members(state, part(slots, 0, count), given)
            count = 0
        write_row(rows, slot, i)


@kernel
def _hold(state: State, slot: int, held: bool) -> None:
    record = state.records[slot]
    if len(state.links):
        state.links[slot].held = held
        held = not may_be_drawn(state, slot)
    record.tag = record.tag & ~DRAWABLE if held else record.tag | DRAWABLE


@kernel
def _remove(state: State, slot: int) -> None:
    counters = state.count
    counters.in_ring = 0
    _vacate(state, slot)
    state.serials[slot] = 0.0
    state.free_slots[counters.free] = slot
    counters.free += 1


@entry
def edit(state: State, action: int, ids: Ints, priorities: Floats) -> None:
    """Do one thing to each stored item among the ids, of which there may be any number."""
    counters = state.count
    changed, count = scratch_ints(), 0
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
                record.tag |= PINNED
                counters.in_ring = 0
            elif action == UNPIN:
                state.pinned -= record.tag & PINNED != 0
                record.tag &= ~PINNED
            elif action == RESTORE and len(state.fade.records):
                state.hooks.fade_from(state, slot, state.fade.records[slot].birth)
            elif action == END and len(state.links):
                state.hooks.link_end(state, slot)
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
        counters.used = counters.free = counters.cursor = 0
        counters.in_ring = 1
    take_gil(thread)
