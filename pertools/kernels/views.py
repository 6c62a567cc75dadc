"""Which slots a view reads, found along the links between steps. -1 stands for no step.

Every loop takes one hop for all rows before the next, so that their cache misses overlap.
"""

import ctypes

from pertools.kernels.state import Link, Links
from pertools.native.compile import entry, kernel
from pertools.native.memory import CHUNK, prefetch, scratch_ints
from pertools.native.structs import Bytes, Floats, Ints, address_of, part, widen

GOALS = ("future", "final", "episode")
_FUTURE, _FINAL, _EPISODE = range(3)
_LINK_BYTES = ctypes.sizeof(Link)


@entry
def window_slots(
    links: Links, slots: Ints, before: int, width: int, window: Ints, mask: Bytes
) -> None:
    """Fill a row of `width` places for each slot, which itself stands at place `before`."""
    for row in range(len(slots)):
        window[row * width + before] = slots[row]
    for place in range(before + 1, width):
        for at in range(place, len(window), width):
            window[at] = links[window[at - 1]].next - 1 if window[at - 1] >= 0 else -1
    for place in range(before - 1, -1, -1):
        for at in range(place, len(window), width):
            window[at] = links[window[at + 1]].previous - 1 if window[at + 1] >= 0 else -1
    for at in range(len(window)):
        mask[at] = window[at] >= 0


@kernel
def _next_in_episode(links: Links, slot: int) -> int:
    return -1 if links[slot].ends else widen(links[slot].next) - 1


@kernel
def _previous_in_episode(links: Links, slot: int) -> int:
    found = widen(links[slot].previous) - 1
    return -1 if found < 0 or links[found].ends else found


@entry
def n_step_slots(links: Links, slots: Ints, n: int, path: Ints, last: Ints, steps: Ints) -> int:
    """Follow each slot for up to n steps of its episode, and return the most that any has.

    `path` gets that many rows, of one place for each slot.
    """
    count = len(slots)
    for row in range(count):
        path[row], last[row], steps[row] = slots[row], slots[row], 1
    for depth in range(1, n):
        moved = 0
        for row in range(count):
            found = _next_in_episode(links, last[row])
            path[depth * count + row] = found
            if found >= 0:
                last[row], steps[row] = found, depth + 1
                moved += 1
        if moved == 0:
            return depth
    return n


@kernel
def _advance(links: Links, cursors: Ints, hops: Ints, direction: int) -> None:
    """Move each cursor within its episode. `hops` is left with those that it could not take."""
    moving, count = scratch_ints(), 0
    for row in range(len(cursors)):
        moving[count] = row
        count += hops[row] > 0
    while count:
        still = 0
        for place in range(count):
            row = moving[place]
            slot = cursors[row]
            if direction > 0:
                found = _next_in_episode(links, slot)
            else:
                found = _previous_in_episode(links, slot)
            if found >= 0:
                prefetch(address_of(links) + found * _LINK_BYTES)
                cursors[row], hops[row], moving[still] = found, hops[row] - 1, row
                still += hops[row] > 0
        count = still


@entry
def goal_slots(links: Links, slots: Ints, goal: int, uniforms: Floats) -> None:
    """Replace each slot by the step that gives its goal. `goal` is a place in GOALS."""
    hops, last, unlimited = scratch_ints(), scratch_ints(), len(links)
    for start in range(0, len(slots), CHUNK):
        first = part(slots, start, min(CHUNK, len(slots) - start))
        if goal == _EPISODE:
            for row in range(len(first)):
                hops[row] = unlimited
            _advance(links, first, hops, -1)
        for row in range(len(first)):
            last[row], hops[row] = first[row], unlimited
        _advance(links, part(last, 0, len(first)), hops, 1)
        for row in range(len(first)):
            if goal == _FINAL:
                first[row], hops[row] = last[row], 0
            else:
                hops[row] = int(uniforms[start + row] * (unlimited - hops[row] + 1))
        _advance(links, first, hops, 1)
