"""What passes between a client and its server. Both run one release, so it has no version."""

import math
import pickle
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import cloudpickle

from pertools.serving.spool import Spool
from pertools.support.checks import real_number, whole_number

DELAY, TIMEOUT = 0.05, 600.0
TURN = 1.0  # seconds for which the server lets one request wait; the client then asks again
GRACE = 5.0  # seconds for an answer to travel
# A call in a spool begins with its kind. A parcel is a method of `Inbox` and its arguments, pickled
# alone so that a fault in it harms no other call. A row is an error, signals and an item, as bytes.
PARCEL, ROW_WITH_ERROR, ROW = range(3)
PARCEL_HEAD = struct.Struct("=Bq")  # with its length
_GATHER, _GATHER_AT_A_RATIO = 16384, 128
_LONGEST = 1e8  # seconds that every clock and lock can take: three years


class Terms(NamedTuple):
    """The checked arguments of `serve`, which each client carries."""

    samples_per_add: float | None
    delay: float
    gather: int
    timeout: float

    @classmethod
    def of(cls, samples_per_add: Any, delay: Any, gather: Any, timeout: Any) -> Self:
        """Check the arguments, and fill in the default of `gather`."""
        if samples_per_add is not None:
            samples_per_add = real_number("samples_per_add", samples_per_add, above=True)
        if gather is None:
            gather = _GATHER if samples_per_add is None else _GATHER_AT_A_RATIO
        delay = real_number("delay", delay, high=_LONGEST)
        return cls(samples_per_add, delay, whole_number("gather", gather, 1), seconds(timeout))


def seconds(timeout: Any, default: float = _LONGEST) -> float:
    """A checked timeout."""
    if timeout is None:
        return default
    return _LONGEST if timeout == math.inf else min(real_number("timeout", timeout), _LONGEST)


def countdown(timeout: float) -> Iterator[float]:
    """The seconds that are left, at least once, for as long as there are any."""
    deadline = time.monotonic() + timeout
    yield timeout
    while (left := deadline - time.monotonic()) > 0:
        yield left


class Receipt(NamedTuple):
    """The answer of `Service.store`."""

    received: int  # the position in the spool up to which the server has the calls
    is_done: bool
    refused_last: bool  # whether the latest call that it came to was refused
    refusals: list[bytes]  # pickled, since an exception's frames would keep the buffer alive
    notices: int
    description: bytes


class Route:
    """The way from a client to its server. It can be pickled, and threads may share it."""

    def encode(self, value: Any) -> bytes:
        """`value`, pickled so that the other side can read it."""
        return pickled(value)

    def exchange(self, request: bytes, timeout: float, *, adding: bool) -> bytes:
        """The server's answer. Raises `ConnectionError` or `TimeoutError`."""
        raise NotImplementedError

    def new_spool(self) -> Spool:
        """By default the server cannot read it, so its bytes must be sent."""
        return Spool()

    def check(self) -> None:
        """Raise `ConnectionError` if it is plain, without asking, that the server is gone."""

    def close(self) -> None:
        """Let go of what this copy holds."""


def pickled(value: Any) -> bytes:
    """Classes go by name, so that they stay the receiver's own. What has no name goes whole."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(value)


def pickled_error(error: Exception) -> bytes:
    """Some exceptions cannot be rebuilt from their pickle."""
    try:
        pickle.loads(data := cloudpickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return data


def raise_first(refusals: list[bytes], whose: str) -> None:
    """Raise the first, if there is one, with notes on the next few."""
    if refusals:
        first, *others = map(pickle.loads, refusals[:8])
        calls = f"{len(refusals):,} calls" if others else "a call"
        first.add_note(f"The server refused {calls} of {whose}. No other items were dropped.")
        for other in others:
            first.add_note(f"Also refused: {type(other).__name__}: {other}")
        raise first


def ask(route: Route, timeout: float, name: str, *arguments: Any, **keywords: Any) -> Any:
    """Have the server answer one request, and return its result or raise its error."""
    request = route.encode((name, arguments, keywords))
    result, error = pickle.loads(route.exchange(request, timeout, adding=name == "store"))
    if error is not None:
        raise pickle.loads(error)
    return result


def wait_to_draw(may_draw: Callable[[float], bool], n: int, timeout: float) -> None:
    """Ask a turn at a time, so that a caller that gives up leaves nothing waiting there."""
    if not any(map(may_draw, countdown(timeout))):
        raise TimeoutError(
            f"a batch of {n:,} may still not be drawn after {timeout:g} s: too few items have been "
            "added for min_size, or for samples_per_add"
        )


def close_after(error: BaseException | None, close: Callable[[], None]) -> None:
    """End a `with` block. If it failed, its own error is the one to raise."""
    try:
        close()
    except Exception as also:
        if error is None:
            raise
        error.add_note(f"Closing then raised {type(also).__name__}: {also}")
