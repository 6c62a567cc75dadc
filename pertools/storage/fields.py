"""One leaf of an item: its kind, dtype and shape, and which values it can hold unchanged."""

import math
from collections import deque
from collections.abc import Iterator, Sequence, ValuesView
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.streams import require_intact
from pertools.storage.structure import difference
from pertools.support.arrays import as_pandas, is_array, is_tensor, plain, to_numpy

_EXACT = 2.0**53  # float64 holds every integer up to this
_PLAIN_SETTINGS = ("name", "kind", "may_widen", "copy", "finite")


@dataclass(frozen=True)
class Field:
    """How one leaf of an item is stored."""

    name: str  # its path in the item, such as `obs.image`
    dtype: np.dtype[Any]  # `object` for text and objects
    shape: tuple[int, ...]  # of one item's value
    may_widen: bool = False  # An integer or flag takes a wider dtype rather than refuse a value.
    labels: tuple[Any, ...] = ()  # of the last axis, if the values came as pandas rows
    kind: str = "numbers"  # or "frames", "text" or "object"
    axes: tuple[int, ...] = ()  # along which frames are stacked
    copy: bool = True  # Objects are copied in and out.
    finite: bool = False  # NaN and infinities are refused.
    began_as_none: bool = False  # It holds objects only because its first value was None.

    @classmethod
    def like(cls, name: str, value: Any, *, batched: bool, declared: bool) -> "Field":
        """The field for `value`. A dtype that an example `declared` on purpose never widens."""
        array = numbers(name, value)
        dtype = np.dtype(array.dtype.newbyteorder("=").str)
        shape = array.shape[batched:]
        chosen = declared and type(value) not in (int, bool)
        field = cls(name, dtype, shape, shape == () and dtype.kind in "iub" and not chosen)
        return field.labelled(value, array.ndim)

    def labelled(self, value: Any, ndim: int) -> "Field":
        """This field, with the labels of the first pandas row in `value` if it had none."""
        if self.shape and not self.labels:
            for _, labels in _pandas_rows(value, ndim):
                return replace(self, labels=labels) if len(labels) == self.shape[-1] else self
        return self

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("numbers", "frames")

    def to_data(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("shape", "labels", "axes")}
        plain = {name: getattr(self, name) for name in _PLAIN_SETTINGS}
        return {**plain, "dtype": self.dtype.name, **lists}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Field":
        tuples: Any = {name: tuple(data.get(name, ())) for name in ("shape", "labels", "axes")}
        plain = {name: data[name] for name in _PLAIN_SETTINGS}
        field = cls(**plain, dtype=np.dtype(data["dtype"]), **tuples)
        require_intact(field.kind in ("numbers", "frames", "text", "object"))
        require_intact(not field.is_numeric or field.dtype.kind in "fiubc")
        return field

    def objects(self, value: Any, count: int | None) -> list[Any]:
        """The `count` values of a text or object field, or for None its one value, as a list."""
        name = self.name
        if count is not None and length_of(name, value) != count:
            raise ValueError(f"field {name!r} must hold {count} values, not {len(value)}")
        values = [value] if count is None else listed(value)
        return [self._text(text) for text in values] if self.kind == "text" else values

    def _text(self, value: Any) -> str:
        text = value[()] if isinstance(value, np.ndarray) else value
        if not isinstance(text, str):
            raise TypeError(
                f"field {self.name!r} holds text, like the first item, not {text!r:.80}; to mix "
                f"types, use storage=Objects({self.name!r})"
            )
        return str.__str__(text)

    def check_finite(self, value: Any) -> None:
        if is_tensor(value) and value.isfinite().all():
            return
        array = numbers(self.name, value)
        if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
            index = tuple(np.argwhere(~finite)[0].tolist())
            shown = "NaN" if np.isnan(array[index]) else array[index]
            where = f" at {list(index)}" if index else ""
            raise ValueError(f"field {self.name!r} must be finite, but holds {shown}{where}")

    def shaped(self, value: Any, count: int | None) -> NDArray[Any]:
        """`value` as an array of this shape, behind a leading axis if there is a `count`."""
        array = numbers(self.name, value)
        wanted = self.shape if count is None else (count, *self.shape)
        if self.shape and type(value) is not np.ndarray:
            array = self._in_label_order(array, value)
        if array.shape == wanted:
            return array
        if count == 0 and array.shape == (0,):
            return array.reshape(wanted)
        raise ValueError(f"field {self.name!r} must have shape {wanted}, not {array.shape}")

    def _in_label_order(self, array: NDArray[Any], value: Any) -> NDArray[Any]:
        given = array
        known = self.labels
        for index, labels in _pandas_rows(value, array.ndim):
            known = known or labels
            if labels == known:
                continue
            order = {label: i for i, label in enumerate(labels)}
            if order.keys() == set(known) and len(order) == len(labels) == len(known):
                array = array.copy() if array is given else array
                array[index] = given[index][..., [order[label] for label in known]]
            # Other numbers are positions, as in a window that moves along a series.
            elif not all(type(label) is int for label in (*known, *labels)):
                problem = difference(known, labels) or "has a label twice, in another order"
                raise ValueError(
                    f"the pandas row in {self.name!r} {problem}; labels are matched as a dict's "
                    "keys are, and .to_numpy() drops them"
                )
        return array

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


