"""The steps that a writer holds, and how they become items. A step happens whole or not at all."""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from pertools.buffer.protocols import Sink, Steps
from pertools.episodes import Markers
from pertools.episodes.markers import GAP_WINDOW, MAX_GAPS, Flags
from pertools.sampling.arguments import Ids
from pertools.sampling.episodes import new_streams
from pertools.sampling.signals import SignalNames
from pertools.schemes.base import declared_signals
from pertools.storage import Field, Layout, Structure, map_leaves
from pertools.support.imports import import_path
from pertools.writers.cutting import Cutter, Shape
from pertools.writers.ring import StepRing, layout_of

VERSION = 2
SIGNAL = "signal "  # before a signal's name among a ring's values
_FIRST_SIZE = 64  # A ring grows past this only for episodes that need it.


class Progress(NamedTuple):
    """It is replaced whole, so an interrupt never leaves half a step. Arrays go by environment."""

    length: Ids  # its steps so far
    first: Ids  # the step at which its episode began
    start: Ids  # the step at which its next item starts
    refused: Flags | None = None  # whether a step was refused since its last; None if nowhere
    gaps: Ids | None = None  # the steps at which it had its last MAX_GAPS gaps; None before any
    steps: int = 0
    ring: StepRing | None = None  # made at the first step
    held: Any = None  # what an `EnvWriter` keeps from one call to the next


