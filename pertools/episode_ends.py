"""Reads episode ends from items, for schemes that spread priorities to earlier steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.support.arrays import to_numpy

FIELDS = ("done", "terminated", "truncated")


def ends_episode(item: Any) -> bool:
    """Whether any value in the item's `done`, `terminated` or `truncated` field is true."""
    for flag in _flags(item):
        if type(flag) in (bool, np.bool_, int, float):
            if flag:
                return True
        elif (array := _numbers(flag)) is not None and array.any():
            return True
    return False


def episode_ends(items: Any, count: int) -> NDArray[np.bool_]:
    """`ends_episode` for each of `count` items."""
    whole = isinstance(items, list) or (isinstance(items, np.ndarray) and items.dtype.hasobject)
    if whole and len(items) == count:
        return np.fromiter(map(ends_episode, items), bool, count)
    ends = np.zeros(count, bool)
    for flags in _flags(items):
        array = _numbers(flags)
        if array is not None and array.shape[:1] == (count,):
            ends |= array.any(axis=tuple(range(1, array.ndim)))
    return ends


def _flags(item: Any) -> list[Any]:
    if type(item) is dict or isinstance(item, Mapping):
        return [item[name] for name in FIELDS if name in item]
    return [getattr(item, name) for name in FIELDS if hasattr(item, name)]


def _numbers(value: Any) -> NDArray[Any] | None:
    """None for what is no flag. If it is also no valid field, storing it says so."""
    try:
        array = to_numpy(value, "an episode's end")
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None
