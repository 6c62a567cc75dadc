"""Bulk data on its way to or from a checkpoint, a piece at a time."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 2**22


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


def drained(value: Any) -> Any:
    """A stream read into memory. Any other value stays as it is."""
    if isinstance(value, ArrayStream | ValueStream):
        return replace(value, pieces=list(value.pieces))  # type: ignore[arg-type]
    return value


def require_intact(sound: object) -> None:
    if not sound:
        raise ValueError("the saved buffer is damaged: its items and their description disagree")


def to_bytes(value: Any, kind: str) -> bytes:
    if kind == "text":
        return value.encode("utf-8", "surrogatepass")
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle  # It also takes lambdas and local classes.
    try:
        return cloudpickle.dumps(value, 5)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"{value!r:.80} cannot be written to a file: {error}") from error


def from_bytes(data: bytes, kind: str) -> Any:
    return data.decode("utf-8", "surrogatepass") if kind == "text" else pickle.loads(data)
