"""Whatever people pass as numbers (lists, tensors, odd arrays) as plain NumPy arrays."""

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def to_numpy(value: Any, name: str) -> NDArray[Any]:
    """`value` as an array, copied only if it must be. bfloat16 and its kin become float32."""
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values; fill them or leave them out")
    torch = sys.modules.get("torch")  # If it was never imported, this is no tensor.
    if torch is not None and isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.element_size() < 4 and value.dtype != torch.half:
            value = value.float()
        return value.numpy(force=True)
    if torch is not None and isinstance(value, list | tuple) and _holds(value, torch.Tensor):
        value = [to_numpy(part, name) for part in value]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its parts must all have one shape") from error
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def _holds(values: Any, kind: type) -> bool:
    return any(isinstance(value, kind) for value in values)


def plain(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """What kernels take: contiguous, aligned, and with NumPy's own object for the dtype."""
    dtype, flags = np.dtype(dtype), array.flags
    if array.dtype is dtype and flags.c_contiguous and flags.aligned:
        return array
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
