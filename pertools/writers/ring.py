"""The last few steps of each environment, in a small store with links."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.bridge import put_rows
from pertools.kernels.state import Link
from pertools.sampling.arguments import Ids
from pertools.storage import Layout, Objects, Store, Structure
from pertools.storage.fields import has_leading_axis
from pertools.storage.packed import PackedRows
from pertools.support.checks import fits_in_memory

Labels = dict[str, tuple[Any, ...]]  # of the fields that came as pandas rows


class StepRing:
    """An environment's step t lies in the cell `env * size + t % size`.

    Fewer than `size` of its steps are needed at a time, so writing the next one does no harm, even
    if the call goes on to fail.

    Attributes:
        values: What came beside each step, by name, with NaN for nothing: its "errors", whether it
            is "pinned", and a "signal NAME" for each signal.
        predecessors: For each cell, that of the step before.
    """

    def __init__(self, layout: Layout, envs: int, size: int) -> None:
        what = f"holding {size:,} steps of {envs:,} environments"
        fits_in_memory(
            what, envs * size * layout.item_bytes, "use shorter sequences or a smaller n"
        )
        self.size = size
        self.store = Store(envs * size, (), None)
        self.store.adopt(layout)
        self.values: dict[str, NDArray[np.float64]] = {}
        self._origins = np.arange(envs) * size
        grid = np.arange(envs * size).reshape(envs, size)
        self.predecessors = np.roll(grid, 1, axis=1).ravel()
        self._links = np.zeros(envs * size, np.dtype(Link))
        self._links["next"] = np.roll(grid, -1, axis=1).ravel() + 1  # A link is a slot plus 1.
        self._packed = PackedRows(envs, layout.structure, self.store.rows.fields)

    def cells(self, times: Ids, envs: Ids | None = None) -> Ids:
        return (self._origins if envs is None else self._origins[envs]) + times % self.size

    def put_step(self, step: Any, num_envs: int | None, cells: Ids) -> "StepRing":
        """`put` for one step of every environment, which mostly needs no converting."""
        rows = self.store.plain
        if rows is not None:
            leaves = step if rows.read_in_place else rows.structure.flatten(step)
            if len(cells) == 1:
                if put_rows.run(rows.native, leaves, num_envs or -1, cells.item()) == 0:
                    return self
            elif put_rows.run(self._packed.native, leaves, len(cells), 0) == 0:
                by_cell = rows.bytes.reshape(rows.capacity, rows.stride)
                by_cell[cells] = self._packed.bytes.reshape(len(cells), rows.stride)
                return self
        return self.put(step, num_envs, cells)

    def put(self, steps: Any, count: int | None, cells: Ids) -> "StepRing":
        """Check and copy `count` steps or, for None, one without a leading axis.

        Returns this ring or, if a field must widen, a copy: the steps may yet be refused.
        """
        store = copy.copy(self.store)
        leaves = dict(enumerate(store.layout.structure.flatten(steps)))
        store.encode(leaves, count)
        store.convert(leaves, count, store.capacity)
        store.replace(leaves, cells)
        if store.layout is self.store.layout:
            return self
        wider = StepRing(store.layout, len(self._origins), self.size)
        wider.store = store
        wider.values = self.values
        return wider

    def put_values(self, cells: Ids, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self.values.keys():
            self.values[name] = np.full(self.store.capacity, np.nan)
        for name, array in self.values.items():
            array[cells] = given.get(name, np.nan)

    def leaves(self, cells: Ids, indices: tuple[int, ...]) -> dict[int, Any]:
        return dict(zip(indices, self.store.take(cells, indices), strict=True))

    def doubled(self, times: Ids, envs: Ids) -> "StepRing":
        """A ring of twice the size, which holds these steps."""
        ring = StepRing(self.store.layout, len(self._origins), 2 * self.size)
        old, new = self.cells(times, envs), ring.cells(times, envs)
        ring.store.replace(dict(enumerate(self.store.take(old))), new)
        ring.put_values(new, {name: array[old] for name, array in self.values.items()})
        return ring

    def links(self, count: Ids | None) -> NDArray[Any]:
        """Links that end once each environment has had `count` steps. With None they never do."""
        if count is None:
            return self._links
        links = self._links.view(np.uint8).copy().view(self._links.dtype)  # Fields copy slowly.
        links["next"][self.cells(count - 1)] = 0
        return links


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
    labelled = {layout.index(name): own for name, own in labels.items() if name in names}
    return layout.replacing(
        {i: replace(layout.fields[i], labels=own) for i, own in labelled.items()}
    )
