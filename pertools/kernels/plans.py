"""Batches that are more than independent draws by mass, and any item's exact probability."""

import math

from pertools.kernels.draws import draw_by_mass, draw_quantiles
from pertools.kernels.state import (
    BY_BUFFER,
    DRAWABLE,
    NO_MEMORY,
    RANK_POWER,
    SEEN,
    TOO_FEW,
    WITHOUT_REPLACEMENT,
    State,
)
from pertools.kernels.trees import find, set_leaf
from pertools.native.compile import entry, hook, kernel
from pertools.native.memory import CHUNK, allocate, free, scratch_floats, scratch_ints
from pertools.native.structs import Floats, Ints, floats_at, ints_at, part
from pertools.native.vectors import uniform

_ENDLESS = 2**62  # a batch size at which the row of the newest item weighs nothing
_ALIKE = 1 - 1e-12  # Equal masses add up to their number times one of them, but for rounding.


@hook
def draw_planned(state: State, slots: Ints, probabilities: Floats) -> int:
    """Fill both spans, of any length. Returns 0, TOO_FEW or NO_MEMORY."""
    if state.hooks.reweight:
        _draw_to_reweight(state, slots, probabilities)
        return 0
    n, wanted = len(slots), len(slots) - state.plan.with_newest
    if wanted < n:
        slots[wanted] = _nth_newest(state, 0)
    if state.settings.draw != WITHOUT_REPLACEMENT:
        _with_replacement(state, part(slots, 0, wanted))
        state.hooks.probabilities_of(state, slots, probabilities, n)
        if state.settings.normalize == BY_BUFFER:
            state.draw.reference = _least_probability(state, n)
        return 0
    if n > state.drawable:
        return TOO_FEW
    room = n + 1  # The draw after the last gives the time.
    memory = allocate(48 * room)
    if memory == 0:
        return NO_MEMORY
    table, leaves = ints_at(memory, 4 * room), ints_at(memory + 32 * room, room)
    masses = floats_at(memory + 40 * room, room)
    time = _without_replacement(state, slots, wanted, table, leaves, masses)
    free(memory)
    if time < 0:
        return TOO_FEW
    _write_inclusion_probabilities(state, slots, probabilities, time)
    return 0


@kernel
def _draw_to_reweight(state: State, slots: Ints, probabilities: Floats) -> None:
    """Uniform draws, with the probabilities that the scheme would have drawn them with."""
    draw_quantiles(state, probabilities, 0, len(slots))
    for first in range(0, len(slots), CHUNK):
        count = min(len(slots) - first, CHUNK)
        quantiles = part(probabilities, first, count)
        state.hooks.draw_uniformly(state, quantiles, part(slots, first, count))
    state.hooks.probabilities_of(state, slots, probabilities, len(slots))
    state.draw.random += len(slots)


@kernel
def _write_inclusion_probabilities(state: State, slots: Ints, out: Floats, time: float) -> None:
    """Each item's chance q of being in the batch, over n. The weights follow from that.

    Give each item an exponential clock whose rate is its P. The batch is those that ring first, so
    given the other clocks, q = 1 - exp(-P · time), where `time` is that of the next ring.
    """
    n, newest = len(slots), state.plan.with_newest
    share, candidates = _uniform_share(state), _window(state)
    state.hooks.probabilities_of(state, slots, out, _ENDLESS)
    are_alike, fixed = share == 1, newest
    if share < 1 and (share == 0 or state.positive == state.drawable):
        are_alike = state.least_mass.top * state.positive >= state.mass.top * _ALIKE
        candidates = state.positive
        fixed = newest * (out[n - 1] > 2 / _ENDLESS)
    even = (n - newest) / max(candidates - fixed, 1)
    for i in range(n - newest):
        out[i] = (even if are_alike else -math.expm1(-out[i] * time)) / n
    if newest:
        out[n - 1] = 1 / n
    if state.settings.normalize == BY_BUFFER:
        least = even if are_alike else -math.expm1(-_least_probability(state, _ENDLESS) * time)
        state.draw.reference = (least if n > newest else 1.0) / n


