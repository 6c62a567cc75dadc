"""Checks of settings, shared by every layer so that their messages read alike."""

import difflib
import math
import numbers
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path


def whole_number(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    """Return `value` as an int. A float passes if it is whole, since people write 1e6."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not isinstance(value, numbers.Integral) and not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    number = int(value)  # type: ignore[call-overload]
    if number < low:
        raise ValueError(f"{name} must be at least {low:,}, not {number:,}")
    if high is not None and number > high:
        raise ValueError(f"{name} must be at most {high:,}, not {number:,}")
    return number


def real_number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, above: bool = False
) -> float:
    """Return `value` as a finite float from `low` (left out if `above`) to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {number}")
    if number < low or (above and number == low):
        raise ValueError(f"{name} must be {'above' if above else 'at least'} {low:g}, not {value}")
    if number > high:
        raise ValueError(f"{name} must be at most {high:g}, not {value}")
    return number


def suggestion(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, and all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(str(word), names, n=1)
    guess = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The choices are {', '.join(map(repr, names))}"


def one_of(name: str, value: object, known: Iterable[str]) -> str:
    names = list(known)
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"{name} cannot be {value!r}: {suggestion(value, names)}")
    return value


class TooLargeError(MemoryError, ValueError):
    """A size that this machine cannot hold."""


@cache
def memory_limit() -> int:
    """The bytes of this machine's memory, or of its container's if that is less."""
    import psutil

    limit = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def fits_in_memory(what: str, size: int, fix: str) -> None:
    if size > memory_limit():
        raise TooLargeError(
            f"{what} needs {size / 1e9:,.1f} GB of memory and this machine has "
            f"{memory_limit() / 1e9:,.1f} GB; {fix}"
        )