def listed(values: Any) -> list[Any]:
    """The values along a leading axis. A frame would iterate over its labels instead."""
    table = as_pandas(values)
    if table is None or table.ndim == 1:
        return list(values)
    mixed = len(set(table.dtypes)) > 1
    return [row for _, row in (table.astype(object) if mixed else table).iterrows()]


def has_leading_axis(value: Any) -> bool:
    if isinstance(value, Sequence | ValuesView):
        return not isinstance(value, str | bytes)
    return is_array(value) and np.ndim(value) > 0


def length_of(name: str, value: Any) -> int:
    """How many items one leaf of a batch holds."""
    if not has_leading_axis(value):
        raise ValueError(
            f"extend needs a leading axis on field {name!r} (an array or a list, with one value "
            "for each item); for one item, use add"
        )
    return len(value if hasattr(value, "__len__") else np.asarray(value))


def is_numbers(value: Any) -> bool:
    try:
        return to_numpy(value, "item").dtype.kind in "fiubc"
    except ValueError:
        return False


def unboxed(array: NDArray[Any]) -> Any:
    """An object array as nested lists of its cells, through any cells that are object arrays."""
    if type(array) is not np.ndarray or not array.dtype.hasobject or not array.ndim:
        return array
    return [unboxed(cell) for cell in array]


def numbers(name: str, value: Any) -> NDArray[Any]:
    array = to_numpy(value, f"field {name!r}")
    if array.dtype.hasobject and array.ndim:  # a pandas row of floats and flags, or of vectors
        value = unboxed(array)
        array = to_numpy(value, f"field {name!r}")
    if array.dtype.kind not in "fiubc":
        missing = f"; use zeros for None, or storage=Objects({name!r})" * (value is None)
        raise TypeError(
            f"field {name!r} must be numbers of at most 64 bits, not {value!r:.80}{missing}"
        )
    # NumPy makes floats of the integers in a list or frame that also holds floats.
    is_joined = array is not value and array.ndim and array.dtype.char in "dD"
    if is_joined and np.count_nonzero(abs(array) >= _EXACT):
        for part in _parts_of_one_dtype(value):
            if (changed := first_changed(to_numpy(part, name), array.dtype)) is not None:
                raise ValueError(
                    f"field {name!r} mixes {changed!r} with floats, which would round it; give "
                    "such integers a field of their own"
                )
    return array


def _parts_of_one_dtype(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | deque):
        for part in value:
            yield from _parts_of_one_dtype(part)
    elif (table := as_pandas(value)) is not None and table.ndim == 2:
        yield from (column for _, column in table.items())
    else:
        yield value


def _pandas_rows(value: Any, ndim: int, index: Any = ()) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Where `value` holds a row or frame whose labels name its last axis, and those labels.

    Times and the like name positions, not fields, so they do not count.
    """
    if isinstance(value, (list, tuple, deque)):
        for i, part in enumerate(value if ndim > 1 else ()):
            if type(part) is not np.ndarray:
                yield from _pandas_rows(part, ndim - 1, (*index, i))
    elif (table := as_pandas(value)) is not None and table.ndim == ndim:
        labels = tuple(table.axes[-1].tolist())
        if all(isinstance(label, str | int | tuple) for label in labels):
            yield index, labels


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
