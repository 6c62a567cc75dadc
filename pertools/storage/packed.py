"""Items as rows of bytes, so that fetching one costs its cache lines and no more."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels import state as native
from pertools.kernels.memory import zeros
from pertools.storage.fields import Field
from pertools.storage.structure import Structure
from pertools.support.checks import fits_in_memory

_SCALAR_KINDS = {
    np.dtype(np.float32): native.FLOAT32,
    np.dtype(np.float64): native.FLOAT64,
    np.dtype(np.int64): native.INT64,
    np.dtype(bool): native.BOOL,
}


class PackedRows:
    """`address` is what the kernels take. `columns` view the same rows, one array a field."""

    def __init__(self, capacity: int, structure: Structure, fields: tuple[Field, ...]) -> None:
        self.capacity, self.structure, self.fields = capacity, structure, fields
        self.keyed = structure.is_flat_dict
        self.stride = sum(field.size for field in fields)
        fits_in_memory(
            f"a buffer of {capacity:,} items of {self.stride:,} bytes",
            capacity * self.stride,
            "lower the capacity, or use storage=Frames() or storage=Disk(folder)",
        )
        self.bytes = zeros(capacity * self.stride, np.uint8)
        self._describe()

    def _describe(self) -> None:
        self._template = dict.fromkeys(self.structure.keys)
        self._shapes = [np.array([0, *field.shape], np.int64) for field in self.fields]
        self._fields = (native.Field * len(self.fields))()
        self.columns: list[NDArray[Any]] = []
        rows, offset = self.bytes.reshape(self.capacity, self.stride), 0
        for i, (field, entry) in enumerate(zip(self.fields, self._fields, strict=True)):
            entry.offset, entry.size, entry.dtype = offset, field.size, id(field.dtype)
            entry.kind = _SCALAR_KINDS.get(field.dtype, native.OTHER)
            # A wider scalar's value does not start right behind its object header.
            entry.scalar_type = id(field.dtype.type) if field.dtype.alignment <= 8 else 0
            entry.key = id(self.structure.keys[i]) if self.keyed else 0
            entry.shape.point_at(self._shapes[i])
            column = rows[:, offset : offset + field.size].view(field.dtype)
            self.columns.append(column.reshape(self.capacity, *field.shape))
            offset += field.size
        self._rows = native.Rows(stride=self.stride, template=self.keyed and id(self._template))
        self._rows.bytes.point_at(self.bytes)
        self._rows.fields.address = ctypes.addressof(self._fields)
        self._rows.fields.length = len(self.fields)
        self.address = ctypes.addressof(self._rows)

    def prepare(self, leaves: list[Any], count: int | None, used: int) -> tuple["PackedRows", Any]:
        """The leaves as the kernels take them, and rows that can hold them.

        Those are these rows, or a widened copy of the first `used`. Nothing here changes.
        """
        arrays = [f.shaped(leaf, count) for f, leaf in zip(self.fields, leaves, strict=True)]
        fields = tuple(
            field.widened(array, column[:used])
            for field, array, column in zip(self.fields, arrays, self.columns, strict=True)
        )
        converted = [field.converted(array) for field, array in zip(fields, arrays, strict=True)]
        if all(new is old for new, old in zip(fields, self.fields, strict=True)):
            return self, converted
        wider = PackedRows(self.capacity, self.structure, fields)
        for new, old in zip(wider.columns, self.columns, strict=True):
            new[:used] = old[:used]
        return wider, converted
