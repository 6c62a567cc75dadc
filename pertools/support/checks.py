"""Checks of settings, shared by every layer so that their messages read alike."""

import difflib
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np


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


def true_or_false(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def a_few(names: Sequence[object], shown: int = 8) -> str:
    """The first names for a message, and how many more there are."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(f"{name!r:.60}" for name in names[:shown]) + more


def suggestion(word: object, known: Iterable[object]) -> str:
    """The end of a message about an unknown word: the nearest known one, and the others."""
    names = list(map(str, known))
    nearest = difflib.get_close_matches(str(word), names, n=1)
    guess = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The choices are {a_few(names, 40)}"


def one_of(name: str, value: object, known: Iterable[str]) -> str:
    names = list(known)
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"{name} cannot be {value!r}: {suggestion(value, names)}")
    return value


class TooLargeError(MemoryError, ValueError):
    """A size that the memory or the disk cannot hold."""


@cache
def memory_limit() -> int:
    """The bytes that this process may use: the machine's, or its container's or job's if less."""
    import psutil

    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's control group (v1 or v2) and of each group above it."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                mount, name = "sys/fs/cgroup", "memory.max"
            elif "memory" in controllers.split(","):
                mount, name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
            else:
                continue
            own = Path(group.lstrip("/"))
            # A container may see its own group at the top, and none of the path that leads to it.
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # "max" stands for no limit
                    yield int((root / mount / folder / name).read_text())


def fits_in_memory(what: str, size: int, fix: str, *, limit: int | None = None) -> None:
    """Refuse `size` bytes if they exceed `limit`, which is by default this process's."""
    limit = memory_limit() if limit is None else limit
    if size > limit:
        raise TooLargeError(
            f"{what} needs {size / 1e9:,.1f} GB of memory and the limit is {limit / 1e9:,.1f} GB "
            f"({limit / 2**30:,.1f} GiB); {fix}"
        )
