"""Calls a scheme's own `priority` and `mass` methods, and checks what they return."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from pertools.kernels import upkeep
from pertools.kernels.state import DRAWABLE, MAX_MASS
from pertools.sampling.core import Core, Ids
from pertools.schemes.base import COLUMNS, Floats, Scheme
from pertools.support.arrays import check_range, reals
from pertools.support.checks import suggestion

_FLOAT64 = np.dtype(np.float64)
_STORED = {
    "error": upkeep.ERROR,
    "priority": upkeep.PRIORITY,
    "age": upkeep.AGE,
    "replays": upkeep.REPLAYS,
}
_OF_ITEM_ALONE = ("error", "priority", "replays")
_BEFORE_RANKING = ("error", "priority", "age", "replays")
NO_IDS = np.zeros(0, np.int64)
_SPOT_CHECK_EVERY = 256
_MOST_UNSETTLED = 1024  # Bounds the list through a long warm-up with no draws.


class _Column:
    """Fetched when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, items: "Columns", owner: type) -> Floats:
        name, readable = self.name, items._readable
        if name not in readable:
            raise ValueError(items._refusal(name))
        column = items._known[name] if name in items._known else items._fetch(name)
        if column.flags.writeable:
            column = column.view()
            column.setflags(write=False)
        items.__dict__[name] = column
        return column


class Columns:
    """The `items` that a scheme's method sees: the `known` columns, and others from `fetch`."""

    error, priority, age, replays, rank = (_Column() for _ in COLUMNS)

    def __init__(
        self,
        scheme: Scheme,
        readable: Collection[str],
        count: int,
        known: dict[str, Floats],
        fetch: Callable[[str], Floats],
    ) -> None:
        self._scheme, self._readable, self._count = scheme, readable, count
        self._known, self._fetch = known, fetch

    def __len__(self) -> int:
        return self._count

    def _refusal(self, name: str) -> str:
        scheme = type(self._scheme).__name__
        if self._readable is _BEFORE_RANKING:
            return f"{scheme}.priority cannot read the rank; mass can"
        return (
            f"{scheme}.mass reads items.{name}, but declares depends_on = {self._readable!r}; "
            "correct the declaration, or remove it"
        )


def _column(core: Core, ids: Ids | None, count: int, name: str) -> Floats:
    """Of the items with these ids or, for None, of new items."""
    if ids is None:
        return np.zeros(count, np.float64)
    out = np.empty(count, np.float64)
    if name == "rank":
        age, priority = (_column(core, ids, count, other) for other in ("age", "priority"))
        out[np.lexsort((age, -priority))] = np.arange(1, count + 1)
        return out
    upkeep.read_column.run(core.address, _STORED[name], ids, out)
    return out


def is_plain_vector(values: Any, dtype: np.dtype[Any]) -> bool:
    """Whether the kernels can take it as it is."""
    return (
        type(values) is np.ndarray
        and values.dtype is dtype
        and values.ndim == 1
        and values.flags.carray
    )


def _result(scheme: Scheme, method: str, values: Any, count: int) -> Floats:
    if is_plain_vector(values, _FLOAT64) and len(values) == count:
        return values
    name = f"what {type(scheme).__name__}.{method} returns"
    if np.ndim(values) != 1:
        raise ValueError(f"{name} must have shape ({count},), not {np.shape(values)}")
    return reals(values, name, count, "item")


def check_results(core: Core, priorities: Floats | None, masses: Floats | None) -> None:
    name = type(core.scheme).__name__
    if priorities is not None:
        check_range(priorities, f"the priority from {name}", 0.0, core.state.max_priority)
    if masses is not None:
        check_range(masses, f"the mass from {name}", 0.0, MAX_MASS)


def priorities_from(scheme: Scheme, errors: Floats, fetch: Callable[[str], Floats]) -> Floats:
    items = Columns(scheme, _BEFORE_RANKING, len(errors), {"error": errors}, fetch)
    return _result(scheme, "priority", scheme.priority(items), len(errors))


