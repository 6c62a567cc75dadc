"""Items as rows of bytes, so that fetching one costs its cache lines and no more."""

import ctypes
import sysconfig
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
# The kernel reads a dict's arrays without owning them. Only the GIL keeps another thread from
# freeing one meanwhile, so without it the kernel gets a list of its own.
_HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")


class PackedRows:
    """`address` is what the kernels take. `columns` view the same rows, one array a field.

    The kernels take and give a list of the `fields`, or if the rows are `keyed` a dict.
    """

    def __init__(self, capacity: int, structure: Structure, fields: dict[int, Field]) -> None:
        self.capacity, self.structure, self.fields = capacity, structure, fields
        whole = len(fields) == len(structure.keys)
        self.keyed = structure.kind is dict and structure.is_flat and whole
        self.read_in_place = dict if self.keyed and _HAS_GIL else None
        self.stride = sum(field.size for field in fields.values())
        fits_in_memory(
            f"a buffer of {capacity:,} items of {self.stride:,} bytes",
            capacity * self.stride,
            "lower the capacity, or use storage=Frames() or storage=Disk(folder)",
        )
        self.bytes = zeros(capacity * self.stride, np.uint8)
        self._describe()

    def _describe(self) -> None:
        self._template = dict.fromkeys(self.structure.keys)
        self._shapes = [np.array([0, *field.shape], np.int64) for field in self.fields.values()]
        self._fields = (native.Field * len(self.fields))()
        self.columns: dict[int, NDArray[Any]] = {}
        rows, offset = self.bytes.reshape(self.capacity, self.stride), 0
        entries = zip(self.fields.items(), self._fields, self._shapes, strict=True)
        for (i, field), entry, shape in entries:
            entry.offset, entry.size, entry.dtype = offset, field.size, id(field.dtype)
            entry.kind = _SCALAR_KINDS.get(field.dtype, native.OTHER)
            # A wider scalar's value does not start right behind its object header.
            entry.scalar_type = id(field.dtype.type) if field.dtype.alignment <= 8 else 0
            entry.key = id(self.structure.keys[i]) if self.keyed else 0
            entry.shape.point_at(shape)
            column = rows[:, offset : offset + field.size].view(field.dtype)
            self.columns[i] = column.reshape(self.capacity, *field.shape)
            offset += field.size
        self._rows = native.Rows(stride=self.stride, template=self.keyed and id(self._template))
        self._rows.bytes.point_at(self.bytes)
        self._rows.fields.address = ctypes.addressof(self._fields)
        self._rows.fields.length = len(self.fields)
        self.address = ctypes.addressof(self._rows)

    def widened(self, fields: dict[int, Field], used: int) -> "PackedRows":
        """A copy of the first `used` rows, with these fields in place of the old."""
        wider = PackedRows(self.capacity, self.structure, self.fields | fields)
        for i, column in self.columns.items():
            wider.columns[i][:used] = column[:used]
        return wider
