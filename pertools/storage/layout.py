"""How each leaf of an item is stored, as learnt from the first item and the storage's parts."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, ValuesView
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pertools.storage.fields import Field, numbers
from pertools.storage.parts import Finite, Frames, Objects
from pertools.storage.structure import Structure, a_few, choices
from pertools.support.arrays import as_pandas, is_array, to_numpy

FRAME_FIELDS = ("obs", "next_obs")


@dataclass(frozen=True)
class Leaf:
    """`kind` is "numbers", "frames", "text" or "object". Frames are stacked along `axes`."""

    field: Field
    kind: str = "numbers"
    axes: tuple[int, ...] = ()
    copy: bool = True
    finite: bool = False
    began_as_none: bool = False  # It holds objects for no better reason.

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("numbers", "frames")

    def objects(self, value: Any, count: int | None) -> list[Any]:
        """The `count` values of a text or object field, or for None its one value, as a list."""
        name = self.field.name
        if count is not None and length_of(name, value) != count:
            raise ValueError(f"field {name!r} must hold {count} values, not {len(value)}")
        values = [value] if count is None else _listed(value)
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


def _listed(values: Any) -> list[Any]:
    """A frame iterates over its labels, though its length is that of its rows."""
    table = as_pandas(values)
    if table is None or table.ndim == 1:
        return list(values)
    mixed = len(set(table.dtypes)) > 1
    return [row for _, row in (table.astype(object) if mixed else table).iterrows()]


def _has_leading_axis(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return False
    if isinstance(value, Sequence | ValuesView):
        return True
    return is_array(value) and np.ndim(value) > 0


def length_of(name: str, value: Any) -> int:
    """How many items one leaf of a batch holds."""
    if not _has_leading_axis(value):
        raise ValueError(
            f"extend needs a leading axis on field {name!r} (an array or a list, with one value "
            "for each item); for one item, use add"
        )
    return len(value if hasattr(value, "__len__") else np.asarray(value))


def as_columns(
    items: Any,
    rows: bool | None,
    parts: tuple[Any, ...],
    structure: Structure | None,
    check: Callable[[Any], None],
) -> Any:
    """What `extend` was given, nested as one item is, with a leading axis on each leaf.

    `structure` is None before the first item. `check` raises for columns that do not fit.
    """
    if not isinstance(rows, bool | None):
        raise TypeError(f"rows must be True, False or None, not {rows!r:.60}")
    if rows is False:
        if structure is None and type(items) is list and all(map(_has_leading_axis, items)):
            return tuple(list(column) if type(column) is tuple else column for column in items)
        return items
    if rows and (isinstance(items, Mapping | str | bytes) or not isinstance(items, Iterable)):
        raise TypeError(f"with rows=True, extend takes a list of items, not {items!r:.60}")
    listed = rows or (isinstance(items, Sequence) and not isinstance(items, tuple | str))
    if not listed or is_array(items):
        return items
    items = list(items)
    if structure is None:
        if not items or (rows is None and type(items[0]) is tuple and is_numbers(items)):
            return items  # Plain tuples of numbers are the rows of one array.
        structure = structure_of(items[0], parts)
    elif rows is None and structure.kind not in (None, dict) and len(items) == len(structure.keys):
        return _fitting_reading(items, structure, check)
    return _transposed(items, structure)


def _transposed(items: list[Any], structure: Structure) -> Any:
    if structure.kind is None:
        return items
    leaves = [structure.flatten(item) for item in items]
    columns = ([row[i] for row in leaves] for i in range(len(structure.names())))
    return structure.unflatten(columns)


def _fitting_reading(items: list[Any], structure: Structure, check: Callable[[Any], None]) -> Any:
    """A list with one entry for each of a tuple's fields may hold items or columns."""
    if not all(isinstance(entry, tuple | list) for entry in items):
        return items
    readings, refusals = {}, []
    for name in ("items", "columns"):
        try:
            reading = _transposed(items, structure) if name == "items" else items
            check(reading)
            readings[name] = reading
        except (ValueError, TypeError) as error:
            refusals.append(f"as {name} ({error})")
    if not readings:
        raise ValueError(f"this list fits the buffer neither {' nor '.join(refusals)}")
    if "items" in readings and (refusals or all(hasattr(entry, "_fields") for entry in items)):
        return readings["items"]
    if not refusals and len(items) > 1:
        warnings.warn(
            f"this list could be {len(items)} items or {len(items)} columns, and is read as "
            "columns; say which with extend(..., rows=True) for items, or rows=False for columns",
            stacklevel=4,
        )
    return items


def count_items(structure: Structure, leaves: list[Any]) -> int:
    """How many items the leaves of a batch hold, going by the first."""
    if leaves and type(leaves[0]) is np.ndarray and leaves[0].ndim:
        return len(leaves[0])
    return length_of(structure.names()[0], leaves[0]) if leaves else 0


def kind_of(value: Any, name: str = "item", *, batched: bool = False) -> str:
    """Whether a leaf is "numbers", "text" or an "object", where nothing else says so."""
    if isinstance(value, str):
        return "text"
    if batched and type(value) is list and value and kind_of(value[0], name) != "numbers":
        return "text" if all(isinstance(v, str) for v in value) else "object"
    try:
        array = to_numpy(value, f"field {name!r}")
    except ValueError as error:
        if "ragged" not in str(error):
            raise
        if type(value) is list and batched and any(v is None for v in value):
            return "object"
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


def is_numbers(value: Any) -> bool:
    try:
        return to_numpy(value, "item").dtype.kind in "fiubc"
    except ValueError:
        return False


def object_fields(parts: tuple[Any, ...]) -> frozenset[str]:
    """The fields that `Objects` names. The whole item is ""."""
    named = [part.fields or ("",) for part in parts if isinstance(part, Objects)]
    return frozenset(name for names in named for name in names)


def structure_of(item: Any, parts: tuple[Any, ...], *, batched: bool = False) -> Structure:
    return Structure.of(item, object_fields(parts), batched=batched)


def describe(
    item: Any, parts: tuple[Any, ...], *, batched: bool, declared: bool = False
) -> tuple[Structure, tuple[Leaf, ...]]:
    structure = structure_of(item, parts, batched=batched)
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
            field, values = Field(name, np.dtype(object), ()), [value]
            if batched and _has_leading_axis(value):
                values = _listed(value)
            none = i not in copied and any(v is None for v in values)
            leaves.append(Leaf(field, kind, copy=copied.get(i, True), began_as_none=none))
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
                raise ValueError(f"{part!r} has no field of numbers to check among {a_few(names)}")
    return structure, tuple(leaves)


def _below(name: str, names: list[str]) -> list[int]:
    return [i for i, leaf in enumerate(names) if leaf == name or leaf.startswith(f"{name}.")]


def _selected(part: Any, fields: tuple[str, ...], names: list[str]) -> list[int]:
    """The leaves at or below these fields; with none named, all."""
    for name in fields:
        if not _below(name, names):
            raise ValueError(
                f"{type(part).__name__} looks for the field {name!r}, which the item lacks: "
                f"{choices(name, names)}"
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
