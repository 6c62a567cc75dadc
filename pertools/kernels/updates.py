"""New errors for stored items, and the columns that a scheme's own methods read.

Every span here may have any length.
"""

import sys

from pertools.kernels.state import (
    BAD_VALUE,
    FLAG_BITS,
    HAS_ERROR,
    Settings,
    State,
    slot_of,
)
from pertools.kernels.trees import MAX_MASS
from pertools.native.compile import entry, hook, kernel
from pertools.native.memory import AHEAD, CHUNK, prefetch, scratch_floats, scratch_ints
from pertools.native.structs import Floats, Ints, address_of, floats_at, part

FLOAT64_MAX = sys.float_info.max
_CACHED_BATCH = 1024
_SPREAD_AHEAD = 16  # items whose earlier steps are on their way from memory


@kernel
def priority_for(settings: Settings, error: float) -> float:
    priority = abs(error) + settings.eps
    return priority if priority < settings.clip else settings.clip


@kernel
def all_within(values: Floats, low: float, high: float) -> bool:
    within = True
    for i in range(len(values)):
        within &= (values[i] >= low) & (values[i] <= high)
    return within


@kernel
def are_valid(
    settings: Settings, errors: Floats, priorities: Floats, masses: Floats, signals: Floats
) -> bool:
    return (
        all_within(errors, -settings.max_error, settings.max_error)
        & all_within(priorities, 0.0, settings.max_priority)
        & all_within(masses, 0.0, MAX_MASS)
        & all_within(signals, -FLOAT64_MAX, FLOAT64_MAX)
    )


@kernel
def _prefetch_later_record(state: State, ids: Ints, i: int) -> None:
    """A short batch's records are still in the cache from its draw, and a long one's are not."""
    if len(ids) > _CACHED_BATCH and i + AHEAD < len(ids):
        prefetch(address_of(state.records) + 32 * (ids[i + AHEAD] & ((1 << state.slot_bits) - 1)))


@kernel
def all_issued(state: State, ids: Ints) -> bool:
    records, shift, capacity = state.records, state.slot_bits, state.capacity
    mask, issued = (1 << shift) - 1, True
    for i in range(len(ids)):
        issued &= (ids[i] >= 0) & (ids[i] < state.issued_below) & (ids[i] & mask < capacity)
    if issued:  # as in a ring, where this spares a pass over the records
        return True
    issued = True
    for i in range(len(ids)):
        _prefetch_later_record(state, ids, i)
        slot = ids[i] & mask
        if slot >= capacity:
            return False
        issued &= (ids[i] >= 0) & (ids[i] >> shift < records[slot].tag >> FLAG_BITS)
    return issued


@kernel
def update_items(
    state: State, ids: Ints, errors: Floats, priorities: Floats, masses: Floats, signals: Floats
) -> int:
    """Returns 0 or BAD_VALUE. The last three spans are empty unless the scheme has its own."""
    settings = state.settings
    if not (all_issued(state, ids) & are_valid(settings, errors, priorities, masses, signals)):
        return BAD_VALUE
    if len(signals):
        state.hooks.write_signals(state, ids, signals)
    _write_errors(state, ids, errors, priorities, masses)
    if len(state.spread):
        state.hooks.spread(state, ids, errors, priorities)
    return 0


@kernel
def _write_errors(
    state: State, ids: Ints, errors: Floats, priorities: Floats, masses: Floats
) -> None:
    """The part of `update_items` that writes the records and the trees."""
    records, shift, counters, settings = state.records, state.slot_bits, state.count, state.settings
    changed, given = scratch_ints(), part(scratch_floats(), 0, CHUNK if len(masses) else 0)
    new, largest, steps, n = scratch_floats(), counters.max_seen, counters.steps, len(ids)
    for first in range(0, n, CHUNK):
        stop, count = first + CHUNK if first + CHUNK < n else n, 0
        for i in range(first, stop):  # Apart from the records, this vectorises.
            new[i - first] = priorities[i] if len(priorities) else priority_for(settings, errors[i])
        for i in range(first, stop):
            _prefetch_later_record(state, ids, i)
            slot = slot_of(records, shift, ids[i])
            if slot >= 0:
                record, priority = records[slot], new[i - first]
                largest = priority if priority > largest else largest
                record.tag |= HAS_ERROR
                record.error, record.priority, record.updated = errors[i], priority, steps
                changed[count] = slot
                if len(masses):
                    given[count] = masses[i]
                count += 1
        counters.stale_updates += stop - first - count
        state.hooks.refresh(state, part(changed, 0, count), given)
    counters.max_seen = largest


