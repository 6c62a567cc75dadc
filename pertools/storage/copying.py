"""Copies of Python objects, as `copy.deepcopy` makes them.

It takes microseconds for the smallest list. A stored object is copied at every draw, so its form
is examined once, when it is added, and most forms have a quicker way.
"""

import copy
import copyreg
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import numpy as np

Copier = Callable[[Any], Any] | None  # None is for what cannot change, and so needs no copy.

_NUMPY_SCALARS = {np.dtype(code).type for code in np.typecodes["All"] if code not in "OV"}
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, *_NUMPY_SCALARS})
# A class that defines one of these has a say in how it is copied.
_COPY_PROTOCOL = (
    *("__new__", "__slots__", "__deepcopy__", "__reduce__", "__reduce_ex__"),
    *("__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__"),
)


def copier_for(value: Any) -> Copier:
    """The quickest function that copies all of `value`."""
    kind = type(value)
    if kind in _IMMUTABLE or (kind is tuple and _are_immutable(value)):
        return None
    if _is_flat(value):
        return _copy_flat
    return _copy_tree if _is_tree(value, set()) else copy.deepcopy


def copier_for_all(copiers: Collection[Copier]) -> Copier:
    """One function that does for the values of all these distinct ones."""
    if len(copiers) == 1:
        return next(iter(copiers))
    return copy.deepcopy if copy.deepcopy in copiers else _copy_tree


def _are_immutable(values: Any) -> bool:
    return _IMMUTABLE.issuperset(map(type, values))


def _is_flat(value: Any) -> bool:
    """Whether its own `copy` method leaves nothing in common that could change."""
    kind = type(value)
    if kind is np.ndarray:  # `copy` would reorder one in Fortran's order.
        return not (value.dtype.hasobject or value.flags.fnc)
    if kind is dict:
        return _are_immutable(value) and _are_immutable(value.values())
    return kind in (list, set) and _are_immutable(value)


@lru_cache(64)
def _is_plain_class(kind: type) -> bool:
    """Whether an instance is no more than its `__dict__`, as that of a dataclass is."""
    is_default = all(getattr(kind, m, None) is getattr(object, m, None) for m in _COPY_PROTOCOL)
    return is_default and kind.__dictoffset__ != 0 and kind not in copyreg.dispatch_table


def _is_tree(value: Any, seen: set[int]) -> bool:
    """Whether `_copy_tree` knows all of its parts, and none of those is in it twice."""
    kind: type = type(value)
    if kind in _IMMUTABLE:
        return True
    if id(value) in seen:
        return False
    seen.add(id(value))
    if _is_flat(value):
        return True
    if kind is dict:
        return _are_immutable(value) and all(_is_tree(part, seen) for part in value.values())
    if kind is list or kind is tuple:
        return all(_is_tree(part, seen) for part in value)
    return _is_plain_class(kind) and _is_tree(vars(value), seen)


def _copy_flat(value: Any) -> Any:
    return None if value is None else value.copy()  # A writer also reads slots that are empty.


def _copy_tree(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray or kind is set:
        return value.copy()
    if kind is dict:
        return {k: v if type(v) in _IMMUTABLE else _copy_tree(v) for k, v in value.items()}
    if kind is list or kind is tuple:
        return kind([v if type(v) in _IMMUTABLE else _copy_tree(v) for v in value])
    if kind in _IMMUTABLE:
        return value
    instance = object.__new__(kind)
    vars(instance).update(_copy_tree(vars(value)))
    return instance
