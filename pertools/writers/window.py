"""The last few steps of each environment, which are not yet part of any item."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.storage.fields import Field
from pertools.storage.structure import Structure
from pertools.support.arrays import as_pandas, to_numpy
from pertools.support.checks import fits_in_memory, suggestion

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
Leaves = list[NDArray[Any]]
Labels = dict[str, tuple[Any, ...]]  # of the fields that came as pandas rows


class Window:
    """One ring a field. Step t of an episode lies in cell `env * span + t % span`.

    At most `span - 1` steps of an environment are pending, so writing the next one overwrites
    nothing that is needed, even if the call goes on to fail.
    """

    def __init__(self, structure: Structure, fields: list[Field], envs: int, span: int) -> None:
        self.structure, self.fields, self.envs, self.span = structure, fields, envs, span
        fits_in_memory(
            f"holding {span:,} steps of {envs:,} environments",
            envs * span * sum(field.size for field in fields),
            "use shorter sequences or a smaller n",
        )
        self.rings = [np.zeros((envs * span, *field.shape), field.dtype) for field in fields]
        self.errors = np.full(envs * span, np.nan)
        self.origins = np.arange(envs) * span
        # The top-level key of each leaf: `next_obs` for `next_obs.image`.
        self.owners = [
            key
            for key, child in zip(structure.keys, structure.children, strict=True)
            for _ in child.names()
        ]
        self._shapes = [(envs, *field.shape) for field in fields]

    @classmethod
    def like(
        cls,
        rows: Mapping[str, Any],
        count: int | None,
        envs: int,
        span: int,
        opaque: frozenset[str],
    ) -> "Window":
        """An empty window for steps such as these `count`; None is one without a leading axis.

        The `opaque` fields are objects, whatever they look like.
        """
        structure, fields = Structure.of(rows, opaque), []
        for name, value in zip(structure.names(), structure.flatten(rows), strict=True):
            array = _rows(name, value, count, name in opaque)
            if array.dtype.hasobject:
                fields.append(Field(name, array.dtype, ()))
            else:
                fields.append(Field.like(name, array, batched=True, declared=False))
        return cls(structure, fields, envs, span)

    def leaf(self, key: str) -> int:
        """The place of a top-level field that is one array."""
        if self.owners.count(key) != 1:
            self.leaves([key])
            raise ValueError(f"field {key!r} must be one array, not a nest of them")
        return self.owners.index(key)

    def leaves(self, keys: Iterable[str]) -> list[int]:
        """The places of all arrays under these top-level fields."""
        for key in keys:
            if key not in self.owners:
                known = map(str, self.structure.keys)
                raise ValueError(f"the step has no field {key!r}: {suggestion(key, known)}")
        return [leaf for leaf, owner in enumerate(self.owners) if owner in keys]

    def read(
        self, step: Mapping[str, Any], num_envs: int | None, labels: Labels
    ) -> tuple["Window", Leaves]:
        """A step's checked leaves, and a window that can hold them: this one or a wider copy."""
        window, leaves = self, self.structure.flatten(step)
        for leaf, field in enumerate(self.fields):
            value = leaves[leaf]
            if field.shape and type(value) is not np.ndarray:
                value = in_label_order(field.name, value, num_envs is not None, labels)
            rows = leaves[leaf] = _rows(field.name, value, num_envs, field.dtype.hasobject)
            if rows.shape != self._shapes[leaf]:
                skip = num_envs is None
                raise ValueError(
                    f"field {field.name!r} must have shape {self._shapes[leaf][skip:]}, not "
                    f"{rows.shape[skip:]}; if its shape changes, give the buffer "
                    f"storage=Objects({field.name!r})"
                )
            if rows.dtype != field.dtype:
                rows = field.shaped(rows, self.envs)
                wider = field.widened(rows, self.rings[leaf])
                leaves[leaf] = wider.converted(rows)
                if wider is not field:
                    window = window._with_field(leaf, wider)
        return window, leaves

    def _with_field(self, leaf: int, field: Field) -> "Window":
        fields = [*self.fields[:leaf], field, *self.fields[leaf + 1 :]]
        wider = Window(self.structure, fields, self.envs, self.span)
        wider.put(np.arange(len(self.errors)), self.rings, self.errors)
        return wider

    def put(self, cells: Indices, leaves: Leaves, errors: NDArray[np.float64] | float) -> None:
        for ring, rows in zip(self.rings, leaves, strict=True):
            ring[cells] = rows
        self.errors[cells] = errors

    def take(self, cells: Indices) -> Leaves:
        return [ring.take(cells, 0) for ring in self.rings]


def _rows(name: str, value: Any, num_envs: int | None, objects: bool = False) -> NDArray[Any]:
    """One leaf of a step, with a row for each environment."""
    array = None if objects else to_numpy(value, f"field {name!r}")
    if array is None or array.dtype.kind not in "fiubc":
        values = [value] if num_envs is None else value
        array = object_rows(copy.deepcopy(values))
    elif num_envs is None:
        return array[None]
    if num_envs is not None and array.shape[:1] != (num_envs,):
        raise ValueError(
            f"field {name!r} needs a leading axis with one row for each of the {num_envs} "
            f"environments, but has shape {array.shape}"
        )
    return array


def in_label_order(name: str, value: Any, batched: bool, labels: Labels) -> Any:
    """Pandas rows as an array, in the order of the first that `labels` has noted for this field."""
    if as_pandas(value[0] if type(value) is list and value else value) is None:
        return value
    field = Field.like(name, value, batched=batched, declared=False)
    field = dataclasses.replace(field, labels=labels.setdefault(name, field.labels))
    return field.shaped(value, len(value) if batched else None)


def object_rows(values: Any) -> NDArray[Any]:
    """One object for each row of a list or an array. Anything else has no leading axis."""
    listed = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    return np.fromiter(values, object) if listed or getattr(values, "ndim", 0) else np.array(None)


def field_names(setting: str, names: Any) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    listed = (names,) if isinstance(names, str) else names
    if not isinstance(listed, tuple | list) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{setting} must be names of fields, such as ('hidden',), not {names!r}")
    return tuple(listed)
