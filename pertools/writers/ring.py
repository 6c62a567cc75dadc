"""The last few steps of each environment, in a small store with links."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.state import Link
from pertools.sampling.arguments import Ids
from pertools.storage import Layout, Objects, Store, Structure
from pertools.storage.fields import has_leading_axis
from pertools.support.checks import fits_in_memory

Labels = dict[str, tuple[Any, ...]]  # of the fields that came as pandas rows


class StepRing:
    """An environment's step t lies in the cell `env * size + t % size`.

    Fewer than `size` of its steps are needed at a time, so writing the next one does no harm, even
    if the call goes on to fail.

    Args:
        layout: The steps' fields.
        envs: How many environments there are.
        span: The most steps that go into one item.

    Attributes:
        values: What came beside each step, by name, with NaN for nothing: its "errors", whether it
            is "pinned", and a "signal NAME" for each signal.
    """

    def __init__(self, layout: Layout, envs: int, span: int) -> None:
        self.size = size = max(span, 2)  # A new step is held against the one before.
        what = f"holding {size:,} steps of {envs:,} environments"
        fits_in_memory(
            what, envs * size * layout.item_bytes, "use shorter sequences or a smaller n"
        )
        self.store = Store(envs * size, (), None)
        self.store.adopt(layout)
        self.values: dict[str, NDArray[np.float64]] = {}
        self.origins = np.arange(envs) * size
        self._successors = (self.origins[:, None] + np.arange(1, size + 1) % size + 1).ravel()
        self._links = np.zeros(envs * size, np.dtype(Link))
        self._links["next"] = self._successors
        self._newest = self.origins

    def cells(self, times: Ids, envs: Ids | slice = slice(None)) -> Ids:
        return self.origins[envs] + times % self.size

    def put(self, steps: Any, count: int | None, cells: Ids) -> None:
        """Check and copy `count` steps or, for None, one without a leading axis."""
        store = self.store
        leaves = dict(enumerate(store.layout.structure.flatten(steps)))
        store.encode(leaves, count)
        store.convert(leaves, count, store.capacity)
        store.replace(leaves, cells)

    def put_values(self, cells: Ids, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self.values.keys():
            self.values[name] = np.full(self.store.capacity, np.nan)
        for name, array in self.values.items():
            array[cells] = given.get(name, np.nan)

    def links_up_to(self, count: Ids) -> NDArray[Any]:
        """Links that end at each environment's latest step, when it has had `count`."""
        following = self._links["next"]
        following[self._newest] = self._successors[self._newest]
        self._newest = self.cells(count - 1)
        following[self._newest] = 0
        return self._links


def layout_of(steps: Any, count: int | None, objects: frozenset[str], labels: Labels) -> Layout:
    """That of `count` steps or, for None, of one that has no leading axis."""
    structure = Structure.of(steps, objects)
    names = structure.names()
    for name, value in zip(names, structure.flatten(steps), strict=True):
        if count is not None and not (has_leading_axis(value) and len(value) == count):
            raise ValueError(
                f"field {name!r} needs a leading axis with one row for each of the {count} "
                f"environments, not {value!r:.60}"
            )
    present = sorted(objects.intersection(names))
    layout = Layout.of(steps, (Objects(*present),) if present else (), batched=count is not None)
    labelled = {layout.place(name): own for name, own in labels.items() if name in names}
    return layout.replacing(
        {i: replace(layout.fields[i], labels=own) for i, own in labelled.items()}
    )
