"""Calls a scheme's own `priority` and `mass` methods, and checks what they return."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pertools.arrays import check_range, reals
from pertools.checks import suggestion
from pertools.kernels import upkeep
from pertools.kernels.state import DRAWABLE, MAX_MASS
from pertools.sampling.core import Core, Ids
from pertools.schemes.base import COLUMNS, Floats, Scheme

_FLOAT64 = np.dtype(np.float64)
_STORED = {
    "error": upkeep.ERROR,
    "priority": upkeep.PRIORITY,
    "age": upkeep.AGE,
    "replays": upkeep.REPLAYS,
}
_OF_ITEM_ALONE = ("error", "priority", "replays")
NO_IDS = np.zeros(0, np.int64)
_SPOT_CHECK_EVERY = 256


class Columns:
    """The `items` that a method sees. A column is fetched when it is first read."""

    def __init__(self, count: int, fetch: Callable[[str], Floats]) -> None:
        self._count, self._fetch = count, fetch

    def __len__(self) -> int:
        return self._count

    def __getattr__(self, name: str) -> Floats:
        if name not in COLUMNS:
            raise AttributeError(f"items have no column {name!r}: {suggestion(name, COLUMNS)}")
        column = self._fetch(name).view()
        column.setflags(False)
        self.__dict__[name] = column
        return column


def _column(core: Core, ids: Ids | None, count: int, name: str) -> Floats:
    """Of the items with these ids or, for None, of new items."""
    if ids is None:
        return np.zeros(count)
    out = np.empty(count)
    upkeep.read_column.run(core.address, _STORED[name], ids, out)
    return out


def _result(scheme: Scheme, method: str, values: Any, count: int) -> Floats:
    if type(values) is np.ndarray and values.dtype is _FLOAT64 and values.shape == (count,):
        flags = values.flags
        if flags.c_contiguous and flags.aligned:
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


def priorities_from(scheme: Scheme, count: int, source: Callable[[str], Floats]) -> Floats:
    def fetch(name: str) -> Floats:
        if name == "rank":
            raise ValueError(f"{type(scheme).__name__}.priority cannot read the rank; mass can")
        return source(name)

    return _result(scheme, "priority", scheme.priority(Columns(count, fetch)), count)


def priorities_for(core: Core, ids: Ids | None, errors: Floats) -> Floats:
    """The priorities that new errors give to stored items or, if `ids` is None, to new ones."""
    count = len(errors)
    return priorities_from(
        core.active,
        count,
        lambda name: errors if name == "error" else _column(core, ids, count, name),
    )


def _declared_mass(scheme: Scheme, count: int, source: Callable[[str], Floats]) -> Floats:
    def fetch(name: str) -> Floats:
        if name not in (scheme.depends_on or ()):
            raise ValueError(
                f"{type(scheme).__name__}.mass reads items.{name}, but declares depends_on = "
                f"{scheme.depends_on!r}; correct the declaration, or remove it"
            )
        return source(name)

    return _result(scheme, "mass", scheme.mass(Columns(count, fetch)), count)


def _check_alone(scheme: Scheme, masses: Floats, source: Callable[[str], Floats], row: int) -> None:
    alone = _declared_mass(scheme, 1, lambda name: source(name)[row : row + 1])[0]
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
        masses = _declared_mass(scheme, len(errors), made_up.__getitem__)
        for row in range(len(errors)):
            _check_alone(scheme, masses, made_up.__getitem__, row)


def masses_for(core: Core, ids: Ids | None, errors: Floats, priorities: Floats) -> Floats | None:
    """The masses that items will have with these errors and priorities, if that can be told."""
    scheme, count = core.active, len(errors)
    if not core.own_mass or scheme.depends_on is None:
        return None

    def source(name: str) -> Floats:
        if name == "replays":
            return _column(core, ids, count, name)
        return errors if name == "error" else priorities

    masses = _declared_mass(scheme, count, source)
    # A mass may depend on other items only for values that the made-up ones lack.
    steps = core.counters.steps
    if count > 1 and (steps < 8 or steps % _SPOT_CHECK_EVERY == 0):
        _check_alone(scheme, masses, source, steps % count)
    return masses


def _mass_of_all(core: Core, ids: Ids) -> Floats:
    def fetch(name: str) -> Floats:
        if name != "rank":
            return _column(core, ids, len(ids), name)
        ranks = np.empty(len(ids))
        ranks[np.lexsort((fetch("age"), -fetch("priority")))] = np.arange(1, len(ids) + 1)
        return ranks

    return _result(core.active, "mass", core.active.mass(Columns(len(ids), fetch)), len(ids))


def settle(core: Core) -> None:
    """Evaluate the masses that are out of date: without `depends_on`, all of them."""
    scheme, ids = core.active, core.unsettled
    if ids is None or scheme.depends_on is None:
        slots = core.slots_by_age()
        ids = core.ids_in(slots[core.records["tag"][slots] & DRAWABLE != 0])
    if len(ids):
        if scheme.depends_on is None:
            masses = _mass_of_all(core, ids)
        else:
            masses = _declared_mass(
                scheme, len(ids), lambda name: _column(core, ids, len(ids), name)
            )
        if upkeep.set_masses.run(core.address, ids, masses):
            check_results(core, None, masses)
    core.unsettled = NO_IDS


def unsettle(core: Core, ids: Ids | None, change: Callable[[], Any]) -> Any:
    """Make a change after which the masses of `ids` are out of date, even if it is interrupted."""
    if not core.own_mass or core.scheme.depends_on is None:
        return change()
    earlier, core.unsettled = core.unsettled, None
    result = change()
    if earlier is not None and ids is not None:
        core.unsettled = np.concatenate([earlier, ids[core.stored(ids)]])
        if len(core.unsettled) > core.state.capacity:
            core.unsettled = None
    return result
