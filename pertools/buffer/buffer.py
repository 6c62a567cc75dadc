"""One sampler joined to one store."""

import atexit
import copy
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.buffer.batch import Batch
from pertools.buffer.priorities import Priorities
from pertools.checkpoint import CheckpointError, archive
from pertools.episode_ends import EndFlags
from pertools.sampling import (
    DEFAULT_SCHEME,
    NO_ROWS,
    Draw,
    Episodes,
    Observer,
    Sampler,
    as_errors,
    checked_scheme,
)
from pertools.schemes import Scheme
from pertools.schemes.spec import from_spec, to_spec
from pertools.storage import Device, Disk, Layout, Storage, Store, Structure, map_leaves, parts
from pertools.storage.backend import Leaves
from pertools.storage.device import torch_device, usable_here
from pertools.storage.folder import INDEX, Folder
from pertools.storage.layout import as_columns, count_items
from pertools.storage.streams import drained
from pertools.support.arrays import integers
from pertools.support.attached import Attached
from pertools.support.checks import fits_in_memory, whole_number
from pertools.support.files import file_path

Ids = NDArray[np.int64]
_RECORDER, _WRITER = "pertools.record.recorder:Recorder", "pertools.writers.base:Writer"
_OWN_STATE = ("_sampler", "_store", "_writers", "_view_streams", "lock", "end_flags")
_on_disk: "weakref.WeakSet[ReplayBuffer]" = weakref.WeakSet()
_new_tuple = tuple.__new__


class View(Protocol):
    """What shapes drawn steps as they are read: a `Window`, `NStep` or `Hindsight`."""

    def check(self, layout: Layout, end_flags: EndFlags) -> Callable[..., Any]:
        """Refuse a layout that does not fit, or return `read(store, links, slots, random)`."""


