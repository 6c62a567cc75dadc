"""Fields that live outside the packed rows, which hold only their handles."""

import copy
import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.cells import separate
from pertools.storage.fields import Field
from pertools.storage.heaps import DiskHeap, MemoryHeap, from_bytes, to_bytes
from pertools.storage.layout import Leaf, is_numbers
from pertools.storage.pool import HANDLE, Pool


def cell_shape(leaf: Leaf) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(leaf.field.shape) if axis not in leaf.axes)


def stack_shape(leaf: Leaf) -> tuple[int, ...]:
    return tuple(leaf.field.shape[axis] for axis in leaf.axes)


class ArrayCodec:
    """An array as cells of a pool: one for each frame, or one for the whole of it."""

    def __init__(self, leaf: Leaf, pool: Pool) -> None:
        self.keeper, self._field, shape = pool, leaf.field, leaf.field.shape
        self.handles = Field(leaf.field.name, HANDLE, stack_shape(leaf))
        self._stacked_first = (*stack_shape(leaf), *cell_shape(leaf))
        ndim, stacked = len(shape), len(leaf.axes)
        self._axes = [axis - ndim for axis in leaf.axes]
        self._front = list(range(-ndim, stacked - ndim))
        # Bytes stacked along the last axis are common enough for kernels of their own.
        last = leaf.axes == (*range(stacked - 1), ndim - 1) and leaf.field.dtype.itemsize == 1
        self._lanes = shape[-1] if last else 1
        self._in_order = last or self._axes == self._front

    def encode(self, value: Any, count: int | None) -> NDArray[Any]:
        array, pool = self._field.converted(self._field.shaped(value, count)), self.keeper
        shape = self.handles.shape if count is None else (count, *self.handles.shape)
        if self._lanes > 1:
            mixed, array = array, np.empty_like(array)
            separate.run(mixed, array, math.prod(shape), pool.size, self._lanes)
        elif not self._in_order:
            array = np.ascontiguousarray(np.moveaxis(array, self._axes, self._front))
        return pool.put(array, shape)

    def decode(self, handles: NDArray[Any]) -> NDArray[Any]:
        shape = self._field.shape if self._in_order else self._stacked_first
        out = np.empty((len(handles), *shape), self._field.dtype)
        self.keeper.take(handles, out, self._lanes)
        if self._in_order:
            return out
        return np.ascontiguousarray(np.moveaxis(out, self._front, self._axes))


class ObjectCodec:
    """Text or objects in a heap. A batch has them in an array of dtype object."""

    def __init__(self, leaf: Leaf, heap: MemoryHeap | DiskHeap) -> None:
        self.keeper, self._leaf, self._on_disk = heap, leaf, isinstance(heap, DiskHeap)
        self.handles = Field(leaf.field.name, np.dtype(np.int64), ())
        self._only_none = leaf.began_as_none

    def encode(self, value: Any, count: int | None) -> Any:
        values = self._leaf.objects(value, count)
        if self._only_none:
            self._warn_of_numbers(values)
        if self._on_disk:
            handles = self.keeper.put([to_bytes(v, self._leaf.kind) for v in values])
        else:
            handles = self.keeper.put(self._copies(values))
        return handles[0] if count is None else np.array(handles, np.int64)

    def decode(self, handles: NDArray[Any]) -> NDArray[Any]:
        values = self.keeper.take(handles.tolist())
        if self._on_disk:
            values = [from_bytes(data, self._leaf.kind) for data in values]
        else:
            values = self._copies(values)
        return np.fromiter(values, object, len(values))

    def _warn_of_numbers(self, values: list[Any]) -> None:
        name, given = self.handles.name, [value for value in values if value is not None]
        if given and is_numbers(given[0]):
            warnings.warn(
                f"field {name!r} was None when the buffer took its layout, so its numbers are kept "
                "as Python objects: slowly, and a checkpoint needs allow_pickle. Give the buffer "
                f"an example= item and use zeros for None, or choose storage=Objects({name!r})",
                stacklevel=6,
            )
        self._only_none = not given

    def _copies(self, values: list[Any]) -> list[Any]:
        if self._leaf.kind == "text" or not self._leaf.copy:
            return values
        try:
            return [copy.deepcopy(value) for value in values]
        except (TypeError, RuntimeError, copy.Error) as error:
            raise TypeError(
                f"field {self.handles.name!r} cannot be copied ({error}); to keep references "
                "instead, use storage=Objects(..., copy=False)"
            ) from error
