"""Drawing a batch with replacement, and its importance-sampling weights."""

from pertools.kernels.state import (
    BAD_VALUE,
    BY_BATCH,
    BY_BUFFER,
    MAX_REPLAYS,
    NEEDS_UNIFORM,
    RANK_POWER,
    STRATIFIED,
    TOO_FEW,
    Ramp,
    State,
    id_in,
)
from pertools.kernels.trees import MAX_MASS, find, select_members
from pertools.native.compile import entry, hook, kernel
from pertools.native.memory import AHEAD, CHUNK, prefetch, scratch_floats, scratch_ints
from pertools.native.power import TINY, raise_to
from pertools.native.structs import (
    Float32s,
    Floats,
    Ints,
    address_of,
    floats_at,
    ints_at,
    part,
    truncate,
)
from pertools.native.vectors import uniform

FLOAT32_MAX = 3.4028234663852886e38


@hook
def choose_slots(state: State, slots: Ints, probabilities: Floats) -> int:
    """The first half of a draw of any size. Returns 0 or a failure. Only the stream moves on."""
    n, hooks = len(slots), state.hooks
    if state.drawable < state.min_size:
        return TOO_FEW
    if len(state.fade.records):
        hooks.faded_total(state)
    if state.mass.top == 0 and not hooks.draw_uniformly:
        return NEEDS_UNIFORM
    if hooks.draw_planned:
        status = hooks.draw_planned(state, slots, probabilities)
        if status:
            return status
    else:
        for first in range(0, n, CHUNK):
            draw_chunk(state, slots, probabilities, first)
        state.count.random += n
    for i in range(n if n < AHEAD else AHEAD):
        prefetch(address_of(state.records[slots[i]]))
    return 0


@kernel
def draw_chunk(state: State, slots: Ints, probabilities: Floats, first: int) -> int:
    """Fill one chunk of a batch, and return its length. It writes nothing else."""
    quantiles, count = scratch_floats(), len(slots) - first if len(slots) - first < CHUNK else CHUNK
    draw_quantiles(state, part(quantiles, 0, count), first, len(slots))
    draw_by_mass(state, quantiles, part(slots, first, count), part(probabilities, first, count))
    return count


@hook
def finish_draw(
    state: State, slots: Ints, weights: Float32s, probabilities: Floats, beta: float
) -> None:
    """The second half: fill `weights`, count the replays, and turn the slots into ids.

    A `beta` of NaN is the scheme's own.
    """
    if beta != beta:
        beta = _value_at(state.settings.beta, state.count.steps)
    reference, hooks = _reference_probability(state, probabilities), state.hooks
    if state.settings.mass_reads_replays:
        hooks.mark_dirty(state, slots)
    write_weights(weights, probabilities, reference, beta)
    count_replays(state, slots)
    if state.tracker:
        hooks.track_batch(state, slots, weights, beta)
    state.count.steps += 1
    state.drawn += len(slots)


@kernel
def _value_at(ramp: Ramp, steps: int) -> float:
    step = steps - ramp.origin
    if step >= ramp.steps:
        return ramp.end
    share = step * ramp.jumps // ramp.steps / ramp.jumps if ramp.jumps else step / ramp.steps
    return ramp.start + (ramp.end - ramp.start) * share


@kernel
def draw_quantiles(state: State, quantiles: Floats, first: int, total: int) -> None:
    """Where in [0, 1] the draws from `first` on fall, of a batch of `total`.

    The stream stays at the batch's start; the caller moves it on afterwards.
    """
    position, stratified = state.count.random + first, state.settings.draw == STRATIFIED
    width = 1 / total if stratified else 1.0
    for i in range(len(quantiles)):
        quantiles[i] = (uniform(position + i) + (first + i if stratified else 0)) * width


@hook
def draw_uniformly(state: State, quantiles: Floats, slots: Ints) -> None:
    """The drawable slots at these quantiles, when all are equally likely."""
    size = state.drawable
    for i in range(len(slots)):
        nth = truncate(quantiles[i] * size)
        slots[i] = nth if nth < size else size - 1
    if size < state.count.used:  # Some slots have to be stepped over.
        select_members(state.drawable_slots, slots)