class ReplayBuffer:
    """Stores up to `capacity` items and replays them as `scheme` says. Threads may share it.

    An item is a dict, tuple or NamedTuple of arrays, scalars and text, nested as you like. A call
    that is refused changes nothing.

    >>> buffer = ReplayBuffer(1000, seed=0)
    >>> item_id = buffer.add({"obs": [0.1, 0.2], "reward": 1.0})
    >>> batch = buffer.sample(4)
    >>> batch.data["obs"].shape
    (4, 2)
    >>> buffer.update(batch.ids, batch.data["reward"] - 0.5)

    Args:
        capacity: How many items it holds before it evicts one, at most 2^30.
        scheme: How items are drawn, weighted and evicted. By default `Proportional()`.
        seed: Anything that seeds NumPy. By default the draws differ from run to run.
        recorder: A `Recorder`, which watches the draws.
        min_size: `sample` refuses until this many items can be drawn, 1 by default.
        example: An item that fixes the fields, shapes and dtypes. By default the first one does.
        storage: `Frames`, `Disk`, `Device`, `Objects` or `Finite`, or a list of them. By default
            an item's numbers lie in one row of memory.
        end_flags: Fields that end an episode, besides those with a usual name, each with its
            meaning: "terminated", "truncated" or "done" (either). `None` makes a field no flag.
        episodes: With `Episodes()` each item is one step, the buffer knows which follows which,
            and `sample` and `get` take a `view`.

    Attributes:
        lock: Every call holds it. Hold it yourself to make several calls as one.
    """

    def __init__(
        self,
        capacity: int,
        scheme: Scheme = DEFAULT_SCHEME,
        *,
        seed: Any = None,
        recorder: Observer | None = None,
        min_size: int = 1,
        example: Any = None,
        storage: Storage = None,
        end_flags: Mapping[str, str | None] | None = None,
        episodes: Episodes | None = None,
    ) -> None:
        wanted, disk = parts.split(storage)
        sampler = Sampler(capacity, scheme, seed=seed, min_size=min_size, episodes=episodes)
        parts.check_eviction(wanted, scheme.evict)
        flags = EndFlags(end_flags)
        layout = None
        if example is not None:
            layout = Layout.of(example, wanted, batched=False, declared=True)
        with Folder.creating(disk) as folder:
            self._join(sampler, Store(sampler.capacity, wanted, folder), flags)
            if layout is not None:
                self._store.adopt(layout)
            self.recorder = recorder
            if folder is not None:
                self.flush()
                _on_disk.add(self)

    def _join(self, sampler: Sampler, store: Store, end_flags: EndFlags) -> None:
        self._sampler, self._store, self.end_flags = sampler, store, end_flags
        self.lock = sampler.lock
        self._writers: dict[str, Any] = {}
        self._view_streams = 0  # how many random streams views have been given
        sampler.serve_storage(_Guard(store))

    @property
    def sampler(self) -> Sampler:
        """The part that knows priorities and ids, but no items."""
        return self._sampler

    @property
    def capacity(self) -> int:
        """How many items it holds before it evicts one."""
        return self._sampler.capacity

    @property
    def scheme(self) -> Scheme:
        """The scheme that it follows."""
        return self._sampler.scheme

    @property
    def recorder(self) -> Any:
        """The `Recorder` that watches it, or None. A buffer that has none can be given one."""
        return self._sampler.recorder

    @recorder.setter
    def recorder(self, recorder: Observer | None) -> None:
        self._sampler.attach(recorder, self._store.fetch)

    @property
    def stale_updates(self) -> int:
        """Errors that came for an item which had already left."""
        return self._sampler.stale_updates

    @property
    def full(self) -> bool:
        """Whether the next item evicts one."""
        return len(self) == self.capacity

    @property
    def priorities(self) -> Priorities:
        """The priorities as a mapping from id to priority, to read and to write."""
        return Priorities(self._sampler)

    @property
    def writers(self) -> Attached:
        """The writers in front of this buffer, by name."""
        return Attached(self, self._writers)

    @property
    def layout(self) -> Layout | None:
        """The items' `structure` and `fields`, with names, shapes and dtypes. None at first."""
        self._store.check_open()
        return self._store.layout

    @property
    def object_fields(self) -> frozenset[str]:
        """The fields that `Objects` names. The whole item is ""."""
        return parts.object_fields(self._store.parts)

    def __len__(self) -> int:
        return len(self._sampler)

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self.capacity:,}, {self.scheme!r})"

    # Adding

    def add(
        self,
        item: Any,
        error: Any = None,
        *,
        drawable: bool = True,
        signals: Mapping[str, Any] | None = None,
        pinned: bool = False,
    ) -> int:
        """Store a copy of one item and return its id.

        Args:
            item: It has the fields and shapes of the first.
            error: Its signed error. By default it gets the scheme's `initial` priority.
            drawable: With `False` it is held back until `sampler.set_drawable`.
            signals: A number for each of the scheme's signals that it names. The others start from
                their declared values, and a name that the scheme does not declare is ignored.
            pinned: With `True` it is never evicted. If every slot is pinned, an add is an error.
        """
        with self.lock:
            sampler, rows = self._sampler, self._store.plain
            if sampler.tracks_episodes and self.end_flags.ends(item):
                return int(self._write(item, None, error, drawable, 1, None, signals, pinned)[0])
            if rows is not None:
                leaves = item if type(item) is rows.read_in_place else rows.structure.flatten(item)
                new_id = sampler.add_row(rows.native, leaves, error, drawable, signals, pinned)
                if new_id is not None:
                    return new_id
            return self._write(item, None, error, drawable, None, None, signals, pinned)

    def extend(
        self,
        items: Any,
        errors: ArrayLike | None = None,
        *,
        drawable: bool = True,
        follows: ArrayLike | None = None,
        ends: ArrayLike | None = None,
        rows: bool | None = None,
        signals: Mapping[str, Any] | None = None,
        pinned: bool = False,
    ) -> Ids:
        """Store several items and return their ids. Of more than can fit, the last are kept.

        >>> buffer = ReplayBuffer(10)
        >>> ids = buffer.extend({"reward": [1.0, 2.0]}, errors=[0.5, -3.0])
        >>> ids = buffer.extend([{"reward": 3.0}, {"reward": 4.0}])
        >>> buffer.at(slice(None))["reward"]
        array([1., 2., 3., 4.])

        Args:
            items: A list of items, or columns: one item's nesting with a leading axis on each
                field. A pandas frame is columns.
            errors: One signed error an item. By default each gets the `initial` priority.
            drawable: With `False` they are held back until `sampler.set_drawable`.
            follows: Each item's previous step as an id, or -1 for none. By default that is the
                item before, unless it ended an episode.
            ends: Which items end an episode. By default their end flags tell. Only `episodes=` and
                schemes that spread priorities use `follows` and `ends`.
            rows: `True` reads a list as items, and `False` as columns. By default a list of plain
                tuples is whichever alone fits; where both do it is columns, with a warning.
            signals: As in `add`, with a number for each item.
            pinned: With `True` they are never evicted.
        """
        with self.lock:
            sampler, store, layout = self._sampler, self._store, self.layout
            structure = None if layout is None else layout.structure
            if rows is not None or type(items) not in (dict, tuple):
                items = as_columns(items, rows, store.parts, structure, store.check)
            structure = structure or Structure.of(items, self.object_fields, batched=True)
            leaves = structure.flatten(items)
            n = count_items(structure, leaves)
            if n == 0 and layout is None:
                return sampler.extend(0, errors).id
            if ends is None and sampler.tracks_episodes and (follows is None or sampler.episodes):
                ends = self.end_flags.ends_of(items, n)
            options = errors, drawable, ends, follows, signals, pinned
            ids = store.plain and sampler.extend_rows(store.plain.native, leaves, n, *options)
            return self._write(items, n, *options) if ids is None else ids

    def _write(self, items: Any, n: int | None, *options: Any) -> Any:
        """Add what the kernel cannot take as it is: `n` items, or for None one without an axis."""
        sampler, store = self._sampler, self._store
        if store.folder is not None:
            store.check_open()
        if store.is_crowded(n or 1):
            self._make_room()
        before, added = (store.layout, store.rows, store.backends), sampler.added
        try:
            if store.layout is None:
                store.adopt(Layout.of(items, store.parts, batched=n is not None))
            leaves = dict(enumerate(store.rows.structure.flatten(items)))
            store.encode(leaves, n)
            ids = None if store.plain else self._write_rows(leaves, n, options)
            if ids is None:
                store.convert(leaves, n, min(added, store.capacity))
                ids = self._write_rows(leaves, n, options)
            if len(store.rows.fields) < len(leaves):  # Some fields are kept by slot.
                store.write(leaves, self._slots_of_new(ids))
            return ids
        except BaseException:
            if sampler.added == added:
                store.use(*before)  # A refused item neither fixes nor widens the layout.
            else:  # An interrupt came after the kernel, so the add has happened.
                newest = sampler.columns(self.ids(slice(added - sampler.added, None)))
                store.write(leaves, newest["slot"][newest["age"] < sampler.added - added])
            raise

    def _write_rows(self, leaves: Leaves, n: int | None, options: tuple[Any, ...]) -> Any:
        """The new id or ids, or None if the leaves need converting first."""
        sampler, rows, (errors, drawable, ends, _, signals, pinned) = (
            self._sampler,
            self._store.rows,
            options,
        )
        values = list(map(leaves.__getitem__, rows.fields))
        if n is None and ends is None:
            return sampler.add_row(rows.native, values, errors, drawable, signals, pinned)
        return sampler.extend_rows(rows.native, values, n, *options)

    def _slots_of_new(self, ids: Any) -> Ids | list[int]:
        """The slots of those items of one add that found room, which are the last."""
        if type(ids) is int:
            return [ids & self._sampler.slot_mask]
        if len(ids) > 1 and not self._sampler.contains(ids[:1])[0]:
            ids = ids[self._sampler.contains(ids)]
        return ids & self._sampler.slot_mask

    def check(self, items: Any) -> None:
        """Raise what `extend` would for these items' fields and values, and store nothing.

        Args:
            items: A list of items, or columns.
        """
        with self.lock:
            store, layout = self._store, self.layout
            structure = None if layout is None else layout.structure
            store.check(as_columns(items, None, store.parts, structure, store.check))

    def end_episode(self) -> None:
        """End the episode of the last `add` or `extend`. A writer ends its own episodes."""
        self._sampler.end_episode()

    # Drawing and updating

    def sample(self, n: int, *, beta: float | None = None, view: View | None = None) -> Batch:
        """Draw n items, with their ids, importance weights and probabilities.

        Args:
            n: The batch size.
            beta: The exponent of the weights for this call. By default the scheme's.
            view: A `Window`, `NStep` or `Hindsight` that shapes each drawn step, in a buffer with
                `episodes=`. Ids, weights and probabilities stay the drawn steps'.
        """
        with self.lock:
            rows = self._store.plain
            if rows is None or view is not None:
                return self._sample_and_read(n, beta, view)
            batch = self._sampler.sample_rows(rows.native, n, beta, Batch)
        if rows.keyed:
            return batch
        return Batch(rows.structure.unflatten(iter(batch[0])), *batch[1:])

    def _sample_and_read(self, n: int, beta: float | None, view: View | None) -> Batch:
        sampler, store, layout = self._sampler, self._store, self.layout
        read = None if view is None else self._reader(view, layout)
        if layout is None:
            return Batch(*sampler.sample_rows(NO_ROWS, n, beta))  # This says that it is empty.
        if type(n) is not int:
            n = whole_number("the batch size", n, 1)
        fits_in_memory("this batch", n * layout.item_bytes, "draw a smaller one")
        if read is None:
            columns, ids, weights, probabilities = sampler.sample_rows(store.rows.native, n, beta)
            data = store.fetch(ids & sampler.slot_mask, None, columns)
        else:
            _, ids, weights, probabilities = sampler.sample_rows(NO_ROWS, n, beta)
            data = read(store, sampler.links, ids & sampler.slot_mask, self._view_stream)
        return _new_tuple(Batch, (data, ids, store.like(weights), probabilities))

    def _reader(self, view: View, layout: Layout | None) -> Callable[..., Any] | None:
        """Refuse a view that this buffer cannot serve. Without a layout there is no reader."""
        if isinstance(view, type) or not hasattr(view, "check"):
            raise TypeError(f"view must be a Window, an NStep or a Hindsight, not {view!r:.60}")
        if self._sampler.episodes is None:
            raise ValueError(
                f"{type(view).__name__} as a view needs to know which step follows which: build "
                "the buffer with episodes=Episodes()"
            )
        return None if layout is None else view.check(layout, self.end_flags)

    def _view_stream(self) -> int:
        """A stream position far from the draws', which follows the seed, `reseed` and a fork."""
        self._view_streams += 1
        return (self._sampler.random_position + self._view_streams * 0xD1342543DE82EF95) % 2**62

    def choose(self, n: int, *, beta: float | None = None) -> Draw:
        """`sample` without fetching the items; `get` fetches them.

        Args:
            n: The batch size.
            beta: The exponent of the weights for this call. By default the scheme's.
        """
        self._store.check_open()
        return self._sampler.sample(n, beta=beta)

    def update(
        self,
        ids: ArrayLike,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Mapping[str, Any] | None = None,
    ) -> None:
        """Give items new signed errors.

        Args:
            ids: As `sample` gave them. Of duplicates the last wins, and an item that has since
                left is passed over and counted in `stale_updates`.
            errors: Real numbers of shape (n,) or (n, 1), as an array or a tensor. With None only
                the `signals` change.
            reduce: With "mean" or "max" an item may have several errors, and gets the mean or the
                largest of their sizes.
            signals: For each of the scheme's signals that it names, a number an item. The others
                stay, and a name that the scheme does not declare is ignored.
        """
        self._sampler.update_rows(ids, errors, reduce, signals)

    def recompute(
        self, errors_of: Callable[[Any], Any], chunk_size: int = 1024, *, reduce: str | None = None
    ) -> None:
        """Give every item a fresh error. They take effect together, or if one is refused, none.

        Args:
            errors_of: Takes items with a leading axis, and returns their errors. Other threads go
                on while it runs.
            chunk_size: How many items it gets at a time, 1,024 by default.
            reduce: As in `update`.
        """
        if not callable(errors_of):
            raise TypeError(f"errors_of must be a function of items, not {errors_of!r:.60}")
        step, stored = whole_number("chunk_size", chunk_size, 1), self._sampler.ids()
        ids, errors = [stored[:0]], [np.zeros(0, np.float64)]
        for start in range(0, len(stored), step):
            chunk = stored[start : start + step]
            with self.lock:
                chunk = chunk[self._sampler.contains(chunk)]
                data = self.get(chunk)
            if len(chunk):
                errors.append(as_errors(errors_of(data), len(chunk), "item", reduce).copy())
                ids.append(chunk)
        self._sampler.update(np.concatenate(ids), np.concatenate(errors))

    def set_scheme(self, scheme: Scheme) -> None:
        """Follow another scheme from now on, from the stored errors. O(N).

        Args:
            scheme: Any scheme. With `Frames` it must evict the oldest item.
        """
        self._sampler.set_scheme(scheme)

    def reseed(self, seed: Any) -> None:
        """Start the random stream that a new buffer with this seed has.

        Args:
            seed: Anything that seeds NumPy, or None for an unrepeatable stream.
        """
        with self.lock:
            self._sampler.reseed(seed)
            self._view_streams = 0

    # The stored items

    def get(self, ids: ArrayLike, *, view: View | None = None) -> Any:
        """Copies of stored items, with a leading axis.

        Args:
            ids: One id or several. An item that has left is an error.
            view: As in `sample`.
        """
        with self.lock:
            sampler, store, layout = self._sampler, self._store, self.layout
            read = None if view is None else self._reader(view, layout)
            slots = sampler.slots(ids)
            if read is None:
                return store.fetch(slots)
            return read(store, sampler.links, slots, self._view_stream)

    def set(self, ids: ArrayLike, fields: Any) -> None:
        """Overwrite some fields of stored items. Their ids, priorities and episodes stay.

        >>> buffer = ReplayBuffer(10)
        >>> ids = buffer.extend({"obs": [1.0, 2.0], "state": [0.0, 0.0]})
        >>> buffer.set(ids[1:], {"state": [0.5]})
        >>> buffer.get(ids)["state"]
        array([0. , 0.5])

        Args:
            ids: Of duplicates the last wins, and an item that has left is passed over.
            fields: A dict of the new values, each with a leading axis; for one integer id they
                need none. A nested field is `{"obs": {"image": ...}}` or `{"obs.image": ...}`.
        """
        with self.lock:
            sampler, store, checked = self._sampler, self._store, integers(ids, "ids")
            slots = np.where(sampler.still_stored(checked), checked & sampler.slot_mask, -1)
            leaves = store.known_layout().some_leaves(fields, batched=np.ndim(ids) > 0)
            if store.is_crowded(len(slots)):
                self._make_room()
            store.overwrite(leaves, slots, min(sampler.added, store.capacity))

    def ids(self, positions: ArrayLike | slice | None = None) -> Ids:
        """The ids of stored items.

        Args:
            positions: One, several or a slice; 0 is the oldest and -1 the newest. By default all,
                oldest first.
        """
        with self.lock:
            if isinstance(positions, slice):
                positions = np.arange(*positions.indices(len(self)))
            return self._sampler.ids(positions)

    def at(self, positions: ArrayLike | slice) -> Any:
        """A copy of the item at one position; for several or a slice, with a leading axis.

        Args:
            positions: 0 is the oldest and -1 the newest.
        """
        if isinstance(positions, slice) or np.ndim(positions) > 0:
            with self.lock:
                return self.get(self.ids(positions))
        return map_leaves(lambda leaf: leaf[0], self.at(integers(positions, "positions")))

    def snapshot(self) -> Any:
        """A DataFrame with one row for each stored item, oldest first.

        Its columns are `id`, `slot`, `age` (items added since), `error` (NaN before the first),
        `priority`, `probability`, `replays`, `since_update` (calls of `sample`) and `drawable`;
        then one for each of the scheme's signals, `pinned` while any item is, and `sample_age` if
        items fade by that clock.
        """
        return self._sampler.snapshot()

    def pin(self, ids: ArrayLike, pinned: bool = True) -> None:
        """Keep items from eviction. They are drawn as ever, and leave by `remove` or `clear`.

        Args:
            ids: One id or several. An item that has already left is passed over.
            pinned: `True`, the default, pins them, and `False` lets them be evicted again.
        """
        self._sampler.pin(ids, pinned)

    def remove(self, ids: ArrayLike) -> None:
        """Drop these items. New items fill their slots before anything is evicted.

        Args:
            ids: One id or several. An item that has already left is passed over.
        """
        self._sampler.remove(ids)

    def clear(self) -> None:
        """Drop every item, and the writers' pending steps. Schedules and layout stay."""
        with self.lock:
            self._store.check_open()
            for writer in self.writers.values():
                writer.discard()
            self._sampler.clear()
            if self._store.folder is None:
                self.flush()

    # Folders

    def flush(self) -> None:
        """Make the present state the one that a `Disk` folder reopens with. O(N)."""
        with self.lock:
            store, folder = self._store, self._store.folder
            if folder is not None:
                folder.check_open()
                folder.sync()
                archive.write(folder.index, self._checkpoint(folder))
                folder.flushed = time.monotonic()
            if store.plain is None:  # Only now does no index need what evicted items took.
                store.sweep(self._sampler.stored_slots())

    def _make_room(self) -> None:
        self.flush()
        for pool in self._store.pools:
            pool.ensure_slack()

    def close(self) -> None:
        """Flush a buffer on disk and give up its folder. One in memory needs no closing."""
        with self.lock:
            folder = self._store.folder
            if folder is not None and folder.is_open:
                self.flush()
                self._give_up(folder)

    def _give_up(self, folder: Folder) -> None:
        try:
            if hasattr(self.recorder, "detach"):
                self.recorder.detach(self._sampler)  # Its last look reads items.
        finally:
            folder.close()
            self._store.use(None, None, ())

    def _flush_unless_deleted(self) -> None:
        folder = self._store.folder
        if folder is not None and folder.is_open and folder.index.exists():
            self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        folder = self._store.folder if hasattr(self, "_store") else None
        if folder is not None and folder.is_open and not sys.is_finalizing():
            try:
                self._flush_unless_deleted()
            finally:
                self._give_up(folder)

    # Checkpoints and copies

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state to one file, atomically. Other threads wait meanwhile.

        Args:
            path: The file. Its folder is made if need be.
        """
        with self.lock:
            folder = self._store.folder
            if folder is not None and file_path(path).resolve() in (folder.path, folder.index):
                self.flush()
            else:
                archive.write(path, self._checkpoint())

    def _checkpoint(self, index_of: Folder | None = None) -> dict[str, Any]:
        """What a file holds. The index of a folder leaves out what the folder's other files do."""
        self._store.check_open()
        recorder = self.recorder
        if recorder is not None and not hasattr(recorder, "state"):
            raise TypeError(f"the recorder {recorder!r:.60} cannot be saved: it has no state()")
        saved = None if recorder is None else archive.with_class(recorder)
        return {"scheme": to_spec(self.scheme), "recorder": saved, **self._state(index_of)}

    def _state(self, index_of: Folder | None = None) -> dict[str, Any]:
        """All but the scheme and the recorder. Hold the lock until the streams are used up."""
        sampler, store = self._sampler, self._store
        return {
            "sampler": sampler.state(),
            "storage": [parts.to_data(part) for part in store.parts],
            "end_flags": self.end_flags.named,
            "view_streams": self._view_streams,
            "folder": index_of and {"flush_every": index_of.flush_every},
            "items": store.state(sampler.stored_slots(), in_place=index_of is not None),
            "writers": [archive.with_class(writer) for writer in self.writers.values()],
        }

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        storage: Disk | Device | None = None,
        scheme: Scheme | None = None,
    ) -> Self:
        """The buffer that `save` wrote to a file, or that lives in a `Disk` folder.

        It goes on bit for bit as the saved one would have.

        Args:
            path: The file or the folder.
            allow_pickle: Needed for items that are Python objects, but not for numbers and text.
                Unpickling can run any code.
            storage: A `Disk` or `Device` to load a file's items into. By default they go to memory,
                or to the saved `Device`; on a machine without it, to the CPU with a warning.
            scheme: The saved scheme, if its class is your own and has moved. `load` imports none
                of your modules, so otherwise import that one first.

        Raises:
            CheckpointError: The file is damaged, newer, or no checkpoint.
        """
        source = file_path(path)
        if not source.is_dir():
            with (
                archive.read(source, allow_pickle=allow_pickle) as state,
                cls._loading(state, source, allow_pickle, storage, scheme) as buffer,
            ):
                return buffer
        if not (source / INDEX).is_file():
            raise CheckpointError(f"the folder {source} holds no buffer: it has no {INDEX}")
        if storage is not None:
            raise ValueError(
                "a folder is opened where it lies; to move its buffer, save and load it"
            )
        with (
            Folder.opening(source) as folder,
            archive.read(folder.index, allow_pickle=allow_pickle) as state,
        ):
            scheme, recorder = _scheme_and_recorder(state, source, scheme, allow_pickle)
            if not state["folder"]:
                raise CheckpointError(f"{folder.index} is a whole checkpoint: load it as a file")
            folder.flush_every = state["folder"]["flush_every"]
            return cls._restored(state, scheme, recorder, folder, source)

    @classmethod
    @contextmanager
    def _loading(
        cls, state: Any, source: Path, allow_pickle: bool, storage: Any, scheme: Scheme | None
    ) -> Iterator[Self]:
        """The buffer of a whole checkpoint. If the block fails, a new folder is left empty."""
        if not isinstance(storage, Disk | Device | None):
            raise TypeError(
                f"a checkpoint knows its storage; only a Disk or Device is added, not {storage!r}"
            )
        scheme, recorder = _scheme_and_recorder(state, source, scheme, allow_pickle)
        if state["folder"]:
            raise CheckpointError(
                f"{source} is the index of a buffer on disk: load its folder instead"
            )
        if isinstance(storage, Device):
            torch_device(storage)  # One that was asked for gets no stand-in.
        if storage is not None:
            state["storage"] = parts.moved(state["storage"], storage)
        with Folder.creating(storage if isinstance(storage, Disk) else None) as folder:
            buffer = cls._restored(state, scheme, recorder, folder, source)
            if folder is not None:
                buffer.flush()
            yield buffer

    @classmethod
    def _restored(
        cls, state: Any, scheme: Scheme, recorder: Any, folder: Folder | None, source: Path
    ) -> Self:
        try:
            buffer = restore(cls, state, scheme, recorder, folder)
        except (LookupError, AttributeError):
            with archive.reading(source):
                raise
        if folder is not None:
            _on_disk.add(buffer)
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy holds all of the items, and lives in memory."""
        with self.lock:
            self._store.check_open()
            if self._store.folder is not None:
                size = sum(pool.used * pool.size for pool in self._store.pools)
                fits_in_memory("a copy of this buffer", size, "save it to a file instead")
            state = self._state()
            state["items"] = map_leaves(drained, state["items"])
            arguments = type(self), state, self._sampler.scheme, self._sampler.recorder
        added = {name: value for name, value in vars(self).items() if name not in _OWN_STATE}
        return restore, arguments, added or None

    def __copy__(self) -> Self:
        return copy.deepcopy(self)


class _Guard:
    """What a sampler asks before it changes. Unlike the buffer, this refers to no sampler."""

    def __init__(self, store: Store) -> None:
        self._store, self.can_close = store, store.folder is not None
        self.check_open = store.check_open

    def check_scheme(self, scheme: Scheme) -> None:
        parts.check_eviction(self._store.parts, scheme.evict)
        if self.can_close:
            to_spec(scheme)  # The next flush must be able to write it.


def restore(
    cls: Any, state: dict[str, Any], scheme: Scheme, recorder: Any, folder: Folder | None = None
) -> Any:
    """The buffer that had this state. Pickles name this function and its arguments."""
    buffer, sampler = cls.__new__(cls), Sampler.from_state(state["sampler"], scheme)
    wanted = usable_here(tuple(map(parts.from_data, state["storage"])))
    store = Store(sampler.capacity, wanted, folder)
    if state["items"] is not None:
        store.restore(state["items"], sampler.stored_slots(), in_place=bool(state["folder"]))
    buffer._join(sampler, store, EndFlags(state.get("end_flags")))
    buffer._view_streams, buffer.recorder = state.get("view_streams", 0), recorder
    for saved in state["writers"]:
        archive.saved_class(saved, _WRITER).from_state(buffer, saved["state"])
    return buffer


def _scheme_and_recorder(
    state: Any, source: Path, scheme: Scheme | None, allow_pickle: bool
) -> tuple[Scheme, Any]:
    """What a pickle holds as objects, and a checkpoint as plain data."""
    with archive.reading(source):
        if "mix" in state:
            raise CheckpointError(f"{source} holds a Mix: use Mix.load")
        spec, saved, _ = state["scheme"], state["recorder"], state["folder"]
        fields = state["items"]["fields"] if state["items"] else []
        if any(field["kind"] == "object" for field in fields):
            archive.require_pickle(allow_pickle, source)
    if scheme is None:
        try:
            scheme = from_spec(spec)
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"cannot build the saved scheme: {error}, or pass it as load(path, scheme=...)"
            ) from error
    elif _without_modules(to_spec(checked_scheme(scheme))) != _without_modules(spec):
        raise ValueError(
            f"the buffer was saved under {spec}, not {scheme!r}; load it with that, and then call "
            "set_scheme"
        )
    return scheme, saved and archive.saved_class(saved, _RECORDER).from_state(saved["state"])


def _without_modules(spec: Any) -> Any:
    if not isinstance(spec, dict):
        return spec
    name = spec["type"].replace(":", ".").rpartition(".")[2]
    return {key: _without_modules(value) for key, value in spec.items()} | {"type": name}


@atexit.register
def _flush_all() -> None:
    for buffer in list(_on_disk):
        buffer._flush_unless_deleted()
