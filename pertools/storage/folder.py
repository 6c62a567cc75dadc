"""The folder of a buffer on disk: its lock, its files, and the room that they need."""

import gc
import mmap
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pertools.native.cpython import leak
from pertools.storage.parts import Disk
from pertools.support.checks import TooLargeError
from pertools.support.files import check_free_folder
from pertools.support.processes import call_in_child

INDEX, _LOCK, _DATABASE = "pertools-index.zip", "pertools.lock", "pertools-objects.sqlite"
_OURS = r"pertools-(cells-\d+-\d+\.bin|objects\.sqlite(-\w+)?|index\.zip(\..+\.partial)?)"
# The garbage collector must not finalize a lock or a database before their buffer has flushed.
_open: set["Folder"] = set()


class Folder:
    """Locked from when it is made until `close`."""

    def __init__(self, path: str | os.PathLike[str], flush_every: float) -> None:
        from filelock import FileLock

        self.path, self.flush_every = Path(path).resolve(), flush_every
        self.index = self.path / INDEX
        self._maps: dict[Path, mmap.mmap] = {}
        self._database: sqlite3.Connection | None = None
        self._lock = FileLock(self.path / _LOCK, timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except TimeoutError:
            gc.collect()  # The last user may be a buffer that nothing refers to any more.
            try:
                self._lock.acquire()
            except TimeoutError:
                raise ValueError(
                    f"the folder {self.path} is in use by another buffer; close that one, or give "
                    "each buffer a folder of its own"
                ) from None
        self._owner: int | None = os.getpid()
        self.flushed = time.monotonic()
        _open.add(self)
        call_in_child(self)

    def after_fork(self) -> None:
        """Leak what the parent has open. Closing it would write to the database, or unlock."""
        leak(self._database)
        leak(self._lock)

    @classmethod
    @contextmanager
    def opening(cls, path: Path, flush_every: float = 0.0) -> Iterator["Folder"]:
        """A folder that stays open after the block, unless the block fails."""
        folder = cls(path, flush_every)
        try:
            yield folder
        except BaseException:
            folder.close()
            raise

    @classmethod
    @contextmanager
    def creating(cls, disk: Disk | None) -> Iterator["Folder | None"]:
        """An empty folder for `disk`, or None for none. A block that fails leaves it empty."""
        if disk is None:
            yield None
            return
        path = Path(disk.folder)
        if not (path / INDEX).exists():
            check_free_folder(path, "buffer", ours=f"{_OURS}|{re.escape(_LOCK)}")
        path.mkdir(parents=True, exist_ok=True)
        with cls.opening(path, disk.flush_every) as folder:
            if folder.index.exists() and not disk.overwrite:
                raise ValueError(
                    f"the folder {path} already holds a buffer; open it with "
                    "ReplayBuffer.load(folder), or replace it with Disk(folder, overwrite=True)"
                )
            folder.erase()
            try:
                yield folder
            except BaseException:
                folder.erase()
                raise

    @property
    def is_open(self) -> bool:
        return self._owner == os.getpid()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.flushed >= self.flush_every

    def check_open(self) -> None:
        if self._owner is None:
            raise ValueError(
                f"the buffer is closed; ReplayBuffer.load({str(self.path)!r}) opens it"
            )
        if not self.is_open:
            raise ValueError(f"the buffer in {self.path} belongs to the process that opened it")

    def check_room(self, what: str, size: int) -> None:
        free = shutil.disk_usage(self.path).free
        if size > free:
            raise TooLargeError(
                f"{what} needs {size / 1e9:,.2f} GB in {self.path}, and that disk has "
                f"{free / 1e9:,.2f} GB free; lower the capacity, or choose another disk"
            )

    def new_cells(self, pool: int, block: int, size: int) -> int:
        self.check_room("a further file of frames or items", size)
        if (unused := self._maps.pop(self._cells(pool, block), None)) is not None:
            unused.close()  # An interrupt left it.
        with self._cells(pool, block).open("wb") as file:
            # Without real blocks behind it, a write to the map on a full disk kills the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.truncate(size)
        return self.old_cells(pool, block, size)

    def old_cells(self, pool: int, block: int, size: int) -> int:
        """Map a file and return its address, which holds until `close` or `erase`."""
        path = self._cells(pool, block)
        if not path.is_file() or path.stat().st_size != size:
            raise ValueError(f"the buffer's folder is damaged: {path} is missing or cut short")
        with path.open("r+b") as file:
            self._maps[path] = pages = mmap.mmap(file.fileno(), size)
        if hasattr(mmap, "MADV_RANDOM"):
            pages.madvise(mmap.MADV_RANDOM)  # Reading ahead of a random draw only wastes memory.
        return np.frombuffer(pages, np.uint8).ctypes.data

    def _cells(self, pool: int, block: int) -> Path:
        return self.path / f"pertools-cells-{pool}-{block}.bin"

    def query(self, statement: str, *values: Any) -> tuple[list[Any], Any]:
        """The rows that one SQL statement gives, and the id of the row that it inserts."""
        try:
            if self._database is None:
                file = self.path / _DATABASE
                database = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
                self._database = database
                for setting in ("locking_mode=EXCLUSIVE", "journal_mode=WAL", "synchronous=NORMAL"):
                    database.execute(f"PRAGMA {setting}").fetchall()
            cursor = self._database.execute(statement, values)
            return cursor.fetchall(), cursor.lastrowid
        except sqlite3.Error as error:
            raise OSError(f"cannot use {self.path / _DATABASE}: {error}") from error

    def sync(self) -> None:
        """Wait until every cell and object is on the disk itself."""
        for pages in self._maps.values():
            pages.flush()
        if self._database is not None:
            self.query("PRAGMA wal_checkpoint(FULL)")

    def erase(self, *, keep_index: bool = False) -> None:
        """Delete this library's files, and no others."""
        self._let_go()
        if not keep_index:
            self.index.unlink(missing_ok=True)  # First, so that it never outlives its cells.
        for name in os.listdir(self.path):
            if re.fullmatch(_OURS, name) and name != INDEX:
                (self.path / name).unlink()

    def close(self) -> None:
        self._owner = None
        self._let_go()
        self._lock.release()
        _open.discard(self)

    def _let_go(self) -> None:
        """Windows neither deletes nor replaces a file that is open or mapped."""
        while self._maps:
            self._maps.popitem()[1].close()
        database, self._database = self._database, None
        if database is not None:
            database.close()
