"""What a buffer is made of, and how that outlives a process: files, folders, pickles, copies."""

import atexit
import copy
import os
import sys
import time
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pertools.checkpoint import contents
from pertools.sampling import Sampler, checked_scheme
from pertools.schemes import Scheme
from pertools.schemes.spec import to_spec
from pertools.storage.folder import Folder
from pertools.storage.packed import PackedRows
from pertools.storage.parts import Disk, check_eviction
from pertools.storage.store import Store
from pertools.storage.streams import drained
from pertools.storage.structure import choices
from pertools.support.attached import Attached
from pertools.support.checks import fits_in_memory
from pertools.support.files import file_path

_OWN_STATE = (
    "_sampler",
    "lock",
    "end_flags",
    "_writers",
    "_parts",
    "_store",
    "_rows",
    "_folder",
    "_guard",
)
_on_disk: "weakref.WeakSet[Persistent]" = weakref.WeakSet()


class Guard:
    """What a sampler and its recorder know of the storage. It does not keep the buffer alive."""

    def __init__(self, parts: tuple[Any, ...], folder: Folder | None) -> None:
        self.parts, self.folder, self.can_close = parts, folder, folder is not None
        self.store: Store | None = None

    def check_open(self) -> None:
        if self.folder is not None:
            self.folder.check_open()

    def check_scheme(self, scheme: Any) -> None:
        check_eviction(self.parts, scheme.evict)
        if self.folder is not None:
            to_spec(scheme)  # The next flush must be able to write it.

    def fetch(self, slots: NDArray[np.int64], field: str | None = None) -> Any:
        """The items in these slots, or one of their fields."""
        self.check_open()
        if (store := self.store) is None:
            raise ValueError("the buffer is empty and has no layout yet: add an item first")
        if field is None:
            return store.read(slots)
        if field not in (names := [leaf.field.name for leaf in store.leaves]):
            raise ValueError(f"the items have no field {field!r}: {choices(field, names)}")
        values = store.rows.columns[i := names.index(field)][slots]
        return store.codecs[i].decode(np.ascontiguousarray(values)) if i in store.codecs else values


class Persistent:
    """The base class of `ReplayBuffer`."""

    def _start(self, sampler: Sampler, parts: tuple[Any, ...], folder: Folder | None) -> None:
        self._sampler, self._parts = sampler, parts
        self.lock = sampler.lock  # Hold it to make several calls as one.
        self._writers: dict[str, Any] = {}
        self._store: Store | None = None
        self._rows: PackedRows | None = None  # the store's rows, if they are all there is to it
        self._folder: Folder | None = None
        self._guard = Guard(parts, folder)
        sampler.serve_storage(self._guard)

    @property
    def writers(self) -> Attached:
        """The writers in front of this buffer, by name."""
        return Attached(self, self._writers)

    def _use(self, store: Store | None) -> None:
        self._rows = None  # An interrupt here leaves the slower way, which is always right.
        self._store = self._guard.store = store
        self._rows = store.rows if store is not None and store.is_plain else None

    def _checked_store(self) -> Store | None:
        if self._folder is not None:
            self._folder.check_open()
        return self._store

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole state to one file, atomically. Other threads wait meanwhile."""
        with self.lock:
            self._checked_store()
            if self._folder and file_path(path).resolve() in (
                self._folder.path,
                self._folder.index,
            ):
                self.flush()
            else:
                contents.save(self, path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        storage: Disk | None = None,
        scheme: Scheme | None = None,
    ) -> Self:
        """The buffer that `save` wrote to a file, or that lives in a `Disk` folder.

        Args:
            allow_pickle: Needed for items that are objects. Unpickling can run any code.
            storage: A `Disk` to load a file's items into, instead of memory.
            scheme: The saved scheme, if its class is your own and has moved.
        """
        if not isinstance(storage, Disk | None):
            raise TypeError(
                f"a checkpoint knows its storage; only a Disk is added, not {storage!r}"
            )
        if not isinstance(allow_pickle, bool):
            raise TypeError(f"allow_pickle must be True or False, not {allow_pickle!r}")
        scheme = None if scheme is None else checked_scheme(scheme)
        return contents.load(cls, file_path(path), storage, scheme, allow_pickle)

    def flush(self) -> None:
        """Make the present state the one that a `Disk` folder reopens with. O(N)."""
        with self.lock:
            self._checked_store()
            self._tidy()

    def close(self) -> None:
        """Flush a buffer on disk and give up its folder. One in memory needs no closing."""
        with self.lock:
            if self._folder is not None and self._folder.is_open:
                self._tidy()
                self._close_folder(self._folder)
                self._use(None)

    def _close_folder(self, folder: Folder) -> None:
        try:
            if hasattr(recorder := self._sampler.recorder, "detach"):
                recorder.detach(self._sampler)  # Its last look reads items.
        finally:
            folder.close()

    def _settle_in(self, folder: Folder, *, flush: bool) -> None:
        self._folder = folder
        if flush:
            self._tidy()
        _on_disk.add(self)

    def _stored_slots(self) -> NDArray[np.int64]:
        return self._sampler.stored_slots()

    def _tidy(self) -> None:
        """Free what evicted items took. On disk, first write an index that no longer needs it."""
        if self._folder is not None:
            self._folder.sync()
            contents.save(self, self._folder.index, in_place=True)
            self._folder.flushed = time.monotonic()
        if self._store is not None and self._store.codecs:
            self._store.sweep(self._stored_slots())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        folder = getattr(self, "_folder", None)
        if folder is not None and folder.is_open and not sys.is_finalizing():
            try:
                _flush_unless_deleted(self)
            finally:
                self._close_folder(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy holds all of the items, and lives in memory."""
        with self.lock:
            store = self._checked_store()
            if store is not None and self._folder is not None:
                size = sum(pool.used * pool.size for pool in store.pools)
                fits_in_memory("a copy of this buffer", size, "save it to a file instead")
            state = drained(contents.capture(self))
            arguments = type(self), state, self._sampler.scheme, self._sampler.recorder
        added = {name: value for name, value in vars(self).items() if name not in _OWN_STATE}
        return contents.restore, arguments, added or None

    def __copy__(self) -> Self:
        return copy.deepcopy(self)


def _flush_unless_deleted(buffer: Persistent) -> None:
    folder = buffer._folder
    if folder is not None and folder.is_open and folder.index.exists():
        buffer.flush()


@atexit.register
def _flush_all() -> None:
    for buffer in list(_on_disk):
        _flush_unless_deleted(buffer)
