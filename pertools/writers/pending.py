"""The steps that a writer holds, and how they become items. A step happens whole or not at all."""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pertools.buffer.protocols import Sink, Steps
from pertools.episodes import Markers
from pertools.episodes.markers import MAX_GAPS, Flags
from pertools.sampling.arguments import Ids
from pertools.sampling.episodes import new_streams
from pertools.schemes.base import declared_signals
from pertools.storage import Field, Structure
from pertools.support.imports import import_path
from pertools.writers.cutting import Cutter, Shape
from pertools.writers.ring import StepRing, layout_of

VERSION = 2
SIGNAL = "signal "  # before a signal's name among a ring's values


class Progress(NamedTuple):
    """It is replaced whole, so an interrupt never leaves half a step. Arrays go by environment."""

    length: Ids  # its steps so far
    first: Ids  # the step at which its episode began
    start: Ids  # the step at which its next item starts
    is_open: Flags  # whether the ring has a step that its next one would follow
    refused: Flags  # whether a step was refused since that one
    gaps: Ids  # a bit for each of its last 64 links
    steps: int = 0
    ring: StepRing | None = None  # made at the first step
    held: Any = None  # what an `EnvWriter` keeps from one call to the next


class Pending:
    """All that a writer knows. The buffer keeps it, so it does not refer to the buffer.

    Args:
        kind: The writer's class.
        name: Its name among the buffer's writers.
        shape: What it makes of steps.
        settings: Its other keywords.

    Attributes:
        is_waiting: Whether it came from a checkpoint and has not been used since.
        own_flags: The flags of an `EnvWriter`, whose other fields are no markers.
        notes: What the writer has learnt about its fields. They are saved with it.
    """

    def __init__(self, kind: Any, name: str, shape: Shape, settings: dict[str, Any]) -> None:
        self.kind, self.name, self.shape, self.settings = kind, name, shape, settings
        self.num_envs: int | None = settings["num_envs"]
        self.own_flags: tuple[str, ...] = kind.OWN_FLAGS
        self.streams = new_streams(self.num_envs or 1)
        zeros, nowhere = np.zeros(len(self.streams), np.int64), np.zeros(len(self.streams), bool)
        self.progress = Progress(zeros, zeros, zeros, nowhere, nowhere, zeros)
        self.notes: dict[str, Any] = {"labels": {}, "tuples": {}, "distinct_signals": []}
        self.is_waiting = False
        self.owner: Any = lambda: None
        self._cutter: tuple[Any, Cutter] | None = None  # with what it was made for
        self._trusted: Any = None  # a cutter, and a buffer's layout that holds all of its items

    def writer(self, buffer: Sink) -> Any:
        if (writer := self.owner()) is None:
            writer = self.kind.__new__(self.kind)
            self.hand_to(writer, buffer)
        return writer

    def hand_to(self, writer: Any, buffer: Sink) -> None:
        writer.buffer, writer._pending = buffer, self
        self.owner = weakref.ref(writer)

    def discard(self) -> None:
        count = self.progress.length
        self.progress = self.progress._replace(first=count, start=count, is_open=count < 0)
        self.streams = new_streams(len(count))

    # Taking steps

    def read(self, buffer: Sink, step: Any) -> StepRing:
        """Check a step and copy it into the ring, where it counts for nothing until `write`."""
        progress = self.progress
        ring = progress.ring or self._ring_for(step, self.num_envs, buffer.object_fields)
        ring.put(step, self.num_envs, ring.cells(progress.length))
        return ring

    def _ring_for(self, steps: Any, count: int | None, objects: frozenset[str]) -> StepRing:
        layout = layout_of(steps, count, objects, self.notes["labels"])
        return StepRing(layout, len(self.streams), self.shape.span)

    def _is_linked(self, buffer: Sink) -> bool:
        return any(self.shape) or buffer.links_steps

    def _cutter_for(self, buffer: Sink, ring: StepRing) -> Cutter:
        layout, flags = ring.store.layout, buffer.end_flags
        key = layout, flags, self._is_linked(buffer)
        if self._cutter is None or self._cutter[0] != key:
            if self.own_flags:
                flags = flags.ignoring(self._not_markers(ring))
                flags = dataclasses.replace(flags, check_gaps=False)
            objects = [i for i, field in enumerate(layout.fields) if field.kind == "object"]
            cell = ring.cells(self.progress.length)[:1]
            first = {i: ring.store.take(cell, (i,))[0][0] for i in objects}
            markers = Markers(flags, layout, first)
            if key[2]:
                markers.check()
            self._cutter = key, Cutter(self.shape, markers)
        return self._cutter[1]

    def _not_markers(self, ring: StepRing) -> tuple[str, ...]:
        names = ring.store.layout.names if self.own_flags else ()
        return tuple(name for name in names if name not in self.own_flags)

    def write(
        self,
        buffer: Sink,
        ring: StepRing,
        active: Flags | None,
        values: Mapping[str, Any],
        held: Any,
    ) -> Any:
        """Take the `active` environments' step that was read, and store what it completes."""
        progress, cutter = self.progress, self._cutter_for(buffer, ring)
        cells = ring.cells(progress.length)
        ring.put_values(cells, values)
        active = np.ones(len(cells), bool) if active is None else active
        ended, starts, gaps = active & False, None, progress.gaps
        if self._is_linked(buffer):
            ended, starts, gaps = self._find_ends(cutter.markers, ring, cells, active)
        if (self.shape.span > 1 or starts is not None) and self._trusted != (cutter, buffer.layout):
            self._check_early(buffer, cutter, ring, active)
        earlier = None if starts is None else self.advance(buffer, progress, starts)
        ids = self.advance(
            buffer,
            self.progress._replace(
                length=progress.length + active,
                is_open=self.progress.is_open | active,
                refused=progress.refused & ~active,
                gaps=gaps,
                steps=progress.steps + 1,
                ring=ring,
                held=held,
            ),
            ended,
        )
        return ids if earlier is None else np.concatenate([earlier, ids])

    def _find_ends(
        self, markers: Markers, ring: StepRing, cells: Ids, active: Flags
    ) -> tuple[Flags, Flags | None, Ids]:
        """Whose episodes end with this step, whose ended before it, if any, and the new `gaps`."""
        progress, count = self.progress, len(cells)
        leaves = tuple(markers.leaves)
        step = dict(zip(leaves, ring.store.take(cells, leaves), strict=True))
        is_open = progress.is_open & active
        starts, gaps = markers.started(step, count), progress.gaps
        if markers.leaves_before and np.count_nonzero(is_open):
            taken = ring.store.take(ring.cells(progress.length - 1), markers.leaves_before)
            before = dict(zip(markers.leaves_before, taken, strict=True))
            starts = starts | markers.change_episode(before, step, count)
            is_gap = markers.leave_gap(before, step, count) & is_open & ~starts
        else:
            is_gap = active & False
        if markers.pairs:
            is_counted = is_gap & ~progress.refused
            gaps = np.where(active, gaps << 1 | is_counted, gaps)
            if (
                is_counted.any()
                and np.bitwise_count(gaps.view(np.uint64))[is_counted].max() > MAX_GAPS
            ):
                markers.refuse_gaps()
        starts = (starts | (is_gap if markers.pairs else progress.refused)) & active
        starts &= progress.length > progress.first
        return (
            markers.ended(step, count) & active,
            starts if np.count_nonzero(starts) else None,
            gaps,
        )

    def _check_early(self, buffer: Sink, cutter: Cutter, ring: StepRing, active: Flags) -> None:
        """Refuse now a step that the buffer would refuse later, and then again at every step."""
        if active.any():
            count, layout = self.progress.length, buffer.layout
            items, _ = cutter.items(ring, ring.cells(count)[active], count + 1)
            buffer.check(items)
            if layout and all(map(_holds_any, layout.fields, layout.structure.flatten(items))):
                self._trusted = cutter, layout

    def advance(self, buffer: Sink, progress: Progress, ended: Flags) -> Any:
        """End these episodes, store the items that are due, and make `progress` the writer's."""
        self.check_eviction(buffer)
        ring, count = progress.ring, progress.length
        ends = ended if np.count_nonzero(ended) else None
        envs, times, start = self.shape.due(progress.first, progress.start, count, ends)
        after = progress._replace(start=start)
        if ends is not None:
            first = np.where(ends, count, progress.first)
            after = after._replace(first=first, is_open=progress.is_open & ~ends)
        steps = Steps(None, envs, ends)
        if ring is not None and len(envs):
            cells = ring.cells(times, envs)
            items, errors = self._cutter_for(buffer, ring).items(ring, cells, count)
            steps = Steps(
                items, envs, ends, errors, *self._signals_and_pins(buffer, ring, cells),
                self._not_markers(ring), any(self.shape),
            )  # fmt: skip
        added = buffer.added
        try:
            ids = buffer.write_steps(self.name, self.streams, steps)
            self.progress, self.is_waiting = after, False
        except BaseException:
            if buffer.added != added:  # It came once the items were in.
                self.progress, self.is_waiting = after, False
            raise
        return ids

    def _signals_and_pins(self, buffer: Sink, ring: StepRing, cells: Ids) -> tuple[Any, Any]:
        """Those of the items whose first steps lie in these cells."""
        signals, pinned = {}, np.full(len(cells), True) if self.settings.get("pinned") else None
        for name, array in ring.values.items():
            if name == "pinned" and pinned is None:
                pinned = array[cells] == 1
            elif name.startswith(SIGNAL) and not np.isnan(values := array[cells]).all():
                default = declared_signals(buffer.scheme).get(signal := name.removeprefix(SIGNAL))
                if default is not None:
                    signals[signal] = np.where(np.isnan(values), default, values)
        return signals or None, pinned

    def check_eviction(self, buffer: Sink) -> None:
        sequences = self.shape.sequences
        if sequences and sequences.overlap and buffer.scheme.evict != "oldest":
            raise ValueError(
                f"overlapping sequences need evict='oldest', but {buffer.scheme!r} does not evict "
                "in order; change that keyword, or use overlap=0"
            )

    # Saving

    def keywords(self) -> dict[str, Any]:
        """Those that build this writer again, apart from the buffer and the name."""
        parts = self.shape._asdict()
        return {
            key: part and dataclasses.asdict(part) for key, part in parts.items()
        } | self.settings

    def to_data(self) -> dict[str, Any]:
        saved = self.progress._asdict() | self.notes
        saved |= {"version": VERSION, "previous": self.streams["last"]}
        if (ring := saved.pop("ring")) is not None:
            cells, layout = self._needed_cells(ring), ring.store.layout
            saved["fields"] = layout.structure.unflatten(iter(ring.store.take(cells)))
            saved["texts"] = [field.name for field in layout.fields if field.kind == "text"]
            saved["labels"] = saved["labels"] | {
                f.name: f.labels for f in layout.fields if f.labels
            }
            saved["values"] = {name: array[cells] for name, array in ring.values.items()}
        state = {"name": self.name, "settings": self.keywords(), "pending": copy.deepcopy(saved)}
        return {"class": import_path(self.kind), "state": state}

    def _needed_cells(self, ring: StepRing) -> Ids:
        """Those of the pending steps, and of the step that the next one would follow."""
        progress = self.progress
        oldest = np.minimum(progress.start, progress.length - progress.is_open)
        envs, offsets = (np.arange(ring.size) < (progress.length - oldest)[:, None]).nonzero()
        return ring.cells(oldest[envs] + offsets, envs)

    def resume(self, saved: dict[str, Any], objects: frozenset[str]) -> None:
        """Hold what `to_data` gave as "pending"."""
        saved = copy.deepcopy(saved)
        self.progress = Progress(**{key: saved[key] for key in Progress._fields if key != "ring"})
        self.streams["last"] = saved["previous"]
        self.notes |= {key: saved[key] for key in self.notes if key in saved}
        if "fields" in saved:
            structure = Structure.of(saved["fields"], objects)
            leaves = dict(zip(structure.names(), structure.flatten(saved["fields"]), strict=True))
            boxed = {name for name, values in leaves.items() if values.dtype.hasobject}
            count = len(next(iter(leaves.values())))
            ring = self._ring_for(saved["fields"], count, frozenset(boxed - set(saved["texts"])))
            cells = self._needed_cells(ring)
            ring.put(saved["fields"], count, cells)
            ring.put_values(cells, saved["values"])
            self.progress = self.progress._replace(ring=ring)
        self.is_waiting = True


def _holds_any(field: Field, leaf: Any) -> bool:
    """Whether a buffer's field takes every value of this leaf's dtype."""
    if not field.is_numeric:
        return field.kind == "object" and not field.began_as_none
    alike = leaf.dtype.kind in ("b", field.dtype.kind)
    return alike and np.can_cast(leaf.dtype, field.dtype) and not field.finite
