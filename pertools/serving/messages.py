"""What passes between a client and its server. Both run one release, so it has no version."""

import math
import pickle
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, Self

import cloudpickle

from pertools.support.checks import real_number, whole_number

DELAY, TIMEOUT = 0.05, 600.0
TURN = 1.0  # seconds for which the server lets one request wait; the client then asks again
REFUSALS_TOLD = 8  # Further ones are only counted.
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

    kind: str  # "add", "extend", "steps" (a writer's), "end" or "cut"
    items: Any = None
    as_leaves: bool = False  # whether `items` is a list in the order of the layout's fields
    errors: Any = None
    options: Any = None  # further keywords of the buffer's method
    steps: Any = None  # a writer's name, each item's environment, and which episodes end
    stops: Any = None  # for an "extend" that gathers several calls, where each one ends


class Receipt(NamedTuple):
    """The answer to a list of parcels."""

    done: int  # how many were stored or refused; the others are held back
    refusals: list[bytes]  # the first few, pickled
    refused: int  # calls in all
    links: dict[str | None, Any]  # the client's last ids, by writer; the server keeps none
    description: bytes


class Route(Protocol):
    """The way from a client to its server. It can be pickled, and threads may share it."""

    def encode(self, value: Any) -> bytes:
        """`value`, pickled so that the other side can read it."""

    def exchange(self, request: bytes, timeout: float, *, adding: bool) -> bytes:
        """The server's answer. Raises `ConnectionError` or `TimeoutError`."""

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
