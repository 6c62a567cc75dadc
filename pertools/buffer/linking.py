"""Finds where episodes end among the steps that are added to a buffer."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.episodes import EndFlags, Markers
from pertools.episodes.markers import GAP_WINDOW, MAX_GAPS, Columns, Flags
from pertools.kernels.state import AFTER_GAP, ENDS, STARTS
from pertools.sampling.arguments import Ids
from pertools.sampling.core import Arrival, Core
from pertools.storage import Field, Store
from pertools.storage.backend import Leaves
from pertools.support.arrays import is_tensor, to_numpy


class Linker:
    """The kernels link a step that plainly just goes on. Every other one comes here first."""

    def __init__(self, core: Core, store: Store, flags: EndFlags) -> None:
        self._core = core
        self._store = store
        self.flags = flags
        self._markers: Markers | None = None

    def use(self, flags: EndFlags) -> None:
        if flags is not self.flags:
            if self._store.rows is not None:
                self._store.rows.native.has_expectations = False
            self.flags = flags

    def columns(self, given: list[Any], encoded: Leaves, n: int | None, leaves: Any) -> Columns:
        """These leaves of n steps as arrays, or as the tensors that a `Device` has made."""
        store = self._store
        fields = store.layout.fields
        return {
            i: encoded[i]
            if store.device is not None and fields[i].is_numeric
            else _column(fields[i], given[i], n)
            for i in leaves
        }

    def markers(self, given: list[Any], n: int | None, ends_are_given: bool) -> Markers:
        """The checked markers of steps like these."""
        layout = self._store.layout
        known = self._markers
        if known is not None and known.layout is layout and known.flags is self.flags:
            return known
        flags = self.flags
        if ends_are_given and flags.needs_marker:
            flags = replace(flags, needs_marker=False)
        objects = [i for i, field in enumerate(layout.fields) if field.kind == "object"]
        markers = Markers(
            flags, layout, {i: _column(layout.fields[i], given[i], n)[0] for i in objects}
        )
        markers.check()
        return markers

    def settle(self, markers: Markers) -> None:
        """Steps with these markers are stored, so the kernels may take the next ones alone."""
        self.use(markers.flags)
        self._markers = markers
        rows = self._store.rows
        if not rows.native.has_expectations and (expected := markers.expectations()):
            indices = {leaf: index for index, leaf in enumerate(rows.fields)}
            if all(rows.fields.get(i) == markers.layout.fields[i] for i in markers.leaves):
                constants = {indices[leaf]: value for leaf, value in expected[0].items()}
                rows.native.expect(constants, [(indices[a], indices[b]) for a, b in expected[1]])

    def marks(
        self, markers: Markers, steps: Columns, count: int, arrival: Arrival, ends_are_given: bool
    ) -> NDArray[np.uint8]:
        """The arrival's marks, with the ends and starts that these steps show."""
        state = self._core.state
        marks = np.zeros(count, np.uint8) if arrival.marks is None else arrival.marks
        if not ends_are_given:
            marks[markers.ended(steps, count)] |= ENDS
        stream = (state.stream if arrival.streams is None else arrival.streams)[0]
        previous = np.array([stream["last"]]) if arrival.follows is None else arrival.follows
        starts = markers.started(steps, count)
        gaps = np.zeros(count, bool)
        # First the links to stored steps, and then those among the new ones.
        slots = state.open_slots(previous)
        (rows,) = (slots >= 0).nonzero()
        if len(rows) and markers.leaves_before:
            taken = self._store.take(slots[rows], markers.leaves_before)
            earlier = dict(zip(markers.leaves_before, taken, strict=True))
            later = steps if len(rows) == count else {i: v[rows] for i, v in steps.items()}
            starts[rows] |= markers.change_episode(earlier, later, len(rows))
            gaps[rows] = markers.leave_gap(earlier, later, len(rows))
        if arrival.follows is None and count > 1:
            earlier = {i: values[:-1] for i, values in steps.items()}
            later = {i: values[1:] for i, values in steps.items()}
            starts[1:] |= markers.change_episode(earlier, later, count - 1)
            gaps[1:] = markers.leave_gap(earlier, later, count - 1) & (marks[:-1] & ENDS == 0)
        if stream["refused"] and arrival.follows is None:
            # A step is missing, so only equal observations can show that the episode goes on.
            starts[0] |= gaps[0] or not markers.pairs
        gaps &= ~starts
        if gaps.any() and _are_too_many(int(stream["gaps"]), gaps):
            markers.refuse_gaps()
        marks[starts] |= STARTS
        marks[gaps] |= STARTS | AFTER_GAP
        return marks

    def new_ends(self, ids: Ids, leaves: Leaves) -> Ids:
        """The stored steps that these new values make the last of their episodes."""
        store = self._store
        state = self._core.state
        markers = self._markers
        if markers is None or markers.layout is not store.layout:
            markers = Markers.of(self.flags, store.layout)
        read = tuple(markers.marker_leaves)
        if not leaves.keys() & read or self.flags.is_shaped:
            return ids[:0]
        rows = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]  # The last duplicate wins.
        rows = rows[state.stored(ids[rows])]
        count = len(rows)
        taken = store.take(ids[rows] & state.slot_mask, read)
        on_host = [to_numpy(leaf, "a marker") if is_tensor(leaf) else leaf for leaf in taken]
        old = dict(zip(read, on_host, strict=True))
        fields = store.layout.fields
        new = old | {i: _column(fields[i], leaves[i], len(ids))[rows] for i in leaves.keys() & read}
        had_ended = markers.ended(old, count)
        ends = markers.ended(new, count)
        moved = markers.change_episode(old, new, count) | (had_ended & ~ends)
        if (moved | (markers.started(old, count) != markers.started(new, count))).any():
            raise ValueError(
                "set can end an episode, but it cannot take an end back, nor change a start or an "
                "episode's id: remove those steps, and add them again"
            )
        return ids[rows[ends & ~had_ended]]


def _column(field: Field, value: Any, n: int | None) -> NDArray[Any]:
    if not field.is_numeric:
        return np.fromiter(field.objects(value, n), object)
    array = field.shaped(value, n)
    return array[None] if n is None else array


def _are_too_many(recent: int, gaps: Flags) -> bool:
    """Whether new gaps crowd any window of links. `recent` has a bit for each earlier link."""
    earlier = [-1 - age for age in range(GAP_WINDOW - 1, -1, -1) if recent >> age & 1]
    positions = np.concatenate([earlier, np.flatnonzero(gaps)])
    is_crowded = positions[MAX_GAPS:] - positions[:-MAX_GAPS] < GAP_WINDOW
    return bool((is_crowded & (positions[MAX_GAPS:] >= 0)).any())
