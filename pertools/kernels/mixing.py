"""Which places of a mixed batch go to which part, and the ids that name a part's item."""

from pertools.kernels.rows import Rows
from pertools.kernels.state import BAD_VALUE, State
from pertools.kernels.updates import all_issued, are_valid, update_items
from pertools.native.compile import entry, kernel
from pertools.native.memory import CHUNK, scratch_ints
from pertools.native.structs import Float32s, Floats, Ints, address_of, floats_at, part, pointer_at
from pertools.native.vectors import uniform

# A mix's id is the part's own, with 1 + the part's number in the bits above. No part ever issues
# such an id, so one that is passed to the wrong object is refused.
PART_SHIFT = 55
MAX_PARTS = CHUNK - 1
_state_at = pointer_at(State)


@entry
def deal_places(edges: Floats, position: int, counts: Ints, places: Ints) -> None:
    """Fill `counts`, and `places` with each part's places in turn, in random order.

    `edges` are the cumulative shares, the last 1. It takes `len(places)` + 2 random numbers.
    """
    n, parts = len(places), len(counts)
    cursors, credits = scratch_ints(), scratch_ints()
    # Systematic rounding: each count is its mean rounded down or up.
    offset, dealt = uniform(position), 0
    for p in range(parts):
        stop = min(int(edges[p] * n + offset), n)
        counts[p], cursors[p], credits[p] = stop - dealt, dealt, 0
        dealt = stop
    # Smooth weighted round-robin. Its random start gives every place the same chances.
    place = min(int(uniform(position + 1) * n), n - 1)
    owed = -1
    for _ in range(n):
        paid, most = owed, -2 * n
        for p in range(parts):
            credits[p] = credit = credits[p] + counts[p] - (n if p == paid else 0)
            owed, most = (p, credit) if credit > most else (owed, most)
        places[cursors[owed]] = place
        cursors[owed] += 1
        place = place + 1 if place + 1 < n else 0
    # A stratified draw comes sorted by slot, so each part's rows are shuffled.
    for p in range(parts):
        first = cursors[p] - counts[p]
        for i in range(1, counts[p]):
            other = first + min(int(uniform(position + 2 + first + i) * (i + 1)), i)
            places[first + i], places[other] = places[other], places[first + i]


@entry
def place_draw(
    rows: Rows,
    number: int,
    share: float,
    slot_mask: int,
    places: Ints,
    first: int,
    own_ids: Ints,
    own_weights: Float32s,
    own_probabilities: Floats,
    ids: Ints,
    weights: Float32s,
    probabilities: Floats,
    addresses: Ints,
) -> None:
    """Put one part's draw in its places of the mix's, with the address of each item's row."""
    for i in range(len(own_ids)):
        place = places[first + i]
        ids[place] = own_ids[i] | (number + 1) << PART_SHIFT
        weights[place], probabilities[place] = own_weights[i], own_probabilities[i] * share
        addresses[place] = address_of(rows.bytes) + (own_ids[i] & slot_mask) * rows.stride


@entry
def update_parts(states: Ints, ids: Ints, errors: Floats, scratch: Ints) -> int:
    """Update the samplers at these addresses: all, or with BAD_VALUE none.

    `scratch` has three places for each id.
    """
    n, counts, none = len(ids), part(scratch_ints(), 0, len(states)), floats_at(0, 0)
    places, own_ids = part(scratch, 0, n), part(scratch, n, n)
    own_errors = floats_at(address_of(scratch) + 16 * n, n)
    if _split(ids, counts, places, own_ids):
        return BAD_VALUE
    for i in range(n):
        own_errors[i] = errors[places[i]]
    for writes in range(2):
        first = 0
        for p in range(len(states)):
            state, some = _state_at(states[p]), part(own_ids, first, counts[p])
            values = part(own_errors, first, counts[p])
            if writes:
                update_items(state, some, values, none, none, none)
            elif not all_issued(state, some) & are_valid(state.settings, values, none, none, none):
                return BAD_VALUE
            first += counts[p]
    return 0


@entry
def split_ids(ids: Ints, counts: Ints, places: Ints, own_ids: Ints) -> int:
    """Group ids by part, keeping their order. Returns 0, or BAD_VALUE for an id of no part."""
    return _split(ids, counts, places, own_ids)


@kernel
def _split(ids: Ints, counts: Ints, places: Ints, own_ids: Ints) -> int:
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
        places[cursors[p]] = i
        cursors[p] += 1
    for i in range(len(ids)):
        own_ids[i] = ids[places[i]] & ((1 << PART_SHIFT) - 1)
    return 0