@kernel
def _nth_newest(state: State, nth: int) -> int:
    rank = part(scratch_ints(), 0, 1)
    rank[0] = nth
    state.hooks.slots_at_ranks(state.recency, rank)
    return rank[0]


@kernel
def _window(state: State) -> int:
    """How many items a uniform draw chooses from."""
    return state.plan.window if 0 < state.plan.window < state.drawable else state.drawable


@kernel
def _uniform_share(state: State) -> float:
    return 1.0 if state.plan.window or state.mass.top == 0 else state.plan.uniform_share


@kernel
def _to_leaves(state: State, slots: Ints) -> None:
    if state.settings.mass_source == RANK_POWER:
        state.hooks.ranks_of_slots(state.ranks, slots)


@hook
def probabilities_of(state: State, slots: Ints, out: Floats, n: int) -> None:
    """For any number of slots, the chance that a random row of a batch of n holds each."""
    share, window = _uniform_share(state), _window(state)
    masses, total, leaves = state.mass.levels[0], state.mass.top, scratch_ints()
    for i in range(len(slots)):
        out[i] = share / window
    for first in range(0, len(slots) if share < 1 else 0, CHUNK):
        count = min(len(slots) - first, CHUNK)
        for i in range(count):
            leaves[i] = slots[first + i]
        _to_leaves(state, part(leaves, 0, count))
        for i in range(count):
            out[first + i] += (1 - share) * masses[leaves[i]] / total
    if window < state.drawable:
        oldest_serial = state.serials[_nth_newest(state, window - 1)]
        for i in range(len(slots)):
            out[i] *= state.serials[slots[i]] >= oldest_serial
    if state.plan.with_newest:
        newest = _nth_newest(state, 0)
        for i in range(len(slots)):
            out[i] = ((n - 1) * out[i] + (slots[i] == newest)) / n
    if state.drawable < state.size:
        for i in range(len(slots)):
            out[i] *= state.records[slots[i]].tag & DRAWABLE != 0
    if len(state.revisit.last):
        state.hooks.mix_in_staleness(state, slots, out)


@entry
def read_probabilities(state: State, slots: Ints, out: Floats) -> None:
    state.hooks.probabilities_of(state, slots, out, state.count.batch_size)


@kernel
def _least_probability(state: State, n: int) -> float:
    """The smallest probability above 0 of any item, in a batch of n."""
    share = _uniform_share(state)
    least, zeros = state.least_mass.top, state.drawable - state.positive
    of_newest, leaf = scratch_floats(), part(scratch_ints(), 0, 1)
    of_newest[0] = 1.0
    if state.plan.with_newest:
        leaf[0] = _nth_newest(state, 0)
        state.hooks.probabilities_of(state, leaf, of_newest, n)
        if n == 1 or _window(state) == 1:
            return of_newest[0]
        if share < 1:  # Look at the others with the newest item out of the way.
            _to_leaves(state, leaf)
            mass = state.mass.levels[0][leaf[0]]
            set_leaf(state.least_mass, leaf[0], 0.0)
            least, zeros = state.least_mass.top, zeros - (mass == 0)
            set_leaf(state.least_mass, leaf[0], mass)
    probability = share / _window(state)
    if share < 1 and (share == 0 or zeros == 0):
        probability += (1 - share) * least / state.mass.top
    probability *= (n - state.plan.with_newest) / n
    is_least = probability < of_newest[0] or n == _ENDLESS
    return probability if probability > 0 and is_least else of_newest[0]


@kernel
def _draw_in_window(state: State, quantiles: Floats, slots: Ints) -> None:
    """Uniform draws, from the window if there is one."""
    window = _window(state)
    if window == state.drawable:
        state.hooks.draw_uniformly(state, quantiles, slots)
        return
    for i in range(len(slots)):
        slots[i] = min(int(quantiles[i] * window), window - 1)
    state.hooks.slots_at_ranks(state.recency, slots)


