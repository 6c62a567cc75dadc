"""Gives the kernels' structures their arrays, and keeps those arrays alive."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pertools.kernels.memory import zeros
from pertools.kernels.ranks import MIN_FILL
from pertools.kernels.simd import FAN, WIDE
from pertools.kernels.state import MAX_DEPTH, Node, NodeLink, RankIndex, Tree


def padded(count: int) -> int:
    """`count`, rounded up to whole tree nodes."""
    return -(-count // FAN) * FAN


class Arena:
    def __init__(self) -> None:
        self._arrays: list[NDArray[Any]] = []

    def array(self, span: Any, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """Point `span` at a new array of zeros."""
        self._arrays.append(zeros(count, dtype))
        span.point_at(self._arrays[-1])
        return self._arrays[-1]

    def tree(self, tree: Tree, kind: int, leaves: Any) -> None:
        """Build the empty levels above the span `leaves`, which other trees may share."""
        tree.kind, tree.levels[0], depth, width = kind, leaves, 1, leaves.length
        while width > FAN:
            width = padded(width // FAN)
            self.array(tree.levels[depth], width, np.float64)
            depth += 1
        tree.depth = depth

    def tree_with_leaves(self, tree: Tree, kind: int, count: int) -> NDArray[np.float64]:
        """A tree with leaves of its own, which are returned."""
        leaves = self.array(tree.levels[0], padded(count), np.float64)
        self.tree(tree, kind, tree.levels[0])
        return leaves

    def rank_index(self, index: RankIndex, capacity: int, *, by_priority: bool) -> None:
        """Room for the sparsest tree that the capacity allows. Node 0 stands for none."""
        leaves = capacity // MIN_FILL + 2
        inner = leaves // (MIN_FILL - 1) + 2 * MAX_DEPTH
        self.array(index.nodes, inner + leaves, np.dtype(Node))
        self.array(index.links, inner + leaves, np.dtype(NodeLink))
        self.array(index.counts, inner * WIDE, np.int32)
        self.array(index.leaf_of, capacity, np.int32)
        index.by_priority, index.first_leaf, index.root = by_priority, inner, inner
        index.unused[0], index.unused[1] = 1, inner + 1
