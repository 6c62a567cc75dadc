"""Adds and updates that need Python's help: odd input, or a scheme with methods of its own."""

from typing import Any

import numpy as np

from pertools.kernels import calls, upkeep
from pertools.kernels.columns import for_update
from pertools.kernels.state import BAD_VALUE, UNREADABLE
from pertools.sampling import methods
from pertools.sampling.core import Core, Ids
from pertools.schemes.base import Floats
from pertools.support.arrays import check_range, integers, reals, to_numpy

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


def as_ids(ids: Any) -> Ids:
    return ids if methods.is_plain_vector(ids, _INT64) else integers(ids, "ids")


def issued_ids(core: Core, ids: Any) -> Ids:
    checked = as_ids(ids)
    issued = core.issued(checked)
    if not issued.all():
        position = int(issued.argmin())
        raise ValueError(
            f"id {checked[position]} (position {position}) was never issued; pass ids as add, "
            "extend and sample of this buffer returned them"
        )
    return checked


def as_errors(errors: Any, count: int, per: str, reduce: str | None = None) -> Floats:
    if reduce is not None:
        if reduce != "mean":
            raise ValueError(f"reduce must be 'mean' or None, not {reduce!r}")
        several = to_numpy(errors, "errors")
        if several.ndim > 1 and several.size and several.dtype.kind in "fiub":
            # Sizes, not signed errors, which would cancel.
            errors = np.abs(several.astype(np.float64)).reshape(len(several), -1).mean(axis=1)
    elif methods.is_plain_vector(errors, _FLOAT64) and len(errors) == count:
        return errors
    return reals(errors, "errors", count, per)


def check_errors(core: Core, errors: Floats) -> None:
    limit = core.state.max_error
    check_range(errors, "errors", -limit, limit)


def _derive(core: Core, ids: Ids | None, columns: tuple[Floats, ...]) -> tuple[Any, Any]:
    """The priorities and masses that the kernel cannot work out by itself."""
    try:
        return methods.derive(core, ids, *columns)
    except Exception:
        check_errors(core, columns[0])  # Bad input is not the scheme's fault.
        raise


def add(
    core: Core,
    rows: int,
    items: Any,
    count: int | None,
    errors: Any,
    drawable: bool,
    ends: Any,
    follows: Any,
) -> Ids | None:
    """Add `count` items, or for None one without a leading axis. None means UNREADABLE."""
    n = 1 if count is None else count
    ids = np.empty(n, np.int64)
    priorities = masses = None
    if errors is not None:
        errors = as_errors(errors, n, "item")
        if n and not core.plain_update:
            known = (
                np.zeros(n, np.float64)
                if core.own_priority
                else core.active.bounded(np.abs(errors))
            )
            priorities, masses = _derive(core, None, (errors, known, np.zeros(n, np.float64)))
    elif n and core.tree_mass:
        first = np.array([upkeep.initial_priority.run(core.address)])
        masses = methods.masses_for(core, None, first, first)
        if n > 1:  # Later items' priorities may differ, so theirs are evaluated afterwards.
            methods.check_results(core, None, masses)
            masses = None
    ends = None if ends is None else reals(ends, "ends", n, "item")
    if follows is not None:
        follows = integers(follows, "follows")
        if len(follows) != n:
            raise ValueError(f"follows must hold {n} ids (or -1 for none), not {len(follows)}")
    many = [ids, errors, priorities, masses, ends, follows, bool(drawable), count is not None]
    if core.own_mass and masses is None:
        ids.fill(-1)
        status = methods.unsettle(
            core, ids, lambda: calls.add.run(core.address, rows, items, np.nan, many)
        )
    else:
        status = calls.add.run(core.address, rows, items, np.nan, many)
    if status == BAD_VALUE:
        if errors is not None:
            check_errors(core, errors)
        methods.check_results(core, priorities, masses)
    return None if status == UNREADABLE else ids


def update(core: Core, ids: Any, errors: Any, reduce: str | None) -> None:
    columns: tuple[Floats, ...] = ()
    if not core.plain_update and reduce is None:
        columns = for_update.run(core.address, ids, errors, core.own_priority)
    if not columns:
        ids = as_ids(ids)
        errors = as_errors(errors, len(ids), "id", reduce)
        if not len(ids):
            return
        if not core.plain_update:
            columns = for_update.run(core.address, ids, errors, core.own_priority)
    priorities = masses = None
    if columns:
        errors, (priorities, masses) = columns[0], _derive(core, ids, columns)
    if masses is not None and core.spreads:
        status = methods.unsettle(
            core,
            _steps_before(core, issued_ids(core, ids)),
            lambda: calls.update.run(core.address, ids, errors, priorities, masses),
        )
    else:
        status = calls.update.run(core.address, ids, errors, priorities, masses)
    if status:
        issued_ids(core, ids)
        check_errors(core, errors)
        methods.check_results(core, priorities, masses)
        raise ValueError("ids or errors changed while update was reading them")
    # The usual loop updates what it has just drawn, which spares those masses a second look.
    drawn = core.unsettled
    if masses is not None and drawn is not None and drawn.tobytes() == ids.tobytes():
        core.unsettled = methods.NO_IDS


def _steps_before(core: Core, ids: Ids) -> Ids:
    assert core.follows is not None
    found = [ids]
    for _ in range(core.state.spread.length):
        found.append(core.follows[found[-1][core.stored(found[-1])] & core.slot_mask])
    return np.concatenate(found)


def set_priorities(core: Core, ids: Any, priorities: Any) -> None:
    ids = issued_ids(core, ids)
    values = reals(priorities, "priorities", len(ids), "id") + 0.0
    check_range(values, "priorities", 0.0, core.state.max_priority)
    if len(ids):
        methods.check_results(core, None, methods.masses_for(core, ids, values, values))
        methods.unsettle(core, ids, lambda: core.edit(upkeep.SET_PRIORITY, ids, values))