class Pending:
    """All that a writer knows. The buffer keeps it, so it does not refer to the buffer.

    Attributes:
        is_waiting: Whether it came from a checkpoint and has not been used since.
        notes: What the writer has learnt about its fields. They are saved with it.
    """

    def __init__(self, kind: Any, name: str, shape: Shape, settings: dict[str, Any]) -> None:
        self.kind = kind
        self.name = name
        self.shape = shape
        self.settings = settings
        self.num_envs: int | None = settings["num_envs"]
        self.streams = new_streams(self.num_envs or 1)
        zeros = np.zeros(len(self.streams), np.int64)
        self.progress = Progress(zeros, zeros, zeros)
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
        writer.buffer = buffer
        writer._pending = self
        self.owner = weakref.ref(writer)

    def discard(self) -> None:
        count = self.progress.length
        self.progress = self.progress._replace(first=count, start=count)
        self.streams = new_streams(len(count))

    # Taking steps

    def read(self, buffer: Sink, step: Any) -> tuple[StepRing, Ids]:
        """Check a step and copy it into a ring's cells, where it counts for nothing yet."""
        progress = self.progress
        ring = progress.ring or self._ring_for(
            layout_of(step, self.num_envs, buffer.object_fields, self.notes["labels"])
        )
        if ring.size < self.shape.span and (progress.length - progress.start).max() == ring.size:
            ring = ring.doubled(*self._needed_steps())
        cells = ring.cells(progress.length)
        return ring.put_step(step, self.num_envs, cells), cells

    def _ring_for(self, layout: Layout) -> StepRing:
        pending = int((self.progress.length - self.progress.start).max())
        size = min(self.shape.span, _FIRST_SIZE + pending)
        return StepRing(layout, len(self.streams), max(size, 2))  # A step is held against the last.

    def _cutter_for(self, buffer: Sink, ring: StepRing) -> Cutter:
        layout, flags = ring.store.layout, buffer.end_flags
        finds_ends = self.shape.reshapes or buffer.links_steps
        key = layout, flags, finds_ends
        if self._cutter is None or self._cutter[0] != key:
            own = self.kind.OWN_FLAGS or layout.names
            not_markers = tuple(name for name in layout.names if name not in own)
            if self.kind.OWN_FLAGS:
                flags = dataclasses.replace(flags.ignoring(not_markers), check_gaps=False)
            objects = [i for i, field in enumerate(layout.fields) if field.kind == "object"]
            cell = ring.cells(self.progress.length)[:1]
            markers = Markers(
                flags, layout, {i: ring.store.take(cell, (i,))[0][0] for i in objects}
            )
            if finds_ends:
                markers.check()
            self._cutter = key, Cutter(self.shape, markers, not_markers, finds_ends)
        return self._cutter[1]

    def write(
        self,
        buffer: Sink,
        read: tuple[StepRing, Ids],
        active: Flags | None,
        values: Mapping[str, Any],
        held: Any,
    ) -> Any:
        """Take the `active` environments' step that was read, and store what it completes."""
        ring, cells = read
        progress = self.progress
        cutter = self._cutter_for(buffer, ring)
        if values or ring.values:
            ring.put_values(cells, values)
        ended = cut = None
        gaps, refused = progress.gaps, progress.refused
        if cutter.finds_ends and (refused is not None or not cutter.just_goes_on(ring, cells)):
            ended, cut, gaps = self._find_ends(cutter.markers, ring, cells, active)
        if (self.shape.span > 1 or cut is not None) and self._trusted != (cutter, buffer.layout):
            self._check_early(buffer, cutter, ring, cells if active is None else cells[active])
        earlier = None if cut is None else self._advance(buffer, progress, cutter, cut)
        if refused is not None:
            refused = None if active is None else _if_any(refused & ~active)
        length = progress.length + (1 if active is None else active)
        first, start = self.progress.first, self.progress.start
        after = Progress(length, first, start, refused, gaps, progress.steps + 1, ring, held)
        ids = self._advance(buffer, after, cutter, ended)
        return ids if earlier is None else np.concatenate([earlier, ids])

    def note_refusal(self, active: Flags) -> None:
        """These environments have lost a step, so their next one must show that it follows."""
        refused = self.progress.refused
        self.progress = self.progress._replace(
            refused=active.copy() if refused is None else refused | active
        )

    def _find_ends(
        self, markers: Markers, ring: StepRing, cells: Ids, active: Flags | None
    ) -> tuple[Flags | None, Flags | None, Ids | None]:
        """Whose episodes end with this step, whose ended before it, and the new `gaps`."""
        progress, count = self.progress, len(cells)
        active = np.ones(count, bool) if active is None else active
        refused = np.zeros(count, bool) if progress.refused is None else progress.refused
        step = ring.leaves(cells, tuple(markers.leaves))
        cut, gaps = markers.started(step, count), progress.gaps
        is_open = active & (progress.length > progress.first)
        if markers.leaves_before and np.count_nonzero(is_open):
            before = ring.leaves(ring.predecessors[cells], markers.leaves_before)
            cut = cut | (markers.change_episode(before, step, count) & is_open)
            is_gap = markers.leave_gap(before, step, count) & is_open & ~cut
            if np.count_nonzero(is_gap):
                gaps = self._with_gaps(markers, is_gap & ~refused)
                cut |= is_gap
        if progress.refused is not None:
            cut = cut | (refused & ~is_open if markers.pairs else refused)
        return _if_any(markers.ended(step, count) & active), _if_any(cut & active), gaps

    def _with_gaps(self, markers: Markers, is_new: Flags) -> Ids:
        length, known = self.progress.length, self.progress.gaps
        gaps = np.full((len(length), MAX_GAPS), -GAP_WINDOW) if known is None else known
        if (is_new & (length - gaps[:, 0] < GAP_WINDOW)).any():
            markers.refuse_gaps()
        return np.where(is_new[:, None], np.column_stack([gaps[:, 1:], length]), gaps)

    def _check_early(self, buffer: Sink, cutter: Cutter, ring: StepRing, cells: Ids) -> None:
        """Refuse now a step that the buffer would refuse later, and then again at every step."""
        if len(cells):
            layout = buffer.layout
            items, _ = cutter.items(ring, cells, self.progress.length + 1)
            buffer.check(items)
            if layout and all(map(_holds_any, layout.fields, layout.structure.flatten(items))):
                self._trusted = cutter, layout

    def end_episodes(self, buffer: Sink, ended: Flags, held: Any = None) -> Any:
        """Cut these environments' episodes, and return the ids of their last items."""
        ring = self.progress.ring
        has_steps = ring is not None and (self.progress.length > self.progress.start).any()
        cutter = self._cutter_for(buffer, ring) if ring and has_steps else None
        return self._advance(buffer, self.progress._replace(held=held), cutter, _if_any(ended))

    def _advance(
        self, buffer: Sink, progress: Progress, cutter: Cutter | None, ended: Flags | None
    ) -> Any:
        """End these episodes, store the items that are due, and make `progress` the writer's."""
        self.check_eviction(buffer)
        ring, count, first = progress.ring, progress.length, progress.first
        envs, times, start = self.shape.due(first, progress.start, count, ended)
        first = first if ended is None else np.where(ended, count, first)
        after = Progress(count, first, start, *progress[3:])
        if cutter and ring and len(envs):
            cells = ring.cells(times, None if times is progress.start else envs)
            items, errors = cutter.items(ring, cells, None if ended is None else count)
            signals, pinned = self._signals_and_pins(buffer, ring, cells)
            about = cutter.not_markers, self.shape.reshapes
            steps = Steps(items, envs, ended, errors, signals, pinned, *about)
        else:
            steps = Steps(None, envs, ended)
        parts = _alike_parts(steps)
        ids, offered = [], []
        try:
            for part in parts:
                offered.append(buffer.offered)
                ids.append(buffer.write_steps(self.name, self.streams, part))
            self.progress, self.is_waiting = after, False
        except BaseException:
            if stored := len(offered) - (offered[-1:] == [buffer.offered]):  # Some items are in.
                self.progress, self.is_waiting = after, False
                for part in parts[stored:]:
                    buffer.write_steps(self.name, self.streams, part)
            raise
        return ids[0] if len(ids) == 1 or ids[0] is None else np.concatenate(ids)  # type: ignore[arg-type]

    def _signals_and_pins(self, buffer: Sink, ring: StepRing, cells: Ids) -> tuple[Any, Any]:
        """Those of the items whose first steps lie in these cells."""
        signals = {}
        pinned = np.full(len(cells), True) if self.settings["pinned"] else None
        for name, array in ring.values.items():
            if name == "pinned" and pinned is None:
                pinned = array[cells] == 1
            elif name.startswith(SIGNAL) and not np.isnan(values := array[cells]).all():
                signal, declared = name.removeprefix(SIGNAL), declared_signals(buffer.scheme)
                if signal in declared:
                    signals[signal] = np.where(np.isnan(values), declared[signal], values)
                elif not np.isnan(values).any():  # A client may lag behind the buffer's scheme.
                    with suppress(ValueError):  # It is too late to refuse a likely typo.
                        SignalNames(declared, (), ()).check({signal: values})
                        signals[signal] = values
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
        parts = {"n_step": self.shape.n_step, "sequences": self.shape.sequences}
        return {
            key: part and dataclasses.asdict(part) for key, part in parts.items()
        } | self.settings

    def to_data(self) -> dict[str, Any]:
        saved = self.progress._asdict() | self.notes
        saved |= {"version": VERSION, "previous": self.streams["last"]}
        if (ring := saved.pop("ring")) is not None:
            cells = ring.cells(*self._needed_steps())
            layout = ring.store.layout
            saved["fields"] = layout.structure.unflatten(iter(ring.store.take(cells)))
            saved["texts"] = [field.name for field in layout.fields if field.kind == "text"]
            saved["labels"] = saved["labels"] | {
                f.name: f.labels for f in layout.fields if f.labels
            }
            saved["values"] = {name: array[cells] for name, array in ring.values.items()}
        state = {"name": self.name, "settings": self.keywords(), "pending": copy.deepcopy(saved)}
        return {"class": import_path(self.kind), "state": state}

    def _needed_steps(self) -> tuple[Ids, Ids]:
        """The times and environments of the pending steps, or of those that the next follow."""
        length, first, start = self.progress[:3]
        oldest = np.minimum(start, length - (length > first))
        counts = length - oldest
        envs, offsets = (np.arange(counts.max()) < counts[:, None]).nonzero()
        return oldest[envs] + offsets, envs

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
            layout = layout_of(saved["fields"], count, frozenset(boxed), self.notes["labels"])
            texts = map(layout.index, saved["texts"])  # Without a step, no value shows their kind.
            as_text = {i: dataclasses.replace(layout.fields[i], kind="text") for i in texts}
            ring = self._ring_for(layout.replacing(as_text))
            cells = ring.cells(*self._needed_steps())
            ring = ring.put(saved["fields"], count, cells)
            ring.put_values(cells, saved["values"])
            self.progress = self.progress._replace(ring=ring)
        self.is_waiting = True


def _alike_parts(steps: Steps) -> list[Steps]:
    """A buffer takes errors for all items of a call or for none, so a mixture goes in parts."""
    if steps.errors is None or not np.count_nonzero(is_missing := np.isnan(steps.errors)):
        return [steps]
    names = "items", "envs", "errors", "signals", "pinned"
    columns = {name: given for name in names if (given := getattr(steps, name)) is not None}
    parts = []
    for start, stop in pairwise([0, *np.diff(is_missing).nonzero()[0] + 1, len(is_missing)]):
        part = steps._replace(ended=None, **map_leaves(itemgetter(slice(start, stop)), columns))
        parts.append(part._replace(errors=None) if is_missing[start] else part)
    return [*parts[:-1], parts[-1]._replace(ended=steps.ended)]


def _if_any(flags: Flags) -> Flags | None:
    return flags if np.count_nonzero(flags) else None


def _holds_any(field: Field, leaf: Any) -> bool:
    """Whether a buffer's field takes every value of this leaf's dtype."""
    if not field.is_numeric:
        return field.kind == "object" and not field.began_as_none
    alike = leaf.dtype.kind in ("b", field.dtype.kind)
    return alike and np.can_cast(leaf.dtype, field.dtype) and not field.finite
