"""Bulk data on its way to or from a checkpoint, a piece at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ArrayStream:
    """One array, as contiguous pieces along its first axis."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: Iterable[NDArray[Any]]

    def __deepcopy__(self, memo: Any) -> "ArrayStream":
        return self  # The pieces are copies already, and nothing writes to them.


@dataclass(frozen=True)
class ValueStream:
    """Text or objects, as `kind` says, in lists."""

    kind: str
    pieces: Iterable[list[Any]]


def drained(tree: Any) -> Any:
    """The same dicts and lists, with every stream read into memory."""
    if isinstance(tree, ArrayStream | ValueStream):
        return replace(tree, pieces=list(tree.pieces))  # type: ignore[arg-type]
    if type(tree) is dict:
        return {key: drained(value) for key, value in tree.items()}
    return [drained(value) for value in tree] if type(tree) is list else tree
