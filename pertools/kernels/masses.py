"""Keeps the trees and indexes in step with the records."""

from pertools.kernels.bounds import key_of
from pertools.kernels.ranks import RankIndex, insert_slots, remove_slots
from pertools.kernels.state import (
    DIRTY,
    DRAWABLE,
    EQUAL_MASS,
    NO_MASS,
    PRIORITY_POWER,
    RANK_POWER,
    STORED,
    State,
    age_of,
    id_in,
    slot_of,
)
from pertools.kernels.trees import compact, recount, repair, set_member
from pertools.native.compile import entry, hook, kernel
from pertools.native.memory import CHUNK, prefetch, scratch_floats, scratch_ints
from pertools.native.power import raise_to
from pertools.native.structs import Floats, Ints, address_of, part


@hook
def refresh(state: State, slots: Ints, given: Floats) -> None:
    """Follow a change of these slots' priorities.

    Under GIVEN_MASS, `given` has their masses. If it is empty they are 0 and dirty for now.
    """
    source, records = state.settings.mass_source, state.records
    masses = scratch_floats()
    if source == RANK_POWER:
        state.hooks.reindex(state, state.ranks, slots)
    elif source != NO_MASS:
        leaves, parents = address_of(state.mass.levels[0]), address_of(state.mass.levels[1])
        for i in range(len(slots)):
            prefetch(leaves + 8 * slots[i])
            prefetch(parents + 8 * (slots[i] >> 3))
            record = records[slots[i]]
            masses[i] = record.priority if record.tag & DRAWABLE else 0.0
        if source == PRIORITY_POWER:
            raise_to(masses, len(slots), state.settings.alpha)
        else:
            state.hooks.other_masses(state, slots, given, masses)
        if len(state.fade.records):
            state.hooks.fade_masses(state, slots, masses)
        write_masses(state, slots, masses)
    if state.eviction.lowest.depth:
        state.hooks.widen_bounds(state, state.eviction.lowest, slots)
    if state.highest.depth:
        state.hooks.widen_bounds(state, state.highest, slots)
    if state.priority_sum.depth:
        state.hooks.refresh_priority_sum(state, slots)


@hook
def other_masses(state: State, slots: Ints, given: Floats, masses: Floats) -> None:
    """The part of `refresh` for masses that are no power of the priority."""
    unknown = 1.0 if state.settings.mass_source == EQUAL_MASS else 0.0
    for i in range(len(slots)):
        record, mass = state.records[slots[i]], unknown
        if len(given):
            record.tag, mass = record.tag & ~DIRTY, given[i]
        masses[i] = mass if record.tag & DRAWABLE else 0.0
    if len(state.dirty) and not len(given):
        state.hooks.mark_dirty(state, slots)
    while state.dirty_count:  # An update usually settles all that its draw has marked.
        slot = slot_of(state.records, state.slot_bits, state.dirty[state.dirty_count - 1])
        if slot >= 0 and state.records[slot].tag & DIRTY:
            break
        state.dirty_count -= 1


@kernel
def refresh_orders(state: State, slots: Ints) -> None:
    """Follow slots that were filled or emptied, or whose items were pinned or unpinned."""
    if state.eviction.unpinned.root:
        state.hooks.reindex(state, state.eviction.unpinned, slots)
    if state.ages.root:
        state.hooks.reindex(state, state.ages, slots)


@kernel
def refresh_drawable(state: State, slots: Ints, given: Floats) -> None:
    """`refresh`, for slots that were also made drawable or not."""
    changed = 0
    for i in range(len(slots)):
        is_drawable = state.records[slots[i]].tag & DRAWABLE != 0
        change = set_member(state.drawable_slots, slots[i], is_drawable)
        state.drawable += change
        changed |= change
    if changed:
        recount(state.drawable_slots, slots)
    if state.recency.root:
        state.hooks.reindex(state, state.recency, slots)
    if len(state.revisit.last):
        state.hooks.refresh_visits(state, slots)
    state.hooks.refresh(state, slots, given)


@kernel
def refresh_members(state: State, slots: Ints, given: Floats) -> None:
    """Follow any change of these slots."""
    refresh_orders(state, slots)
    refresh_drawable(state, slots, given)


