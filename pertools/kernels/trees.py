"""Sum, min and max trees with eight children to a node, which is one cache line.

A parent is always computed afresh from its children, so sums cannot drift.
"""

from pertools.kernels.compile import kernel
from pertools.kernels.memory import AHEAD, LINE, Span, address_of, prefetch
from pertools.kernels.simd import FAN, descend_eight, first_equal, node_max, node_min, node_sum
from pertools.kernels.state import MIN, SUM, Tree

_CACHED_LEVEL = 2048  # A level with no more values than this is in the cache already.


@kernel
def repair(tree: Tree, leaves: Span, count: int, work: Span) -> None:
    """Bring the tree up to date after `leaves[:count]` were written. Repeats are harmless."""
    depth, kind = tree.depth, tree.kind
    nodes = leaves
    for height in range(1, depth):
        children, parents = tree.levels[height - 1], tree.levels[height]
        if kind != SUM:
            # An extreme seldom changes, and what did not change needs no further climb.
            moved = 0
            for i in range(count):
                node = nodes[i] >> 3
                start = node * FAN
                value = node_min(children, start) if kind == MIN else node_max(children, start)
                work[moved] = node
                moved += value != parents[node]
                parents[node] = value
            count = moved
        elif count * FAN >= len(children):
            for node in range(len(children) >> 3):
                parents[node] = node_sum(children, node * FAN)
        else:
            for i in range(count):
                node = nodes[i] >> 3
                work[i] = node
                parents[node] = node_sum(children, node * FAN)
        nodes = work
    if depth:
        root = tree.levels[depth - 1]
        if kind == SUM:
            tree.top = node_sum(root, 0)
        else:
            tree.top = node_min(root, 0) if kind == MIN else node_max(root, 0)


@kernel
def find(tree: Tree, targets: Span, found: Span, count: int, work: Span) -> None:
    """The leaf at each prefix sum in `targets`, which end as the offsets within those leaves.

    All descend together, a level at a time, so that their cache misses overlap. `targets` and
    `work` are padded to a multiple of eight.
    """
    padded = (count + FAN - 1) & -FAN
    for i in range(padded):
        work[i] = 0
    for height in range(tree.depth - 1, -1, -1):
        level = tree.levels[height]
        asked = 0 if len(level) > _CACHED_LEVEL else padded
        for line in range(padded >> 3):
            while asked < padded and asked <= line * FAN + AHEAD:
                for lane in range(FAN):
                    prefetch(address_of(level) + work[asked + lane] * LINE)
                asked += FAN
            descend_eight(level, work, targets, line * FAN)
    for i in range(count):
        found[i] = work[i]


@kernel
def find_lowest(tree: Tree) -> int:
    """The first leaf that holds a min tree's smallest value."""
    node = 0
    for height in range(tree.depth - 1, -1, -1):
        node = node * FAN + first_equal(tree.levels[height], node * FAN, tree.top)
    return node
