"""Drawing a batch with replacement, and the importance weights of any batch."""

import math

from pertools.kernels.state import (
    BY_BATCH,
    BY_BUFFER,
    IID,
    MAX_REPLAYS,
    RANK_POWER,
    STRATIFIED,
    TOO_FEW,
    UNDERFLOW,
    Ramp,
    State,
    id_in,
)
from pertools.kernels.trees import find, select_members
from pertools.native.compile import hook, kernel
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

FLOAT32_MAX, FLOAT32_TINY = 3.4028234663852886e38, 2.0**-126


@hook
def choose_slots(state: State, slots: Ints, probabilities: Floats, beta: float) -> int:
    """The first half of a draw of any size, which changes nothing. Returns 0 or a failure.

    A `beta` of NaN is the scheme's own.
    """
    hooks = state.hooks
    if not begin_draw(state, beta):
        return TOO_FEW
    if hooks.draw_revisiting:
        hooks.draw_revisiting(state, slots, probabilities)
    elif hooks.draw_planned:
        status = hooks.draw_planned(state, slots, probabilities)
        if status:
            return status
    else:
        _draw_by_chunks(state, slots, probabilities)
        end_plain_draw(state, len(slots))
    return settle_draw(state, slots, probabilities)


@kernel
def begin_draw(state: State, beta: float) -> bool:
    """Start the pending draw, unless there are too few items."""
    draw = state.draw
    if state.drawable < state.min_size:
        return False
    if len(state.fade.records):
        state.hooks.faded_total(state)
    draw.random = state.count.random
    draw.beta = _value_at(state.settings.beta, state.count.steps) if beta != beta else beta
    draw.reference = 1 / state.drawable
    return True


@kernel
def end_plain_draw(state: State, n: int) -> None:
    """Note that n slots were drawn by mass alone."""
    state.draw.random += n
    if state.settings.normalize == BY_BUFFER and state.mass.top > 0:
        state.draw.reference = state.least_mass.top / state.mass.top


@kernel
def settle_draw(state: State, slots: Ints, probabilities: Floats) -> int:
    """Shuffle the chosen slots, and find the probability of weight 1. Returns 0 or UNDERFLOW."""
    n, hooks, draw = len(slots), state.hooks, state.draw
    if state.settings.draw != IID or state.plan.with_newest:
        _shuffle(slots, probabilities, draw.random)
        draw.random += n
    for i in range(n if n < AHEAD else AHEAD):
        prefetch(address_of(state.records[slots[i]]))
    if state.settings.normalize == BY_BATCH:
        draw.reference = least_probability(probabilities)
    elif hooks.mean_reference:
        draw.reference = hooks.mean_reference(probabilities, draw.beta)
    elif (
        state.settings.normalize == BY_BUFFER and least_weight(state, probabilities) < FLOAT32_TINY
    ):
        return UNDERFLOW
    return 0


@hook
def finish_draw(
    state: State, slots: Ints, weights: Float32s, probabilities: Floats, scale: float
) -> None:
    """The second half: fill `weights`, count the replays, and turn the slots into ids."""
    if state.settings.mass_reads_replays:
        state.hooks.mark_dirty(state, slots)
    if state.hooks.reweight:
        state.hooks.reweight(state, weights, probabilities)
    else:
        _write_weights(weights, probabilities, state.draw.reference, state.draw.beta, scale)
    _count_replays(state, slots)
    state.count.batch_size = len(slots)
    if state.tracker:
        state.hooks.track_batch(state, slots, weights, state.draw.beta)
    if len(state.revisit.last):
        state.hooks.note_visits(state, slots)
    if state.spent.max_replays:
        state.hooks.drop_spent(state)
        state.hooks.spend(state, slots)
    state.count.random = state.draw.random
    state.count.steps += 1
    state.drawn += len(slots)


@kernel
def _draw_by_chunks(state: State, slots: Ints, probabilities: Floats) -> None:
    n, quantiles = len(slots), scratch_floats()
    for first in range(0, n, CHUNK):
        count = n - first if n - first < CHUNK else CHUNK
        draw_quantiles(state, part(quantiles, 0, count), first, n)
        draw_by_mass(state, quantiles, part(slots, first, count), part(probabilities, first, count))


