"""Drawing a batch with replacement, and its importance-sampling weights."""

from typing import Any

from numba import types

from pertools.kernels.compile import Hook, kernel
from pertools.kernels.gather import gather
from pertools.kernels.memory import (
    AHEAD,
    F64,
    I64,
    Emitter,
    Span,
    address_of,
    call_hook,
    floats_at,
    instruction,
    ints_at,
    part,
    prefetch,
)
from pertools.kernels.power import TINY, raise_to
from pertools.kernels.simd import nth_bit
from pertools.kernels.state import (
    BY_BATCH,
    BY_BUFFER,
    CHUNK,
    FLAG_BITS,
    MAX_REPLAYS,
    RANK_POWER,
    SAMPLED,
    STRATIFIED,
    TOO_FEW,
    State,
    rows_at,
    state_at,
)
from pertools.kernels.trees import find

_FLOAT32_MAX = 3.4028234663852886e38


@instruction(types.float64)
def uniform(emit: Emitter, position: Any) -> Any:
    """The number in [0, 1) at this position of the SplitMix64 stream (Steele et al. 2014)."""
    builder = emit.builder
    bits = builder.mul(position, I64(0x9E3779B97F4A7C15))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, I64(shift))), I64(factor))
    return builder.fmul(builder.sitofp(builder.lshr(bits, I64(11)), F64), F64(2.0**-53))


@kernel
def quantiles(state: State, first: int, count: int, total: int) -> None:
    """Where in [0, 1] the draws from `first` on fall, of `total`. They go to `state.values`."""
    values, position = state.values, state.count.random
    state.count.random += count
    stratified = state.draw == STRATIFIED
    width = 1 / total if stratified else 1.0
    for i in range(count):
        values[i] = (uniform(position + i) + (first + i if stratified else 0)) * width


@kernel
def slots_at_quantiles(state: State, slots: Span, count: int) -> None:
    """The drawable slots at `state.values`, when all are equally likely."""
    values, size = state.values, state.drawable
    for i in range(count):
        nth = int(values[i] * size)
        slots[i] = nth if nth < size else size - 1
    if size < state.count.used:  # Some slots have to be stepped over.
        for i in range(count):
            values[i] = slots[i]
        find(state.drawable_count, values, slots, count, state.work)
        for i in range(count):
            slots[i] = slots[i] * 64 + nth_bit(state.drawable_bits[slots[i]], int(values[i]))


@kernel
def slots_by_mass(state: State, slots: Span, probabilities: Span, count: int) -> None:
    """The slots at the quantiles in `state.values`. Where no item has mass, all are alike."""
    values, total = state.values, state.mass.top
    if total == 0:
        slots_at_quantiles(state, slots, count)
        for i in range(count):
            probabilities[i] = 1 / state.drawable
        return
    for i in range(count):
        values[i] *= total
    find(state.mass, values, slots, count, state.work)
    masses = state.mass.levels[0]
    for i in range(count):
        probabilities[i] = masses[slots[i]] / total
    if state.law == RANK_POWER:
        call_hook(state.hooks.select, address_of(state.ranks), address_of(slots), count)


@kernel
def write_weights(state: State) -> None:
    """w = (reference / P) ** β, where the reference is the probability that gets weight 1."""
    probabilities, weights, values = state.probabilities, state.weights, state.values
    n, reference = len(weights), 1 / state.drawable
    if state.beta == 0:
        for i in range(n):
            weights[i] = 1.0
        return
    if state.normalize == BY_BUFFER:
        reference = state.least_probability
    elif state.normalize == BY_BATCH:
        # Positive floats sort like their bits, and a minimum of integers vectorises.
        bits = ints_at(address_of(probabilities), n)
        least = bits[0]
        for i in range(n):
            least = bits[i] if bits[i] < least else least
        state.work[0] = least
        reference = floats_at(address_of(state.work), 1)[0]
    reference = reference if reference > TINY else TINY
    for first in range(0, n, CHUNK):
        count = n - first if n - first < CHUNK else CHUNK
        for i in range(count):
            probability = probabilities[first + i]
            values[i] = reference / (probability if probability > TINY else TINY)
        raise_to(values, count, state.beta)
        for i in range(count):
            weights[first + i] = values[i] if values[i] < _FLOAT32_MAX else _FLOAT32_MAX


@kernel
def _count_replays(state: State) -> None:
    """It also turns the slots in `state.ids` into ids."""
    ids, records, shift = state.ids, state.records, state.slot_bits
    for ahead in range(len(ids) + AHEAD):
        if ahead < len(ids):
            prefetch(address_of(records) + ids[ahead] * 32)
        if ahead >= AHEAD:
            i = ahead - AHEAD
            record = records[ids[i]]
            record.replays += record.replays < MAX_REPLAYS
            ids[i] |= ((record.tag >> FLAG_BITS) - 1) << shift


@Hook
def draw_batch(state_address: int, rows_address: int, _: int) -> int:
    """Fill the arrays that the state and the rows point at."""
    state, rows = state_at(state_address), rows_at(rows_address)
    ids, n, planned = state.ids, len(state.ids), state.hooks.draw_planned
    if planned:
        if call_hook(planned, address_of(state), 0, 0) == TOO_FEW:
            return TOO_FEW
    elif state.mass.top > 0:
        state.least_probability = state.least_mass.top / state.mass.top
    else:
        state.least_probability = 1 / state.drawable
    first = n if planned else 0
    while first < n:
        count = n - first if n - first < CHUNK else CHUNK
        quantiles(state, first, count, n)
        chances = part(state.probabilities, first, count)
        slots_by_mass(state, part(ids, first, count), chances, count)
        first += count
    write_weights(state)
    if rows.stride:
        gather(rows, ids)
    _count_replays(state)
    if state.tap:
        call_hook(state.hooks.tap, address_of(state), SAMPLED, 0)
    state.count.steps += 1
    return 0
