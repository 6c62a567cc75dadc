"""Items as rows of bytes, so that fetching one costs its cache lines and no more."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.bridge import take_rows
from pertools.kernels.rows import Rows
from pertools.native.cpython import HAS_GIL
from pertools.native.memory import zeros
from pertools.storage.fields import Field
from pertools.storage.structure import Structure
from pertools.support.checks import fits_in_memory


class PackedRows:
    """`native` is what the kernels take. `columns` view the same rows, one array a field.

    The kernels take and give a list of the `fields`, or if the rows are `keyed` a dict.
    """

    def __init__(self, capacity: int, structure: Structure, fields: dict[int, Field]) -> None:
        self.capacity, self.structure, self.fields = capacity, structure, fields
        whole = len(fields) == len(structure.keys)
        self.keyed = structure.kind is dict and structure.is_flat and whole
        # The kernel reads a dict's arrays without owning them. Only the GIL keeps another thread
        # from freeing one meanwhile, so without it the kernel gets a list of its own.
        self.read_in_place = dict if self.keyed and HAS_GIL else None
        self.stride = sum(field.size for field in fields.values())
        fits_in_memory(
            f"a buffer of {capacity:,} items of {self.stride:,} bytes",
            capacity * self.stride,
            "lower the capacity, or use storage=Frames() or storage=Disk(folder)",
        )
        self.bytes = zeros(capacity * self.stride, np.uint8)
        self._described = [(field.dtype, field.shape) for field in fields.values()]
        self._keys = structure.keys if self.keyed else None
        self.native = Rows(self.bytes, self._described, self._keys)
        self._subsets: dict[tuple[int, ...], Rows] = {}
        self.columns: dict[int, NDArray[Any]] = {}
        rows, offset = self.bytes.reshape(capacity, self.stride), 0
        for i, field in fields.items():
            column = rows[:, offset : offset + field.size].view(field.dtype)
            self.columns[i] = column.reshape(capacity, *field.shape)
            offset += field.size

    def by_address(self, origin: int, indices: tuple[int, ...] | None = None) -> Rows:
        """What the kernels take to read rows of this form anywhere.

        A slot is then a row's distance in bytes from the row at the address `origin`. With
        `indices` they give a list of those fields.
        """
        keys = self._keys if indices is None else None
        rows = Rows(np.zeros(0, np.uint8), self._described, keys, indices)
        rows.bytes.address, rows.bytes.length, rows.stride = origin, 2**62, 1
        return rows

    def subset(self, indices: tuple[int, ...], count: int) -> Rows:
        """What the kernels take to read these fields of so many rows."""
        subset = self._subsets.get(indices)
        if subset is None:
            only = [list(self.fields).index(i) for i in indices]
            subset = self._subsets[indices] = Rows(self.bytes, self._described, only=only)
        if count > subset.small_batch:
            fits_in_memory("this batch", count * subset.width, "ask for a smaller one")
        return subset

    def take(self, slots: NDArray[np.int64], indices: tuple[int, ...]) -> list[NDArray[Any]]:
        """Copies of these fields of these rows, from one compiled gather. Slot -1 is zeros."""
        columns = take_rows.run(self.subset(indices, len(slots)), slots)
        if type(columns) is not list:
            raise IndexError(f"slots must be from -1 to {self.capacity - 1}")
        return columns

    def widened(self, fields: dict[int, Field], used: int) -> "PackedRows":
        """A copy of the first `used` rows, with these fields in place of the old."""
        wider = PackedRows(self.capacity, self.structure, self.fields | fields)
        for i, column in self.columns.items():
            wider.columns[i][:used] = column[:used]
        return wider
