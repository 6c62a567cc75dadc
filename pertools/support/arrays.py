"""Whatever people pass as numbers (lists, tensors, odd arrays) as plain NumPy arrays."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_TAKEN_AS_THEY_ARE = frozenset(
    {np.ndarray, bool, int, float, complex, str, bytes, *np.sctypeDict.values()}
)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_MAX_AXES = 64  # NumPy's limit, which also ends the walk through a list that holds itself


class RaggedError(ValueError):
    """Parts of different shapes, which make no array."""


def to_numpy(value: Any, name: str) -> NDArray[Any]:
    """`value` as an array, copied only if it must be. bfloat16 and its kin become float32.

    Numbers, arrays of any library and sequences of those become numbers. Anything else is one
    element of dtype object, even if it has a length and can be indexed, as a graph can.
    """
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value
    readable = value if type(value) in _TAKEN_AS_THEY_ARE else _readable(value, name, 0)
    try:
        array = np.asarray(readable)
    except ValueError as error:
        raise RaggedError(f"{name} is ragged: its parts must all have one shape") from error
    if array.dtype.hasobject and readable is not value:
        parts = (part.value if type(part) is _Opaque else part for part in array.flat)
        return np.fromiter(parts, object, array.size).reshape(array.shape)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


class _Opaque:
    """Hides a value from NumPy, which would iterate over it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _readable(value: Any, name: str, depth: int) -> Any:
    """`value`, with each part that `np.asarray` would misread replaced or refused."""
    if type(value) not in (list, tuple):
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValueError(f"{name} has masked values; fill them or leave them out")
        if is_tensor(value):
            narrow = value.is_floating_point() and value.element_size() < 4
            if narrow and value.dtype != sys.modules["torch"].half:
                value = value.float()
            return value.numpy(force=True)
        if isinstance(value, int | float | complex | str | bytes) or is_array(value):
            return value
        if not isinstance(value, Sequence):
            return _Opaque(value)
    if _TAKEN_AS_THEY_ARE.issuperset(map(type, value)):
        return value
    if depth == _MAX_AXES:
        raise RaggedError(f"{name} is ragged: it is nested more than {_MAX_AXES} deep")
    return [_readable(part, name, depth + 1) for part in value]


def is_tensor(value: Any) -> bool:
    """Whether this is a torch tensor. It is none if torch was never imported."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def numpy_dtype(tensor: Any) -> np.dtype[Any]:
    """The dtype that `to_numpy` would give this tensor."""
    name = str(tensor.dtype).removeprefix("torch.")
    return np.dtype("float32" if name.startswith(("bfloat", "float8")) else name)


def as_dict(value: Any) -> dict[Any, Any] | None:
    """The entries of a mapping, a TensorDict or a tensorclass, and otherwise None."""
    library = sys.modules.get("tensordict")
    if library is not None and library.is_tensor_collection(value):
        # Indexing would give text that all rows share only once.
        return {k: v.tolist() if library.is_non_tensor(v) else v for k, v in value.items()}
    return dict(value) if isinstance(value, Mapping) else None


def as_pandas(value: Any) -> Any:
    """A pandas row or frame as it is, a pyarrow or polars table as a frame, and otherwise None."""
    pandas = sys.modules.get("pandas")
    kind = type(value)
    if pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame):
        return value
    return value.to_pandas() if hasattr(kind, "to_pandas") and hasattr(kind, "columns") else None


def is_array(value: Any) -> bool:
    """Whether this is an array of any library, by NumPy's protocols or the buffer protocol."""
    if any(hasattr(value, protocol) for protocol in _ARRAY_PROTOCOLS):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def plain(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """What kernels take: contiguous, aligned, and with NumPy's own object for the dtype."""
    dtype = np.dtype(dtype)
    flags = array.flags
    if array.dtype is dtype and flags.c_contiguous and flags.aligned:
        return array
    if array.itemsize < dtype.itemsize:  # Nothing overflows, and `errstate` is slow.
        return array.astype(dtype, "C")
    copy = np.empty(array.shape, dtype)
    with np.errstate(over="ignore"):
        copy[...] = array
    return copy


def integers(values: Any, name: str) -> NDArray[np.int64]:
    """A 1-D int64 array from one integer, several, or a column of them."""
    array = to_numpy(values, name)
    if array.ndim > 1 and array.shape[1:] != (1,):
        raise ValueError(f"{name} must have shape (n,), not {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must be 64-bit integers, not {array.dtype} (the first is "
            f"{array.ravel()[:1].tolist()[0]!r}); keep them as they were given to you"
        )
    if array.size and array.dtype.kind == "u" and array.max() > np.iinfo(np.int64).max:
        raise ValueError(f"{name} holds {array.max()}, which is no 64-bit signed integer")
    return plain(array.reshape(-1), np.int64)


def reals(values: Any, name: str, count: int, per: str) -> NDArray[np.float64]:
    """A 1-D float64 array from `count` real numbers, one for each `per`."""
    array = to_numpy(values, name)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} must be real numbers, not {array.dtype}")
    if array.shape not in ((count,), (count, 1)) and not (array.ndim == 0 and count == 1):
        given = "one scalar" if array.ndim == 0 else f"shape {array.shape}"
        raise ValueError(
            f"{name} must hold one number for each {per}: expected length {count}, as shape "
            f"({count},) or ({count}, 1), but got {given}"
        )
    return plain(array.reshape(-1), np.float64)


def check_range(values: NDArray[Any], name: str, low: float, high: float) -> None:
    """Name the first value that is NaN, infinite or out of range."""
    outside = ~((values >= low) & (values <= high))
    if outside.any():
        position = int(outside.argmax())
        value = float(values[position])
        wanted = f"from {low:.3g} to {high:.3g}" if np.isfinite(value) else "finite"
        shown = "NaN" if np.isnan(value) else value
        raise ValueError(f"{name} must be {wanted}, but position {position} holds {shown}")
