"""What a kind of storage implements, to keep some of an item's fields outside the packed rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.fields import Field

Slots = NDArray[np.int64]
Leaves = dict[int, Any]  # by each field's index in the layout; any of them may be absent


class Backend:
    """Holds the values of `fields`, and changes only their entries in the `Leaves` that it gets.

    One compiled call writes a row and its priority, and alone decides whether an item is stored.
    A backend either stores a value before that call and has the row hold a handle to it, or has
    no `handles` and stores it by slot afterwards.
    """

    def __init__(self, fields: dict[int, Field], handles: dict[int, Field]) -> None:
        self.fields = fields
        self.handles = handles

    def own(self, leaves: Leaves) -> set[int]:
        return self.fields.keys() & leaves.keys()

    def encode(self, leaves: Leaves, count: int | None) -> "Backend | None":
        """Check the values, and replace them by handles or by what `write` takes.

        No stored item may change. `count` is the length of the leading axis, or None for none.
        A backend whose fields must widen for these values returns a wider copy of itself.
        """
        raise NotImplementedError

    def write(self, leaves: Leaves, slots: Slots | list[int]) -> None:
        """Store the last `len(slots)` encoded values by slot. It may be called twice."""

    def read(self, leaves: Leaves, slots: Slots) -> None:
        """Replace each handle, or None where there is none, by the values in these slots."""
        raise NotImplementedError

    def is_crowded(self, items: int) -> bool:
        """Whether to sweep before this many items are encoded."""
        return False

    def sweep(self, slots: Slots, handles: Iterable[NDArray[Any]]) -> None:
        """Free all but what the items in these slots, which hold these handles, still need."""
