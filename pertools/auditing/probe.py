"""Calls a subject, checks what it returns, and interrupts it if it hangs."""

import copy
import reprlib
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pertools.auditing.errors import Fault
from pertools.auditing.oracle import Floats, Ints, Signals
from pertools.native.cpython import raise_in_thread
from pertools.support.arrays import to_numpy

Drawn = tuple[Any, Any, Any]
_TICK = 0.1


class Hang(BaseException):
    """Not an Exception, so that a subject's own `except Exception` cannot swallow it."""


class Raised(Fault):
    """A call raised an exception, which is right if it had to be refused."""


class Watchdog:
    """Turns a call that never returns, such as a retry loop over a drifted tree, into `Hang`.

    It interrupts Python code in the thread that made it; native code cannot be interrupted.
    `patience` is in seconds of CPU time, so that a busy machine or a breakpoint is no hang.
    `on_tick` gets the number of calls so far, also while one of them lasts.
    """

    def __init__(self, patience: float, on_tick: Callable[[int], None] = lambda _: None):
        self.patience = patience
        self.calls = 0
        self.in_call = self.fired = False
        self._done = threading.Event()
        arguments = threading.get_ident(), on_tick
        self._thread = threading.Thread(target=self._watch, args=arguments, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def run(self, name: str, call: Callable[[], Any]) -> Any:
        """Whatever goes wrong in `call` is raised as a `Fault`."""
        self.calls += 1
        self.in_call = True
        try:
            return call()
        except Hang:
            text = f"{name} did not return in {self.patience:g} s"
            raise Fault("calls", text) from None
        except (Exception, SystemExit) as error:
            raise Raised("calls", f"{name} raised {_describe(error)}") from error
        finally:
            self.in_call = False

    def _watch(self, thread: int, on_tick: Callable[[int], None]) -> None:
        watched = -1
        since = 0.0
        while not self._done.wait(_TICK):
            on_tick(self.calls)
            now = time.process_time()
            if not self.in_call or self.calls != watched:
                watched = self.calls
                since = now
            elif now - since > self.patience:
                self.fired = True
                since = now
                raise_in_thread(thread, Hang)


class Subject(Protocol):
    """The three methods through which the audit sees a buffer.

    For signals, `add` and `update` also take `signals=`. For pins, `add` also takes `pinned=`, and
    there is a method `pin(handles, pinned)`.
    """

    def add(self, tag: int) -> object:
        """Store an item that carries `tag`."""

    def sample(self, n: int) -> Drawn:
        """The tags, handles and weights of `n` draws."""

    def update(self, handles: Any, errors: Floats) -> object:
        """Give the items of `handles` their signed `errors`."""


Make = Callable[[int, int], Subject]


class Reply(NamedTuple):
    """Checked copies of a batch's tags and weights, and the three things as they were returned."""

    tags: Ints
    weights: NDArray | None
    returned: Drawn


def fingerprint(values: Any) -> bytes | None:
    """The bytes of an array, to see later whether it has changed; None for anything else."""
    try:
        array = to_numpy(values, "an array")
    except Exception:
        return None
    return None if array.dtype == object else array.tobytes()


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{error!r:.300}{place}"


class Probe:
    """One subject. Whatever goes wrong in it is raised as a `Fault`."""

    def __init__(
        self, make: Callable[[int, int], object], capacity: int, seed: int, watchdog: Watchdog
    ):
        self._watchdog = watchdog
        self._subject = watchdog.run(f"make({capacity}, seed)", partial(make, capacity, seed))

    def call(self, method: str, *arguments: object, **keywords: object) -> Any:
        if not callable(bound := getattr(self._subject, method, None)):
            kind = type(self._subject).__name__
            raise Fault("calls", f"make returned a {kind}, which has no {method}()")
        name = f"sample({arguments[0]})" if method == "sample" else method
        return self._watchdog.run(name, partial(bound, *arguments, **keywords))

    def must_refuse(self, check: str, what: str, method: str, *arguments: object) -> None:
        with suppress(Raised):
            self.call(method, *arguments)
            raise Fault(check, f"{what} is accepted")

    def sample(self, n: int) -> Reply:
        returned = self.call("sample", n)
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            shown = reprlib.repr(returned)
            raise Fault("calls", f"sample({n}) must return (tags, handles, weights), not {shown}")
        tags, handles, weights = returned
        numbers = drawn_numbers("tags", tags, n)
        if numbers.dtype.kind == "f":
            whole = (numbers == np.rint(numbers)) & (np.abs(numbers, dtype=float) < 2.0**62)
            if not whole.all():
                raise Fault("calls", f"sample({n}) returned the tag {numbers[whole.argmin()]}")
        checked = None if weights is None else drawn_numbers("weights", weights, n).copy()
        return Reply(numbers.astype(np.int64), checked, (tags, handles, weights))

    def update(self, handles: Any, errors: Any, signals: Signals | None = None) -> str | None:
        """Returns the name of an argument that the subject changed. `errors` may be None."""
        given = copy.copy(errors)
        before = fingerprint(handles)
        keywords = {"signals": copy.deepcopy(signals)} if signals else {}
        self.call("update", handles, given, **keywords)
        if errors is not None and not np.array_equal(given, errors, equal_nan=True):
            return "errors"
        return "handles" if fingerprint(handles) != before else None


def drawn_numbers(name: str, values: Any, n: int) -> NDArray:
    try:
        array = to_numpy(values, name)
        if array.dtype == object:
            array = np.array(array.tolist())
    except Exception:
        array = np.asarray(None)
    if array.dtype.kind not in "iuf":
        shown = " ".join(reprlib.repr(values).split())
        raise Fault("calls", f"sample({n}) returned {name} that are no numbers: {shown}")
    if array.size != n or array.shape not in ((n,), (n, 1), ()):
        raise Fault("calls", f"sample({n}) returned {name} of shape {array.shape}, not ({n},)")
    return array.reshape(n)
