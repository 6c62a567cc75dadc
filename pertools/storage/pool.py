"""Cells of one size, in memory or in files, that rows refer to by handle.

Writing an item only ever takes free cells, so an add that is refused or interrupted leaves
nothing but garbage. A sweep frees whatever no stored row refers to.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.cells import FREE, WAYS, put_cells, take_cells
from pertools.kernels.memory import zeros
from pertools.storage.folder import Folder
from pertools.support.checks import TooLargeError, fits_in_memory

HANDLE = np.dtype(np.int32)
_MAX_CELLS = 2**31 - 2
_BUCKETS = 2**16  # With WAYS entries each, these remember the last quarter of a million frames.


class _Block(NamedTuple):
    cells: int
    address: int
    memory: NDArray[np.uint8] | None = None  # A file's map belongs to its folder.


class Pool:
    def __init__(
        self, number: int, size: int, per_item: int, shared: bool, folder: Folder | None
    ) -> None:
        """An item takes up to `per_item` cells of `size` bytes; `shared` stores equal ones once."""
        self.number, self.size, self.per_item, self._folder = number, size, per_item, folder
        self._index = np.zeros(_BUCKETS * WAYS if shared else 0, np.int64)
        # Each pair is replaced as a whole, so that an interrupt cannot part its halves.
        self._space: tuple[tuple[_Block, ...], NDArray[np.int64]] = (), _table(())
        self._book = _book(np.zeros(0, np.uint8))

    @property
    def blocks(self) -> list[int]:
        """How many cells each block has."""
        return [block.cells for block in self._space[0]]

    @property
    def limit(self) -> int:
        """Handles are below this, and memory beyond it is untouched."""
        return len(self._book[0])

    @property
    def used(self) -> int:
        return self.limit - int(self._book[1][FREE])

    def slack(self, cells: int) -> int:
        """The free cells that a sweep leaves. On disk a sweep costs a flush, so there are more."""
        least = max(min(1024, 2**23 // self.size), 2 * self.per_item)
        return max(cells // (128 if self._folder is None else 16), least)

    def crowded(self, items: int) -> bool:
        used, counts = self._book
        wanted = items * self.per_item
        return bool(counts[FREE] < wanted and counts[FREE] < self.slack(len(used)) // 2)

    def grow(self, cells: int) -> None:
        limit, held = self.limit + cells, sum(self.blocks)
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
                memory = zeros(more * self.size, np.uint8)
                self._adopt(_Block(more, memory.ctypes.data, memory))
            else:
                address = self._folder.new_cells(self.number, len(self.blocks), more * self.size)
                self._adopt(_Block(more, address))
        self._book = _book(np.concatenate([self._book[0], np.zeros(cells, np.uint8)]))

    def reopen(self, blocks: list[int]) -> None:
        """Map files that exist. Nothing is free until the next sweep."""
        assert self._folder is not None
        for block, cells in enumerate(blocks):
            self._adopt(
                _Block(cells, self._folder.old_cells(self.number, block, cells * self.size))
            )
        self._book = _book(np.ones(sum(blocks), np.uint8))

    def _adopt(self, block: _Block) -> None:
        blocks = (*self._space[0], block)
        self._space = blocks, _table(blocks)

    def put(self, cells: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.int32]:
        """Handles of this shape for the cells that a contiguous array consists of."""
        handles, done = np.empty(shape, HANDLE), 0
        count = handles.size
        while True:
            done = put_cells.run(
                self._space[1], *self._book, self._index, cells, handles, done, count, self.size
            )
            if done == count:
                return handles
            self.grow(self.slack(self.limit))

    def take(self, handles: NDArray[np.int32], out: NDArray[Any], lanes: int = 1) -> NDArray[Any]:
        if self._folder is not None:
            self._folder.check_open()
        take_cells.run(self._space[1], handles, out, handles.size, self.size, lanes)
        return out

    def marked(self, live: Iterable[NDArray[Any]]) -> NDArray[np.uint8]:
        used = np.zeros(self.limit, np.uint8)
        for handles in live:
            used[handles.astype(np.intp)] = 1
        return used

    def sweep(self, live: Iterable[NDArray[Any]]) -> None:
        """Free every cell but these."""
        self._book = _book(self.marked(live))

    def ensure_slack(self) -> None:
        free, wanted = self.limit - self.used, self.slack(self.used)
        if free < wanted * 3 // 4:
            self.grow(wanted - free)


def _book(used: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    return used, np.array([0, len(used) - np.count_nonzero(used)], np.int64)


def _table(blocks: tuple[_Block, ...]) -> NDArray[np.int64]:
    table: list[int] = []
    first = 0
    for block in blocks:
        table[:0] = first, block.address
        first += block.cells
    return np.array(table, np.int64)
