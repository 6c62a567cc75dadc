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

INDEX = "pertools-index.zip"
_LOCK = "pertools.lock"
_DATABASE = "pertools-objects.sqlite"
_BACKUP = "pertools-backup"
_TRASH = "pertools-trash"
_OURS = r"pertools-(cells-\d+-\d+\.bin|objects\.sqlite(-\w+)?|index\.zip(\..+\.partial)?)"
# The garbage collector must not finalize a lock or a database before their buffer has flushed.
_open: set["Folder"] = set()


class Folder:
    """Locked from when it is made until `close`.

    A buffer that is being overwritten waits in a backup subfolder until the new one is accepted.
    It comes back if the new one is refused, or if the process is killed first.

    Attributes:
        refused_first_item: Set by the store. Closing the empty buffer then restores the backup.
    """

    def __init__(self, path: str | os.PathLike[str], flush_every: float) -> None:
        from filelock import FileLock

        self.path = Path(path).resolve()
        self.flush_every = flush_every
        self.index = self.path / INDEX
        self.has_backup = False
        self.refused_first_item = False
        self._backup = self.path / _BACKUP
        self._is_opening = True
        self._is_accepted = False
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
            folder._restore_backup()  # A killed process may have left one.
            yield folder
        except BaseException:
            folder.close()
            raise
        folder._is_opening = False
        if folder._is_accepted:
            folder._delete_backup()

    @classmethod
    @contextmanager
    def creating(cls, disk: Disk | None) -> Iterator["Folder | None"]:
        """An empty folder for `disk`, or None for none. If the block fails, it is as it was."""
        if disk is None:
            yield None
            return
        path = Path(disk.folder)
        if not (path / INDEX).exists():
            check_free_folder(path, "buffer", ours=f"{_OURS}|{_BACKUP}|{re.escape(_LOCK)}")
        path.mkdir(parents=True, exist_ok=True)
        with cls.opening(path, disk.flush_every) as folder:
            if folder.index.exists() and not disk.overwrite:
                raise ValueError(
                    f"the folder {path} already holds a buffer; open it with "
                    "ReplayBuffer.load(folder), or replace it with Disk(folder, overwrite=True)"
                )
            if folder.index.exists():
                folder._make_backup()
            folder.erase(keep_index=True)
            try:
                yield folder
            except BaseException:
                folder.erase(keep_index=folder.has_backup)
                raise

    def accept(self) -> None:
        """The new buffer has flushed with a layout, so the one that it overwrites can go."""
        self._is_accepted = True
        if not self._is_opening:
            self._delete_backup()

    def _make_backup(self) -> None:
        self.has_backup = True
        self._backup.mkdir()
        for name in [*self._data_files(), INDEX]:  # The index, last, marks a complete backup.
            os.replace(self.path / name, self._backup / name)
        self.index.touch()  # After a kill, `load` must get as far as restoring the backup.

    def _restore_backup(self) -> None:
        """If this is cut short, running it again finishes it."""
        shutil.rmtree(self.path / _TRASH, ignore_errors=True)
        if (self._backup / INDEX).exists():
            self.erase(keep_index=True)
            os.replace(self._backup / INDEX, self.index)
        if self._backup.exists():
            for name in os.listdir(self._backup):
                os.replace(self._backup / name, self.path / name)
            self._backup.rmdir()
        self.has_backup = False

    def _delete_backup(self) -> None:
        if self.has_backup and self._backup.exists():
            # Renamed first, so that a kill never leaves half a backup to restore.
            shutil.rmtree(self._backup.rename(self.path / _TRASH))
        self.has_backup = False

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
        """Refuse what does not fit. The backup is deleted early if only that makes room."""
        free = shutil.disk_usage(self.path).free
        backup = sum(file.stat().st_size for file in self._backup.glob("*"))
        if size > free + backup:
            raise TooLargeError(
                f"{what} needs {size / 1e9:,.2f} GB in {self.path}, and that disk has "
                f"{(free + backup) / 1e9:,.2f} GB free; lower the capacity, or choose another disk"
            )
        if size > free:
            self._delete_backup()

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
        self._close_files()
        if not keep_index:
            self.index.unlink(missing_ok=True)  # First, so that it never outlives its cells.
        for name in self._data_files():
            (self.path / name).unlink()

    def _data_files(self) -> list[str]:
        return [n for n in os.listdir(self.path) if re.fullmatch(_OURS, n) and n != INDEX]

    def close(self) -> None:
        self._owner = None
        try:
            self._close_files()
            if self._is_opening or (self.refused_first_item and not self._is_accepted):
                self._restore_backup()
            self._delete_backup()
        finally:
            self._lock.release()
            _open.discard(self)

    def _close_files(self) -> None:
        """Windows neither deletes nor replaces a file that is open or mapped."""
        while self._maps:
            self._maps.popitem()[1].close()
        database, self._database = self._database, None
        if database is not None:
            database.close()
