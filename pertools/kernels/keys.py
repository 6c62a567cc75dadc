"""A hash table from keys to slots, and the adds that overwrite the item of a stored key.

A key has two words, `low` and `high`. An item that leaves does not tell the table: its entry is
passed over while its slot is empty, and unlinked when the slot is filled again.
"""

import math
from ctypes import Structure

from pertools.kernels.bridge import bind_item, release_gil_for
from pertools.kernels.masses import refresh_one
from pertools.kernels.rows import Rows, write_row
from pertools.kernels.slots import offer
from pertools.kernels.state import (
    ALL_PINNED,
    BAD_VALUE,
    DRAWABLE,
    STORED,
    UNREADABLE,
    State,
    id_in,
)
from pertools.kernels.updates import are_valid, update_items
from pertools.native.compile import entry, kernel
from pertools.native.cpython import take_gil
from pertools.native.memory import AHEAD, copy_bytes, prefetch, scratch_floats, scratch_ints
from pertools.native.structs import (
    Bytes,
    Floats,
    Int32s,
    Ints,
    address_of,
    bytes_at,
    floats_at,
    int_fields,
    part,
    span_of,
    truncate,
    widen,
)
from pertools.native.vectors import uniform


class KeyEntry(Structure):
    _fields_ = int_fields("low high next")  # `next` is a slot plus 1, or 0 at the chain's end.


class KeyTable(Structure):
    _fields_ = (
        ("heads", Int32s),  # of each bucket, the first slot plus 1
        ("entries", span_of(KeyEntry)),  # by slot
        # Where `add_by_key` reads an integer key in the rows. `dtype` is an address, or 0.
        *int_fields("field dtype is_signed"),
    )


@kernel
def _bucket(table: KeyTable, low: int) -> int:
    return truncate(uniform(low) * len(table.heads))


@kernel
def _prefetch_bucket(table: KeyTable, low: int) -> None:
    prefetch(address_of(table.heads) + 4 * _bucket(table, low))


@kernel
def _slot_with(table: KeyTable, state: State, low: int, high: int) -> int:
    """The slot of the stored item with this key, or -1."""
    slot = widen(table.heads[_bucket(table, low)]) - 1
    while slot >= 0:
        known = table.entries[slot]
        if known.low == low and known.high == high and state.records[slot].tag & STORED:
            break
        slot = known.next - 1
    return slot


@kernel
def _give_key(table: KeyTable, slot: int, low: int, high: int) -> None:
    own = table.entries[slot]
    bucket = _bucket(table, own.low)
    earlier = widen(table.heads[bucket]) - 1
    if earlier == slot:
        table.heads[bucket] = own.next
    else:
        while earlier >= 0 and table.entries[earlier].next != slot + 1:
            earlier = table.entries[earlier].next - 1
        if earlier >= 0:  # Otherwise the slot has had no key yet.
            table.entries[earlier].next = own.next
    bucket = _bucket(table, low)
    own.low, own.high, own.next = low, high, table.heads[bucket]
    table.heads[bucket] = slot + 1


@entry
def find_keys(table: KeyTable, state: State, lows: Ints, highs: Ints, ids: Ints) -> None:
    """Fill `ids` with each key's, or -1. Empty `highs` are all 0."""
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            _prefetch_bucket(table, lows[i + AHEAD])
        slot = _slot_with(table, state, lows[i], highs[i] if len(highs) else 0)
        ids[i] = id_in(state.records[slot].tag, slot, state.slot_bits) if slot >= 0 else -1


@entry
def restore_keys(table: KeyTable, lows: Ints, highs: Ints, slots: Ints) -> None:
    for i in range(len(slots)):
        _give_key(table, slots[i], lows[i], highs[i] if len(highs) else 0)


