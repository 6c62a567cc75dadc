"""Which item is in which slot: adding, evicting and removing."""

import math

from pertools.kernels.episodes import may_be_drawn
from pertools.kernels.eviction import join_queue, leave_queue, next_victim, random_below
from pertools.kernels.masses import refresh_members, refresh_one
from pertools.kernels.rows import Rows, write_row
from pertools.kernels.state import (
    ALL_PINNED,
    DECLINED,
    DRAWABLE,
    FIXED,
    FLAG_BITS,
    HAS_ERROR,
    IF_HIGHER,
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
def _new_priority(state: State, error: float, priority: float) -> float:
    """An `error` of NaN is none, and a `priority` of NaN follows from the error."""
    if priority == priority:
        return priority
    return priority_for(state.settings, error) if error == error else initial_priority(state)


@hook
def contest(state: State, error: float, priority: float) -> int:
    """The slot that the `admit` rule gives an unpinned item in a full buffer, or DECLINED."""
    counters = state.count
    if state.eviction.admit == IF_HIGHER:
        priority, bound = _new_priority(state, error, priority), state.eviction.lowest.top
        if priority > bound or bound <= TINY:  # Most items are declined without a search.
            slot = next_victim(state)
            if priority > state.records[slot].priority:
                return slot
    elif random_below(state, counters.candidates + 1) < state.capacity - state.pinned:
        return next_victim(state)
    counters.candidates += 1
    counters.declined += 1
    return DECLINED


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
    if len(state.eviction.queue):
        leave_queue(state, slot)
    state.pinned -= record.tag & PINNED != 0
    record.tag &= -(1 << FLAG_BITS)
    state.size -= 1


@hook
def insert(state: State, slot: int, error: float, priority: float, flags: int) -> int:
    """Record one new item, and return its slot, which the caller must then link and refresh.

    A negative `slot` leaves the choice to the eviction rule.
    """
    counters = state.count
    has_error = error == error
    priority = _new_priority(state, error, priority)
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
    else:
        counters.candidates += 1
    if len(state.eviction.queue):
        join_queue(state, slot)
    if len(state.revisit.last):
        state.revisit.last[slot] = counters.steps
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
def offer(state: State, slot: int, error: float, priority: float, flags: int) -> int:
    """`insert`, or DECLINED if the `admit` rule turns the item away."""
    if state.eviction.admit and state.size == state.capacity and not flags & PINNED:
        slot = state.hooks.contest(state, error, priority)
        if slot == DECLINED:
            return DECLINED
    return state.hooks.insert(state, slot, error, priority, flags)


@kernel
def add_item(state: State, error: float) -> int:
    """The usual add: one drawable item, whose priority and mass the kernels work out.

    Returns its id, ALL_PINNED or DECLINED.
    """
    if state.pinned == state.capacity:
        return ALL_PINNED
    if state.spent.count:
        state.hooks.drop_spent(state)
    slot = offer(state, -1, error, math.nan, DRAWABLE)
    if slot == DECLINED:
        return DECLINED
    if len(state.links):
        state.hooks.link_arrival(state, slot, state.stream[0], state.stream[0].last, 0)
    refresh_one(state, slot, floats_at(0, 0))
    if state.hooks.anticipate_lowest and state.size == state.capacity:
        state.hooks.anticipate_lowest(state, slot)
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
    is not pinned, and if any item is pinned, one for each item. A declined item has the id -1.
    """
    n, initial, eviction = len(ids), state.settings.initial, state.eviction
    if n and state.spent.count:
        state.hooks.drop_spent(state)
    # The trees follow a chunk at a time, unless the next item's slot or priority is read off them.
    by_rule = len(errors) == 0 and initial != MAX_SEEN and initial != FIXED
    chunk = 1 if by_rule or len(state.horizon_runs.members) else CHUNK
    searches = eviction.rule != OLDEST or eviction.unpinned.root != 0
    first_kept = max(n - state.capacity + state.pinned, 0)
    first_victim = n
    slots, count = scratch_ints(), 0
    for i in range(n):
        if i == first_kept and searches and n > 1 and not eviction.admit:
            # Chosen beforehand, so that items of one call never evict each other.
            first_victim = min(i + state.capacity - state.size, n)
            state.hooks.choose_victims(state, part(ids, first_victim, n - first_victim))
        own_marks = marks[i] if len(marks) else 0
        slot = offer(
            state,
            ids[i] if i >= first_victim else -1,
            errors[i] if len(errors) else math.nan,
            priorities[i] if len(priorities) else math.nan,
            flags | own_marks & PINNED,
        )
        if slot == DECLINED:
            ids[i] = -1
            continue
        if len(state.links):
            stream = streams[stream_of[i] if len(stream_of) else 0]
            earlier = follows[i] if len(follows) else stream.last
            state.hooks.link_arrival(state, slot, stream, earlier, own_marks)
        ids[i] = id_in(state.records[slot].tag, slot, state.slot_bits)
        slots[count] = slot
        count += 1
        is_contested = eviction.admit != 0 and state.size == state.capacity
        if count == chunk or i + 1 == n or is_contested or (searches and i < first_kept):
            given = part(masses, i + 1 - count, count) if len(masses) else masses
            refresh_members(state, part(slots, 0, count), given)
            count = 0
        write_row(rows, slot, i)


@kernel
def hold(state: State, slot: int, held: bool) -> None:
    record = state.records[slot]
    if len(state.links):
        state.links[slot].held = held
        held = not may_be_drawn(state, slot)
    record.tag = record.tag & ~DRAWABLE if held else record.tag | DRAWABLE


@kernel
def remove(state: State, slot: int) -> None:
    counters = state.count
    counters.in_ring = 0
    _vacate(state, slot)
    state.serials[slot] = 0.0
    state.free_slots[counters.free] = slot
    counters.free += 1


@kernel
def restart_if_empty(state: State) -> None:
    counters = state.count
    if state.size == 0:
        counters.used = counters.free = counters.cursor = counters.candidates = 0
        counters.in_ring = 1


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
            if state.spent.count:  # The edit decides anew whether it is spent.
                state.hooks.unspend(state, slot)
            if action == REMOVE:
                remove(state, slot)
            elif action == HOLD:
                hold(state, slot, True)
            elif action == RELEASE:
                hold(state, slot, False)
            elif action == PIN:
                state.pinned += record.tag & PINNED == 0
                record.tag |= PINNED
                counters.in_ring = 0
            elif action == UNPIN:
                state.pinned -= record.tag & PINNED != 0
                record.tag &= ~PINNED
            elif action == RESTORE:
                if len(state.links):
                    hold(state, slot, state.links[slot].held != 0)
                if len(state.fade.records):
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
    if state.spent.max_replays:
        state.hooks.spend(state, ids)
    restart_if_empty(state)
    take_gil(thread)