@kernel
def random_index(random: int, count: int) -> int:
    """A uniform integer below `count`, from this position of the random stream."""
    return truncate(uniform(random) * count)


@kernel
def _shuffle(slots: Ints, probabilities: Floats, random: int) -> None:
    """Fisher–Yates, so that any slice of a batch is a fair batch."""
    n, others = len(slots), scratch_ints()
    for first in range(0, n, CHUNK):
        count = n - first if n - first < CHUNK else CHUNK
        for i in range(count):  # Apart from the swaps, this vectorises.
            others[i] = random_index(random + first + i, first + i + 1)
        for i in range(count):
            one, other = first + i, others[i]
            slots[one], slots[other] = slots[other], slots[one]
            probabilities[one], probabilities[other] = probabilities[other], probabilities[one]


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
    position = state.draw.random + first
    stratified = state.settings.draw == STRATIFIED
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
    if state.settings.mass_source == RANK_POWER:
        state.hooks.slots_at_ranks(state.ranks, slots)


@kernel
def least_probability(probabilities: Floats) -> float:
    # Positive floats sort like their bits, and a minimum of integers vectorises.
    bits = ints_at(address_of(probabilities), len(probabilities))
    lowest = bits[0]
    for i in range(len(bits)):
        lowest = bits[i] if bits[i] < lowest else lowest
    cell = scratch_ints()
    cell[0] = lowest
    return floats_at(address_of(cell), 1)[0]


@hook
def mean_reference(probabilities: Floats, beta: float) -> float:
    """The probability that has the weight 1, if the batch's weights have a mean of 1."""
    n, ratios, total = len(probabilities), scratch_floats(), 0.0
    least = max(least_probability(probabilities), TINY)
    if beta == 0:
        return least
    for first in range(0, n, CHUNK):
        count = min(n - first, CHUNK)
        for i in range(count):
            ratios[i] = least / max(probabilities[first + i], TINY)
        raise_to(ratios, count, beta)
        for i in range(count):
            total += ratios[i]
    return min(math.exp(math.log(least) - math.log(total / n) / beta), 1.0)


@hook
def reweight(state: State, weights: Float32s, probabilities: Floats) -> None:
    """Move the scheme's probabilities into the weights of a uniform draw: w = (N·P)^(1 - β)."""
    for i in range(len(weights)):
        ratio = state.drawable * probabilities[i]
        weights[i] = min(math.pow(ratio, 1 - state.draw.beta), FLOAT32_MAX) if ratio > 0 else 0.0
        probabilities[i] = 1 / state.drawable


@kernel
def least_weight(state: State, probabilities: Floats) -> float:
    """The smallest weight of the pending draw."""
    largest = TINY
    for i in range(len(probabilities)):
        largest = probabilities[i] if probabilities[i] > largest else largest
    return math.pow(state.draw.reference / largest, state.draw.beta)


@kernel
def _write_weights(
    weights: Float32s, probabilities: Floats, reference: float, beta: float, scale: float
) -> None:
    """w = scale · (reference / P) ** β"""
    n, ratios = len(weights), scratch_floats()
    if beta == 0:
        for i in range(n):
            weights[i] = scale
        return
    reference = reference if reference > TINY else TINY
    for first in range(0, n, CHUNK):
        count = n - first if n - first < CHUNK else CHUNK
        for i in range(count):
            probability = probabilities[first + i]
            ratios[i] = reference / (probability if probability > TINY else TINY)
        raise_to(ratios, count, beta)
        for i in range(count):
            weight = scale * ratios[i]
            weights[first + i] = weight if weight < FLOAT32_MAX else FLOAT32_MAX


@kernel
def _count_replays(state: State, slots: Ints) -> None:
    """Also turns the slots into ids. The first records are on their way already."""
    records, shift = state.records, state.slot_bits
    for i in range(len(slots)):
        if i + AHEAD < len(slots):
            prefetch(address_of(records[slots[i + AHEAD]]))
        record = records[slots[i]]
        record.replays += record.replays < MAX_REPLAYS
        slots[i] = id_in(record.tag, slots[i], shift)
