"""Draws in proportion to staleness: the `sample` calls since an item was last drawn or added.

Every staleness grows with each call, so a tree cannot hold it. Its nodes hold how many drawable
items lie below, and the sum of their last visits. Their staleness is then count · steps − sum.
"""

from pertools.kernels.draws import draw_by_mass, draw_quantiles
from pertools.kernels.state import DRAWABLE, State
from pertools.native.compile import hook, kernel
from pertools.native.memory import CHUNK, prefetch, scratch_floats, scratch_ints
from pertools.native.structs import Floats, Ints, address_of, part, truncate
from pertools.native.vectors import uniform

FAN_OUT = 8  # The children of node i are those from FAN_OUT · i + 1 on.


@kernel
def _staleness_below(state: State, node: int) -> int:
    visits = state.revisit.nodes[node]
    return visits.count * state.count.steps - visits.total


@hook
def refresh_visits(state: State, slots: Ints) -> None:
    """Follow a change of these slots' last visits, or of whether they are drawable."""
    revisit, nodes = state.revisit, state.revisit.nodes
    for i in range(len(slots)):
        leaf = revisit.first_leaf + slots[i]
        prefetch(address_of(nodes) + 16 * leaf)
        prefetch(address_of(nodes) + 16 * ((leaf - 1) >> 3))
    for i in range(len(slots)):
        node = revisit.first_leaf + slots[i]
        count = 1 if state.records[slots[i]].tag & DRAWABLE else 0
        more, later = count - nodes[node].count, count * revisit.last[slots[i]] - nodes[node].total
        while node >= 0:
            nodes[node].count += more
            nodes[node].total += later
            node = (node - 1) >> 3


@hook
def note_visits(state: State, ids: Ints) -> None:
    """These items, of any number, are in the batch that is about to be counted in `steps`."""
    slots, mask = scratch_ints(), (1 << state.slot_bits) - 1
    for first in range(0, len(ids), CHUNK):
        count = min(len(ids) - first, CHUNK)
        for i in range(count):
            slots[i] = ids[first + i] & mask
            state.revisit.last[slots[i]] = state.count.steps + 1
        state.hooks.refresh_visits(state, part(slots, 0, count))


@kernel
def _slot_at(state: State, quantile: float) -> int:
    total, node = _staleness_below(state, 0), 0
    target = min(truncate(quantile * total), total - 1)
    while node < state.revisit.first_leaf:
        node = FAN_OUT * node + 1
        while target >= _staleness_below(state, node):
            target -= _staleness_below(state, node)
            node += 1
    return node - state.revisit.first_leaf


@kernel
def _share(state: State) -> float:
    return state.revisit.share if _staleness_below(state, 0) else 0.0


@hook
def draw_revisiting(state: State, slots: Ints, probabilities: Floats) -> None:
    if state.settings.has_plan:
        state.hooks.draw_planned(state, slots, probabilities)
        _replace_rows(state, slots)
    else:
        _draw_by_quantile(state, slots)
    state.draw.random += len(slots)
    state.hooks.probabilities_of(state, slots, probabilities, len(slots))


@kernel
def _replace_rows(state: State, slots: Ints) -> None:
    """Each row of a planned batch gives way to a draw by staleness, with the share's chance."""
    share = _share(state)
    for i in range(len(slots)):
        quantile = uniform(state.draw.random + i)
        if quantile < share:
            slots[i] = _slot_at(state, quantile / share)


@kernel
def _draw_by_quantile(state: State, slots: Ints) -> None:
    """The quantiles below the share draw by staleness, and the others by mass."""
    n, share, quantiles, rescaled = len(slots), _share(state), scratch_floats(), scratch_floats()
    for first in range(0, n, CHUNK):
        some = part(slots, first, min(n - first, CHUNK))
        draw_quantiles(state, part(quantiles, 0, len(some)), first, n)
        if share < 1:
            for i in range(len(some)):
                rescaled[i] = max(quantiles[i] - share, 0.0) / (1 - share)
            draw_by_mass(state, rescaled, some, scratch_floats())
        for i in range(len(some)):
            if quantiles[i] < share or share == 1:
                some[i] = _slot_at(state, quantiles[i] / share)


@hook
def mix_in_staleness(state: State, slots: Ints, probabilities: Floats) -> None:
    """Turn the scheme's own probabilities of any number of slots into those under `revisit`."""
    share, total = _share(state), _staleness_below(state, 0)
    for i in range(len(slots) if total else 0):
        staleness = _staleness_below(state, state.revisit.first_leaf + slots[i])
        probabilities[i] = (1 - share) * probabilities[i] + share * staleness / total
