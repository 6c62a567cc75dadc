"""How each leaf of an item is stored, as learnt from the first item and the storage's parts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pertools.storage.fields import Field, numbers
from pertools.storage.parts import Finite, Frames, Objects
from pertools.storage.structure import Structure
from pertools.support.arrays import to_numpy
from pertools.support.checks import suggestion

FRAME_FIELDS = ("obs", "next_obs")


@dataclass(frozen=True)
class Leaf:
    """`kind` is "numbers", "frames", "text" or "object". Frames are stacked along `axes`."""

    field: Field
    kind: str = "numbers"
    axes: tuple[int, ...] = ()
    copy: bool = True
    finite: bool = False

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("numbers", "frames")

    def objects(self, value: Any, count: int | None) -> list[Any]:
        """The `count` values of a text or object field, or for None its one value, as a list."""
        name = self.field.name
        if count is not None and length_of(name, value) != count:
            raise ValueError(f"field {name!r} must hold {count} values, not {len(value)}")
        values = [value] if count is None else list(value)
        if self.kind == "text":
            values = [v[()] if isinstance(v, np.ndarray) else v for v in values]
            for text in values:
                if not isinstance(text, str):
                    raise TypeError(
                        f"field {name!r} holds text, like the first item, not {text!r:.80}; to "
                        f"mix types, use storage=Objects({name!r})"
                    )
            return [str.__str__(text) for text in values]
        return values

    def check_finite(self, value: Any) -> None:
        array = numbers(self.field.name, value)
        if array.dtype.kind in "fc" and not (finite := np.isfinite(array)).all():
            place = tuple(np.argwhere(~finite)[0].tolist())
            shown = "NaN" if np.isnan(array[place]) else array[place]
            where = f" at {list(place)}" if place else ""
            raise ValueError(f"field {self.field.name!r} must be finite, but holds {shown}{where}")


def length_of(name: str, value: Any) -> int:
    """How many items one leaf of a batch holds."""
    if not isinstance(value, str | bytes | Mapping | set):
        try:
            return len(value)
        except TypeError:
            if hasattr(value, "__array__") and np.ndim(value):
                return len(np.asarray(value))
    raise ValueError(
        f"extend needs a leading axis on field {name!r} (an array or a list, with one value for "
        "each item); for one item, use add"
    )


def count_items(structure: Structure, leaves: list[Any]) -> int:
    """How many items the leaves of a batch hold, going by the first."""
    if leaves and type(leaves[0]) is np.ndarray and leaves[0].ndim:
        return len(leaves[0])
    return length_of(structure.names()[0], leaves[0]) if leaves else 0


def kind_of(value: Any, name: str = "item", *, batched: bool = False) -> str:
    """Whether a leaf is "numbers", "text" or an "object", where nothing else says so."""
    if isinstance(value, str):
        return "text"
    try:
        array = to_numpy(value, f"field {name!r}")
    except ValueError as error:
        if "ragged" not in str(error):
            raise
        raise ValueError(
            f"{error}. Give several fields as a dict or tuple, or keep any Python value as it is "
            "with storage=Objects()"
        ) from None
    # Integers beyond 64 bits are a mistake to report, and no reason to store objects.
    if array.dtype.kind in "fiubc" or (
        array.dtype.hasobject and array.size and all(type(v) is int for v in array.flat)
    ):
        return "numbers"
    values = value if batched and array.ndim else [array[()] if array.ndim == 0 else value]
    return "text" if all(isinstance(v, str) for v in values) else "object"


def structure_of(item: Any, parts: tuple[Any, ...]) -> Structure:
    named = [part.fields or ("",) for part in parts if isinstance(part, Objects)]
    return Structure.of(item, frozenset(name for names in named for name in names))


def describe(
    item: Any, parts: tuple[Any, ...], *, batched: bool, declared: bool = False
) -> tuple[Structure, tuple[Leaf, ...]]:
    structure = structure_of(item, parts)
    names = structure.names()
    if not names:
        raise ValueError("an item needs at least one field")
    copied: dict[int, bool] = {}
    for part in parts:
        if isinstance(part, Objects):
            copied |= dict.fromkeys(_selected(part, part.fields, names), part.copy)
    leaves = []
    for i, (name, value) in enumerate(zip(names, structure.flatten(item), strict=True)):
        kind = "object" if i in copied else kind_of(value, name, batched=batched)
        if kind == "numbers":
            leaves.append(Leaf(Field.like(name, value, batched=batched, declared=declared)))
        else:
            leaves.append(Leaf(Field(name, np.dtype(object), ()), kind, copy=copied.get(i, True)))
    if batched and structure.kind is None and not copied and leaves[0].kind == "object":
        _refuse_list_of_items(item)
    for part in parts:
        if isinstance(part, Frames):
            fields = part.fields or tuple(n for n in FRAME_FIELDS if _below(n, names))
            fields = fields or (("item",) if structure.kind is None else FRAME_FIELDS)
            for i in _selected(part, fields, names):
                leaves[i] = _as_frames(leaves[i], part, named=names[i] in fields)
        elif isinstance(part, Finite):
            for i in _selected(part, part.fields, names):
                leaves[i] = replace(leaves[i], finite=leaves[i].is_numeric)
            if not any(leaf.finite for leaf in leaves):
                raise ValueError(f"{part!r} has no field of numbers to check among {names}")
    return structure, tuple(leaves)


def _refuse_list_of_items(items: Any) -> None:
    if any(isinstance(item, Mapping | tuple) for item in items):
        raise TypeError(
            "extend takes one dict or tuple of arrays with a leading axis, not a list of items; "
            "add them one by one, or store each as it is with storage=Objects()"
        )


def _below(name: str, names: list[str]) -> list[int]:
    return [i for i, leaf in enumerate(names) if leaf == name or leaf.startswith(f"{name}.")]


def _selected(part: Any, fields: tuple[str, ...], names: list[str]) -> list[int]:
    """The leaves at or below these fields; with none named, all."""
    for name in fields:
        if not _below(name, names):
            raise ValueError(
                f"{type(part).__name__} looks for the field {name!r}, which the item lacks: "
                f"{suggestion(name, names)}"
            )
    return [i for name in fields for i in _below(name, names)] or list(range(len(names)))


def _as_frames(leaf: Leaf, part: Frames, *, named: bool) -> Leaf:
    """A leaf that is merely below a named field stays as it is if it can hold no frames."""
    name, shape = leaf.field.name, leaf.field.shape
    ndim = len(shape)
    if part.axis is None:
        plane = max(range(ndim - 1), key=lambda a: (shape[a] * shape[a + 1], a), default=0)
        axes = {a for a in range(ndim) if a not in (plane, plane + 1)}
    else:
        axes = {a + ndim if a < 0 else a for a in part.axis}
    if leaf.is_numeric and leaf.field.size and axes < set(range(ndim)):
        return replace(leaf, kind="frames", axes=tuple(sorted(axes)))
    if named:
        found = f"has shape {shape}" if leaf.is_numeric else "is no array"
        along = "" if part.axis is None else f" along axis {part.axis}"
        raise ValueError(f"field {name!r} {found}, so it is no stack of frames{along}")
    return leaf
