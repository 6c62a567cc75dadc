"""A buffer's priorities as a mapping from id to priority."""

import os
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

from pertools.buffer import priority_table
from pertools.sampling import Sampler
from pertools.support.arrays import integers


class NotStoredError(KeyError, ValueError):
    """An id of no stored item."""

    __str__ = ValueError.__str__


class Priorities(Mapping[int, Any]):
    """A live view of the priorities before the exponent, oldest item first.

    A key is an id, or an array of ids. A priority is written as it is, without `eps` or `clip`.
    As with `update`, a write to an item that has since left is ignored and counted.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        return iter(self._sampler.ids().tolist())

    def __contains__(self, key: object) -> bool:
        if isinstance(key, bool) or not isinstance(key, int | np.integer):
            return False
        return 0 <= int(key) < 2**63 and bool(self._sampler.contains(key)[0])

    def __getitem__(self, ids: Any) -> Any:
        integers(ids, "ids")
        try:
            priorities = self._sampler.priorities(ids)
        except ValueError as error:
            raise NotStoredError(str(error)) from None
        return priorities if np.ndim(ids) else float(priorities[0])

    def __setitem__(self, ids: Any, priorities: Any) -> None:
        if isinstance(priorities, int | float | np.number):
            priorities = np.full(len(integers(ids, "ids")), priorities)
        self._sampler.set_priorities(ids, priorities)

    def __repr__(self) -> str:
        return f"<priorities of {len(self):,} items>"

    def update(self, priorities: Any) -> None:
        """Write all of a mapping, or of (id, priority) pairs; if one is refused, none."""
        given = dict(priorities)
        self._sampler.set_priorities(list(given), list(given.values()))

    def copy(self) -> dict[int, float]:
        """A dict of this moment, which other threads do not change."""
        with self._sampler.lock:
            ids = self._sampler.ids()
            return dict(zip(ids.tolist(), self._sampler.priorities(ids).tolist(), strict=True))

    def items(self) -> ItemsView[int, float]:
        return self.copy().items()

    def values(self) -> ValuesView[float]:
        return self.copy().values()

    def write(self, path: str | os.PathLike[str], *, by: str = "id") -> None:
        """Write a text table of two columns, with commas if the name ends in `.csv`.

        Args:
            path: The file, which is replaced in one step.
            by: What the first column holds: "id" (the default), or "position" from the oldest.
        """
        priority_table.write(self._sampler, path, by)

    def read(self, path: str | os.PathLike[str], *, by: str | None = None) -> None:
        """Take the priorities that such a table lists; if one is refused, none.

        Args:
            path: The file.
            by: "id" or "position". By default the header tells, and without one they are ids.
        """
        priority_table.read(self._sampler, path, by)
