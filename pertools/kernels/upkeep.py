"""The calls that a training step does not make. Python has checked their arrays."""

from pertools.kernels import ledger
from pertools.kernels.compile import FLOAT, INT, OBJECT, entry, kernel
from pertools.kernels.cpython import object_at, release_gil, take_gil
from pertools.kernels.ledger import refresh, refresh_members, slot_of
from pertools.kernels.memory import Span, address_of, call_hook, floats_at, ints_at, part
from pertools.kernels.state import (
    BAD_VALUE,
    CHUNK,
    DRAWABLE,
    FLAG_BITS,
    HAS_ERROR,
    LEFT,
    MAX_MASS,
    WATCHED,
    State,
    state_at,
)
from pertools.kernels.trees import repair

ERROR, PRIORITY, AGE, REPLAYS = range(4)
REMOVE, HOLD, RELEASE, SET_PRIORITY, RESTORE = range(5)


@kernel
def ints_in(array: int) -> Span:
    return ints_at(object_at(array).data, ints_at(object_at(array).shape, 1)[0])


@kernel
def floats_in(array: int) -> Span:
    return floats_at(object_at(array).data, ints_at(object_at(array).shape, 1)[0])


@kernel
def _leave_ring(state: State) -> None:
    """Once an item leaves out of turn, the oldest is no longer at the cursor but in a tree."""
    state.count.in_ring = 0
    for first in range(0, state.count.used, CHUNK):
        count = min(state.count.used - first, CHUNK)
        for i in range(count):
            state.work[i] = first + i
        repair(state.oldest, state.work, count, state.work)


@kernel
def _remove(state: State, slot: int) -> None:
    record, counters = state.records[slot], state.count
    if counters.in_ring:
        _leave_ring(state)
    if record.tag & WATCHED:
        call_hook(state.hooks.tap, address_of(state), LEFT, slot)
    record.tag &= -(1 << FLAG_BITS)
    state.serials[slot] = 0.0
    state.free_slots[counters.free] = slot
    counters.free += 1
    state.size -= 1


@entry(INT, INT, INT, OBJECT, OBJECT)
def edit(address: int, action: int, id_array: object, value_array: object) -> int:
    """Do one thing to each stored item among the ids. A given mass is 0 until it is set again."""
    state = state_at(address)
    ids, values = ints_in(address_of(id_array)), floats_in(address_of(value_array))
    counters, count = state.count, 0
    thread = release_gil(len(ids), 0)
    for i in range(len(ids)):
        slot = slot_of(state.records, state.slot_bits, ids[i])
        if slot >= 0:
            record = state.records[slot]
            if action == REMOVE:
                _remove(state, slot)
            elif action == HOLD:
                record.tag &= ~DRAWABLE
            elif action == RELEASE:
                record.tag |= DRAWABLE
            elif action == SET_PRIORITY:
                record.tag &= ~HAS_ERROR
                record.priority, record.updated = values[i], counters.steps
                counters.max_seen = max(counters.max_seen, values[i])
            state.changed[count], state.values[count] = slot, 0.0
            count += 1
        elif action == SET_PRIORITY:
            counters.stale_updates += 1
        if count == CHUNK or i + 1 == len(ids):
            refresh_members(state, count)
            count = 0
    if state.size == 0:
        counters.used, counters.free, counters.cursor, counters.in_ring = 0, 0, 0, 1
    take_gil(thread)
    return 0


@entry(INT, INT, OBJECT, OBJECT)
def set_masses(address: int, id_array: object, mass_array: object) -> int:
    state = state_at(address)
    ids, masses, count = ints_in(address_of(id_array)), floats_in(address_of(mass_array)), 0
    for i in range(len(masses)):
        if not 0 <= masses[i] <= MAX_MASS:
            return BAD_VALUE
    for i in range(len(ids)):
        state.changed[count] = slot_of(state.records, state.slot_bits, ids[i])
        state.values[count] = masses[i]
        count += state.changed[count] >= 0
        if count == CHUNK or i + 1 == len(ids):
            refresh(state, count)
            count = 0
    return 0


@entry(INT, INT, INT, OBJECT, OBJECT)
def read_column(address: int, column: int, id_array: object, out_array: object) -> int:
    """Any id is safe: one that is not stored reads as a new item of priority 1."""
    state = state_at(address)
    ids, out = ints_in(address_of(id_array)), floats_in(address_of(out_array))
    records, shift = state.records, state.slot_bits
    for i in range(len(ids)):
        slot = slot_of(records, shift, ids[i])
        if slot < 0:
            out[i] = column <= PRIORITY
        elif column == REPLAYS:
            out[i] = records[slot].replays
        elif column == AGE:
            out[i] = state.count.added - state.serials[slot]
        elif column == ERROR and records[slot].tag & HAS_ERROR:
            out[i] = records[slot].error
        else:
            out[i] = records[slot].priority
    return 0


@entry(INT, INT, OBJECT, OBJECT)
def probabilities(address: int, slot_array: object, out_array: object) -> int:
    state = state_at(address)
    slots, out = ints_in(address_of(slot_array)), floats_in(address_of(out_array))
    for first in range(0, len(slots), CHUNK):
        count = min(len(slots) - first, CHUNK)
        call_hook(state.hooks.chances, address, address_of(part(slots, first, count)), count)
        for i in range(count):
            out[first + i] = state.values[i]
    return 0


@entry(FLOAT, INT)
def initial_priority(address: int) -> float:
    return ledger.initial_priority(state_at(address))
