"""Draws in proportion to staleness: the `sample` calls since an item was last drawn or added.

Every staleness grows with each call, so a tree cannot hold it. Its nodes hold how many drawable
items lie below, and the sum of their last visits. Their staleness is then count · steps − sum.
"""

from pertools.kernels.draws import draw_by_mass, draw_quantiles
from pertools.kernels.state import DRAWABLE, State
from pertools.native.compile import hook, kernel
from pertools.native.memory import CHUNK, LINE, prefetch, scratch_floats, scratch_ints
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
def _draw_stale_rows(state: State, quantiles: Floats, share: float, slots: Ints) -> None:
    """Draw by staleness for each row whose quantile is below the share.

    All descend together, a level at a time, so that their cache misses overlap.
    """
    total, first_leaf = _staleness_below(state, 0), state.revisit.first_leaf
    rows, nodes, targets, count = scratch_ints(), scratch_ints(), scratch_ints(), 0
    for i in range(len(slots) if share else 0):
        rows[count], nodes[count] = i, 0
        targets[count] = min(truncate(min(quantiles[i] / share, 1.0) * total), total - 1)
        count += quantiles[i] < share or share == 1
    first_of_level = 0
    while first_of_level < first_leaf:
        for i in range(count):
            if nodes[i] < first_leaf:
                nodes[i], targets[i] = _descend(state, nodes[i], targets[i])
        first_of_level = FAN_OUT * first_of_level + 1
    for i in range(count):
        slots[rows[i]] = nodes[i] - first_leaf


@kernel
def _descend(state: State, node: int, target: int) -> tuple[int, int]:
    """The child in which this much staleness is reached, and what is left of it there."""
    first, passed, running, rest = FAN_OUT * node + 1, 0, 0, target
    for child in range(first, first + FAN_OUT - 1):  # It has no branch to mispredict.
        staleness = _staleness_below(state, child)
        running += staleness
        passed += running <= target
        rest -= staleness * (running <= target)
    children = address_of(state.revisit.nodes) + 16 * (FAN_OUT * (first + passed) + 1)
    prefetch(children)
    prefetch(children + LINE)
    return first + passed, rest


@kernel
def _share(state: State) -> float:
    return state.revisit.share if _staleness_below(state, 0) else 0.0


@hook
def draw_revisiting(state: State, slots: Ints, probabilities: Floats) -> None:
    """The quantiles below the share draw by staleness, and the others by mass.

    A batch with a plan is drawn whole, and each row then gives way with the share's chance.
    """
    n, share, quantiles, rescaled = len(slots), _share(state), scratch_floats(), scratch_floats()
    if state.settings.has_plan:
        state.hooks.draw_planned(state, slots, probabilities)
    for first in range(0, n, CHUNK):
        some = part(slots, first, min(n - first, CHUNK))
        if state.settings.has_plan:
            for i in range(len(some)):
                quantiles[i] = uniform(state.draw.random + first + i)
        else:
            draw_quantiles(state, part(quantiles, 0, len(some)), first, n)
            if share < 1:
                for i in range(len(some)):
                    rescaled[i] = max(quantiles[i] - share, 0.0) / (1 - share)
                draw_by_mass(state, rescaled, some, scratch_floats())
        _draw_stale_rows(state, quantiles, share, some)
        for i in range(len(some)):
            prefetch(address_of(state.revisit.nodes[state.revisit.first_leaf + some[i]]))
            prefetch(address_of(state.revisit.last) + 8 * some[i])
    state.draw.random += n
    state.hooks.probabilities_of(state, slots, probabilities, n)


@hook
def mix_in_staleness(state: State, slots: Ints, probabilities: Floats) -> None:
    """Turn the scheme's own probabilities of any number of slots into those under `revisit`."""
    share, total = _share(state), _staleness_below(state, 0)
    for i in range(len(slots) if total else 0):
        staleness = _staleness_below(state, state.revisit.first_leaf + slots[i])
        probabilities[i] = (1 - share) * probabilities[i] + share * staleness / total
