"""Consecutive steps around each drawn one."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from pertools.buffer.protocols import LinkedSteps, Reader, View
from pertools.episodes import EndFlags
from pertools.kernels.views import count_window_replays, window_slots
from pertools.sampling.arguments import Ids
from pertools.storage import Layout, leaves_under
from pertools.support.checks import fits_in_memory, true_or_false, whole_number
from pertools.support.frozen import REQUIRED, Checked, setting
from pertools.views.fields import MAX_STEPS, as_dict, field_names


@dataclass(frozen=True)
class Window(Checked, View):
    """A view that gives every field the shape (n, before + length, ...), and adds a bool `mask`.

    The drawn step is at index `before`. A window stops at its episode's ends (unless the buffer has
    `Episodes(across=True)`), at the newest step and at any step that is no longer stored. Beyond
    that `mask` is false and the fields are zeros, or `""` for text and `None` for objects. To draw
    only whole windows, give the buffer `Episodes(length, before=before)`. Each real step of a
    sampled window counts as replayed.

    >>> import pertools as pt
    >>> buffer = pt.ReplayBuffer(100, episodes=pt.Episodes())
    >>> ids = buffer.extend({"t": [1, 2, 3, 4], "done": [False, False, True, False]})
    >>> data = buffer.get(ids[1:2], view=pt.Window(3, before=1))
    >>> data["t"], data["mask"]
    (array([[1, 2, 3, 0]]), array([[ True,  True,  True, False]]))

    Args:
        length: The drawn step and those after it, from 1 to 100,000.
        before: The steps before it, as for a burn-in; by default 0.
        fields: The only fields to read; by default all.
        ids: With `True` it adds each step's id as `ids`, with -1 as padding, for `update` and `set`
            with `mask=`. By default `False`.
    """

    length: int = setting(REQUIRED, whole_number, 1, MAX_STEPS)
    before: int = setting(0, whole_number, 0, MAX_STEPS)
    fields: tuple[str, ...] | None = setting(None, field_names)
    ids: bool = setting(False, true_or_false)

    needs_last_steps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields == ():
            raise ValueError("fields must name at least one field, or be None for all")

    def check(self, layout: Layout, end_flags: EndFlags) -> Reader:
        return _reader(self, layout)


def windows_at(links: Any, slots: Ids, before: int, width: int) -> tuple[Ids, NDArray[np.bool_]]:
    """The slots of each window's steps, with -1 as padding, and which are real."""
    shape = len(slots), width
    window, mask = np.empty(shape, np.int64), np.empty(shape, bool)
    window_slots.run(links, slots, before, width, window, mask)
    return window, mask


@lru_cache(256)
def _reader(view: Window, layout: Layout) -> Reader:
    chosen = None
    if view.fields:
        chosen = tuple(sorted(set(leaves_under("Window", view.fields, layout.names))))
    nest = as_dict("Window", layout, ["mask", "ids"] if view.ids else ["mask"], chosen)
    before = view.before
    width = before + view.length
    size = width * (9 + sum(layout.fields[i].size for i in chosen or layout.indices))

    def read(steps: LinkedSteps, slots: Ids, are_drawn: bool) -> dict[Any, Any]:
        fits_in_memory("this batch", len(slots) * size, "draw fewer windows, or shorter ones")
        state = steps.core.state
        window, mask = windows_at(state.links, slots, before, width)
        if are_drawn:
            count_window_replays.run(state.native, window, before, width)
        data = nest(steps.store.take(window, chosen))
        data["mask"] = steps.store.like(mask)
        if view.ids:
            data["ids"] = np.where(mask, state.ids_in(window), -1)
        return data

    return read
