"""A batch from several samplers, and the ids that name a part's item."""

import math

from pertools.kernels.draws import (
    FLOAT32_TINY,
    begin_draw,
    draw_quantiles,
    end_plain_draw,
    least_probability,
    least_weight,
    random_index,
    settle_draw,
)
from pertools.kernels.state import (
    BAD_VALUE,
    BY_BUFFER,
    BY_MEAN,
    RANK_POWER,
    UNDERFLOW,
    UNSCALED,
    State,
    state_of,
)
from pertools.kernels.trees import descend
from pertools.kernels.updates import all_issued, are_valid, update_items
from pertools.native.compile import entry, kernel
from pertools.native.memory import CHUNK, prefetch, scratch_floats, scratch_ints
from pertools.native.power import TINY
from pertools.native.structs import (
    Float32s,
    Floats,
    Ints,
    address_of,
    float32s_at,
    floats_at,
    part,
)
from pertools.native.vectors import FAN, uniform

# A mix's id is the part's own, with 1 + the part's number in the bits above. No part ever issues
# such an id, so one that is passed to the wrong object is refused.
PART_SHIFT = 55
MAX_PARTS = CHUNK - 1


@entry
def draw_parts(
    handles: Ints,
    shares: Floats,
    betas: Floats,
    normalize: int,
    random: int,
    counts: Ints,
    scratch: Ints,
    ids: Ints,
    weights: Float32s,
    probabilities: Floats,
) -> int:
    """Draw a batch from the samplers with these handles: from all, or after a failure from none.

    `random` is the mix's seed, and its stream follows the parts'. `counts` gets each part's rows,
    and `scratch`, which has 6 values a row and 16 a part, first their indices in the batch, part by
    part. Returns 0, or a part's failure × CHUNK + its number.
    """
    n = len(ids)
    order, own_ids = part(scratch, 0, n), part(scratch, n, n)
    own_probabilities = floats_at(address_of(scratch) + 16 * n, n)
    own_weights = float32s_at(address_of(scratch) + 24 * n, n)
    for p in range(len(handles)):
        random = (random + state_of(handles[p]).count.random) * 0x5851F42D4C957F2D
    _deal_rows(shares, random, counts, order)
    room = n + FAN * len(handles)
    nodes, targets = (
        part(scratch, 4 * n, room),
        floats_at(address_of(scratch) + 8 * (4 * n + room), room),
    )
    starts = scratch_ints()
    _search_together(handles, betas, counts, starts, targets, nodes)
    first = 0
    for p in range(len(handles)):
        state, count, status = state_of(handles[p]), counts[p], 0
        slots, chances = part(own_ids, first, count), part(own_probabilities, first, count)
        if starts[p] < starts[p + 1]:
            for i in range(count):
                slots[i] = nodes[starts[p] + i] >> 3
                chances[i] = state.mass.levels[0][slots[i]] / state.mass.top
            end_plain_draw(state, count)
            status = settle_draw(state, slots, chances)
        elif count:
            status = state.hooks.choose_slots(state, slots, chances, betas[p])
        elif shares[p]:  # It is tried too, so that no refusal depends on the rounding.
            one_slot, one_chance = part(scratch_ints(), 0, 1), part(scratch_floats(), 0, 1)
            status = state.hooks.choose_slots(state, one_slot, one_chance, betas[p])
        if status:
            return status * CHUNK + p
        first += count
    scales = scratch_floats()
    status = _scale_weights(handles, shares, normalize, counts, own_probabilities, scales)
    if status:
        return status
    first = 0
    for p in range(len(handles)):
        state, count = state_of(handles[p]), counts[p]
        if count:
            slots, chances = part(own_ids, first, count), part(own_probabilities, first, count)
            state.hooks.finish_draw(
                state, slots, part(own_weights, first, count), chances, scales[p]
            )
        for i in range(first, first + count):
            ids[order[i]] = own_ids[i] | (p + 1) << PART_SHIFT
            weights[order[i]] = own_weights[i]
            probabilities[order[i]] = own_probabilities[i] * shares[p]
        first += count
    return 0


@kernel
def _search_together(
    handles: Ints, betas: Floats, counts: Ints, starts: Ints, targets: Floats, nodes: Ints
) -> None:
    """Search the trees of the parts that plainly draw by mass.

    A part has too few rows for its own cache misses to overlap, so all parts descend together, a
    level at a time. Part p's searches lie from `starts[p]` to `starts[p + 1]`; others have none.
    """
    starts[0] = depth = 0
    for p in range(len(handles)):
        state, start, lanes = state_of(handles[p]), starts[p], 0
        is_plain = (
            address_of(state.hooks.draw_planned) | address_of(state.hooks.draw_revisiting) == 0
        )
        is_plain = is_plain and counts[p] > 0 and state.settings.mass_source != RANK_POWER
        if is_plain and begin_draw(state, betas[p]) and state.mass.top > 0:
            lanes = (counts[p] + FAN - 1) & -FAN
            depth = max(depth, state.mass.depth)
            draw_quantiles(state, part(targets, start, counts[p]), 0, counts[p])
            for i in range(lanes):
                targets[start + i] = targets[start + i] * state.mass.top if i < counts[p] else 0.0
                nodes[start + i] = 0
        starts[p + 1] = start + lanes
    for height in range(depth - 1, -1, -1):
        for p in range(len(handles)):
            tree, lanes = state_of(handles[p]).mass, starts[p + 1] - starts[p]
            if lanes and height < tree.depth:
                own = part(nodes, starts[p], lanes)
                descend(tree.levels[height], part(targets, starts[p], lanes), own)
                for i in range(min(counts[p], FAN) if height else 0):
                    prefetch(address_of(tree.levels[height - 1]) + 8 * own[i])


