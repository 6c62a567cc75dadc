"""Which slots a view reads, found along the links between steps. -1 stands for no step.

Every loop takes one hop for all rows before the next, so that their cache misses overlap.
"""

import ctypes

from pertools.kernels.rows import BOOL, RowField, Rows, gather
from pertools.kernels.state import Link, Links
from pertools.native.compile import entry, kernel
from pertools.native.memory import AHEAD, CHUNK, prefetch, scratch_floats, scratch_ints
from pertools.native.structs import (
    Bytes,
    Float32s,
    Floats,
    Ints,
    address_of,
    bytes_at,
    float32s_at,
    part,
    widen,
)
from pertools.native.vectors import uniform

GOALS = ("future", "final", "episode")
_FUTURE, _FINAL, _EPISODE = range(3)
_LINK_BYTES = ctypes.sizeof(Link)
_GUESSED_HOPS = 6


@kernel
def _prefetch_link(links: Links, slot: int) -> None:
    prefetch(address_of(links) + slot * _LINK_BYTES)


@kernel
def _hop(links: Links, slot: int, link: int, left: int) -> int:
    """The slot that a link names. Writers store at a steady stride, so later hops are guessed."""
    if link:
        _prefetch_link(links, slot + (link - 1 - slot) * min(left, _GUESSED_HOPS))
    return link - 1


@entry
def window_slots(
    links: Links, slots: Ints, before: int, width: int, window: Ints, mask: Bytes
) -> None:
    """Fill a row of `width` places for each slot, which itself stands at place `before`."""
    for row in range(len(slots)):
        window[row * width + before] = slots[row]
    for place in range(before + 1, width):
        for at in range(place, len(window), width):
            slot, left = window[at - 1], width - 1 - place
            window[at] = _hop(links, slot, widen(links[slot].next), left) if slot >= 0 else -1
    for place in range(before - 1, -1, -1):
        for at in range(place, len(window), width):
            slot = window[at + 1]
            window[at] = _hop(links, slot, widen(links[slot].previous), place) if slot >= 0 else -1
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
def gather_part(rows: Rows, subset: Rows, slots: Ints) -> None:
    """Fill those of the rows' bound arrays whose fields the subset has, in the same order."""
    taken = 0
    for i in range(len(rows.fields)):
        field = rows.fields[i]
        if taken < len(subset.fields) and subset.fields[taken].offset == field.offset:
            subset.fields[taken].array = field.array
            taken += subset.fields[taken].size == field.size  # An empty field shares its offset.
    gather(subset, slots)


@kernel
def sum_rewards(
    links: Links, rows: Rows, field: int, powers: Floats, last: Ints, discounts: Float32s
) -> None:
    """`n_step_slots` and the sum in one pass, for a reward that is one float32.

    `last` starts as the drawn slots. The reward's bound array gets their returns.
    """
    n, rewards = len(powers) - 1, address_of(rows.bytes) + rows.fields[field].offset
    returns = float32s_at(rows.fields[field].array, len(last))
    moving, totals, lead = scratch_ints(), scratch_floats(), AHEAD // 2
    for start in range(0, len(last), CHUNK):
        slots, depth = part(last, start, min(CHUNK, len(last) - start)), 0
        count = len(slots)
        for row in range(count):
            moving[row], totals[row] = row, 0.0
        while count:
            still, power, depth = 0, powers[depth], depth + 1
            for place in range(-lead, count):
                if place + lead < count:
                    prefetch(rewards + slots[moving[place + lead]] * rows.stride)
                    _prefetch_link(links, slots[moving[place + lead]] if depth < n else 0)
                if place >= 0:
                    row = moving[place]
                    totals[row] += power * float32s_at(rewards + slots[row] * rows.stride, 1)[0]
                    found = _next_in_episode(links, slots[row]) if depth < n else -1
                    if found >= 0:
                        slots[row], moving[still], still = found, row, still + 1
                    else:
                        returns[start + row], discounts[start + row] = totals[row], powers[depth]
            count = still


@kernel
def zero_where(values: Float32s, flag: RowField) -> None:
    """Set to 0 the values whose flag, a bound array of bool or float32, is not 0."""
    bools, floats = bytes_at(flag.array, len(values)), float32s_at(flag.array, len(values))
    for i in range(len(values)):
        if bools[i] != 0 if flag.kind == BOOL else floats[i] != 0:
            values[i] = 0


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
                _prefetch_link(links, found)
                cursors[row], hops[row], moving[still] = found, hops[row] - 1, row
                still += hops[row] > 0
        count = still


@entry
def choose_goals(
    links: Links, slots: Ints, goal: int, share: float, position: int, chosen: Bytes, sources: Ints
) -> int:
    """Choose rows to relabel, and return how many. `sources` gets the steps that give their goals.

    `goal` is a place in GOALS, and `position` where in the random stream to start.
    """
    count = 0
    for row in range(len(slots)):
        chosen[row], sources[count] = uniform(position + row) < share, slots[row]
        count += chosen[row]
    _move_to_goals(links, part(sources, 0, count), goal, position + len(slots))
    return count


@kernel
def _move_to_goals(links: Links, slots: Ints, goal: int, position: int) -> None:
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
                hops[row] = int(uniform(position + start + row) * (unlimited - hops[row] + 1))
        _advance(links, first, hops, 1)