def derive(
    core: Core, ids: Ids | None, errors: Floats, priorities: Floats, replays: Floats
) -> tuple[Floats, Floats | None]:
    """The priorities and masses that new errors give to stored items or, for None, to new ones.

    `priorities` are the old ones if the scheme has its own rule, and otherwise the new ones.
    """
    if core.own_priority:
        scheme, count = core.active, len(errors)
        known = {"error": errors, "priority": priorities, "replays": replays}
        items = Columns(scheme, _BEFORE_RANKING, count, known, partial(_column, core, ids, count))
        priorities = _result(scheme, "priority", scheme.priority(items), count)
    return priorities, masses_for(
        core, ids, errors, priorities, replays
    ) if core.tree_mass else None


def _mass(
    scheme: Scheme, count: int, known: dict[str, Floats], fetch: Callable[[str], Floats]
) -> Floats:
    readable = COLUMNS if scheme.depends_on is None else scheme.depends_on
    return _result(
        scheme, "mass", scheme.mass(Columns(scheme, readable, count, known, fetch)), count
    )


def _check_alone(scheme: Scheme, masses: Floats, columns: dict[str, Floats], row: int) -> None:
    alone = _mass(scheme, 1, {}, lambda name: columns[name][row : row + 1])[0]
    if np.isfinite(masses[row]) and not abs(alone - masses[row]) <= 1e-6 * abs(masses[row]):
        raise ValueError(
            f"{type(scheme).__name__} declares depends_on, but an item's mass is {masses[row]:g} "
            f"among other items and {alone:g} alone; remove the declaration"
        )


def check_declaration(scheme: Scheme) -> None:
    """Try a `depends_on` on made-up items, before any real one relies on it."""
    declared, name = scheme.depends_on, type(scheme).__name__
    if declared is None:
        return
    if not isinstance(declared, tuple | list | set | frozenset):
        raise TypeError(
            f"{name}.depends_on must be a tuple such as ('priority',), not {declared!r}"
        )
    for column in declared:
        if column in ("age", "rank"):
            raise ValueError(
                f"{name}.depends_on names {column!r}, which changes for all items at once; remove "
                "the declaration, and the mass is evaluated over all items for each batch"
            )
        if column not in _OF_ITEM_ALONE:
            raise ValueError(
                f"{name}.depends_on names {column!r}: {suggestion(column, _OF_ITEM_ALONE)}"
            )
    errors = np.array([0.7, -0.02, 3.0, 1e-3, -40.0, 0.3, 1.0, 900.0])
    made_up = {"error": errors, "priority": np.abs(errors), "replays": np.arange(8.0) * 3 % 8}
    with np.errstate(all="ignore"):
        masses = _mass(scheme, len(errors), made_up, made_up.__getitem__)
        for row in range(len(errors)):
            _check_alone(scheme, masses, made_up, row)


def masses_for(
    core: Core, ids: Ids | None, errors: Floats, priorities: Floats, replays: Floats | None = None
) -> Floats | None:
    """The masses that items will have with these errors and priorities, if that can be told."""
    if not core.tree_mass:
        return None
    scheme, count = core.active, len(errors)
    replays = _column(core, ids, count, "replays") if replays is None else replays
    known = {"error": errors, "priority": priorities, "replays": replays}
    masses = _mass(scheme, count, known, known.__getitem__)
    # A mass may depend on other items only for values that the made-up ones lack.
    steps = core.counters.steps
    if (steps < 8 or steps % _SPOT_CHECK_EVERY == 0) and count > 1:
        _check_alone(scheme, masses, known, steps % count)
    return masses


def settle(core: Core) -> None:
    """Evaluate the masses that are out of date: without `depends_on`, all of them."""
    ids = core.unsettled
    if ids is None or not core.tree_mass:
        slots = core.slots_by_age()
        ids = core.ids_in(slots[core.records["tag"][slots] & DRAWABLE != 0])
    if len(ids):
        masses = _mass(core.active, len(ids), {}, partial(_column, core, ids, len(ids)))
        if upkeep.set_masses.run(core.address, ids, masses):
            check_results(core, None, masses)
    core.unsettled = NO_IDS


def unsettle(core: Core, ids: Ids | None, change: Callable[[], Any]) -> Any:
    """Make a change after which the masses of `ids` are out of date, even if it is interrupted."""
    if not core.tree_mass:
        return change()
    earlier, core.unsettled = core.unsettled, None
    result = change()
    if earlier is not None and ids is not None:
        core.unsettled = np.concatenate([earlier, ids[core.stored(ids)]])
        if len(core.unsettled) > _MOST_UNSETTLED:
            settle(core)
    return result
