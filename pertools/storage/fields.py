"""One array of an item: its dtype and shape, and which values it can hold unchanged."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.support.arrays import plain, to_numpy


@dataclass(frozen=True)
class Field:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    may_widen: bool = False

    @classmethod
    def like(cls, name: str, value: Any, *, batched: bool, declared: bool) -> "Field":
        """The field for `value`. A dtype that an example `declared` on purpose never widens."""
        array = numbers(name, value)
        dtype, shape = np.dtype(array.dtype.newbyteorder("=").str), array.shape[batched:]
        chosen = declared and type(value) not in (int, bool)
        return cls(name, dtype, shape, shape == () and dtype.kind in "iub" and not chosen)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def shaped(self, value: Any, count: int | None) -> NDArray[Any]:
        """`value` as an array of this shape, behind a leading axis if there is a `count`."""
        array = numbers(self.name, value)
        wanted = self.shape if count is None else (count, *self.shape)
        if array.shape == wanted:
            return array
        if count == 0 and array.shape == (0,):
            return array.reshape(wanted)
        raise ValueError(f"field {self.name!r} must have shape {wanted}, not {array.shape}")

    def converted(self, array: NDArray[Any]) -> NDArray[Any]:
        changed = first_changed(array, self.dtype)
        if changed is not None:
            raise ValueError(
                f"field {self.name!r} is {self.dtype}, which cannot hold {changed!r}; convert the "
                "value, or give the buffer an example with a wider dtype"
            )
        return plain(array.real if self.dtype.kind != "c" else array, self.dtype)

    def widened(self, array: NDArray[Any], stored: NDArray[Any]) -> "Field":
        """A field that holds both the new and the stored values, if this one may become it."""
        if not self.may_widen or first_changed(array, self.dtype) is None:
            return self
        own = [np.float32] if array.dtype == np.float32 else []
        for kind in [*own, np.float64] if array.dtype.kind == "f" else [np.int64]:
            dtype = np.dtype(kind)
            if first_changed(array, dtype) is None and first_changed(stored, dtype) is None:
                return replace(self, dtype=dtype, may_widen=dtype.kind == "i")
        return self


def numbers(name: str, value: Any) -> NDArray[Any]:
    array = to_numpy(value, f"field {name!r}")
    if array.dtype.kind not in "fiubc":
        raise TypeError(f"field {name!r} must be numbers of at most 64 bits, not {value!r:.80}")
    return array


def first_changed(array: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """A value that `dtype` would change, or None. Rounding a float to a float is no change."""
    source = array.dtype
    if source == dtype or source.kind == "b" or array.size == 0:
        return None
    if source.kind == "c" and dtype.kind != "c":
        imaginary = array[array.imag != 0]
        return imaginary[0].item() if imaginary.size else first_changed(array.real, dtype)
    with np.errstate(all="ignore"):
        if dtype.kind in "fc":
            cast = array.astype(dtype)
            if source.kind in "fc":
                changed = np.isinf(cast) & ~np.isinf(array)
            else:
                whole = cast.real
                changed = ~_within(whole, source) | (whole.astype(source) != array)
        else:
            changed = ~_within(array, dtype)
            if source.kind == "f":
                changed |= array != np.floor(array)
    return array[changed][0].item() if changed.any() else None


def _within(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if array.dtype.kind == "f":  # high + 1 is a power of two, so exact as a float64.
        return (array >= np.float64(low)) & (array < np.float64(high + 1))
    return (array >= low) & (array <= high)