@kernel
def _put(
    table: KeyTable,
    state: State,
    low: int,
    high: int,
    errors: Floats,
    priorities: Floats,
    masses: Floats,
    flags: int,
) -> int:
    """The id of this key's item, old or new, or a failure. The spans have one value or none."""
    slot, one = _slot_with(table, state, low, high), part(scratch_ints(), 0, 1)
    if slot >= 0:
        state.count.overwritten += 1
        if len(errors):
            one[0] = id_in(state.records[slot].tag, slot, state.slot_bits)
            update_items(state, one, errors, priorities, masses, floats_at(0, 0))
        elif len(masses):
            one[0] = slot
            state.hooks.refresh(state, one, masses)
    else:
        if state.pinned == state.capacity:
            return ALL_PINNED
        error = errors[0] if len(errors) else math.nan
        slot = offer(state, -1, error, priorities[0] if len(priorities) else math.nan, flags)
        if slot < 0:
            return slot
        _give_key(table, slot, low, high)
        _prefetch_bucket(table, table.entries[state.count.cursor].low)  # the next to go, in a ring
        refresh_one(state, slot, masses)
    return id_in(state.records[slot].tag, slot, state.slot_bits)


@entry
def add_by_key(table: KeyTable, state: State, rows: Rows, item: object, error: float) -> int:
    """`bridge.add`, for an item whose integer key lies in its row."""
    if table.dtype == 0 or rows.fields[table.field].dtype != table.dtype:
        return UNREADABLE
    if not bind_item(rows, address_of(item), -1):
        return UNREADABLE
    field, word = rows.fields[table.field], scratch_ints()
    word[0] = 0
    copy_bytes(bytes_at(address_of(word), field.size), bytes_at(field.array, field.size))
    unused_bits = 64 - 8 * field.size if table.is_signed else 0
    low = word[0] << unused_bits >> unused_bits
    high = 1 if low < 0 and not table.is_signed else 0
    errors, none = scratch_floats(), floats_at(0, 0)
    errors[0] = error
    thread = release_gil_for(address_of(item), 1, rows.stride)
    if state.spent.count:
        state.hooks.drop_spent(state)
    given = part(errors, 0, 1 if error == error else 0)
    new_id = _put(table, state, low, high, given, none, none, DRAWABLE)
    if new_id >= 0:
        write_row(rows, new_id & ((1 << state.slot_bits) - 1), 0)
    take_gil(thread)
    return new_id


@kernel
def _value(values: Floats, i: int) -> Floats:
    return part(values, i, 1) if len(values) else values


@entry
def extend_by_key(
    table: KeyTable,
    state: State,
    rows: Rows,
    items: object,
    count: int,
    first: int,
    lows: Ints,
    highs: Ints,
    ids: Ints,
    errors: Floats,
    priorities: Floats,
    masses: Floats,
    signals: Floats,
    flags: int,
    marks: Bytes,
) -> int:
    """`bridge.extend`, with the effect of one add after another.

    `items` has a leading axis of `count`, or none for -1. The spans are for those from `first` on.
    """
    if not bind_item(rows, address_of(items), count):
        return UNREADABLE
    if not are_valid(state.settings, errors, priorities, masses, signals):
        return BAD_VALUE
    thread = release_gil_for(address_of(items), len(ids), rows.stride)
    if state.spent.count:
        state.hooks.drop_spent(state)
    for i in range(len(ids)):
        if i + AHEAD < len(ids):
            _prefetch_bucket(table, lows[i + AHEAD])
        high, own_flags = highs[i] if len(highs) else 0, flags | (marks[i] if len(marks) else 0)
        error, priority, mass = _value(errors, i), _value(priorities, i), _value(masses, i)
        ids[i] = max(_put(table, state, lows[i], high, error, priority, mass, own_flags), -1)
        if ids[i] >= 0:
            write_row(rows, ids[i] & ((1 << state.slot_bits) - 1), first + i)
    if len(signals):
        state.hooks.write_signals(state, ids, signals)
    take_gil(thread)
    return 0
