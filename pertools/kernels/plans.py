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
from pertools.kernels.trees import repair, set_leaf
from pertools.native.compile import entry, hook, kernel
from pertools.native.memory import CHUNK, allocate, free, prefetch, scratch_floats, scratch_ints
from pertools.native.structs import Floats, Ints, address_of, floats_at, ints_at, part
from pertools.native.vectors import FAN, uniform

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
    memory = allocate(16 * n)
    if memory == 0:
        return NO_MEMORY
    time = _without_replacement(state, slots, ints_at(memory, n), floats_at(memory + 8 * n, n))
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
def _draw_mixed(state: State, quantiles: Floats, slots: Ints, share: float) -> None:
    """The quantiles below `share` draw uniformly, and the others by mass."""
    if share == 1:
        _draw_in_window(state, quantiles, slots)
        return
    rescaled = scratch_floats()
    for i in range(len(slots)):
        rescaled[i] = max(quantiles[i] - share, 0.0) / (1 - share)
    draw_by_mass(state, rescaled, slots, scratch_floats())
    for i in range(len(slots)):
        if quantiles[i] < share:
            rescaled[0] = quantiles[i] / share
            _draw_in_window(state, rescaled, part(slots, i, 1))


@kernel
def _with_replacement(state: State, batch: Ints) -> None:
    quantiles = scratch_floats()
    for first in range(0, len(batch), CHUNK):
        slots = part(batch, first, min(len(batch) - first, CHUNK))
        draw_quantiles(state, part(quantiles, 0, len(slots)), first, len(batch))
        _draw_mixed(state, quantiles, slots, _uniform_share(state))
    state.draw.random += len(batch)


@kernel
def _swap_masses(state: State, leaves: Ints, masses: Floats) -> None:
    """Exchange the masses of these distinct leaves for the given ones."""
    held = state.mass.levels[0]
    for i in range(len(leaves)):
        held[leaves[i]], masses[i] = masses[i], held[leaves[i]]
    for first in range(0, len(leaves), CHUNK):
        repair(state.mass, part(leaves, first, min(len(leaves) - first, CHUNK)))


@kernel
def _take_out(state: State, slots: Ints, leaves: Ints, masses: Floats) -> None:
    """Give these slots no mass, and note their `leaves` and `masses` for putting them back."""
    for i in range(len(slots)):
        leaves[i] = slots[i]
        masses[i] = 0.0
    for first in range(0, len(slots), CHUNK):
        _to_leaves(state, part(leaves, first, min(len(slots) - first, CHUNK)))
    _swap_masses(state, leaves, masses)


@kernel
def _without_replacement(state: State, slots: Ints, leaves: Ints, masses: Floats) -> float:
    """Draw distinct slots. Under `with_newest` the last is given. The other spans are scratch.

    Draws with replacement arrive at exponential intervals, and the first of each item counts. They
    are made in rounds, so that their cache misses overlap. Only after a round with repeats do the
    drawn items leave the tree. Returns the time at which one more item would have come: infinity
    if none is left, and -1 if there were too few.
    """
    records, n = state.records, len(slots)
    share, window, total = _uniform_share(state), _window(state), state.mass.top
    quantiles, candidates = scratch_floats(), scratch_ints()
    drawn = state.plan.with_newest
    if drawn:
        slots[0] = slots[n - 1]
        records[slots[0]].tag |= SEEN
    removed, most, time = 0, CHUNK, 0.0
    has_next = False
    while not has_next:
        rate = share + (1 - share) * state.mass.top / total if share < 1 else 1.0
        if drawn == window or (share == 0 and state.mass.top == 0):
            time = math.inf if drawn == n else -1.0
            break
        count, before = min(n + 1 - drawn, most), drawn
        draw_quantiles(state, part(quantiles, 0, count), 0, count)
        _draw_mixed(state, quantiles, part(candidates, 0, count), share / rate if share else 0.0)
        for i in range(count):
            prefetch(address_of(records[candidates[i]]))
        for i in range(count):
            time -= math.log(1 - uniform(state.draw.random + count + i)) / rate
            record = records[candidates[i]]
            if not record.tag & SEEN:
                has_next = drawn == n  # Only a round's last draw can be this one.
                if not has_next:
                    record.tag |= SEEN
                    slots[drawn] = candidates[i]
                    drawn += 1
        state.draw.random += 2 * count
        if share < 1 and not has_next and drawn - before < count:
            new = drawn - removed
            found = part(slots, removed, new)
            _take_out(state, found, part(leaves, removed, new), part(masses, removed, new))
            removed = drawn
        most = min(2 * (drawn - before) + FAN, CHUNK)  # Where few are new, rounds stay short.
    if removed:
        _swap_masses(state, part(leaves, 0, removed), masses)
    for i in range(drawn):
        records[slots[i]].tag &= ~SEEN
    if state.plan.with_newest and drawn == n:
        slots[0], slots[n - 1] = slots[n - 1], slots[0]
    return time
