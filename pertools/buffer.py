"""One sampler joined to one storage."""

import sysconfig
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.batch import Batch
from pertools.checkpoint.persistent import Persistent
from pertools.episode_ends import EndFlags
from pertools.priorities import Priorities, recompute
from pertools.sampling import DEFAULT_SCHEME, NO_ROWS, Draw, Observer, Sampler
from pertools.schemes import Scheme
from pertools.storage.folder import Folder
from pertools.storage.layout import as_columns, count_items, describe, object_fields, structure_of
from pertools.storage.parts import Storage, check_eviction, split_parts
from pertools.storage.store import Store, check_items
from pertools.support.arrays import integers
from pertools.support.checks import fits_in_memory, whole_number

__all__ = ["Batch", "ReplayBuffer"]

Ids = NDArray[np.int64]
_new_tuple = tuple.__new__
# The kernel reads a dict's arrays without owning them. Only the GIL keeps another thread from
# freeing one meanwhile, so without it the kernel gets a list of its own.
_READ_IN_PLACE = None if sysconfig.get_config_var("Py_GIL_DISABLED") else dict


class ReplayBuffer(Persistent):
    """Stores up to `capacity` items and replays them as `scheme` says. Threads may share it.

    >>> buffer = ReplayBuffer(1000, seed=0)
    >>> item_id = buffer.add({"obs": [0.1, 0.2], "reward": 1.0})
    >>> batch = buffer.sample(4)
    >>> buffer.update(batch.ids, batch.data["reward"] - 0.5)

    Args:
        recorder: A `Recorder`, which watches the draws.
        min_size: `sample` refuses until this many items can be drawn.
        example: An item that fixes the fields, shapes and dtypes. By default the first one does.
        storage: `Frames`, `Disk`, `Objects` or `Finite`, or a list of them.
        end_flags: Fields that end an episode, besides those with a usual name, each with its
            meaning: "terminated", "truncated" or "done" (either). `None` makes a field no flag.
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
    ) -> None:
        parts, disk = split_parts(storage)
        sampler = Sampler(capacity, scheme, seed=seed, min_size=min_size)
        self.end_flags = EndFlags(end_flags)
        check_eviction(parts, scheme.evict)
        layout = None if example is None else describe(example, parts, batched=False, declared=True)
        folder = None if disk is None else Folder.create(disk)
        try:
            self._start(sampler, parts, folder)
            if layout is not None:
                self._use(Store(self.capacity, *layout, folder).reserve())
            self._sampler.attach(recorder, self.get)
            if folder is not None:
                self._settle_in(folder, flush=True)
        except BaseException:
            if folder is not None:
                folder.erase()
                folder.close()
            raise

    @property
    def sampler(self) -> Sampler:
        return self._sampler

    @property
    def capacity(self) -> int:
        return self._sampler.capacity

    @property
    def scheme(self) -> Scheme:
        return self._sampler.scheme

    @property
    def recorder(self) -> Any:
        return self._sampler.recorder

    @property
    def stale_updates(self) -> int:
        """Errors that came for an item which had already left."""
        return self._sampler.stale_updates

    @property
    def full(self) -> bool:
        return len(self) == self.capacity

    @property
    def priorities(self) -> Priorities:
        """The priorities as a mapping from id to priority, to read and to write."""
        return Priorities(self._sampler)

    @property
    def object_fields(self) -> frozenset[str]:
        """The fields that `Objects` names. The whole item is ""."""
        return object_fields(self._parts)

    def __len__(self) -> int:
        return len(self._sampler)

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self.capacity:,}, {self.scheme!r})"

    def add(self, item: Any, error: Any = None, *, drawable: bool = True) -> int:
        """Store a copy of one item and return its id."""
        with self.lock:
            rows, sampler = self._rows, self._sampler
            if sampler.tracks_episodes and self.end_flags.ends(item):
                ids = self._write(sampler.extend_rows, item, None, None, error, drawable, 1, None)
                return int(ids[0])
            if rows is not None:
                in_place = rows.keyed and type(item) is _READ_IN_PLACE
                leaves = item if in_place else rows.structure.flatten(item)
                new_id = sampler.add_row(rows.address, leaves, error, drawable)
                if new_id is not None:
                    return new_id
            return self._write(sampler.add_row, item, None, error, drawable)

    def extend(
        self,
        items: Any,
        errors: ArrayLike | None = None,
        *,
        drawable: bool = True,
        follows: ArrayLike | None = None,
        rows: bool | None = None,
    ) -> Ids:
        """Store several items, given as a list or with a leading axis, and return their ids.

        For a scheme that spreads priorities, `follows` gives each item's previous step as an id,
        or -1. By default that is the item before, unless it ended an episode.
        """
        with self.lock:
            packed, sampler, store = self._rows, self._sampler, self._checked_store()
            structure = None if store is None else store.structure
            if rows is not None or type(items) is not dict:
                items = as_columns(items, rows, self._parts, structure, self._check_columns)
            structure = structure or structure_of(items, self._parts, batched=True)
            leaves = structure.flatten(items)
            n = count_items(structure, leaves)
            if n == 0 and store is None:
                return sampler.extend(0, errors).id
            linked = follows is None and sampler.tracks_episodes
            ends = self.end_flags.ends_of(items, n) if linked else None
            if packed is not None:
                ids = sampler.extend_rows(
                    packed.address, leaves, n, errors, drawable, ends, follows
                )
                if ids is not None:
                    return ids
            return self._write(sampler.extend_rows, items, n, n, errors, drawable, ends, follows)

    def _write(self, commit: Callable[..., Any], item: Any, n: int | None, *rest: Any) -> Any:
        """Encode and convert what the kernels cannot take as it is, and then `commit` it."""
        before, sampler = self._checked_store(), self._sampler
        store = self._first_store(item, n) if before is None else before
        if store is before and not store.is_plain and store.crowded(n or 1):
            self._tidy()
            for pool in store.pools:
                pool.ensure_slack()
        leaves = store.encode(item, n)
        if store is before and not store.is_plain:
            result = commit(store.rows.address, leaves, *rest)
            if result is not None:
                return result
        added = sampler.added
        store, leaves = store.prepare(leaves, n, min(added, self.capacity))
        try:
            self._use(store)
            return commit(store.rows.address, leaves, *rest)
        finally:
            if sampler.added == added:  # A refused item neither fixes nor widens the layout.
                self._use(before)

    def _first_store(self, item: Any, n: int | None) -> Store:
        layout = describe(item, self._parts, batched=n is not None)
        if self._folder is not None:
            self._folder.erase(keep_index=True)  # A refused first item may have left files.
        return Store(self.capacity, *layout, self._folder).reserve()

    def check(self, items: Any) -> None:
        """Raise what `extend` would for these items' fields and values, and store nothing."""
        with self.lock:
            store = self._checked_store()
            structure = None if store is None else store.structure
            self._check_columns(
                as_columns(items, None, self._parts, structure, self._check_columns)
            )

    def _check_columns(self, items: Any) -> None:
        if (store := self._store) is None:
            check_items(*describe(items, self._parts, batched=True), items)
        else:
            used = min(self._sampler.added, self.capacity)
            columns = [column[:used] for column in store.rows.columns]
            check_items(store.structure, store.leaves_now(), items, columns)

    def sample(self, n: int, *, beta: float | None = None) -> Batch:
        """Draw n items. `beta` replaces the scheme's for this call."""
        with self.lock:
            rows = self._rows
            if rows is None:
                return self._sample_encoded(n, beta)
            batch = self._sampler.sample_rows(rows.address, n, beta)
        if rows.keyed:
            return _new_tuple(Batch, batch)
        return Batch(rows.structure.unflatten(iter(batch[0])), *batch[1:])

    def _sample_encoded(self, n: int, beta: float | None) -> Batch:
        store, n = self._checked_store(), whole_number("the batch size", n, 1)
        if store is not None:
            fits_in_memory("this batch", n * store.item_bytes, "draw a smaller one")
        data, *rest = self._sampler.sample_rows(store.rows.address if store else NO_ROWS, n, beta)
        return Batch(store.decode(data) if store else data, *rest)

    def choose(self, n: int, *, beta: float | None = None) -> Draw:
        """`sample` without fetching the items; `get` fetches them."""
        self._checked_store()
        return self._sampler.sample(n, beta=beta)

    def reseed(self, seed: Any) -> None:
        """Start the random stream that a new buffer with this `seed` has."""
        self._sampler.reseed(seed)

    def update(self, ids: ArrayLike, errors: ArrayLike, *, reduce: str | None = None) -> None:
        """Give items new signed errors. Of duplicate ids the last wins; a late one is ignored.

        With `reduce="mean"`, an item may have several errors, and gets the mean of their sizes.
        """
        self._sampler.update(ids, errors, reduce=reduce)

    def recompute(
        self, errors_of: Callable[[Any], Any], chunk_size: int = 1024, *, reduce: str | None = None
    ) -> None:
        """Give every item the error that `errors_of(data)` computes, `chunk_size` at a time.

        Other threads go on meanwhile. The errors take effect together, or if one is refused, none.
        """
        recompute(self._sampler, self.get, errors_of, chunk_size, reduce)

    def get(self, ids: ArrayLike) -> Any:
        """Copies of stored items, with a leading axis."""
        with self.lock:
            store, slots = self._checked_store(), self._sampler.slots(ids)
            if store is None:
                raise ValueError("the buffer is empty and has no layout yet: add an item first")
            return store.read(slots)

    def ids(self, positions: ArrayLike | slice | None = None) -> Ids:
        """The ids at these positions (0 the oldest, -1 the newest), or all, oldest first."""
        with self.lock:
            if isinstance(positions, slice):
                positions = np.arange(*positions.indices(len(self)))
            return self._sampler.ids(positions)

    def at(self, positions: ArrayLike | slice) -> Any:
        """A copy of the item at one position; for several or a slice, with a leading axis."""
        with self.lock:
            several = isinstance(positions, slice) or np.ndim(positions) > 0
            data = self.get(self.ids(positions if several else integers(positions, "positions")))
            if several or self._store is None:
                return data
            structure = self._store.structure
        return structure.unflatten(leaf[0] for leaf in structure.flatten(data))

    def remove(self, ids: ArrayLike) -> None:
        """Drop these items. One that has already left is passed over."""
        self._sampler.remove(ids)

    def clear(self) -> None:
        """Drop every item, and the writers' pending steps. Schedules and layout stay."""
        with self.lock:
            store = self._checked_store()
            for writer in self.writers.values():
                writer.discard()
            self._sampler.clear()
            if store is not None and self._folder is None:
                self._tidy()

    def end_episode(self) -> None:
        """The next item does not follow the last. Only schemes that spread priorities care."""
        self._sampler.end_episode()

    def set_scheme(self, scheme: Scheme) -> None:
        """Follow another scheme from now on, from the stored errors. O(N)."""
        self._sampler.set_scheme(scheme)

    def snapshot(self) -> Any:
        """A DataFrame with one row for each stored item, oldest first."""
        return self._sampler.snapshot()
