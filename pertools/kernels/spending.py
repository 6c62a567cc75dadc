"""`max_replays`: an item that has had its draws is spent. It is held back, and then dropped."""

from pertools.kernels.masses import refresh_drawable, refresh_orders
from pertools.kernels.slots import hold, remove, restart_if_empty
from pertools.kernels.state import DRAWABLE, PINNED, SEEN, SPENT, STORED, State, slot_of
from pertools.native.compile import hook, kernel
from pertools.native.memory import CHUNK, prefetch, scratch_ints
from pertools.native.structs import Ints, address_of, floats_at, part, widen


@kernel
def _is_due(state: State, slot: int) -> bool:
    record = state.records[slot]
    draws = widen(record.replays)
    if len(state.links):
        draws -= widen(state.links[slot].in_windows)
    return draws >= state.spent.max_replays and record.tag & PINNED == 0


@kernel
def _cut_out_of_run(state: State, slot: int) -> None:
    """No later window may need this step. Its links stay, for the batch that has drawn it."""
    link = state.links[slot]
    if len(state.horizon_runs.members):
        if link.previous:
            state.hooks.part_runs(state, state.horizon_runs, widen(link.previous) - 1)
        state.hooks.part_runs(state, state.horizon_runs, slot)
    link.held |= SPENT


@hook
def spend(state: State, ids: Ints) -> None:
    """Hold back those of any number of items that have had their draws."""
    spent, due = state.spent, scratch_ints()
    for first in range(0, len(ids), CHUNK):
        found = count = 0
        for i in range(first, min(first + CHUNK, len(ids))):
            slot = slot_of(state.records, state.slot_bits, ids[i])
            if slot >= 0 and _is_due(state, slot):
                prefetch(address_of(spent.flags) + slot)
                due[found] = slot
                found += 1
        for i in range(found):
            if not spent.flags[due[i]] & STORED:
                _hold_back(state, due[i])
                due[count] = due[i]
                count += 1
        refresh_drawable(state, part(due, 0, count), floats_at(0, 0))
    if spent.listed > spent.count:
        _unlist_unspent(state)


@kernel
def _hold_back(state: State, slot: int) -> None:
    spent, record = state.spent, state.records[slot]
    if len(state.links):
        _cut_out_of_run(state, slot)
    if spent.flags[slot] == 0:
        spent.slots[spent.listed] = slot
        spent.listed += 1
    spent.flags[slot] = record.tag & (STORED | DRAWABLE) | SEEN
    spent.count += 1
    record.tag &= ~DRAWABLE
    if len(state.eviction.queue):  # These are needed when it leaves.
        prefetch(address_of(state.eviction.queue[slot]))
    prefetch(address_of(state.serials) + 8 * slot)


@kernel
def _unlist_unspent(state: State) -> None:
    spent, kept = state.spent, 0
    for i in range(spent.listed):
        slot = spent.slots[i]
        if spent.flags[slot] & STORED:
            spent.slots[kept] = slot
            kept += 1
        else:
            spent.flags[slot] = 0
    spent.listed = kept


@hook
def unspend(state: State, slot: int) -> None:
    """Undo `spend` for one item, if it is spent. A refresh of its slot and `spend` must follow."""
    spent = state.spent
    if not spent.flags[slot] & STORED:
        return
    state.records[slot].tag |= spent.flags[slot] & DRAWABLE
    spent.flags[slot] = SEEN
    spent.count -= 1
    if len(state.links):
        link = state.links[slot]
        link.held &= ~SPENT
        if len(state.horizon_runs.members):
            if link.previous:
                state.hooks.unite_runs(state, state.horizon_runs, widen(link.previous) - 1)
            state.hooks.unite_runs(state, state.horizon_runs, slot)
        hold(state, slot, link.held != 0)


@hook
def drop_spent(state: State) -> None:
    spent = state.spent
    for first in range(0, spent.count, CHUNK):
        slots = part(scratch_ints(), 0, min(spent.count - first, CHUNK))
        for i in range(len(slots)):
            slots[i] = spent.slots[first + i]
            spent.flags[slots[i]] = 0
            remove(state, slots[i])
        refresh_orders(state, slots)  # Their masses are 0 already.
        if state.priority_sum.depth:
            state.hooks.refresh_priority_sum(state, slots)
    spent.count = spent.listed = 0
    restart_if_empty(state)
