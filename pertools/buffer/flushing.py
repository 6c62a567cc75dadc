"""When a buffer on disk flushes by itself: a while after a change, and when its process ends."""

import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from pertools.buffer.keys import check_unlinked
from pertools.schemes import Scheme
from pertools.schemes.base import replaces
from pertools.schemes.spec import to_spec
from pertools.storage import Store, parts

_SHORTEST_WAIT = 0.5  # seconds, so that a burst of changes is flushed once
_on_disk: "weakref.WeakSet[StorageGuard]" = weakref.WeakSet()


class StorageGuard:
    """What a buffer's sampler asks before it changes. It keeps neither of the two alive."""

    def __init__(self, store: Store, key: str | None, flush: Callable[[], None]) -> None:
        self._store = store
        self._key = key
        self._flush = weakref.WeakMethod(flush)
        self._timer: threading.Timer | None = None
        self.is_on_disk = store.folder is not None
        if self.is_on_disk:
            _on_disk.add(self)
            _flush_at_exit(os.getpid())

    def check_scheme(self, scheme: Scheme) -> None:
        parts.check_eviction(self._store.parts, scheme.evict)
        check_unlinked(self._key, replaces(scheme, "spread"))
        if self.is_on_disk:
            to_spec(scheme)  # The next flush must be able to write it.

    def before_change(self) -> None:
        folder = self._store.folder
        assert folder is not None
        folder.check_open()
        if self._timer is None:
            left = folder.flushed + folder.flush_every - time.monotonic()
            timer = threading.Timer(min(max(left, _SHORTEST_WAIT), 1e8), self._flush_in_time)
            timer.name, timer.daemon = "pertools flush", True
            timer.start()
            self._timer = timer

    def stop_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()

    def _flush_in_time(self) -> None:
        with suppress(OSError):  # The flush stays due, so the next add raises what it meets.
            self.flush()

    def flush(self) -> None:
        if (flush := self._flush()) is not None:
            flush()


@cache
def _flush_at_exit(pid: int) -> None:
    """A child of `multiprocessing` skips `atexit`. Every process runs these finalizers."""
    multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)


def _flush_all() -> None:
    for guard in list(_on_disk):
        guard.flush()
