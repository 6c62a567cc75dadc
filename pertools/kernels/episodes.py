"""Which stored step follows which, and which steps start a run that is long enough to draw."""

from pertools.kernels.masses import refresh_one
from pertools.kernels.state import DRAWABLE, State, slot_of
from pertools.native.compile import entry, hook, kernel
from pertools.native.structs import Ints, floats_at


@hook
def link_arrival(state: State, slot: int, follows: int) -> None:
    """Start the link of a new step, which comes after the one with the id `follows`."""
    link, record = state.links[slot], state.records[slot]
    link.ends, link.held = 0, record.tag & DRAWABLE == 0
    if state.horizon > 1:
        record.tag &= ~DRAWABLE
    _join(state, slot_of(state.records, state.slot_bits, follows), slot)


@hook
def link_departure(state: State, slot: int) -> None:
    _cut_after(state, state.links[slot].previous - 1)
    link = state.links[slot]
    if link.next:
        state.links[link.next - 1].previous, link.next = 0, 0


@hook
def link_end(state: State, slot: int) -> None:
    """Mark a step as the last of its episode."""
    link = state.links[slot]
    link.ends = 1
    if link.next and len(state.follows):
        state.follows[link.next - 1] = -1
    if not state.across:
        _cut_after(state, slot)


@hook
def refresh_runs(state: State, slot: int) -> None:
    """Decide again whether this step is drawable, and those whose runs reach it."""
    links, horizon = state.links, state.horizon
    run, later = 1, links[slot].next
    while later and run < horizon:
        run, later = run + 1, links[later - 1].next
    for _ in range(horizon):
        record, is_drawable = state.records[slot], run >= horizon and not links[slot].held
        if is_drawable != (record.tag & DRAWABLE != 0):
            record.tag ^= DRAWABLE
            refresh_one(state, slot, floats_at(0, 0))
        run, slot = run + 1, links[slot].previous - 1
        if slot < 0:
            break


@entry
def link_steps(state: State, ids: Ints, previous: Ints) -> None:
    """Say afterwards which step each of any number of items follows."""
    for i in range(len(ids)):
        slot = slot_of(state.records, state.slot_bits, ids[i])
        if slot >= 0 and len(state.follows):
            state.follows[slot] = previous[i]
        if slot >= 0 and len(state.links):
            _cut_after(state, state.links[slot].previous - 1)
            _join(state, slot_of(state.records, state.slot_bits, previous[i]), slot)


@kernel
def _join(state: State, earlier: int, later: int) -> None:
    """A step has one successor, the latest to claim that. Links lead forward in time only."""
    links = state.links
    if earlier < 0 or state.serials[earlier] >= state.serials[later]:
        return
    if links[earlier].ends and len(state.follows):
        state.follows[later] = -1  # A priority never spreads into another episode.
    if state.across or not links[earlier].ends:
        if links[earlier].next:
            links[links[earlier].next - 1].previous = 0
        links[earlier].next, links[later].previous = later + 1, earlier + 1
        if state.horizon > 1:
            state.hooks.refresh_runs(state, earlier)


@kernel
def _cut_after(state: State, slot: int) -> None:
    if slot >= 0 and state.links[slot].next:
        link = state.links[slot]
        state.links[link.next - 1].previous, link.next = 0, 0
        state.hooks.refresh_runs(state, slot)
