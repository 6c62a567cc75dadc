"""`max_replays`: an item that has had its draws is spent. It is held back, and then dropped."""

from pertools.kernels.masses import refresh_drawable, refresh_orders
from pertools.kernels.slots import hold, remove, restart_if_empty
from pertools.kernels.state import DRAWABLE, PINNED, SPENT, STORED, State, slot_of
from pertools.kernels.trees import recount, select_members, set_member
from pertools.native.compile import hook, kernel
from pertools.native.memory import CHUNK, scratch_ints
from pertools.native.structs import Ints, floats_at, part, widen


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
    spent, changed = state.spent, scratch_ints()
    for first in range(0, len(ids), CHUNK):
        count = 0
        for i in range(first, min(first + CHUNK, len(ids))):
            slot = slot_of(state.records, state.slot_bits, ids[i])
            if slot >= 0 and _is_due(state, slot) and set_member(spent.slots, slot, True):
                if len(state.links):
                    _cut_out_of_run(state, slot)
                record = state.records[slot]
                spent.flags[slot] = record.tag & (STORED | DRAWABLE)
                record.tag &= ~DRAWABLE
                changed[count] = slot
                count += 1
        if count:
            spent.count += count
            recount(spent.slots, part(changed, 0, count))
            refresh_drawable(state, part(changed, 0, count), floats_at(0, 0))


@kernel
def _forget(state: State, slots: Ints) -> None:
    spent = state.spent
    for i in range(len(slots)):
        set_member(spent.slots, slots[i], False)
        spent.flags[slots[i]] = 0
    spent.count -= len(slots)
    recount(spent.slots, slots)


@hook
def unspend(state: State, slot: int) -> None:
    """Undo `spend` for one item, if it is spent. The caller must refresh its slot."""
    if state.spent.flags[slot] == 0:
        return
    state.records[slot].tag |= state.spent.flags[slot]
    slots = part(scratch_ints(), 0, 1)
    slots[0] = slot
    _forget(state, slots)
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
    """They leave in the order of their slots, which a loaded sampler knows too."""
    while state.spent.count:
        slots = part(scratch_ints(), 0, min(state.spent.count, CHUNK))
        for i in range(len(slots)):
            slots[i] = i
        select_members(state.spent.slots, slots)
        _forget(state, slots)
        for i in range(len(slots)):
            remove(state, slots[i])
        refresh_orders(state, slots)  # Their masses are 0 already.
        if state.priority_sum.depth:
            state.hooks.refresh_priority_sum(state, slots)
    restart_if_empty(state)