@hook
def write_signals(state: State, ids: Ints, signals: Floats) -> None:
    """`signals` has a row for each signal, with a value for each id."""
    width = len(state.default_signals)
    for i in range(len(ids)):
        slot = slot_of(state.records, state.slot_bits, ids[i])
        for signal in range(width if slot >= 0 else 0):
            state.signals[slot * width + signal] = signals[signal * len(ids) + i]


@hook
def spread(state: State, ids: Ints, errors: Floats, priorities: Floats) -> None:
    """After an update, lift the steps before each item in its episode."""
    records, links, shift, factors = state.records, state.links, state.slot_bits, state.spread
    masses, none = address_of(state.mass.levels[0]), floats_at(0, 0)
    changed, lifted = scratch_ints(), 0
    for i in range(-_SPREAD_AHEAD, len(ids)):
        if i + _SPREAD_AHEAD < len(ids):  # Steps of one episode are usually in neighbouring slots.
            ahead = ids[i + _SPREAD_AHEAD] & ((1 << shift) - 1)
            for back in range(1, 6, 2):
                prefetch(address_of(links) + 16 * (ahead - back + 1))
                prefetch(address_of(records) + 32 * (ahead - back))
        slot = slot_of(records, shift, ids[i]) if i >= 0 else -1
        if slot < 0 or records[slot].error != errors[i]:  # Gone, or a later duplicate won.
            continue
        for back in range(len(factors)):
            slot = links[slot].previous - 1
            if slot < 0 or links[slot].ends:
                break
            old, floor = records[slot].priority, factors[back] * priorities[i]
            records[slot].priority = max(old, floor)
            changed[lifted] = slot
            prefetch(masses + 8 * slot * (floor > old))
            lifted += floor > old
            if lifted == CHUNK:
                state.hooks.refresh(state, changed, none)
                lifted = 0
    state.hooks.refresh(state, part(changed, 0, lifted), none)


@entry
def set_masses(state: State, ids: Ints, masses: Floats, signals: Floats) -> int:
    """Write masses, new signals, or both. Returns 0 or BAD_VALUE."""
    if not (all_within(masses, 0.0, MAX_MASS) & all_within(signals, -FLOAT64_MAX, FLOAT64_MAX)):
        return BAD_VALUE
    if len(signals):
        state.hooks.write_signals(state, ids, signals)
        for i in range(len(ids)):
            state.count.stale_updates += slot_of(state.records, state.slot_bits, ids[i]) < 0
    changed, given, count = scratch_ints(), scratch_floats(), 0
    for i in range(len(masses)):
        changed[count], given[count] = slot_of(state.records, state.slot_bits, ids[i]), masses[i]
        count += changed[count] >= 0
        if count == CHUNK or i + 1 == len(ids):
            state.hooks.refresh(state, part(changed, 0, count), given)
            count = 0
    return 0


@entry
def read_columns(state: State, ids: Ints, errors: Floats, keep_priority: int, out: Floats) -> None:
    """Fill `out` with the rows error, priority, replays and signals, given any new `errors`.

    Any id is safe: one that is not stored reads as a new item of priority 1.
    """
    n, records, width = len(ids), state.records, len(state.default_signals)
    for i in range(n):
        slot = slot_of(records, state.slot_bits, ids[i])
        error, priority, replays = 1.0, 1.0, 0.0
        if slot >= 0:
            record = records[slot]
            priority, replays = record.priority, float(record.replays)
            error = record.error if record.tag & HAS_ERROR else priority
        if len(errors):
            error = errors[i]
            priority = priority if keep_priority else priority_for(state.settings, error)
        out[i], out[n + i], out[2 * n + i] = error, priority, replays
        signals = part(state.signals, slot * width, width) if slot >= 0 else state.default_signals
        for signal in range(width):
            out[(3 + signal) * n + i] = signals[signal]
