"""Which slots a view reads, found along the links between steps. -1 stands for no step.

Every loop takes one hop for all rows before the next, so that their cache misses overlap.
"""

from pertools.kernels.mixing import PART_SHIFT
from pertools.kernels.runs import position_in_run, run_length, step_at
from pertools.kernels.state import MAX_REPLAYS, Link, Links, RunIndex, State, state_of
from pertools.native.compile import entry, kernel
from pertools.native.memory import AHEAD, prefetch
from pertools.native.structs import Bytes, Ints, address_of, part, widen
from pertools.native.vectors import uniform

GOALS = ("future", "final", "episode")
_FUTURE, _FINAL, _EPISODE = range(3)


@entry
def window_slots(
    links: Links, slots: Ints, before: int, width: int, window: Ints, mask: Bytes
) -> None:
    """Fill a row of `width` steps for each slot, which itself stands at index `before`."""
    for row in range(len(slots)):
        window[row * width + before] = slots[row]
    for column in range(before + 1, width):
        for at in range(column, len(window), width):
            slot = window[at - 1]
            window[at] = widen(links[slot].next) - 1 if slot >= 0 else -1
    for column in range(before - 1, -1, -1):
        for at in range(column, len(window), width):
            slot = window[at + 1]
            window[at] = widen(links[slot].previous) - 1 if slot >= 0 else -1
    for at in range(len(window)):
        mask[at] = window[at] >= 0


@entry
def count_window_replays(state: State, window: Ints, before: int, width: int) -> None:
    """Count a replay for each step of these windows but the drawn one, which has had its own."""
    for start in range(0, len(window), width):
        for at in range(start, start + width):
            if at + AHEAD < len(window) and window[at + AHEAD] >= 0:
                prefetch(address_of(state.records[window[at + AHEAD]]))
            slot = window[at]
            if slot >= 0 and at != start + before and state.records[slot].replays < MAX_REPLAYS:
                state.records[slot].replays += 1
                state.links[slot].in_windows += 1
    for at in range(len(window) if state.settings.mass_reads_replays else 0):
        if window[at] >= 0:
            state.hooks.mark_dirty(state, part(window, at, 1))


@kernel
def _link_of(links: Links, handles: Ints, slot: int) -> Link:
    if len(handles) == 0:
        return links[slot]
    state = state_of(handles[(slot >> PART_SHIFT) - 1])
    return state.links[slot & ((1 << state.slot_bits) - 1)]


@entry
def n_step_slots(
    links: Links, handles: Ints, slots: Ints, n: int, path: Ints, last: Ints, steps: Ints
) -> int:
    """Follow each slot for up to n steps of its episode, and fill `last` and `steps`.

    A mix gives its parts' `handles` in place of `links`, and its slots name their part as its ids
    do. `path` gets n rows, each with an entry for each slot. Without one, the result is the most
    steps that any slot has.
    """
    count = len(slots)
    for row in range(count):
        last[row], steps[row] = slots[row], slots[row] >= 0
        if len(path):
            path[row] = slots[row]
    for depth in range(1, n):
        moved = 0
        for row in range(-AHEAD, count):
            if row + AHEAD < count and steps[row + AHEAD] == depth:
                prefetch(address_of(_link_of(links, handles, last[row + AHEAD])))
            if row < 0:
                continue
            found = -1
            if steps[row] == depth:
                link = _link_of(links, handles, last[row])
                if link.next and not link.ends:
                    found = last[row] >> PART_SHIFT << PART_SHIFT | widen(link.next) - 1
                    last[row], steps[row] = found, depth + 1
                    moved += 1
            if len(path):
                path[depth * count + row] = found
        if moved == 0 and not len(path):
            return depth
    return n


@entry
def choose_goals(
    index: RunIndex,
    links: Links,
    slots: Ints,
    goal: int,
    share: float,
    random: int,
    chosen: Bytes,
    sources: Ints,
) -> int:
    """Choose rows to relabel, and return how many. `sources` gets the steps that give their goals.

    `goal` is an index of GOALS, and `random` where in the random stream to start.
    """
    count = 0
    for row in range(len(slots)):
        chosen[row] = uniform(random + row) < share
        sources[count] = slots[row]
        count += chosen[row]
        prefetch(address_of(index.members[slots[row]]))
    for row in range(count):
        prefetch(address_of(index.runs[index.members[sources[row]].run]))
    for row in range(count):
        slot = sources[row]
        length = run_length(index, slot)
        first = position_in_run(index, slot) if goal == _FUTURE else 0
        position = first + int(uniform(random + len(slots) + row) * (length - first))
        sources[row] = step_at(index, links, slot, length - 1 if goal == _FINAL else position)
    return count
