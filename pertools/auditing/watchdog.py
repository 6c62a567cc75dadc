"""Turns a call that never returns, such as a retry loop over a drifted tree, into an exception."""

import ctypes
import threading
import time
from collections.abc import Callable

_TICK = 0.1


class Hang(BaseException):
    """Not an Exception, so that a subject's own `except Exception` cannot swallow it."""


class Watchdog:
    """Interrupts Python code in the thread that entered it; native code cannot be interrupted."""

    def __init__(self, patience: float, on_tick: Callable[[int], None]):
        """`on_tick` gets the number of calls so far, also while one of them lasts."""
        self.calls, self._on_tick = 0, on_tick
        self.patience = patience
        """Seconds of CPU time, so that a busy machine or a breakpoint is no hang."""
        self.call: object | None = None
        """A fresh object for as long as one call lasts."""
        self.fired = False
        self._done = threading.Event()

    def __enter__(self) -> "Watchdog":
        self._thread = threading.Thread(
            target=self._watch, args=(threading.get_ident(),), daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self, thread: int) -> None:
        watched, since = None, 0.0
        while not self._done.wait(_TICK):
            self._on_tick(self.calls)
            now = time.process_time()
            if self.call is None or self.call is not watched:
                watched, since = self.call, now
            elif now - since > self.patience:
                self.fired, since = True, now
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(Hang)
                )