@kernel
def _deal_rows(shares: Floats, random: int, counts: Ints, order: Ints) -> None:
    """Round each part's share of the batch down or up, and shuffle the batch's indices."""
    n, offset = len(order), uniform(random)
    edge, dealt, last = 0.0, 0, 0
    for p in range(len(counts)):
        edge += shares[p]
        counts[p] = min(int(edge * n + offset), n) - dealt
        dealt += counts[p]
        last = p if shares[p] else last
    counts[last] += n - dealt  # The shares' sum may be just below 1.
    for i in range(n):
        other = random_index(random + 1 + i, i + 1)
        order[i] = order[other]
        order[other] = i


@kernel
def _log_weight(state: State, probability: float) -> float:
    """The logarithm of (N·P)^-β."""
    return -state.draw.beta * math.log(state.drawable * max(probability, TINY))


@kernel
def _scale_weights(
    handles: Ints,
    shares: Floats,
    normalize: int,
    counts: Ints,
    probabilities: Floats,
    scales: Floats,
) -> int:
    """The factors that turn each part's own weights into weights that are normalised together."""
    largest, first = 0.0 if normalize == UNSCALED else -math.inf, 0
    for p in range(len(handles)):
        state = state_of(handles[p])
        if normalize == BY_BUFFER and shares[p]:
            largest = max(largest, _log_weight(state, state.draw.reference))
        elif normalize != BY_BUFFER and normalize != UNSCALED and counts[p]:
            least = least_probability(part(probabilities, first, counts[p]))
            largest = max(largest, _log_weight(state, least))
        first += counts[p]
    if normalize == BY_MEAN:
        first, total = 0, 0.0
        for p in range(len(handles)):
            for i in range(first, first + counts[p]):
                total += math.exp(_log_weight(state_of(handles[p]), probabilities[i]) - largest)
            first += counts[p]
        largest += math.log(total / first)
    first = 0
    for p in range(len(handles)):
        state, own = state_of(handles[p]), part(probabilities, first, counts[p])
        if counts[p]:
            scales[p] = math.exp(_log_weight(state, state.draw.reference) - largest)
            if normalize == BY_BUFFER and scales[p] * least_weight(state, own) < FLOAT32_TINY:
                return UNDERFLOW * CHUNK + p
        first += counts[p]
    return 0


@entry
def row_offsets(ids: Ints, starts: Ints, masks: Ints, stride: int, offsets: Ints) -> None:
    """Where each item's row lies, given where each part's rows start and its mask of a slot.

    An id of -1 stays -1.
    """
    for i in range(len(ids)):
        p = (ids[i] >> PART_SHIFT) - 1
        offsets[i] = starts[p] + (ids[i] & masks[p]) * stride if ids[i] >= 0 else -1


@entry
def update_parts(handles: Ints, ids: Ints, errors: Floats, scratch: Ints) -> int:
    """Update the samplers with these handles: all, or with BAD_VALUE none.

    `scratch` is three times as long as `ids`.
    """
    n, none = len(ids), floats_at(0, 0)
    counts = part(scratch_ints(), 0, len(handles))
    order, own_ids = part(scratch, 0, n), part(scratch, n, n)
    own_errors = floats_at(address_of(scratch) + 16 * n, n)
    if _split(ids, counts, order, own_ids):
        return BAD_VALUE
    for i in range(n):
        own_errors[i] = errors[order[i]]
    for writes in range(2):
        first = 0
        for p in range(len(handles)):
            state, some = state_of(handles[p]), part(own_ids, first, counts[p])
            values = part(own_errors, first, counts[p])
            if writes:
                update_items(state, some, values, none, none, none)
            elif not all_issued(state, some) & are_valid(state.settings, values, none, none, none):
                return BAD_VALUE
            first += counts[p]
    return 0


@entry
def split_ids(ids: Ints, counts: Ints, order: Ints, own_ids: Ints) -> int:
    """Group ids by part, keeping their order. Returns 0, or BAD_VALUE for an id of no part."""
    return _split(ids, counts, order, own_ids)


@kernel
def _split(ids: Ints, counts: Ints, order: Ints, own_ids: Ints) -> int:
    cursors, first = scratch_ints(), 0
    for p in range(len(counts)):
        counts[p] = 0
    for i in range(len(ids)):
        own_ids[i] = ids[i]  # Read once: another thread may change the caller's array.
        p = (own_ids[i] >> PART_SHIFT) - 1
        if not 0 <= p < len(counts):
            return BAD_VALUE
        counts[p] += 1
    for p in range(len(counts)):
        cursors[p] = first
        first += counts[p]
    for i in range(len(ids)):
        p = (own_ids[i] >> PART_SHIFT) - 1
        order[cursors[p]] = i
        cursors[p] += 1
    for i in range(len(ids)):
        own_ids[i] = ids[order[i]] & ((1 << PART_SHIFT) - 1)
    return 0
