"""The fields of a buffer's items, as learnt from the first item and the storage's parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pertools.storage.backend import Leaves
from pertools.storage.fields import Field, has_leading_axis, is_numbers, length_of, listed, unboxed
from pertools.storage.parts import Finite, Frames, Objects, object_fields
from pertools.storage.streams import require_intact
from pertools.storage.structure import Structure
from pertools.support.arrays import RaggedError, as_dict, is_array, is_tensor, numpy_dtype, to_numpy
from pertools.support.checks import a_few, suggestion

FRAME_FIELDS = ("obs", "next_obs")


@dataclass(frozen=True, eq=False)
class Layout:
    """The nesting of an item, and a field for each of its leaves, in order.

    A buffer's layout is replaced by a new object whenever a field widens.
    """

    structure: Structure
    fields: tuple[Field, ...]

    @classmethod
    def of(
        cls, item: Any, parts: tuple[Any, ...], *, batched: bool, declared: bool = False
    ) -> "Layout":
        """The layout of one item, or if `batched` of several. An example is `declared`."""
        structure = Structure.of(item, object_fields(parts), batched=batched)
        names = structure.names()
        if not names:
            raise ValueError("an item needs at least one field")
        copied: dict[int, bool] = {}
        for part in parts:
            if isinstance(part, Objects):
                copied |= dict.fromkeys(_selected(part, part.fields, names), part.copy)
        fields = [
            Field(name, np.dtype(object), (), kind="object", copy=copied[i])
            if i in copied
            else _field_like(name, value, batched, declared)
            for i, (name, value) in enumerate(zip(names, structure.flatten(item), strict=True))
        ]
        for part in parts:
            if isinstance(part, Frames):
                named = part.fields or tuple(n for n in FRAME_FIELDS if _below(n, names))
                named = named or (("item",) if structure.kind is None else FRAME_FIELDS)
                for i in _selected(part, named, names):
                    fields[i] = _as_frames(fields[i], part, named=names[i] in named)
            elif isinstance(part, Finite):
                for i in _selected(part, part.fields, names):
                    fields[i] = replace(fields[i], finite=fields[i].is_numeric)
                if not any(field.finite for field in fields):
                    raise ValueError(
                        f"{part!r} has no field of numbers to check among {a_few(names)}"
                    )
        return cls(structure, tuple(fields))

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Layout":
        structure = Structure.from_data(data["structure"])
        layout = cls(structure, tuple(map(Field.from_data, data["fields"])))
        require_intact(structure.names() == layout.names)
        return layout

    @cached_property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    @cached_property
    def indices(self) -> tuple[int, ...]:
        return tuple(range(len(self.fields)))

    @cached_property
    def finite(self) -> list[int]:
        return [i for i, field in enumerate(self.fields) if field.finite]

    @cached_property
    def item_bytes(self) -> int:
        return sum(field.size for field in self.fields)

    @cached_property
    def _with_axes(self) -> list[int]:
        return [i for i, field in enumerate(self.fields) if field.shape]

    def index(self, name: str) -> int:
        """The index in `fields` of the field with this name."""
        if name not in self.names:
            raise ValueError(f"the items have no field {name!r}: {suggestion(name, self.names)}")
        return self.names.index(name)

    def some_leaves(self, fields: Any, *, batched: bool) -> Leaves:
        """The values of the fields that `fields` names, each with a leading axis."""
        if self.structure.kind is None and list(as_dict(fields) or ()) == ["item"]:
            fields = fields["item"]
        leaves = {self.index(name): v for name, v in self.structure.some_leaves(fields).items()}
        for i, value in () if batched else leaves.items():
            field = self.fields[i]
            has_axis = field.kind != "object" and np.ndim(value) > len(field.shape)
            leaves[i] = value if has_axis else [value]
        return leaves

    def replacing(self, fields: dict[int, Field]) -> "Layout":
        return replace(self, fields=tuple(fields.get(i, f) for i, f in enumerate(self.fields)))

    def align(self, leaves: Leaves, count: int | None) -> "Layout":
        """Put pandas rows in their field's order, and refuse what must be finite and is not.

        The result is this layout, or one that has learnt a field's labels.
        """
        layout = self
        for i in self._with_axes:
            value = leaves.get(i)
            if type(value) is not np.ndarray and i in leaves and not _has_tensors(value):
                field = self.fields[i]
                labelled = field.labelled(value, len(field.shape) + (count is not None))
                leaves[i] = labelled.shaped(value, count)
                layout = layout if labelled is field else layout.replacing({i: labelled})
        for i in self.finite:
            if i in leaves:
                self.fields[i].check_finite(leaves[i])
        return layout

    def check(self, items: Any, stored: Leaves) -> None:
        """Raise what storing these columns would. Widening must keep the values in `stored`."""
        values = self.structure.flatten(items)
        count = count_items(self.structure, values)
        leaves = dict(enumerate(values))
        for i, field in enumerate(self.align(leaves, count).fields):
            if field.is_numeric:
                array = field.shaped(leaves[i], count)
                field.widened(array, stored.get(i, array[:0])).converted(array)
            else:
                field.objects(leaves[i], count)


def _has_tensors(value: Any) -> bool:
    return is_tensor(value[0] if type(value) is list and value else value)


def _field_like(name: str, value: Any, batched: bool, declared: bool) -> Field:
    if is_tensor(value):  # Only its dtype and shape matter, and it may lie on a GPU.
        value = np.broadcast_to(np.zeros((), numpy_dtype(value)), value.shape)
    kind = _kind_of(name, value, batched)
    if kind == "numbers":
        return Field.like(name, value, batched=batched, declared=declared)
    values = listed(value) if batched and has_leading_axis(value) else [value]
    none = any(part is None for part in values)
    return Field(name, np.dtype(object), (), kind=kind, began_as_none=none)


def _kind_of(name: str, value: Any, batched: bool) -> str:
    """Whether a leaf is "numbers", "text" or an "object", where nothing else says so."""
    if isinstance(value, str):
        return "text"
    if batched and type(value) is list and value and _kind_of(name, value[0], False) != "numbers":
        return "text" if all(isinstance(v, str) for v in value) else "object"
    try:
        array = to_numpy(value, f"field {name!r}")
    except RaggedError as error:
        if type(value) is list and batched and any(v is None for v in value):
            return "object"
        raise ValueError(
            f"{error}. Give several fields as a dict or tuple, or keep any Python value as it is "
            "with storage=Objects()"
        ) from None
    if array.dtype.hasobject and array.ndim and is_numbers(unboxed(array)):
        return "numbers"  # such as a frame's column of vectors
    # Integers beyond 64 bits are a mistake to report, and no reason to store objects.
    if array.dtype.kind in "fiubc" or (
        array.dtype.hasobject and array.size and all(type(v) is int for v in array.flat)
    ):
        return "numbers"
    values = value if batched and array.ndim else [array[()] if array.ndim == 0 else value]
    return "text" if all(isinstance(v, str) for v in values) else "object"


def _below(name: str, names: list[str]) -> list[int]:
    return [i for i, leaf in enumerate(names) if f"{leaf}.".startswith(f"{name}.")]


def leaves_under(seeker: str, wanted: Sequence[str], names: list[str]) -> list[int]:
    """The indices of the leaves at or below the wanted names: `obs.image` is below `obs`."""
    for name in wanted:
        if not _below(name, names):
            raise ValueError(
                f"{seeker} looks for the field {name!r}, which the item lacks: "
                f"{suggestion(name, names)}"
            )
    return [i for name in wanted for i in _below(name, names)]


def _selected(part: Any, fields: tuple[str, ...], names: list[str]) -> Sequence[int]:
    """With no field named, all."""
    return leaves_under(type(part).__name__, fields, names) or range(len(names))


def _as_frames(field: Field, part: Frames, *, named: bool) -> Field:
    """A leaf that is merely below a named field stays as it is if it can hold no frames."""
    shape = field.shape
    ndim = len(shape)
    if part.axis is None:
        plane = max(range(ndim - 1), key=lambda a: (shape[a] * shape[a + 1], a), default=0)
        axes = {a for a in range(ndim) if a not in (plane, plane + 1)}
    else:
        axes = {a + ndim if a < 0 else a for a in part.axis}
    if field.is_numeric and field.size and axes < set(range(ndim)):
        return replace(field, kind="frames", axes=tuple(sorted(axes)))
    if named:
        found = f"has shape {shape}" if field.is_numeric else "is no array"
        along = "" if part.axis is None else f" along axis {part.axis}"
        raise ValueError(f"field {field.name!r} {found}, so it is no stack of frames{along}")
    return field


def count_items(structure: Structure, leaves: list[Any]) -> int:
    """How many items the leaves of a batch hold, going by the first."""
    if leaves and type(leaves[0]) is np.ndarray and leaves[0].ndim:
        return len(leaves[0])
    return length_of(structure.names()[0], leaves[0]) if leaves else 0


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
        if structure is None and type(items) is list and all(map(has_leading_axis, items)):
            return tuple(list(column) if type(column) is tuple else column for column in items)
        return items
    if rows and (isinstance(items, Mapping | str | bytes) or not isinstance(items, Iterable)):
        raise TypeError(f"with rows=True, extend takes a list of items, not {items!r:.60}")
    is_list = rows or (isinstance(items, Sequence) and not isinstance(items, tuple | str))
    if not is_list or is_array(items):
        return items
    items = list(items)
    if structure is None:
        if not items:
            return items
        structure = Structure.of(items[0], object_fields(parts))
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
    readings = {}
    refusals = []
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
        raise ValueError(
            f"this list could be {len(items)} items or {len(items)} columns; say which with "
            "extend(..., rows=True) for items, or rows=False for columns"
        )
    return items
