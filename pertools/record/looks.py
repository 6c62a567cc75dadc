"""A look at the whole buffer: how often one is taken, what it sees, and what it yields."""

import numpy as np

from pertools.record import distribution, histograms, tables
from pertools.record.history import Floats, History, Look
from pertools.record.tables import Columns, Rows
from pertools.sampling import Sampler
from pertools.schemes.base import replaces

EXACT_ITEMS = 2**17  # looks during a run see every item up to this many ...
SAMPLED_ITEMS = 2**14  # ... and this many of more


def spacing(steps: int, size: int) -> int:
    """Sample calls between looks. A power of two, so that the looks of different runs line up."""
    return 1 << (max(8, steps // 32, size // 256).bit_length() - 1)


def drawable_items(sampler: Sampler, *, exact: bool) -> Columns:
    whole = exact or len(sampler) <= EXACT_ITEMS
    items = sampler.columns(at_most=None if whole else SAMPLED_ITEMS)
    if sampler.drawable == len(sampler):
        return items
    return {name: column[items["drawable"]] for name, column in items.items()}


def without_newest(sampler: Sampler, items: Columns, count: int) -> Columns:
    """The items as they were before the latest `count` adds, where the others keep their odds."""
    scheme, older = sampler.active_scheme, items["age"] >= count
    if not count or not older.any() or scheme.plan(sampler.steps, sampler.drawable).newest:
        return items
    if replaces(scheme, "mass") and "rank" in (scheme.depends_on or ("rank",)):
        return items
    return {name: column[older] for name, column in items.items()}


def describe(
    sampler: Sampler,
    items: Columns,
    compared: Columns,
    drawn: dict[str, Floats],
    history: History,
    batches: Rows,
) -> Look:
    """`drawn` has the running histograms of all draws, and `batches` those not yet in `history`."""
    step, size, drawable = sampler.steps, len(sampler), sampler.drawable
    age_shares = histograms.age_shares(items["age"], drawable, size)
    totals = {**drawn, "age_uniform": history.uniform_ages(batches, age_shares)}
    bins = [histograms.of_priorities(step, items["priority"]), *histograms.of_totals(step, totals)]
    rows = {
        "distribution": distribution.summary(compared, step, size, len(items["id"]) / drawable),
        "histograms": tables.join("histograms", bins),
    }
    return Look(step, rows, totals, age_shares)


def scalars_of(look: Look, batches: Rows) -> dict[str, float]:
    """A look's finite numbers, and the means over the latest batches, as `table/column`."""
    sources = {"batches": batches} | {
        table: look.rows[table] for table in ("distribution", "staleness") if table in look.rows
    }
    scalars = {
        f"{table}/{name}": float(rows[name].mean())
        for table, rows in sources.items()
        for name in rows.dtype.names or ()
        if len(rows) and name not in ("step", "looked")
    }
    return {name: value for name, value in scalars.items() if np.isfinite(value)}
