"""Breaks the circle from an agent to its buffer, to its recorder, and to the agent's method."""

import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

from pertools.buffer import ReplayBuffer
from pertools.sampling import Sampler


class OwnerDropped(ReferenceError):
    """The object whose method the recorder was given is gone."""


def weakened(functions: list[Any], sampler: Sampler) -> list[Any]:
    """The functions, with weak references in place of the methods of the sampler's owner."""
    methods = [function for function in functions if inspect.ismethod(function)]
    weak = {}
    for method in methods:
        # An object that lives only through these methods, as in `Logger(buffer).log`, must stay.
        ours = len({id(other) for other in methods if other.__self__ is method.__self__})
        if sys.getrefcount(method.__self__) > ours + 1 and _owns(method.__self__, sampler):
            weak[id(method)] = _weak(method)
    return [weak.get(id(function), function) for function in functions]


def _owns(owner: object, sampler: Sampler) -> bool:
    return hasattr(owner, "__weakref__") and any(
        value is sampler or (isinstance(value, ReplayBuffer) and value.sampler is sampler)
        for value in [owner, *getattr(owner, "__dict__", {}).values()]
    )


def _weak(method: Any) -> Callable[..., Any]:
    find, name = weakref.WeakMethod(method), method.__qualname__

    def call(*arguments: Any) -> Any:
        if (found := find()) is None:
            raise OwnerDropped(f"the recorder cannot call {name}: keep its object while you record")
        return found(*arguments)

    return call