@kernel
def _with_replacement(state: State, batch: Ints) -> None:
    """The quantiles below the uniform share draw uniformly, and the others by mass."""
    share, quantiles, rescaled = _uniform_share(state), scratch_floats(), scratch_floats()
    for first in range(0, len(batch), CHUNK):
        slots = part(batch, first, min(len(batch) - first, CHUNK))
        draw_quantiles(state, part(quantiles, 0, len(slots)), first, len(batch))
        if share == 1:
            _draw_in_window(state, quantiles, slots)
            continue
        for i in range(len(slots)):
            rescaled[i] = max(quantiles[i] - share, 0.0) / (1 - share)
        draw_by_mass(state, rescaled, slots, scratch_floats())
        for i in range(len(slots)):
            if quantiles[i] < share:
                rescaled[0] = quantiles[i] / share
                _draw_in_window(state, rescaled, part(slots, i, 1))
    state.draw.random += len(batch)


@kernel
def _shuffle_cell(table: Ints, position: int) -> int:
    """Sparse Fisher–Yates: the cell of a hash table for the value now at `position`."""
    cells = len(table) >> 1
    cell = int(uniform(position) * cells)
    while table[2 * cell] != 0 and table[2 * cell] != position + 1:
        cell = cell + 1 if cell + 1 < cells else 0
    if table[2 * cell] == 0:
        table[2 * cell + 1] = position
    return 2 * cell


@kernel
def _without_replacement(
    state: State, slots: Ints, wanted: int, table: Ints, removed: Ints, removed_masses: Floats
) -> float:
    """Draw `wanted` distinct slots. The last three spans are scratch.

    Returns the time at which one more would have come: infinity if none is left, and -1 if there
    were too few. A draw is taken out of the distribution that it came from, uniform or by mass.
    One that the other already gave is passed over, so there are at most two turns for each item.
    """
    records, mass, n = state.records, state.mass, len(slots)
    for cell in range(len(table)):
        table[cell] = 0
    share, window, total = _uniform_share(state), _window(state), mass.top
    slot, target = part(scratch_ints(), 0, 1), scratch_floats()
    left = window
    drawn = removals = 0
    time = 0.0
    if wanted < n:
        records[slots[wanted]].tag |= SEEN
    while True:
        uniform_rate = share * left / window
        mass_rate = (1 - share) * mass.top / total if share < 1 else 0.0
        rate, random = uniform_rate + mass_rate, state.draw.random
        if uniform_rate == 0 and (share == 1 or mass.top == 0):
            time = math.inf if drawn == wanted else -1.0
            break
        time -= math.log1p(-uniform(random)) / rate
        quantile = uniform(random + 1)
        state.draw.random += 3
        if uniform(random + 2) * rate < uniform_rate:
            position = min(int(quantile * left), left - 1)
            left -= 1
            last = table[_shuffle_cell(table, left) + 1]
            cell = _shuffle_cell(table, position)
            target[0] = (table[cell + 1] + 0.5) / window
            table[cell], table[cell + 1] = position + 1, last
            _draw_in_window(state, target, slot)
        else:
            target[0] = quantile * mass.top
            find(mass, target, slot)
            removed[removals], removed_masses[removals] = slot[0], mass.levels[0][slot[0]]
            removals += 1
            set_leaf(mass, slot[0], 0.0)
            if state.settings.mass_source == RANK_POWER:
                state.hooks.slots_at_ranks(state.ranks, slot)
        if not records[slot[0]].tag & SEEN:
            if drawn == wanted:
                break
            records[slot[0]].tag |= SEEN
            slots[drawn] = slot[0]
            drawn += 1
    for i in range(removals):
        set_leaf(mass, removed[i], removed_masses[i])
    for i in range(n):
        if i < drawn or i >= wanted:
            records[slots[i]].tag &= ~SEEN
    return time
