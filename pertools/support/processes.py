"""What an object needs in order to be sound in a child process."""

import _thread
import multiprocessing
import os
import sys
import threading
from typing import Any
from weakref import WeakValueDictionary

_locks: WeakValueDictionary[int, Any] = WeakValueDictionary()
_listeners: WeakValueDictionary[int, Any] = WeakValueDictionary()
_forking = threading.local()


class _InterruptSafeLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 may handle Ctrl-C right after a C `__enter__`, and then skips `__exit__`."""

    def __enter__(self) -> bool:  # type: ignore[override]
        try:
            return self.acquire()
        except BaseException:
            if self._is_owned():  # type: ignore[attr-defined]  # Its owner never has to wait.
                self.release()
            raise


def fork_safe_lock() -> Any:
    """A re-entrant lock that a fork waits for, so that no child inherits half a change."""
    lock = _InterruptSafeLock() if sys.version_info[:2] == (3, 14) else threading.RLock()
    _locks[id(lock)] = lock
    return lock


def call_in_child(listener: Any) -> None:
    """Have each forked child call `listener.after_fork()`. Only a weak reference is kept."""
    _listeners[id(listener)] = listener


def is_being_spawned() -> bool:
    """Whether this is a new child process that is still receiving its parent's objects."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def is_child_of(pid: int | None) -> bool:
    """Whether `multiprocessing` started this process from the one with this id."""
    parent = multiprocessing.parent_process()
    return parent is not None and parent.pid == pid


def data_loader_seed() -> int | None:
    """In a worker of a torch `DataLoader`, its seed: one for each worker and epoch."""
    data = sys.modules.get("torch.utils.data")
    worker = None if data is None else data.get_worker_info()
    return None if worker is None else worker.seed


def _alive(objects: WeakValueDictionary[int, Any]) -> list[Any]:
    # `valuerefs` copies in one step, so other threads may add meanwhile.
    return [found for reference in objects.valuerefs() if (found := reference()) is not None]


def _take_locks() -> None:
    """Wait only while holding none, since another thread may nest them in any order."""
    _forking.held = held = []
    while missing := [lock for lock in _alive(_locks) if lock not in held]:
        for lock in missing:
            if not lock.acquire(blocking=False):
                _release_locks()
                lock.acquire()
            held.append(lock)


def _release_locks() -> None:
    while _forking.held:
        _forking.held.pop().release()


def _start_child() -> None:
    _release_locks()
    for listener in _alive(_listeners):
        listener.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_locks, after_in_parent=_release_locks, after_in_child=_start_child
    )
