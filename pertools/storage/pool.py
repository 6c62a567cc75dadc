"""Frames, and arrays on disk: cells of one size that rows refer to by handle.

Writing an item only ever takes free cells, so an add that is refused or interrupted leaves
nothing but garbage. A sweep frees whatever no stored row refers to.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.cells import FREE, WAYS, put_cells, separate, take_cells
from pertools.native.memory import zeros
from pertools.storage.backend import Backend, Leaves, Slots
from pertools.storage.fields import Field
from pertools.storage.folder import Folder
from pertools.storage.streams import CHUNK_BYTES, ArrayStream, require_intact
from pertools.support.checks import TooLargeError, fits_in_memory

HANDLE = np.dtype(np.int32)
_KEPT_IN_ROWS = 16  # bytes; a smaller field is hardly larger than its handle
_MAX_CELLS = 2**31 - 2
_BUCKETS = 2**16  # With WAYS entries each, these remember the last quarter of a million frames.


class _Stack:
    """How a field's array is cut into cells: one for each frame, or one for the whole of it."""

    def __init__(self, field: Field) -> None:
        shape = field.shape
        ndim = len(shape)
        stacked = len(field.axes)
        self.shape = tuple(shape[axis] for axis in field.axes)
        self.cell_shape = tuple(size for axis, size in enumerate(shape) if axis not in field.axes)
        self.axes = [axis - ndim for axis in field.axes]
        self.front = list(range(-ndim, stacked - ndim))
        # Bytes stacked behind the frame, as colours are, have kernels of their own.
        leading = sum(axis == i for i, axis in enumerate(field.axes))
        behind = ndim - stacked + leading
        is_interleaved = field.axes[leading:] == tuple(range(behind, ndim))
        self.in_order = leading == stacked or (is_interleaved and field.dtype.itemsize == 1)
        self.lanes = math.prod(shape[behind:]) if self.in_order else 1


