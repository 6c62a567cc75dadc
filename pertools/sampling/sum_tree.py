"""The sum tree on its own."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.kernels import sum_tree
from pertools.kernels.trees import MAX, MAX_CAPACITY, MAX_MASS, MIN, SUM, padded
from pertools.native.memory import Arena
from pertools.support.arrays import check_range, integers, reals, to_numpy
from pertools.support.checks import fits_in_memory, whole_number
from pertools.support.processes import fork_safe_lock


class SumTree:
    """`capacity` values from 0 to 1e290, all 0 at first, with their sum, extremes and search.

    It can be passed to an `@numba.njit` function, and has the same methods there.

    >>> tree = SumTree(4)
    >>> tree.set([1, 2], [0.5, 1.5])
    >>> tree.total, tree.find([0.0, 0.5, 2.0]).tolist()
    (2.0, [1, 2, 2])

    Args:
        capacity: The number of values, from 1 to 2^30.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = whole_number("capacity", capacity, 1, MAX_CAPACITY)
        fits_in_memory(f"a tree of {self._capacity:,}", 12 * self._capacity, "lower the capacity")
        self._forest, self._arena, self._lock = (
            sum_tree.Forest(self._capacity),
            Arena(),
            fork_safe_lock(),
        )
        forest, leaves = self._forest, self._forest.sum.levels[0]
        self._leaves = self._arena.allocate(leaves, padded(self._capacity))
        for tree, kind in ((forest.sum, SUM), (forest.min, MIN), (forest.max, MAX)):
            tree.allocate(self._arena, kind, leaves)

    @property
    def capacity(self) -> int:
        """The number of values."""
        return self._capacity

    @property
    def total(self) -> float:
        """The sum of all values. It is computed afresh, so it never drifts."""
        return self._forest.sum.top

    @property
    def min(self) -> float:
        """The smallest positive value; infinity if there is none."""
        return self._forest.min.top or np.inf

    @property
    def max(self) -> float:
        """The largest value."""
        return self._forest.max.top

    def set(self, indices: ArrayLike, values: ArrayLike) -> None:
        """Write values. Of duplicate indices the last wins.

        Args:
            indices: One index or several, from 0 to `capacity` - 1.
            values: One for each index, from 0 to 1e290.
        """
        checked = self._indices(indices)
        numbers = reals(values, "values", len(checked), "index")
        check_range(numbers, "values", 0.0, MAX_MASS)
        with self._lock:
            sum_tree.set_leaves.run(self._forest, checked, numbers)

    def get(self, indices: ArrayLike) -> NDArray[np.float64]:
        """The values at one index or several `indices`, from 0 to `capacity` - 1."""
        given = to_numpy(indices, "indices")
        with self._lock:
            return self._leaves[self._indices(given).reshape(given.shape)]

    def find(self, prefix_sums: ArrayLike) -> NDArray[np.int64]:
        """For each u in [0, total], the first index whose running sum exceeds u.

        At u = total it is the last positive one. It is never an index of value 0.

        Args:
            prefix_sums: One u, or an array of them of any shape.
        """
        given = to_numpy(prefix_sums, "prefix_sums")
        targets = reals(given.reshape(-1), "prefix_sums", given.size, "search")
        found = np.empty(len(targets), np.int64)
        with self._lock:
            if len(targets) and self.total == 0:
                raise ValueError("cannot search an empty tree: set a positive value first")
            check_range(targets, "prefix_sums (at most the total)", 0.0, self.total)
            sum_tree.find_leaves.run(self._forest, targets, found)
        return found.reshape(given.shape)[()]

    def _indices(self, indices: ArrayLike) -> NDArray[np.int64]:
        # A copy, since another thread could change the caller's array once it is checked.
        checked = integers(indices, "indices").copy()
        outside = checked.view(np.uint64) >= self._capacity
        if outside.any():
            raise ValueError(
                f"index {checked[outside][0]} is outside the tree, whose capacity allows 0 to "
                f"{self._capacity - 1}"
            )
        return checked

    def _numba_handle_(self) -> tuple[Any, int, Any]:
        return self, ctypes.addressof(self._forest), (self._forest, self._arena)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {"version": 1, "values": self._leaves[: self._capacity].copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SumTree.__init__(self, len(state["values"]))
        self.set(np.arange(self._capacity), state["values"])

    def __repr__(self) -> str:
        return f"SumTree(capacity={self._capacity}, total={self.total})"
