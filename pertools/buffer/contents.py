"""One sampler joined to one store: what a `ReplayBuffer` holds, and how items get in and out."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from pertools.buffer.batch import Batch
from pertools.buffer.flushing import StorageGuard
from pertools.buffer.keys import KeyIndex
from pertools.buffer.linking import Linker
from pertools.buffer.protocols import Reader, Steps, View
from pertools.buffer.writers import Pending
from pertools.checkpoint import archive
from pertools.episodes import EndFlags
from pertools.kernels.slots import END
from pertools.kernels.state import DECLINED, ENDS, PINNED, STORED
from pertools.sampling.arguments import Ids, as_follows, as_marks
from pertools.sampling.core import NO_ROWS, Arrival
from pertools.sampling.episodes import Streams
from pertools.sampling.sampler import Sampler, core_of
from pertools.sampling.signals import Signals
from pertools.schemes.spec import to_spec
from pertools.storage import Layout, Store, Structure, parts
from pertools.storage.backend import Leaves
from pertools.storage.device import indexable
from pertools.storage.folder import Folder
from pertools.storage.layout import as_columns, count_items
from pertools.support.checks import fits_in_memory, whole_number


class Options(NamedTuple):
    """The keywords of `add` and `extend`. A server also gives the stream of its client."""

    drawable: bool = True
    signals: Signals = None
    pinned: bool = False
    ends: Any = None
    follows: Any = None
    streams: Streams | None = None
    is_handed_over: bool = False  # whether another living thread added the stream's latest step


class Change(NamedTuple):
    """A `set` that has been checked."""

    leaves: Leaves
    slots: Ids
    ends: Ids


class Contents:
    """Callers hold `core.lock`."""

    def __init__(
        self, sampler: Sampler, store: Store, end_flags: EndFlags, key: str | None
    ) -> None:
        self.sampler, self.store = sampler, store
        self.core = core_of(sampler)
        self.linker = Linker(self.core, store, end_flags)
        self.keys = None if key is None else KeyIndex(key, self.core, store)
        self.writers: dict[str, Pending] = {}
        self.view_streams = 0  # how many random streams views have been given
        self.core.storage = self._guard = StorageGuard(store, key, self._flush_unless_deleted)
        self.core.choose_paths()

    # Adding

    def columns(self, items: Any, rows: bool | None) -> tuple[Any, int]:
        """What `extend` was given, with a leading axis on each leaf, and that axis's length."""
        store = self.store
        store.check_open()
        structure = None if store.layout is None else store.layout.structure
        if rows is not None or type(items) not in (dict, tuple):
            items = as_columns(items, rows, store.parts, structure, store.check)
        structure = structure or Structure.of(items, parts.object_fields(store.parts), batched=True)
        return items, count_items(structure, structure.flatten(items))

    def add(self, items: Any, n: int | None, errors: Any, options: Options) -> Any:
        """Store n items and return their ids; for None, one item without an axis, and its id.

        A declined item has a negative id, which is -1 in an array.
        """
        core, count = self.core, 1 if n is None else n
        marks = as_marks(count, options.pinned, options.ends)
        follows = as_follows(options.follows, count, core.native.largest_id)
        arrival = Arrival(
            errors, options.signals, options.drawable, marks, follows, options.streams
        )
        if count == 0 and self.store.layout is None:
            return core.insert(NO_ROWS, [], 0, arrival)
        is_linked = count > 0 and core.state.links is not None
        return self._insert(items, n, arrival, options if is_linked else None)

    def note_refusal(self, streams: Streams | None = None) -> None:
        """A step is missing from this stream, so the next one must show that it follows."""
        if self.core.state.links is not None:
            (self.core.state.stream if streams is None else streams)["refused"] = 1

    def write_steps(self, streams: Streams, steps: Steps) -> Ids:
        """Store a writer's items, so that each follows the last of its own environment."""
        envs, ended = steps.envs, steps.ended
        marks = None if steps.pinned is None else PINNED * steps.pinned.astype(np.uint8)
        if ended is not None and self.core.state.links is not None:
            marks = np.zeros(len(envs), np.uint8) if marks is None else marks
            marks[ended[envs] & (envs != np.append(envs[1:], -1))] |= ENDS
            without_item = ended.copy()
            without_item[envs] = False
            if without_item.any():
                self.core.edit(END, streams["last"][without_item])
        if steps.items is None:
            return envs[:0]
        flags = self.linker.flags.ignoring(steps.not_markers)
        if steps.is_shaped and not flags.is_shaped:
            flags = replace(flags, is_shaped=True)
        arrival = Arrival(steps.errors, steps.signals, True, marks, None, streams, envs)
        offered = self.sampler.offered
        try:
            return self._insert(steps.items, len(envs), arrival, None)
        finally:
            if flags is not self.linker.flags and self.sampler.offered != offered:
                self.linker.use(flags)

    def _insert(self, items: Any, n: int | None, arrival: Arrival, to_link: Options | None) -> Any:
        core, store = self.core, self.store
        if self.keys is not None and n != 0:
            arrival = arrival._replace(keys=self.keys.of(items, n), ids=np.full(n or 1, -1))
        if store.plain is not None and to_link is None:
            leaves = store.plain.structure.flatten(items)
            inserter: Any = core if arrival.keys is None else self.keys
            if (ids := inserter.insert(store.plain.native, leaves, n, arrival)) is not None:
                return int(ids[0]) if n is None else ids
        store.check_open()
        if store.is_crowded(n or 1):
            self._make_room()
        if n and core.native.eviction.admit:
            arrival = arrival._replace(ids=np.full(n, -1))
        before, added = (store.layout, store.rows, store.backends), core.state.counters.added
        try:
            if store.layout is None:
                store.adopt(Layout.of(items, store.parts, batched=n is not None))
            given = store.rows.structure.flatten(items)
            encoded = dict(enumerate(given))
            store.encode(encoded, n)
            ids = self._insert_rows(given, encoded, n, arrival, to_link)
            if len(store.rows.fields) < len(encoded):  # Some fields are kept by slot.
                self._write_by_slot(encoded, ids, arrival)
            return ids
        except BaseException:
            state = core.state
            if arrival.ids is not None and arrival.ids.max() >= 0:
                self._write_by_slot(encoded, arrival.ids, arrival)
            elif (count := state.counters.added - added) == 0:
                store.use(*before)  # A refused item neither fixes nor widens the layout.
            else:  # An interrupt came after the kernel, so the add has happened.
                size = core.native.size
                newest = state.slots_by_age(np.arange(max(size - count, 0), size))
                store.write(encoded, newest[state.serials[newest] > added])
            raise

    def _insert_rows(
        self,
        given: list[Any],
        leaves: Leaves,
        n: int | None,
        arrival: Arrival,
        to_link: Options | None,
    ) -> Any:
        """The compiled call, after whatever converting and linking the encoded leaves need."""
        core, store = self.core, self.store
        store.convert(leaves, n, min(core.state.counters.added, store.capacity))
        rows = store.rows.native, [leaves[i] for i in store.rows.fields]
        has_more = not (arrival.signals is arrival.marks is arrival.streams is arrival.keys is None)
        is_usual = n is None and arrival.drawable is True and not has_more
        if is_usual and ((new_id := core.add(*rows, arrival.errors)) >= 0 or new_id == DECLINED):
            return new_id
        if to_link is not None:
            ends_are_given = to_link.ends is not None
            markers = self.linker.markers(given, n, ends_are_given or arrival.follows is not None)
            is_unchecked = not markers.pairs and arrival.follows is None
            if is_unchecked:
                core.check_thread(arrival.streams, to_link.is_handed_over)
            steps = self.linker.columns(given, leaves, n, markers.leaves)
            marks = self.linker.marks(markers, steps, n or 1, arrival, ends_are_given)
            arrival = arrival._replace(marks=marks)
        inserter: Any = core if arrival.keys is None else self.keys
        ids = inserter.insert(*rows, n, arrival)
        if to_link is not None:
            if arrival.streams is None:
                core.thread = threading.current_thread() if is_unchecked else None
            self.linker.settle(markers)
        return int(ids[0]) if n is None else ids

    def _write_by_slot(self, encoded: Leaves, ids: Any, arrival: Arrival) -> None:
        """Finish those items of one add that are stored. Usually they are the last."""
        state = self.core.state
        if type(ids) is int:
            if ids >= 0:
                self.store.write(encoded, [ids & state.slot_mask])
            return
        if arrival.ids is not None and len(ids) > 1:  # Any may be declined, evicted or overwritten.
            kept = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]
            kept = kept[state.stored(ids[kept])]
            encoded = {i: _rows(values, kept) for i, values in encoded.items()}
            ids = ids[kept]
        elif len(ids) and not state.stored(ids[:1])[0]:
            ids = ids[state.stored(ids)]
        self.store.write(encoded, ids & state.slot_mask)

    # Reading

    def sample(self, n: int, beta: float | None, view: View | None) -> Batch:
        core, store = self.core, self.store
        read = self.reader(view, for_draws=True)
        if store.layout is None:
            return Batch(*core.draw(NO_ROWS, n, beta))  # This says that it is empty.
        if type(n) is not int:
            n = whole_number("the batch size", n, 1)
        fits_in_memory("this batch", n * store.layout.item_bytes, "draw a smaller one")
        rows = store.rows.native if read is None else NO_ROWS
        gathered, ids, weights, probabilities = core.draw(rows, n, beta)
        slots = ids & self.sampler.slot_mask
        data = store.fetch(slots, None, gathered) if read is None else read(self, slots, True)
        return tuple.__new__(Batch, (data, ids, store.like(weights), probabilities))

    def reader(self, view: View | None, *, for_draws: bool) -> Reader | None:
        """Refuse a view that this buffer cannot serve. Without a layout there is no reader."""
        self.store.check_open()
        if view is None:
            return None
        if isinstance(view, type) or not hasattr(view, "needs_last_steps"):
            raise TypeError(f"view must be a Window, an NStep or a Hindsight, not {view!r:.60}")
        if (episodes := self.sampler.episodes) is None:
            raise ValueError(
                f"{type(view).__name__} as a view needs to know which step follows which: build "
                "the buffer with episodes=Episodes()"
            )
        if for_draws and view.needs_last_steps and episodes.horizon > 1 and not episodes.across:
            raise ValueError(
                f"with horizon={episodes.horizon:,}, an episode's last steps are never drawn, and "
                f"{type(view).__name__} needs them: build the buffer with Episodes(), or with "
                "across=True"
            )
        layout = self.store.layout
        return None if layout is None else view.check(layout, self.linker.flags)

    def read(self, reader: Reader | None, slots: Ids, *, are_drawn: bool) -> Any:
        return self.store.fetch(slots) if reader is None else reader(self, slots, are_drawn)

    def view_position(self) -> int:
        """A stream position far from the draws', which follows the seed, `reseed` and a fork."""
        self.view_streams += 1
        return (self.core.random_position() + self.view_streams * 0xD1342543DE82EF95) % 2**62

    # Overwriting

    def prepare_set(self, ids: Ids, leaves: Leaves) -> Change:
        """Check new values for some fields of these items. No stored item changes."""
        core, store = self.core, self.store
        if self.keys is not None:
            self.keys.check_unchanged(ids, leaves)
        if store.is_crowded(len(ids)):
            self._make_room()
        core.before_change()
        state = core.state
        slots = np.where(state.stored(ids), ids & state.slot_mask, -1)
        ends = ids[:0] if state.links is None else self.linker.new_ends(ids, leaves)
        slots = store.stage(leaves, slots, min(state.counters.added, store.capacity))
        return Change(leaves, slots, ends)

    def make_change(self, change: Change) -> None:
        """Doing this twice is harmless."""
        self.store.replace(change.leaves, change.slots)
        if len(change.ends):
            self.core.edit(END, change.ends)

    # Folders and files

    def flush(self) -> None:
        store, folder = self.store, self.store.folder
        if folder is not None:
            folder.check_open()
            self._guard.stop_timer()
            folder.sync()
            archive.write(folder.index, self.checkpoint(folder))
            folder.flushed = time.monotonic()
        if store.plain is None:  # Only now does no index need what evicted items took.
            store.sweep(self.core.state.slots_with(STORED))

    def _make_room(self) -> None:
        self.flush()
        for pool in self.store.pools:
            pool.ensure_slack()

    def _flush_unless_deleted(self) -> None:
        with self.core.lock:
            folder = self.store.folder
            if folder is not None and folder.is_open and folder.index.exists():
                self.flush()

    def close(self, flush: Callable[[], None]) -> None:
        folder, recorder = self.store.folder, self.core.recorder
        if folder is not None and folder.is_open:
            flush()
            self._guard.stop_timer()
            try:
                if recorder is not None:
                    recorder.detach(self.sampler)  # Its last snapshot reads items.
            finally:
                folder.close()
                self.store.use(None, None, ())

    def __del__(self) -> None:
        if self.store.folder is not None and not sys.is_finalizing():
            try:
                self._flush_unless_deleted()
            finally:
                self.close(lambda: None)

    def checkpoint(self, index_of: Folder | None = None) -> dict[str, Any]:
        """What a file holds. The index of a folder leaves out what the folder's other files do."""
        self.store.check_open()
        recorder = self.core.recorder
        if recorder is not None and not hasattr(recorder, "state"):
            raise TypeError(f"the recorder {recorder!r:.60} cannot be saved: it has no state()")
        saved = None if recorder is None else archive.with_class(recorder)
        return {"scheme": to_spec(self.sampler.scheme), "recorder": saved, **self.state(index_of)}

    def state(self, index_of: Folder | None = None) -> dict[str, Any]:
        """All but the scheme and the recorder. Hold the lock until the streams are used up."""
        slots = self.core.state.slots_with(STORED)
        return {
            "sampler": self.sampler.state(),
            "storage": [parts.to_data(part) for part in self.store.parts],
            "markers": asdict(self.linker.flags),
            "view_streams": self.view_streams,
            "key": self.keys and self.keys.name,
            "folder": index_of and {"flush_every": index_of.flush_every},
            "items": self.store.state(slots, in_place=index_of is not None),
            "writers": [pending.to_data() for pending in self.writers.values()],
        }


def _rows(values: Any, kept: Ids) -> Any:
    if type(values) is list:
        return [values[row] for row in kept]
    return indexable(values)[kept].view(values.dtype)


def change_all(changes: list[tuple[Contents, Change]]) -> None:
    """Make checked changes. An interrupt must not leave some of them undone."""
    try:
        for contents, change in changes:
            contents.make_change(change)
    except BaseException:
        for contents, change in changes:
            contents.make_change(change)
        raise
