"""What a recorder needs of every batch, counted inside the `sample` call."""

import math
from ctypes import Structure, c_double, c_int64

from pertools.kernels.state import DRAWABLE, REPLAYED, SEEN, TRACKED, State, age_of, id_in
from pertools.native.compile import hook, kernel
from pertools.native.memory import CHUNK, scratch_floats
from pertools.native.power import TINY
from pertools.native.structs import (
    Float32s,
    Floats,
    Ints,
    address_of,
    float_fields,
    int32s_at,
    int_fields,
    part,
    pointer_at,
    span_of,
)
from pertools.native.vectors import highest_bit, uniform

# Weights are binned by their float32 exponent and first two mantissa bits: four bins an octave.
WEIGHT_SHIFT, WEIGHT_BINS = 21, 1024
AGE_BINS = 64  # by bit length: 0, 1, 2-3, 4-7, ...


class BatchRow(Structure):
    _fields_ = (
        *int_fields("step size batch_size"),
        *float_fields("beta weight_min weight_mean weight_max weight_std weight_ess"),
        ("unique", c_int64),
        ("age_mean", c_double),
    )


class Life(Structure):
    _fields_ = (*int_fields("id born first_replay lifetime observed"), ("expected", c_double))


class TrackerCounters(Structure):
    _fields_ = (*int_fields("every written watched departed"), ("share", c_double))


class Tracker(Structure):
    _fields_ = (
        ("count", TrackerCounters),
        ("rows", span_of(BatchRow)),
        ("weight_counts", Ints),
        ("age_counts", Ints),
        # The stored items being followed, side by side, and a ring of those that have left.
        ("slots", Ints),
        ("expected", Floats),
        ("lives", span_of(Life)),
        ("departed", span_of(Life)),
    )


_tracker_at = pointer_at(Tracker)


@kernel
def _cell_of(tracker: Tracker, slot: int) -> int:
    cell = 0
    while tracker.slots[cell] != slot:
        cell += 1
    return cell


@kernel
def _copy_life(target: Life, source: Life) -> None:
    target.id, target.born, target.first_replay = source.id, source.born, source.first_replay


@kernel
def _drop(state: State, tracker: Tracker, cell: int) -> None:
    state.records[tracker.slots[cell]].tag &= ~TRACKED
    tracker.count.watched -= 1
    last = tracker.count.watched
    tracker.slots[cell], tracker.expected[cell] = tracker.slots[last], tracker.expected[last]
    _copy_life(tracker.lives[cell], tracker.lives[last])


@hook
def track_arrival(state: State, slot: int) -> None:
    """Follow the items whose hash is below a share, which shrinks whenever they grow too many."""
    tracker = _tracker_at(state.tracker)
    counters, hashed = tracker.count, uniform(state.count.added)
    while hashed < counters.share and counters.watched == len(tracker.slots):
        counters.share *= 0.75
        for cell in range(counters.watched - 1, -1, -1):
            if uniform(int(state.serials[tracker.slots[cell]])) >= counters.share:
                _drop(state, tracker, cell)
    if hashed < counters.share:
        record, life = state.records[slot], tracker.lives[counters.watched]
        record.tag |= TRACKED
        life.id = id_in(record.tag, slot, state.slot_bits)
        life.born, life.first_replay = state.count.steps, -1
        tracker.slots[counters.watched], tracker.expected[counters.watched] = slot, 0.0
        counters.watched += 1


@hook
def track_departure(state: State, slot: int) -> None:
    tracker = _tracker_at(state.tracker)
    cell = _cell_of(tracker, slot)
    life = tracker.departed[tracker.count.departed % len(tracker.departed)]
    _copy_life(life, tracker.lives[cell])
    life.lifetime = state.count.steps - life.born
    life.observed = state.records[slot].replays
    if len(state.links):
        life.observed -= state.links[slot].in_windows
    life.expected = tracker.expected[cell]
    tracker.count.departed += 1
    _drop(state, tracker, cell)


@kernel
def _add_expected_draws(state: State, tracker: Tracker, n: int) -> None:
    """Add this batch's n · P to each followed item."""
    watched, slots, expected = tracker.count.watched, tracker.slots, tracker.expected
    probabilities = scratch_floats()
    for first in range(0, watched, CHUNK):
        count = min(watched - first, CHUNK)
        state.hooks.probabilities_of(state, part(slots, first, count), probabilities, n)
        for i in range(count):
            if state.hooks.reweight:  # The draws are uniform.
                is_drawable = state.records[slots[first + i]].tag & DRAWABLE != 0
                probabilities[i] = is_drawable / state.drawable
            expected[first + i] += n * probabilities[i]


@kernel
def _summarise_weights(tracker: Tracker, weights: Float32s, row: BatchRow) -> None:
    n, bits = len(weights), int32s_at(address_of(weights), len(weights))
    least = most = centre = weights[0] * 1.0
    total = squares = 0.0
    for i in range(n):
        tracker.weight_counts[bits[i] >> WEIGHT_SHIFT] += 1
        least = weights[i] if weights[i] < least else least
        most = weights[i] if weights[i] > most else most
        # Differences from one of the weights, so that a tiny spread is not lost.
        total += weights[i] - centre
        squares += (weights[i] - centre) * (weights[i] - centre)
    mean, variance = centre + total / n, max(squares / n - (total / n) ** 2, 0.0)
    row.weight_min, row.weight_mean, row.weight_max = least, mean, most
    row.weight_std = math.sqrt(variance)
    row.weight_ess = n * mean**2 / max(mean**2 + variance, TINY)


@kernel
def _summarise_items(state: State, tracker: Tracker, ids: Ints, row: BatchRow) -> None:
    records, mask = state.records, (1 << state.slot_bits) - 1
    counts, unique, ages = tracker.age_counts, 0, 0
    for i in range(len(ids)):
        slot = ids[i] & mask
        record = records[slot]
        unique += record.tag & SEEN == 0
        record.tag |= SEEN
        age = age_of(state, slot)
        ages += age
        counts[highest_bit(age) + 1] += 1
    for i in range(len(ids)):
        records[ids[i] & mask].tag &= ~SEEN
    row.unique, row.age_mean = unique, ages / len(ids)


@hook
def track_batch(state: State, ids: Ints, weights: Float32s, beta: float) -> None:
    tracker, steps = _tracker_at(state.tracker), state.count.steps
    records, mask = state.records, (1 << state.slot_bits) - 1
    _add_expected_draws(state, tracker, len(ids))
    for i in range(len(ids)):
        record = records[ids[i] & mask]
        if record.tag & (TRACKED | REPLAYED) == TRACKED:
            record.tag |= REPLAYED
            life = tracker.lives[_cell_of(tracker, ids[i] & mask)]
            life.first_replay = steps - life.born
    if steps % tracker.count.every == 0:
        row = tracker.rows[tracker.count.written % len(tracker.rows)]
        tracker.count.written += 1
        row.step, row.size, row.batch_size, row.beta = steps, state.size, len(ids), beta
        _summarise_weights(tracker, weights, row)
        _summarise_items(state, tracker, ids, row)
