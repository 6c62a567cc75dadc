"""Calls a subject, and trusts nothing that comes back."""

import reprlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pertools.auditing.evidence import Fault
from pertools.auditing.law import Floats, Ints
from pertools.auditing.watchdog import Hang, Watchdog


class Subject(Protocol):
    """The three methods through which the audit sees a buffer."""

    def add(self, tag: int) -> object: ...

    def sample(self, n: int) -> tuple[Any, Any, Any]: ...

    def update(self, handles: Any, errors: Floats) -> object: ...


Make = Callable[[int, int], Subject]


class Reply(NamedTuple):
    """Checked copies of a batch's tags and weights, and the three things as they were returned."""

    tags: Ints
    weights: NDArray | None
    returned: tuple[Any, Any, Any]


def as_array(values: Any) -> NDArray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if str(values.dtype) == "torch.bfloat16":
            values = values.float()
        values = values.numpy()
    return np.asarray(values)


def fingerprint(values: Any) -> bytes | None:
    """The bytes of an array, to see later whether it has changed; None for anything else."""
    try:
        array = as_array(values)
    except Exception:
        return None
    return None if array.dtype == object else array.tobytes()


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}{': ' if message else ''}{message}{place}"


class Probe:
    """One subject. Whatever goes wrong in it is raised as a `Fault`."""

    def __init__(self, make: Make, capacity: int, seed: int, watchdog: Watchdog):
        self._watchdog = watchdog
        subject = self._call(f"make({capacity}, seed)", make, capacity, seed)
        for method in ("add", "sample", "update"):
            if not callable(getattr(subject, method, None)):
                raise Fault(
                    "calls", f"make returned a {type(subject).__name__}, which has no {method}()"
                )
        self._subject = subject

    def _call(self, name: str, function: Callable[..., Any], *arguments: object) -> Any:
        self._watchdog.calls += 1
        self._watchdog.call = object()
        try:
            return function(*arguments)
        except Hang:
            raise Fault(
                "calls", f"{name} did not return in {self._watchdog.patience:g} s"
            ) from None
        except (Exception, SystemExit) as error:
            raise Fault("calls", f"{name} raised {_describe(error)}") from error
        finally:
            self._watchdog.call = None

    def refuses(self, method: str, *arguments: object) -> bool:
        """Whether the call raises."""
        try:
            self._call(method, getattr(self._subject, method), *arguments)
        except Fault:
            if self._watchdog.fired:
                raise
            return True
        return False

    def add(self, tag: int) -> None:
        self._call("add", self._subject.add, tag)

    def sample(self, n: int) -> Reply:
        returned = self._call(f"sample({n})", self._subject.sample, n)
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise Fault(
                "calls",
                f"sample({n}) must return (tags, handles, weights), not {reprlib.repr(returned)}",
            )
        tags, handles, weights = returned
        numbers = _numbers("tags", tags, n)
        if numbers.dtype.kind == "f":
            whole = (numbers == np.rint(numbers)) & (np.abs(numbers, dtype=float) < 2.0**62)
            if not whole.all():
                raise Fault("calls", f"sample({n}) returned the tag {numbers[whole.argmin()]}")
        checked = None if weights is None else _numbers("weights", weights, n).copy()
        return Reply(numbers.astype(np.int64), checked, (tags, handles, weights))

    def update(self, handles: Any, errors: Floats) -> str | None:
        """Returns the name of an argument that the subject changed."""
        given, before = errors.copy(), fingerprint(handles)
        self._call("update", self._subject.update, handles, given)
        if given.shape != errors.shape or given.tobytes() != errors.tobytes():
            return "errors"
        return "handles" if fingerprint(handles) != before else None


def _numbers(name: str, values: Any, n: int) -> NDArray:
    try:
        array = values if type(values) is np.ndarray else as_array(values)
        if array.dtype == object:
            array = np.array(array.tolist())
    except Exception:
        array = np.asarray(None)
    if array.dtype.kind not in "iuf":
        raise Fault("calls", f"sample({n}) returned {name} that are no numbers: {_brief(values)}")
    if array.size != n or array.shape not in ((n,), (n, 1), ()):
        raise Fault("calls", f"sample({n}) returned {name} of shape {array.shape}, not ({n},)")
    return array.reshape(n)


def _brief(values: Any) -> str:
    return " ".join(reprlib.repr(values).split())
