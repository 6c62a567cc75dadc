"""The last few steps of each environment, which are not yet part of any item."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.fields import Field
from pertools.storage.structure import Structure
from pertools.support.arrays import as_pandas, to_numpy
from pertools.support.checks import fits_in_memory

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Leaves = list[NDArray[Any]]
Labels = dict[str, tuple[Any, ...]]  # of the fields that came as pandas rows


class StepRing:
    """One array a field. Step t of an episode lies in cell `env * span + t % span`.

    At most `span - 1` steps of an environment are pending, so writing the next one overwrites
    nothing that is needed, even if the call goes on to fail.
    """

    def __init__(self, structure: Structure, fields: list[Field], envs: int, span: int) -> None:
        self.structure, self.fields, self.envs, self.span = structure, fields, envs, span
        self.names = structure.names()
        fits_in_memory(
            f"holding {span:,} steps of {envs:,} environments",
            envs * span * sum(field.size for field in fields),
            "use shorter sequences or a smaller n",
        )
        self.arrays = [np.zeros((envs * span, *field.shape), field.dtype) for field in fields]
        self.errors = np.full(envs * span, np.nan)
        self.options: dict[str, NDArray[Any]] = {}  # signals and `pinned`; NaN where not given
        self.origins = np.arange(envs) * span

    def read(
        self, step: Mapping[str, Any], num_envs: int | None, labels: Labels
    ) -> tuple["StepRing", Leaves]:
        """A step's checked leaves, and a ring that can hold them: this one or a wider copy."""
        fields, leaves = self.fields, self.structure.flatten(step)
        for leaf, field in enumerate(fields):
            value = leaves[leaf]
            if field.shape and type(value) is not np.ndarray:
                value = in_label_order(field.name, value, num_envs is not None, labels)
            rows = leaves[leaf] = _rows(field.name, value, num_envs, field.dtype.hasobject)
            if rows.shape[1:] != field.shape:
                envs = () if num_envs is None else (num_envs,)
                raise ValueError(
                    f"field {field.name!r} must have shape {envs + field.shape}, not "
                    f"{envs + rows.shape[1:]}; if its shape changes, give the buffer "
                    f"storage=Objects({field.name!r})"
                )
            if rows.dtype != field.dtype:
                rows = field.shaped(rows, self.envs)
                wider = field.widened(rows, self.arrays[leaf])
                leaves[leaf] = wider.converted(rows)
                if wider is not field:
                    fields = [*fields[:leaf], wider, *fields[leaf + 1 :]]
        if fields is self.fields:
            return self, leaves
        ring = StepRing(self.structure, fields, self.envs, self.span)
        ring.put(slice(None), self.arrays, self.errors)
        ring.options = copy.deepcopy(self.options)
        return ring, leaves

    def put(self, cells: Indices | slice, leaves: Leaves, errors: NDArray[Any] | float) -> None:
        for array, rows in zip(self.arrays, leaves, strict=True):
            array[cells] = rows
        self.errors[cells] = errors

    def put_options(self, cells: Indices, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self.options.keys():
            self.options[name] = np.full(len(self.errors), np.nan)
        for name, array in self.options.items():
            array[cells] = given.get(name, np.nan)

    def take(self, cells: Indices) -> Leaves:
        return [array.take(cells, 0) for array in self.arrays]


def fields_of(steps: Any, count: int | None, objects: frozenset[str]) -> tuple[Structure, Any]:
    """The structure and fields of `count` steps, or with None of one that has no leading axis."""
    structure, fields = Structure.of(steps, objects), []
    for name, value in zip(structure.names(), structure.flatten(steps), strict=True):
        rows = _rows(name, value, count, name in objects)
        if rows.dtype.hasobject:
            fields.append(Field(name, rows.dtype, ()))
        else:
            fields.append(Field.like(name, rows, batched=True, declared=False))
    return structure, fields


def _rows(name: str, value: Any, num_envs: int | None, objects: bool) -> NDArray[Any]:
    """One leaf of a step, with a row for each environment."""
    array = None if objects else to_numpy(value, f"field {name!r}")
    if array is None or array.dtype.kind not in "fiubc":
        array = object_rows(copy.deepcopy([value] if num_envs is None else value))
    elif num_envs is None:
        return array[None]
    if num_envs is not None and array.shape[:1] != (num_envs,):
        raise ValueError(
            f"field {name!r} needs a leading axis with one row for each of the {num_envs} "
            f"environments, but has shape {array.shape}"
        )
    return array


def object_rows(values: Any) -> NDArray[Any]:
    """One object for each row of a list or an array. Anything else has no leading axis."""
    listed = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    several = listed or getattr(values, "ndim", 0) > 0
    return np.fromiter(values, object) if several else np.array(None)


def in_label_order(name: str, value: Any, batched: bool, labels: Labels) -> Any:
    """Pandas rows as an array, in the order of the first that `labels` has noted for this field."""
    if as_pandas(value[0] if type(value) is list and value else value) is None:
        return value
    field = Field.like(name, value, batched=batched, declared=False)
    field = dataclasses.replace(field, labels=labels.setdefault(name, field.labels))
    return field.shaped(value, len(value) if batched else None)
