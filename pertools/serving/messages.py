"""What passes between a client and its server. Both run one release, so it has no version."""

import math
import pickle
import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, Self

import cloudpickle

from pertools.serving.spool import Spool
from pertools.support.checks import real_number, whole_number

DELAY, TIMEOUT = 0.05, 600.0
TURN = 1.0  # seconds for which the server lets one request wait; the client then asks again
GRACE = 5.0  # seconds for an answer to travel
# A call in a spool begins with its kind. A parcel's length follows, or a row's error and signals.
PARCEL, ROW_WITH_ERROR, ROW = range(3)
PARCEL_HEAD = struct.Struct("=Bq")
_REFUSALS_TOLD = 8  # Further ones are only counted.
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


class Parcel(NamedTuple):
    """One adding call. It is pickled alone, so that a fault in it harms no other."""

    kind: str  # "add", "extend", "steps" (a writer's), "end", or "rows" for the form of later rows
    items: Any = None
    as_leaves: bool = False  # whether `items` is a list in the order of the layout's fields
    errors: Any = None
    options: Any = None  # further keywords of the buffer's method
    writer: Any = None  # its name, how many streams it has, whether they are new, and its `Steps`
    is_handed_over: bool = False  # whether another living thread added the step before
    follows_refusal: bool = False  # whether the client itself refused the step before


class Refusals:
    """Refused calls, pickled: an exception's frames would keep the buffer from being freed."""

    def __init__(self) -> None:
        self.count = 0
        self._errors: list[bytes] = []

    def add(self, error: bytes) -> None:
        self.count += 1
        self._errors = [*self._errors, error][:_REFUSALS_TOLD]

    def take_over(self, other: "Refusals") -> None:
        self.count += other.count
        self._errors = (self._errors + other._errors)[:_REFUSALS_TOLD]
        other.count, other._errors = 0, []

    def raise_first(self, whose: str) -> None:
        """Raise the first, if there is one, with notes on the others."""
        if self.count:
            first, *others = map(pickle.loads, self._errors)
            calls = "a call" if self.count == 1 else f"{self.count:,} calls"
            first.add_note(f"The server refused {calls} of {whose}. No other items were dropped.")
            for other in others:
                first.add_note(f"Also refused: {type(other).__name__}: {other}")
            raise first


class Wish(NamedTuple):
    """What a client wants of the calls that it has written."""

    wait: float = 0.0  # seconds for `samples_per_add` to let them in
    at_once: bool = False  # whether they go in whatever `samples_per_add` says
    needs_room: bool = False  # whether it also waits until more may be added
    collects: bool = False  # whether it will raise their refusals


class Receipt(NamedTuple):
    """The answer to a `Wish`."""

    received: int  # the position in the spool up to which the server has the calls
    is_done: bool
    refused_last: bool  # whether the latest call that it came to was refused
    refusals: Refusals
    notices: int
    description: bytes


class Route(Protocol):
    """The way from a client to its server. It can be pickled, and threads may share it."""

    def encode(self, value: Any) -> bytes:
        """`value`, pickled so that the other side can read it."""

    def exchange(self, request: bytes, timeout: float, *, adding: bool) -> bytes:
        """The server's answer. Raises `ConnectionError` or `TimeoutError`."""

    def new_spool(self, name: str) -> Spool:
        """A spool that the server finds by this name, or else one whose bytes must be sent."""

    def check(self) -> None:
        """Raise `ConnectionError` if it is plain, without asking, that the server is gone."""

    def close(self) -> None:
        """Let go of what this copy holds."""


def pickled(value: Any) -> bytes:
    """Classes go by name, so that they stay the receiver's own. What has no name goes whole."""
    # `dumps` grows and shrinks its result, for which malloc maps fresh pages every time.
    pieces: list[Any] = []
    try:
        pickle.dump(value, SimpleNamespace(write=pieces.append), pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(value)
    return b"".join(p.raw() if type(p) is pickle.PickleBuffer else p for p in pieces)


def pickled_error(error: Exception) -> bytes:
    """Some exceptions cannot be rebuilt from their pickle."""
    try:
        pickle.loads(data := cloudpickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
    return data


def ask(route: Route, timeout: float, name: str, *arguments: Any, **keywords: Any) -> Any:
    """Have the server answer one request, and return its result or raise its error."""
    request = route.encode((name, arguments, keywords))
    result, error = pickle.loads(route.exchange(request, timeout, adding=name == "store"))
    if error is not None:
        raise pickle.loads(error)
    return result


def close_after(error: BaseException | None, close: Callable[[], None]) -> None:
    """End a `with` block. If it failed, its own error is the one to raise."""
    try:
        close()
    except Exception as also:
        if error is None:
            raise
        error.add_note(f"Closing then raised {type(also).__name__}: {also}")
