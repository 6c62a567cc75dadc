"""What views share: finding a step's fields by name, and nesting them again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.episode_ends import EndFlags
from pertools.storage import Field, Layout, Store
from pertools.support.checks import suggestion

MAX_STEPS = 100_000
Slots = NDArray[np.int64]
Nest = Callable[[Iterable[Any]], dict[Any, Any]]
# From the store, the sampler's links, the drawn slots and a source of seeds: a batch's data.
Reader = Callable[[Store, NDArray[Any], Slots, Callable[[], int]], dict[Any, Any]]


def as_dict(view: str, layout: Layout, end_flags: EndFlags, added: str) -> Nest:
    """Check what every view needs, and return a function from leaves to a dict of the fields.

    A tuple's fields are known by their names or places, and a bare array is `item`.
    """
    end_flags.check(layout.names)
    structure = layout.structure
    keys = structure.keys or ("item",)
    if added in keys:
        raise ValueError(
            f"{view} adds the field {added!r}; rename yours, or if a writer made it, let that "
            "writer store single steps"
        )
    if structure.is_flat or structure.kind is None:
        return lambda leaves: dict(zip(keys, leaves, strict=True))

    def nested(leaves: Iterable[Any]) -> dict[Any, Any]:
        item = structure.unflatten(iter(leaves))
        return item if type(item) is dict else dict(zip(keys, item, strict=True))

    return nested


def reward_leaf(name: str, fields: Sequence[Field], use: str, setting: str) -> int:
    """The place of the reward, which a view needs for this `use` and names by this `setting`."""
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
