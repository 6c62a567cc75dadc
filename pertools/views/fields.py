"""What views share: finding a step's fields by name, and nesting them again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pertools.buffer.mix_rows import MixedRows
from pertools.episodes import EndFlags
from pertools.storage import Field, Layout, Store, Structure
from pertools.support.checks import suggestion

MAX_STEPS = 100_000
Nest = Callable[[Iterable[Any]], dict[Any, Any]]
Fields = Store | MixedRows  # what a view takes the steps' fields from
_LEFT_OUT = object()


def as_dict(
    view: str, layout: Layout, added: Sequence[str], chosen: Sequence[int] | None = None
) -> Nest:
    """A function from leaves, all or the `chosen` ones, to a dict of the fields.

    A tuple's fields are known by their names or indices, and a bare array is `item`.
    """
    structure = layout.structure
    keys = structure.keys or ("item",)

    def nested(leaves: Iterable[Any]) -> dict[Any, Any]:
        if structure.is_flat or structure.kind is None:
            return dict(zip(keys, leaves, strict=True))
        item = structure.unflatten(iter(leaves))
        return item if type(item) is dict else dict(zip(keys, item, strict=True))

    def some(leaves: Iterable[Any]) -> dict[Any, Any]:
        given = dict(zip(chosen or (), leaves, strict=True))
        return _pruned(structure, (given.get(i, _LEFT_OUT) for i in layout.indices))

    nest = nested if chosen is None or structure.kind is None else some
    for name in nest(chosen or layout.indices).keys() & added:
        raise ValueError(
            f"{view} adds the field {name!r}; rename yours, or if a writer made it, let that "
            "writer store single steps"
        )
    return nest


def _pruned(structure: Structure, leaves: Iterator[Any]) -> Any:
    """The item without the leaves that are left out. Its tuples become dicts."""
    if structure.kind is None:
        return next(leaves)
    children = zip(structure.keys, structure.children, strict=True)
    parts = {key: _pruned(child, leaves) for key, child in children}
    return {key: part for key, part in parts.items() if part is not _LEFT_OUT} or _LEFT_OUT


def check_single_steps(view: str, end_flags: EndFlags) -> None:
    if end_flags.is_shaped:
        raise ValueError(
            f"{view} needs items of one step each, but a writer's NStep or Sequences made these of "
            "several: let that writer store single steps"
        )


def widest_float(store: Fields) -> np.dtype[Any]:
    """Apple's GPUs have no float64."""
    return np.dtype(np.float32 if getattr(store.device, "type", None) == "mps" else np.float64)


def float_for(field: Field, store: Fields) -> np.dtype[Any]:
    """The dtype of sums of a field's values."""
    is_float = field.dtype.kind == "f"
    return np.promote_types(field.dtype, np.float32) if is_float else widest_float(store)


def reward_leaf(name: str, fields: Sequence[Field], use: str, setting: str) -> int:
    """The index of the reward, which a view needs for this `use` and names by this `setting`."""
    names = [field.name for field in fields]
    if name not in names:
        raise ValueError(
            f"the step has no field {name!r} to {use}; name the reward with {setting}: "
            f"{suggestion(name, names)}"
        )
    if (dtype := fields[names.index(name)].dtype).kind not in "fiub":
        raise TypeError(f"field {name!r} must be real numbers, not {dtype}")
    return names.index(name)


def field_name(setting: str, name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{setting} must be the name of a field, not {name!r}")
    return name


def field_names(setting: str, names: Any) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    listed = (names,) if isinstance(names, str) else names
    if not isinstance(listed, tuple | list) or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{setting} must be names of fields, such as ('hidden',), not {names!r}")
    return tuple(listed)
