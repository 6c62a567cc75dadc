"""The packed rows of all parts of a `Mix`, read as if they were one store."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.bridge import take_rows
from pertools.kernels.mixing import row_offsets
from pertools.kernels.rows import Rows
from pertools.sampling.arguments import Ids
from pertools.storage import Store
from pertools.support.checks import fits_in_memory


class MixedRows:
    """The parts have one layout and keep all fields in their rows. A mix's ids serve as slots.

    Attributes:
        handles: The address of each part's `Handle`, by which the kernels find its links.
    """

    device = None

    def __init__(self, stores: list[Store], first: int, handles: Ids) -> None:
        self.handles = handles
        self.layout = stores[first].layout
        self._rows = stores[first].rows
        starts = np.array([(store.rows or self._rows).native.bytes.address for store in stores])
        self._origin = int(starts.min())
        self._starts = starts - self._origin
        self._masks = np.array([(1 << (s.capacity - 1).bit_length()) - 1 for s in stores])
        self._whole = self._rows.by_address(self._origin)
        self._subsets: dict[tuple[int, ...], Rows] = {}

    def _offsets(self, ids: Ids) -> Ids:
        offsets = np.empty_like(ids)
        row_offsets.run(ids, self._starts, self._masks, self._rows.stride, offsets)
        return offsets

    def fetch(self, ids: Ids) -> Any:
        """These items, from one gather."""
        data = take_rows.run(self._whole, self._offsets(ids))
        return data if self._rows.keyed else self._rows.structure.unflatten(iter(data))

    def take(self, ids: Ids, indices: tuple[int, ...]) -> list[Any]:
        """As `Store.take`."""
        subset = self._subsets.get(indices)
        if subset is None:
            subset = self._subsets[indices] = self._rows.by_address(self._origin, indices)
        if ids.size > subset.small_batch:
            fits_in_memory("this batch", ids.size * subset.width, "ask for a smaller one")
        leaves = take_rows.run(subset, self._offsets(ids))
        if ids.ndim == 1:
            return leaves
        return [leaf.reshape(ids.shape + leaf.shape[1:]) for leaf in leaves]

    def like(self, array: NDArray[Any]) -> Any:
        """As `Store.like`."""
        return array
