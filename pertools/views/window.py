"""Consecutive steps around each drawn one."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from pertools.episode_ends import EndFlags
from pertools.kernels.views import window_slots
from pertools.storage import Layout, Store
from pertools.support.checks import fits_in_memory, whole_number
from pertools.views.fields import MAX_STEPS, Reader, Slots, as_dict


@dataclass(frozen=True)
class Window:
    """A view that gives every field the shape (n, before + length, ...), and adds a bool `mask`.

    The drawn step is at place `before`. A window stops at its episode's ends (unless the buffer has
    `Episodes(across=True)`), at the newest step and at any step that has left. Beyond that `mask`
    is false and the fields are zeros, or `""` for text and `None` for objects. To draw only whole
    windows, give the buffer `Episodes(horizon=length)`.

    >>> import pertools as pt
    >>> buffer = pt.ReplayBuffer(100, episodes=pt.Episodes())
    >>> ids = buffer.extend({"t": [1, 2, 3, 4], "done": [False, False, True, False]})
    >>> data = buffer.get(ids[1:2], view=pt.Window(3, before=1))
    >>> data["t"], data["mask"]
    (array([[1, 2, 3, 0]]), array([[ True,  True,  True, False]]))

    Args:
        length: The drawn step and those after it, from 1 to 100,000.
        before: The steps before it, as for a burn-in; by default 0.
    """

    length: int
    before: int = 0

    def __post_init__(self) -> None:
        vars(self).update(
            length=whole_number("length", self.length, 1, MAX_STEPS),
            before=whole_number("before", self.before, 0, MAX_STEPS),
        )

    def check(self, layout: Layout, end_flags: EndFlags) -> Reader:
        """Refuse steps that have a field `mask`, or return the function that reads windows.

        Args:
            layout: The fields of the buffer's steps.
            end_flags: Which fields end an episode.
        """
        return _reader(layout, end_flags, self.before, self.before + self.length)


@lru_cache(16)
def _reader(layout: Layout, end_flags: EndFlags, before: int, width: int) -> Reader:
    nest = as_dict("Window", layout, end_flags, "mask")
    size = width * (layout.item_bytes + 9)  # with each step's slot and mask

    def read(store: Store, links: Any, slots: Slots, random: Any) -> dict[Any, Any]:
        fits_in_memory("this batch", len(slots) * size, "draw fewer windows, or shorter ones")
        shape = len(slots), width
        window, mask = np.empty(shape, np.int64), np.empty(shape, bool)
        window_slots.run(links, slots, before, width, window, mask)
        data = nest(store.take(window))
        data["mask"] = store.like(mask)
        return data

    return read
