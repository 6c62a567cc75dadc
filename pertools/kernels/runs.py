"""An index of runs: steps that are stored and linked in a row.

It gives a step's position in its run in O(1), and the step at any position in O(log N), by the
skew-binary jump pointers of Myers (1983). A step that is alone in its run needs no entry.
"""

from pertools.kernels.state import SPENT, Links, Run, RunIndex
from pertools.native.compile import entry, kernel
from pertools.native.structs import widen

_DEPTH_MASK = 0xFFFFFFFF  # Depths wrap around, and only their differences count.


@kernel
def run_length(index: RunIndex, slot: int) -> int:
    run = index.members[slot].run
    return widen(index.runs[run].length) if run else 1


@kernel
def position_in_run(index: RunIndex, slot: int) -> int:
    """How many steps of its run come before this one."""
    member = index.members[slot]
    if member.run == 0:
        return 0
    return (widen(member.depth) - widen(index.runs[member.run].first_depth)) & _DEPTH_MASK


@kernel
def step_at(index: RunIndex, links: Links, slot: int, position: int) -> int:
    """The step at this position of the run that holds `slot`."""
    number, capacity = index.members[slot].run, len(links)
    if number == 0:
        return slot
    run = index.runs[number]
    # Steps usually lie at a steady stride, and then this guess is the answer.
    stretch = (widen(run.last) - run.first) % capacity
    slot = (run.first + stretch * position // (run.length - 1)) % capacity
    if index.members[slot].run != number or position_in_run(index, slot) < position:
        slot = widen(run.last)
    left = position_in_run(index, slot) - position
    while left:
        member = index.members[slot]
        if member.reach <= left:
            slot = widen(member.jump)
            left -= member.reach
        else:
            slot = widen(links[slot].previous) - 1
            left -= 1
    return slot


@kernel
def _open_run(index: RunIndex) -> int:
    """An unused run's number. Those that were closed form a list through `first`."""
    number = index.free
    if number:
        index.free = index.runs[number].first
        return number
    index.used += 1
    return index.used


@kernel
def _close_run(index: RunIndex, number: int) -> None:
    index.runs[number].first = index.free
    index.free = number


@kernel
def _append(index: RunIndex, run: Run, slot: int) -> None:
    member, parent = index.members[slot], index.members[run.last]
    member.run, member.depth = parent.run, parent.depth + 1
    member.jump, member.reach = run.last, 1
    # Two jumps of one length become one, if they stay within the run.
    if 0 < 2 * parent.reach < run.length and index.members[parent.jump].reach == parent.reach:
        member.jump, member.reach = index.members[parent.jump].jump, 2 * parent.reach + 1
    run.last = slot
    run.length += 1


@kernel
def join_runs(index: RunIndex, links: Links, earlier: int, later: int) -> None:
    """Continue the run that ends at `earlier` with the one that starts at `later`."""
    count = run_length(index, later)
    if count > 1:
        _close_run(index, widen(index.members[later].run))
    member = index.members[earlier]
    if member.run == 0:
        member.run = _open_run(index)
        member.depth = member.reach = 0
        new = index.runs[member.run]
        new.first = new.last = earlier
        new.first_depth, new.length = 0, 1
    for _ in range(count):
        _append(index, index.runs[member.run], later)
        later = widen(links[later].next) - 1


@kernel
def split_run(index: RunIndex, links: Links, earlier: int, later: int) -> None:
    """Part a run between two neighbours. The shorter side gets a new number."""
    number = widen(index.members[earlier].run)
    run = index.runs[number]
    head = position_in_run(index, later)
    tail = run.length - head
    if head <= tail:
        first, last, count = widen(run.first), earlier, head
        run.first, run.first_depth = later, index.members[later].depth
    else:
        first, last, count = later, widen(run.last), tail
        run.last = earlier
    run.length -= count
    if run.length == 1:
        index.members[run.first].run = 0
        _close_run(index, number)
    number = _open_run(index) if count > 1 else 0
    new = index.runs[number]  # Run 0 is never read.
    new.first, new.last, new.length = first, last, count
    new.first_depth = index.members[first].depth
    for _ in range(count):
        index.members[first].run = number
        first = widen(links[first].next) - 1


@kernel
def goes_on(index: RunIndex, links: Links, slot: int) -> bool:
    """Whether this index has a step and its successor in one run."""
    link = links[slot]
    if link.next and index.over_ends:
        return (link.held | links[link.next - 1].held) & SPENT == 0
    return link.next != 0 and link.ends == 0


@entry
def build_runs(index: RunIndex, links: Links, used: int) -> None:
    """Fill an empty index from the links of the first `used` slots."""
    for first in range(used):
        previous = widen(links[first].previous) - 1
        if previous < 0 or not goes_on(index, links, previous):
            slot = first
            while goes_on(index, links, slot):
                join_runs(index, links, slot, widen(links[slot].next) - 1)
                slot = widen(links[slot].next) - 1
