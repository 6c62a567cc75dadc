"""A buffer's priorities as a mapping from id to priority, and all of them at once."""

import os
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

from pertools import priority_table
from pertools.sampling import Sampler, as_errors
from pertools.support.arrays import integers
from pertools.support.checks import whole_number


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
        checked = integers(ids, "ids")
        try:
            priorities = self._sampler.priorities(checked)
        except ValueError as error:
            raise NotStoredError(str(error)) from None
        return priorities if np.ndim(ids) else float(priorities[0])

    def __setitem__(self, ids: Any, priorities: Any) -> None:
        checked = integers(ids, "ids")
        if isinstance(priorities, int | float | np.number):
            priorities = np.full(len(checked), priorities)
        self._sampler.set_priorities(checked, priorities)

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
        """Write a text table of two columns: each item's id (or `by="position"`) and priority."""
        priority_table.write(self._sampler, path, by)

    def read(self, path: str | os.PathLike[str], *, by: str | None = None) -> None:
        """Take the priorities that such a table lists. `by` is for one with no such header."""
        priority_table.read(self._sampler, path, by)


def recompute(
    sampler: Sampler,
    fetch: Callable[[Any], Any],
    errors_of: Callable[[Any], Any],
    chunk_size: int,
    reduce: str | None,
) -> None:
    """See `ReplayBuffer.recompute`. The lock is not held while `errors_of` runs."""
    if not callable(errors_of):
        raise TypeError(f"errors_of must be a function of items, not {errors_of!r:.60}")
    step, stored = whole_number("chunk_size", chunk_size, 1), sampler.ids()
    ids, errors = [stored[:0]], [np.zeros(0, np.float64)]
    for start in range(0, len(stored), step):
        chunk = stored[start : start + step]
        with sampler.lock:
            chunk = chunk[sampler.contains(chunk)]
            data = fetch(chunk)
        if len(chunk):
            errors.append(as_errors(errors_of(data), len(chunk), "item", reduce).copy())
            ids.append(chunk)
    sampler.update(np.concatenate(ids), np.concatenate(errors))
