"""The items of one buffer: packed rows, and the pools and heaps that they refer to.

A row and its priority are written by one compiled call. All else is written before that call and
read after the compiled gather, so that call alone decides whether an item is stored.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.codecs import ArrayCodec, ObjectCodec, cell_shape, stack_shape
from pertools.storage.folder import Folder
from pertools.storage.heaps import DiskHeap, MemoryHeap
from pertools.storage.layout import Leaf, count_items
from pertools.storage.packed import PackedRows
from pertools.storage.pool import Pool
from pertools.storage.structure import Structure
from pertools.support.checks import fits_in_memory

Slots = NDArray[np.int64]
_KEPT_IN_ROWS = 16  # bytes; a smaller field is hardly larger than its handle
_INDEX_BYTES = 48  # what a flush writes for each item, beside its row
_CHUNK_BYTES = 2**22


class Store:
    def __init__(
        self, capacity: int, structure: Structure, leaves: tuple[Leaf, ...], folder: Folder | None
    ) -> None:
        """Its pools are empty until `reserve`, or until they are reopened."""
        self.structure, self.leaves, self.folder = structure, leaves, folder
        self.codecs: dict[int, Any] = {}
        pools: dict[object, Pool] = {}
        heap: MemoryHeap | DiskHeap | None = None
        for i, leaf in enumerate(leaves):
            shared, dtype = leaf.kind == "frames", leaf.field.dtype
            if not leaf.is_numeric:
                heap = heap or (MemoryHeap() if folder is None else DiskHeap(folder))
                self.codecs[i] = ObjectCodec(leaf, heap)
            elif shared or (folder is not None and leaf.field.size > _KEPT_IN_ROWS):
                key = (cell_shape(leaf), dtype) if shared else i
                if key not in pools:
                    size = math.prod(cell_shape(leaf)) * dtype.itemsize
                    pools[key] = Pool(len(pools), size, 0, shared, folder)
                pools[key].per_item += math.prod(stack_shape(leaf))
                self.codecs[i] = ArrayCodec(leaf, pools[key])
        self.pools = list(pools.values())
        self._keepers: list[Any] = [*self.pools, heap] if heap else self.pools
        self._finite = [i for i, leaf in enumerate(leaves) if leaf.finite]
        self.is_plain = not (self.codecs or self._finite or folder)
        self.item_bytes = sum(leaf.field.size for leaf in leaves)
        fields = [self.codecs[i].handles if i in self.codecs else leaf.field
                  for i, leaf in enumerate(leaves)]  # fmt: skip
        self.rows = PackedRows(capacity, structure, tuple(fields))

    def reserve(self) -> "Store":
        """Set aside one cell of each pool for every item, or say how much room that takes."""
        capacity, stride = self.rows.capacity, self.rows.stride
        cells = [capacity + pool.slack(capacity) for pool in self.pools]
        size = sum(count * pool.size for count, pool in zip(cells, self.pools, strict=True))
        what = f"a buffer of {capacity:,} items"
        if self.folder is None:
            fix = "lower the capacity, or add Disk(folder) to the storage"
            fits_in_memory(what, size + capacity * stride, fix)
        else:  # A flush holds the old index and the new one.
            self.folder.check_room(what, size + 2 * capacity * (stride + _INDEX_BYTES))
        for count, pool in zip(cells, self.pools, strict=True):
            pool.grow(count)
        return self

    def leaves_now(self) -> tuple[Leaf, ...]:
        """The leaves, with the dtypes that they have widened to."""
        pairs = enumerate(zip(self.leaves, self.rows.fields, strict=True))
        return tuple(
            leaf if i in self.codecs or leaf.field is field else replace(leaf, field=field)
            for i, (leaf, field) in pairs
        )

    def encode(self, item: Any, count: int | None) -> list[Any]:
        """The item's leaves, with handles in place of those that live elsewhere."""
        values = self.structure.flatten(item)
        for i in self._finite:
            self.leaves[i].check_finite(values[i])
        for i, codec in self.codecs.items():
            values[i] = codec.encode(values[i], count)
        return values

    def prepare(self, values: list[Any], count: int | None, used: int) -> tuple["Store", Any]:
        """Encoded leaves as the kernels take them, and this store or a widened copy."""
        rows, converted = self.rows.prepare(values, count, used)
        if rows is self.rows:
            return self, converted
        wider = copy.copy(self)
        wider.rows = rows
        return wider, converted

    def decode(self, columns: Any) -> Any:
        """Items from what a gather gave: a list or dict of the rows' columns."""
        values = list(columns.values()) if type(columns) is dict else columns
        for i, codec in self.codecs.items():
            values[i] = codec.decode(values[i])
        return self.structure.unflatten(iter(values))

    def read(self, slots: Slots) -> Any:
        return self.decode([np.ascontiguousarray(column[slots]) for column in self.rows.columns])

    def column(self, i: int, slots: Slots) -> Iterator[NDArray[Any]]:
        """One column of the rows, in pieces that take little memory even when decoded."""
        step = max(1, _CHUNK_BYTES // max(self.leaves[i].field.size, 256))
        for start in range(0, len(slots), step):
            yield np.ascontiguousarray(self.rows.columns[i][slots[start : start + step]])

    def handles(self, keeper: Any, slots: Slots) -> Iterator[NDArray[Any]]:
        """What the rows in these slots refer to in one pool or heap."""
        for i, codec in self.codecs.items():
            if codec.keeper is keeper:
                step = max(1, _CHUNK_BYTES // 8 // codec.handles.size)
                for start in range(0, len(slots), step):
                    yield self.rows.columns[i][slots[start : start + step]]

    def crowded(self, items: int) -> bool:
        """Whether to sweep before these items are encoded."""
        for keeper in self._keepers:
            if keeper.crowded(items):
                return True
        return self.folder is not None and self.folder.is_due

    def sweep(self, slots: Slots) -> None:
        """Free all that the rows in these slots do not refer to."""
        for keeper in self._keepers:
            keeper.sweep(self.handles(keeper, slots))


def check_items(
    structure: Structure, leaves: tuple[Leaf, ...], items: Any, stored: list[Any] | None = None
) -> None:
    """Raise what storing these items would. `stored` are the columns that widening must keep."""
    values = structure.flatten(items)
    count = count_items(structure, values)
    for i, (leaf, value) in enumerate(zip(leaves, values, strict=True)):
        if not leaf.is_numeric:
            leaf.objects(value, count)
            continue
        if leaf.finite:
            leaf.check_finite(value)
        array = leaf.field.shaped(value, count)
        leaf.field.widened(array, stored[i] if stored else array[:0]).converted(array)