@kernel
def draw_by_mass(state: State, quantiles: Floats, slots: Ints, probabilities: Floats) -> None:
    """The slots at these quantiles, which are overwritten. Without any mass, all are alike."""
    total, masses = state.mass.top, state.mass.levels[0]
    if total == 0:
        state.hooks.draw_uniformly(state, quantiles, slots)
        for i in range(len(slots)):
            probabilities[i] = 1 / state.drawable
        return
    for i in range(len(slots)):
        quantiles[i] *= total
    find(state.mass, quantiles, slots)
    for i in range(len(slots)):
        quantiles[i] = masses[slots[i]]
    for i in range(len(slots)):  # Apart from the loads, the divisions vectorise.
        probabilities[i] = quantiles[i] / total
    if state.settings.law == RANK_POWER:
        state.hooks.slots_at_ranks(state.ranks, slots)


@kernel
def _reference_probability(state: State, probabilities: Floats) -> float:
    """The probability that gets weight 1."""
    if state.settings.normalize == BY_BATCH:
        # Positive floats sort like their bits, and a minimum of integers vectorises.
        bits, least = ints_at(address_of(probabilities), len(probabilities)), scratch_ints()
        lowest = bits[0]
        for i in range(len(bits)):
            lowest = bits[i] if bits[i] < lowest else lowest
        least[0] = lowest
        return floats_at(address_of(least), 1)[0]
    if state.settings.normalize == BY_BUFFER:
        if state.hooks.draw_planned:
            return state.hooks.least_probability(state)
        if state.mass.top > 0:
            return state.least_mass.top / state.mass.top
    return 1 / state.drawable


@kernel
def write_weights(weights: Float32s, probabilities: Floats, reference: float, beta: float) -> None:
    """w = (reference / P) ** β"""
    n, ratios = len(weights), scratch_floats()
    if beta == 0:
        for i in range(n):
            weights[i] = 1.0
        return
    reference = reference if reference > TINY else TINY
    for first in range(0, n, CHUNK):
        count = n - first if n - first < CHUNK else CHUNK
        for i in range(count):
            probability = probabilities[first + i]
            ratios[i] = reference / (probability if probability > TINY else TINY)
        raise_to(ratios, count, beta)
        for i in range(count):
            weights[first + i] = ratios[i] if ratios[i] < FLOAT32_MAX else FLOAT32_MAX


@kernel
def count_replays(state: State, slots: Ints) -> None:
    """Also turns the slots into ids. The first records are on their way already."""
    records, shift = state.records, state.slot_bits
    for i in range(len(slots)):
        if i + AHEAD < len(slots):
            prefetch(address_of(records[slots[i + AHEAD]]))
        record = records[slots[i]]
        record.replays += record.replays < MAX_REPLAYS
        slots[i] = id_in(record.tag, slots[i], shift)


@entry
def resample(
    values: Floats,
    position: int,
    running: Floats,
    places: Ints,
    weights: Float32s,
    probabilities: Floats,
) -> int:
    """Independent draws by the sizes of values that are used once, so that no tree pays.

    All 0 means all alike. `running` is scratch of the values' length, and the draws start at
    this `position` of the random stream. Returns 0 or BAD_VALUE.
    """
    largest, total = 0.0, 0.0
    for i in range(len(values)):
        if not abs(values[i]) <= MAX_MASS:
            return BAD_VALUE
        largest = abs(values[i]) if abs(values[i]) > largest else largest
    for i in range(len(values)):  # Scaled, so that a uniform below 1 gives a target below total.
        total += abs(values[i]) / largest if largest else 1.0
        running[i] = total
    targets, width = probabilities, len(values)
    for i in range(len(places)):
        targets[i], places[i] = uniform(position + i) * total, 0
    while width > 1:  # A step of every search at a time, so that none waits for its own loads.
        half = width >> 1
        for i in range(len(places)):
            places[i] += half * (running[places[i] + half - 1] <= targets[i])
        width -= half
    for i in range(len(places)):
        probabilities[i] = (abs(values[places[i]]) / largest if largest else 1.0) / total
        weights[i] = 1 / len(values) / probabilities[i]
    return 0
