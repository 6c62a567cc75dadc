"""What a recorder needs of every batch, counted inside the `sample` call."""

import math
from ctypes import Structure, c_double, c_int32, c_int64

from pertools.kernels.compile import Hook, kernel
from pertools.kernels.draws import uniform
from pertools.kernels.memory import (
    address_of,
    call_hook,
    part,
    singles_at,
    span_at,
    span_of,
    struct_at,
)
from pertools.kernels.simd import FAN, highest_bit, node_sum
from pertools.kernels.state import (
    ADDED,
    CHUNK,
    FLAG_BITS,
    LEFT,
    REPLAYED,
    TAKEN,
    WATCHED,
    Floats,
    Ints,
    State,
    floats,
    ints,
    state_at,
)

# Weights are binned by their float32 exponent and first two mantissa bits: four bins an octave.
WEIGHT_SHIFT, WEIGHT_BINS = 21, 1024
AGE_BINS = 64  # by bit length: 0, 1, 2-3, 4-7, ...


class BatchRow(Structure):
    _fields_ = (
        *ints("step size batch_size"),
        *floats("beta weight_min weight_mean weight_max weight_std weight_ess"),
        ("unique", c_int64),
        ("age_mean", c_double),
    )


class Life(Structure):
    _fields_ = (*ints("id born first_replay lifetime observed"), ("expected", c_double))


class TapCounters(Structure):
    _fields_ = (*ints("every written watched departed"), ("share", c_double))


class Tap(Structure):
    _fields_ = (
        ("count", TapCounters),
        ("rows", span_of(BatchRow)),
        ("weight_counts", Ints),
        ("age_counts", Ints),
        # The stored items being followed, side by side, and a ring of those that have left.
        ("slots", Ints),
        ("expected", Floats),
        ("lives", span_of(Life)),
        ("departed", span_of(Life)),
    )


_tap_at, _bits_at = struct_at(Tap), span_at(c_int32)


@kernel
def _cell_of(tap: Tap, slot: int) -> int:
    cell = 0
    while tap.slots[cell] != slot:
        cell += 1
    return cell


@kernel
def _copy_life(target: Life, source: Life) -> None:
    target.id, target.born, target.first_replay = source.id, source.born, source.first_replay


@kernel
def _drop(state: State, tap: Tap, cell: int) -> None:
    state.records[tap.slots[cell]].tag &= ~WATCHED
    tap.count.watched -= 1
    last = tap.count.watched
    tap.slots[cell], tap.expected[cell] = tap.slots[last], tap.expected[last]
    _copy_life(tap.lives[cell], tap.lives[last])


@kernel
def _added(state: State, tap: Tap, slot: int) -> None:
    """Follow the items whose hash is below a share, which shrinks whenever they grow too many."""
    counters, lot = tap.count, uniform(state.count.added)
    while lot < counters.share and counters.watched == len(tap.slots):
        counters.share *= 0.75
        for cell in range(counters.watched - 1, -1, -1):
            if uniform(int(state.serials[tap.slots[cell]])) >= counters.share:
                _drop(state, tap, cell)
    if lot < counters.share:
        record, life = state.records[slot], tap.lives[counters.watched]
        record.tag |= WATCHED
        life.id = ((record.tag >> FLAG_BITS) - 1) << state.slot_bits | slot
        life.born, life.first_replay = state.count.steps, -1
        tap.slots[counters.watched], tap.expected[counters.watched] = slot, 0.0
        counters.watched += 1


@kernel
def _left(state: State, tap: Tap, slot: int) -> None:
    cell, life = _cell_of(tap, slot), tap.departed[tap.count.departed % len(tap.departed)]
    _copy_life(life, tap.lives[cell])
    life.lifetime, life.observed = state.count.steps - life.born, state.records[slot].replays
    life.expected = tap.expected[cell]
    tap.count.departed += 1
    _drop(state, tap, cell)