@kernel
def refresh_one(state: State, slot: int, given: Floats) -> None:
    slots = part(scratch_ints(), 0, 1)
    slots[0] = slot
    refresh_members(state, slots, given)


@kernel
def write_masses(state: State, leaves: Ints, masses: Floats) -> None:
    level, positive = state.mass.levels[0], state.positive
    for i in range(len(leaves)):
        positive += (masses[i] > 0) - (level[leaves[i]] > 0)
        level[leaves[i]] = masses[i]
    state.positive = positive
    repair(state.mass, leaves)
    if state.least_mass.depth:
        repair(state.least_mass, leaves)


@hook
def refresh_priority_sum(state: State, slots: Ints) -> None:
    """The part of `refresh` for the mean priority."""
    for i in range(len(slots)):
        state.priority_sum.levels[0][slots[i]] = key_of(state.records[slots[i]])
    repair(state.priority_sum, slots)


@hook
def reindex(state: State, index: RankIndex, slots: Ints) -> None:
    """Move these slots to where their records now put them in the index."""
    staying, keys, serials = scratch_ints(), scratch_floats(), scratch_floats()
    for i in range(len(slots)):
        prefetch(address_of(index.leaf_of) + 4 * slots[i])
        staying[i] = slots[i] if state.records[slots[i]].tag & index.mask == index.flag else -1
        if not state.count.in_ring:
            prefetch(address_of(state.serials) + 8 * slots[i])
    remove_slots(index, slots)
    kept = compact(staying, len(slots))
    for i in range(kept):
        keys[i] = state.records[staying[i]].priority if index.by_priority else 0.0
        serials[i] = state.count.added - age_of(state, staying[i])
    insert_slots(index, part(staying, 0, kept), keys, serials)
    if index.by_priority:
        _resize_rank_masses(state)


@entry
def slots_by_recency(state: State, ranks: Ints) -> None:
    """Replace any number of ranks among the stored items, 0 the newest, by their slots."""
    for first in range(0, len(ranks), CHUNK):
        state.hooks.slots_at_ranks(state.ages, part(ranks, first, min(len(ranks) - first, CHUNK)))


@kernel
def _resize_rank_masses(state: State) -> None:
    """The mass tree is indexed by rank, so it changes only when the number of items does."""
    ranks, masses = scratch_ints(), scratch_floats()
    while state.ranked != state.drawable:
        count = min(abs(state.drawable - state.ranked), CHUNK)
        growing = state.drawable > state.ranked
        first = state.ranked if growing else state.ranked - count
        for i in range(count):
            ranks[i], masses[i] = first + i, first + i + 1 if growing else 0
        raise_to(masses, count, -state.settings.alpha)
        write_masses(state, part(ranks, 0, count), masses)
        state.ranked += count if growing else -count


@hook
def mark_dirty(state: State, slots: Ints) -> None:
    """List these slots, any number of them, as needing their masses given again."""
    for i in range(len(slots)):
        record = state.records[slots[i]]
        if record.tag & (STORED | DIRTY) == STORED:
            if state.dirty_count == len(state.dirty):
                _compact_dirty(state)
            record.tag |= DIRTY
            state.dirty[state.dirty_count] = id_in(record.tag, slots[i], state.slot_bits)
            state.dirty_count += 1


@kernel
def _compact_dirty(state: State) -> None:
    records, dirty, kept = state.records, state.dirty, 0
    for i in range(state.dirty_count):
        slot = slot_of(records, state.slot_bits, dirty[i])
        if slot >= 0 and records[slot].tag & DIRTY:
            records[slot].tag &= ~DIRTY  # For now, so that a repeat is dropped.
            dirty[kept] = dirty[i]
            kept += 1
    for i in range(kept):
        records[slot_of(records, state.slot_bits, dirty[i])].tag |= DIRTY
    state.dirty_count = kept


@entry
def count_dirty(state: State) -> int:
    """Leave in `state.dirty` just the items that are dirty still, each once."""
    _compact_dirty(state)
    return state.dirty_count
