"""The link table: which stored step follows which, and which steps a horizon lets be drawn."""

from pertools.kernels.masses import refresh_one
from pertools.kernels.rows import Rows
from pertools.kernels.runs import (
    goes_on,
    join_runs,
    position_in_run,
    run_length,
    split_run,
    step_at,
)
from pertools.kernels.state import (
    AFTER_GAP,
    DRAWABLE,
    ENDS,
    STARTS,
    RunIndex,
    State,
    Stream,
    id_in,
    slot_of,
)
from pertools.native.compile import entry, hook, kernel
from pertools.native.memory import equal_bytes
from pertools.native.structs import Ints, floats_at, widen


@hook
def link_arrival(state: State, slot: int, stream: Stream, follows: int, marks: int) -> None:
    """Link a new step of a stream to the one with the id `follows`."""
    link, record = state.links[slot], state.records[slot]
    link.ends = link.in_windows = 0
    link.held = record.tag & DRAWABLE == 0
    if len(state.horizon_runs.members):
        record.tag &= ~DRAWABLE
    earlier = slot_of(state.records, state.slot_bits, follows)
    if earlier >= 0 and marks & STARTS:
        state.hooks.link_end(state, earlier)
    _join(state, earlier, slot)
    link.ends = marks & ENDS != 0
    stream.last = id_in(record.tag, slot, state.slot_bits)
    stream.gaps = stream.gaps << 1 | (marks & AFTER_GAP != 0)
    stream.refused = 0


@hook
def link_departure(state: State, slot: int) -> None:
    _cut_after(state, state.links[slot].previous - 1)
    _cut_after(state, slot)


@hook
def link_end(state: State, slot: int) -> None:
    """Mark a step as the last of its episode."""
    if not state.across:
        _cut_after(state, slot)
    elif len(state.episode_runs.members):
        state.hooks.part_runs(state, state.episode_runs, slot)
    state.links[slot].ends = 1


@entry
def link_steps(state: State, ids: Ints, previous: Ints) -> None:
    """Say afterwards which step each of any number of items follows."""
    for i in range(len(ids)):
        slot = slot_of(state.records, state.slot_bits, ids[i])
        if slot >= 0:
            _cut_after(state, state.links[slot].previous - 1)
            _join(state, slot_of(state.records, state.slot_bits, previous[i]), slot)


@kernel
def _join(state: State, earlier: int, later: int) -> None:
    """A step has one successor, the latest to claim that. Links lead forward in time only."""
    links = state.links
    if earlier < 0 or state.serials[earlier] >= state.serials[later]:
        return
    if state.across or not links[earlier].ends:
        _cut_after(state, earlier)
        links[earlier].next, links[later].previous = later + 1, earlier + 1
        if len(state.horizon_runs.members):
            state.hooks.unite_runs(state, state.horizon_runs, earlier)
        if len(state.episode_runs.members):
            state.hooks.unite_runs(state, state.episode_runs, earlier)


@kernel
def _cut_after(state: State, slot: int) -> None:
    if slot >= 0 and state.links[slot].next:
        if len(state.horizon_runs.members):
            state.hooks.part_runs(state, state.horizon_runs, slot)
        if len(state.episode_runs.members):
            state.hooks.part_runs(state, state.episode_runs, slot)
        link = state.links[slot]
        state.links[link.next - 1].previous = link.next = 0


@hook
def unite_runs(state: State, index: RunIndex, earlier: int) -> None:
    """Tell an index of the new link from this step."""
    if goes_on(index, state.links, earlier):
        later = widen(state.links[earlier].next) - 1
        head, tail = run_length(index, earlier), run_length(index, later)
        join_runs(index, state.links, earlier, later)
        if index.over_ends:
            _settle_around(state, earlier, later, head, tail)


@hook
def part_runs(state: State, index: RunIndex, earlier: int) -> None:
    """Tell an index that the link from this step is about to end."""
    if goes_on(index, state.links, earlier):
        later = widen(state.links[earlier].next) - 1
        split_run(index, state.links, earlier, later)
        if index.over_ends:
            head, tail = run_length(index, earlier), run_length(index, later)
            _settle_around(state, earlier, later, head, tail)


@kernel
def _settle_around(state: State, earlier: int, later: int, head: int, tail: int) -> None:
    """Settle the steps whose room depends on the link between runs of `head` and `tail` steps."""
    index, horizon, before = state.horizon_runs, state.horizon, state.before
    _settle(state, earlier, max(head - horizon + 1, 0), min(head + tail - horizon, head - 1))
    start = position_in_run(index, later)
    _settle(state, later, start + max(before - head, 0), start + min(before, tail) - 1)


@kernel
def _settle(state: State, member: int, low: int, high: int) -> None:
    """Decide again which steps are drawable, from position `low` to `high` of a member's run."""
    slot = step_at(state.horizon_runs, state.links, member, high) if low <= high else -1
    for _ in range(high - low + 1):
        record = state.records[slot]
        if may_be_drawn(state, slot) != (record.tag & DRAWABLE != 0):
            record.tag ^= DRAWABLE
            refresh_one(state, slot, floats_at(0, 0))
        slot = widen(state.links[slot].previous) - 1


@kernel
def may_be_drawn(state: State, slot: int) -> bool:
    """Whether a linked step is not held back, and has the steps around it that `Episodes` asks."""
    index = state.horizon_runs
    if state.links[slot].held or not len(index.members):
        return state.links[slot].held == 0
    position = position_in_run(index, slot)
    return state.before <= position <= run_length(index, slot) - state.horizon


@hook
def is_uneventful(state: State, rows: Rows) -> int:
    """Whether the bound step plainly just goes on: it raises no flag and leaves no gap.

    Python decides about every other step.
    """
    stream = state.stream[0]
    if stream.refused or not rows.has_expectations:
        return 0
    previous = slot_of(state.records, state.slot_bits, stream.last)
    is_open = previous >= 0 and state.links[previous].ends == 0
    for i in range(len(rows.expectations)):
        expected = rows.expectations[i]
        field, address = rows.fields[expected.field], expected.address
        if expected.in_previous:
            address += previous * rows.stride
        is_compared = is_open or not expected.in_previous
        if is_compared and not equal_bytes(field.array, address, field.size):
            return 0
    return 1