@kernel
def _expect(state: State, tap: Tap) -> None:
    """Add this batch's n · P to each followed item."""
    n, watched, slots, expected = len(state.ids), tap.count.watched, tap.slots, tap.expected
    if state.plain_masses and state.mass.top > 0:
        masses, total = state.mass.levels[0], state.mass.top
        scale = n / total
        if scale < math.inf:
            for cell in range(watched):
                expected[cell] += scale * masses[slots[cell]]
            return
    for first in range(0, watched, CHUNK):
        count = min(watched - first, CHUNK)
        some = address_of(part(slots, first, count))
        call_hook(state.hooks.chances, address_of(state), some, count)
        for i in range(count):
            expected[first + i] += n * state.values[i]


@kernel
def _summarise_weights(state: State, tap: Tap, row: BatchRow) -> None:
    weights, values, counts = state.weights, state.values, tap.weight_counts
    n, bits = len(weights), _bits_at(address_of(weights), len(weights))
    least, most, centre = bits[0] + 0, bits[0] + 0, weights[0] * 1.0
    for i in range(n):
        least, most = min(least, bits[i]), max(most, bits[i])
    for i in range(n):
        counts[bits[i] >> WEIGHT_SHIFT] += 1
    # Sums of differences from one of the weights, so that a tiny spread is not lost.
    total = squares = 0.0
    for first in range(0, n, CHUNK):
        count = min(n - first, CHUNK)
        padded = (count + FAN - 1) & -FAN
        for i in range(count):
            values[i] = weights[first + i] - centre
        for i in range(count, padded):
            values[i] = 0.0
        for line in range(padded >> 3):
            total += node_sum(values, line * FAN)
        for i in range(count):
            values[i] *= values[i]
        for line in range(padded >> 3):
            squares += node_sum(values, line * FAN)
    ends = _bits_at(address_of(values), 2)
    ends[0], ends[1] = least, most
    extremes = singles_at(address_of(values), 2)
    mean, variance = centre + total / n, max(squares / n - (total / n) ** 2, 0.0)
    row.weight_min, row.weight_mean, row.weight_max = extremes[0], mean, extremes[1]
    row.weight_std, row.weight_ess = math.sqrt(variance), n * mean**2 / (mean**2 + variance)


@kernel
def _summarise_items(state: State, tap: Tap, row: BatchRow) -> None:
    ids, records, mask = state.ids, state.records, (1 << state.slot_bits) - 1
    in_ring, newest, capacity = state.count.in_ring, state.count.cursor - 1, state.capacity
    counts, serials, added, unique, ages = tap.age_counts, state.serials, state.count.added, 0, 0
    for i in range(len(ids)):
        slot = ids[i] & mask
        record = records[slot]
        unique += record.tag & TAKEN == 0
        record.tag |= TAKEN
        age = newest - slot + (capacity if slot > newest else 0)
        if not in_ring:  # In a ring the slot tells the age, which spares a cache miss.
            age = added - int(serials[slot])
        ages += age
        counts[highest_bit(age) + 1] += 1
    for i in range(len(ids)):
        records[ids[i] & mask].tag &= ~TAKEN
    row.unique, row.age_mean = unique, ages / len(ids)


@kernel
def _sampled(state: State, tap: Tap) -> None:
    ids, records, mask = state.ids, state.records, (1 << state.slot_bits) - 1
    steps = state.count.steps
    _expect(state, tap)
    for i in range(len(ids)):
        record = records[ids[i] & mask]
        if record.tag & (WATCHED | REPLAYED) == WATCHED:
            record.tag |= REPLAYED
            life = tap.lives[_cell_of(tap, ids[i] & mask)]
            life.first_replay = steps - life.born
    if steps % tap.count.every == 0:
        row = tap.rows[tap.count.written % len(tap.rows)]
        tap.count.written += 1
        row.step, row.size, row.batch_size, row.beta = steps, state.size, len(ids), state.beta
        _summarise_weights(state, tap, row)
        _summarise_items(state, tap, row)


@Hook
def notify(state_address: int, event: int, slot: int) -> int:
    state = state_at(state_address)
    tap = _tap_at(state.tap)
    if event == ADDED:
        _added(state, tap, slot)
    elif event == LEFT:
        _left(state, tap, slot)
    else:
        _sampled(state, tap)
    return 0