class Pool(Backend):
    """The cells of these fields, in memory or in the files of pool `number`.

    Equal frames are stored once.
    """

    def __init__(self, fields: dict[int, Field], number: int, folder: Folder | None) -> None:
        self._stacks = stacks = {i: _Stack(field) for i, field in fields.items()}
        handles = {i: Field(fields[i].name, HANDLE, stacks[i].shape) for i in fields}
        super().__init__(fields, handles)
        self._number = number
        self._folder = folder
        first = min(fields)
        self._dtype = fields[first].dtype
        self._cell_shape = stacks[first].cell_shape
        self.size = math.prod(self._cell_shape) * self._dtype.itemsize
        self.per_item = sum(math.prod(stack.shape) for stack in stacks.values())
        self.is_shared = fields[first].kind == "frames"
        self._index = np.zeros(_BUCKETS * WAYS if self.is_shared else 0, np.int64)
        self._arrays: list[NDArray[np.uint8]] = []  # the blocks in memory; a folder owns its maps
        # Each pair is replaced as a whole, so that an interrupt cannot leave it inconsistent.
        self._memory: tuple[list[int], NDArray[np.int64]] = [], np.zeros(0, np.int64)
        self._usage = _usage(np.zeros(0, np.uint8))

    @property
    def blocks(self) -> list[int]:
        """How many cells each block has."""
        return self._memory[0]

    @property
    def limit(self) -> int:
        """Handles are below this, and memory beyond it is untouched."""
        return len(self._usage[0])

    @property
    def used(self) -> int:
        return self.limit - int(self._usage[1][FREE])

    def encode(self, leaves: Leaves, count: int | None) -> None:
        for i in self.own(leaves):
            field = self.fields[i]
            stack = self._stacks[i]
            array = field.converted(field.shaped(leaves[i], count))
            shape = stack.shape if count is None else (count, *stack.shape)
            if stack.lanes > 1:
                mixed = array
                array = np.empty_like(mixed)
                separate.run(mixed, array, math.prod(shape), self.size, stack.lanes)
            elif not stack.in_order:
                array = np.ascontiguousarray(np.moveaxis(array, stack.axes, stack.front))
            leaves[i] = self._put(array, shape)

    def read(self, leaves: Leaves, slots: Slots) -> None:
        for i in self.own(leaves):
            stack = self._stacks[i]
            shape = self.fields[i].shape if stack.in_order else (*stack.shape, *stack.cell_shape)
            array = self._take(leaves[i], shape, stack.lanes)
            if not stack.in_order:
                array = np.ascontiguousarray(np.moveaxis(array, stack.front, stack.axes))
            leaves[i] = array

    def saved_frames(self, live: Iterable[NDArray[Any]]) -> tuple[ArrayStream, NDArray[np.int32]]:
        """The frames that these handles name, and each handle's index among them."""
        used = self._marked(live)
        shape = self._cell_shape
        kept = np.flatnonzero(used).astype(HANDLE)
        step = max(1, CHUNK_BYTES // self.size)
        pieces = (self._take(kept[i : i + step], shape) for i in range(0, len(kept), step))
        indices = np.cumsum(used, dtype=HANDLE) - HANDLE.type(1)
        return ArrayStream(self._dtype, (len(kept), *shape), pieces), indices

    def restore_frames(self, frames: ArrayStream) -> NDArray[np.int32]:
        """Hold these frames, and return their handles."""
        require_intact((frames.dtype, frames.shape[1:]) == (self._dtype, self._cell_shape))
        handles = [self._put(piece, (len(piece),)) for piece in frames.pieces]
        return np.concatenate([np.zeros(0, HANDLE), *handles])

    def slack(self, cells: int) -> int:
        """The free cells that a sweep leaves. On disk a sweep costs a flush, so there are more."""
        least = max(min(1024, 2**23 // self.size), 2 * self.per_item)
        return max(cells // (128 if self._folder is None else 16), least)

    def is_crowded(self, items: int) -> bool:
        used, counts = self._usage
        wanted = items * self.per_item
        return bool(counts[FREE] < wanted and counts[FREE] < self.slack(len(used)) // 2)

    def grow(self, cells: int) -> None:
        limit = self.limit + cells
        held = sum(self.blocks)
        if limit > _MAX_CELLS:
            raise TooLargeError(f"a buffer holds at most {_MAX_CELLS:,} frames: lower the capacity")
        if self._folder is None:
            fits_in_memory(
                f"holding {limit:,} different frames of {self.size:,} bytes",
                limit * self.size,
                "check the axis of Frames, lower the capacity, or add Disk(folder) to the storage",
            )
        if limit > held:
            more = max(limit - held, held // 8)
            if self._folder is None:
                self._arrays.append(zeros(more * self.size, np.uint8))
                address = self._arrays[-1].ctypes.data
            else:
                address = self._folder.new_cells(self._number, len(self.blocks), more * self.size)
            self._add_block(more, address)
        self._usage = _usage(np.concatenate([self._usage[0], np.zeros(cells, np.uint8)]))

    def reopen(self, blocks: list[int]) -> None:
        """Map files that exist. Nothing is free until the next sweep."""
        assert self._folder is not None
        for block, cells in enumerate(blocks):
            self._add_block(cells, self._folder.old_cells(self._number, block, cells * self.size))
        self._usage = _usage(np.ones(sum(blocks), np.uint8))

    def _add_block(self, cells: int, address: int) -> None:
        """The kernels' table has each block's first handle and address, the last block first."""
        blocks, table = self._memory
        self._memory = [*blocks, cells], np.append([sum(blocks), address], table)

    def _put(self, cells: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.int32]:
        """Handles of this shape for the cells that a contiguous array consists of."""
        handles = np.empty(shape, HANDLE)
        done = 0
        count = handles.size
        while True:
            done = put_cells.run(
                self._memory[1], *self._usage, self._index, cells, handles, done, count, self.size
            )
            if done == count:
                return handles
            self.grow(self.slack(self.limit))

    def _take(self, handles: NDArray[np.int32], shape: tuple[int, ...], lanes: int = 1) -> Any:
        if self._folder is not None:
            self._folder.check_open()
        out = np.empty((len(handles), *shape), self._dtype)
        take_cells.run(self._memory[1], handles, out, handles.size, self.size, lanes)
        return out

    def _marked(self, live: Iterable[NDArray[Any]]) -> NDArray[np.uint8]:
        used = np.zeros(self.limit, np.uint8)
        for handles in live:
            used[handles.astype(np.intp)] = 1
        return used

    def sweep(self, slots: Slots, handles: Iterable[NDArray[Any]]) -> None:
        self._usage = _usage(self._marked(handles))

    def ensure_slack(self) -> None:
        free = self.limit - self.used
        wanted = self.slack(self.used)
        if free < wanted * 3 // 4:
            self.grow(wanted - free)


def pools_for(fields: dict[int, Field], folder: Folder | None) -> list[Pool]:
    """One pool for all frames of a shape and dtype, and on disk one for each other array."""
    groups: dict[object, dict[int, Field]] = {}
    for i, field in fields.items():
        if field.kind == "frames":
            groups.setdefault((_Stack(field).cell_shape, field.dtype), {})[i] = field
        elif folder is not None and field.is_numeric and field.size > _KEPT_IN_ROWS:
            groups[i] = {i: field}
    return [Pool(group, number, folder) for number, group in enumerate(groups.values())]


def _usage(used: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Which cells are taken, and the kernel's counters: where to look next, and the free cells."""
    return used, np.array([0, len(used) - np.count_nonzero(used)], np.int64)
