"""A snapshot of the whole buffer: how often one is taken, what it sees, and what it yields."""

from typing import Any

import numpy as np

from pertools.record import tables
from pertools.record.history import History, Look, age_shares, priority_bins, total_bins
from pertools.record.tables import Columns, Floats, Rows
from pertools.sampling import Sampler
from pertools.schemes.base import replaces

EXACT_ITEMS = 2**17  # With exact=False, a snapshot during a run reads up to this many items,
SAMPLED_ITEMS = 2**14  # and a sample of this many from a larger buffer.
_FEWEST_IN_EFFECT = 200  # the smallest effective sample size at which that sample is used
LORENZ_POINTS = np.linspace(0, 1, 101)


def spacing(steps: int, size: int) -> int:
    """Sample calls between snapshots. A power of two, so that different runs line up."""
    return 1 << (max(8, steps // 32, size // 256).bit_length() - 1)


def stored_items(sampler: Sampler, *, exact: bool) -> Columns:
    whole = exact or len(sampler) <= EXACT_ITEMS
    items = sampler.columns(at_most=None if whole else SAMPLED_ITEMS)
    if not whole and sampler.scheme.fade:
        # A fade may leave all of the mass with a few recent items, which a sample misses.
        chances = items["probability"]
        if not chances.any() or np.square(normalized(chances)).sum() > 1 / _FEWEST_IN_EFFECT:
            return sampler.columns()
    return items


def drawable_items(items: Columns) -> Columns:
    if items["drawable"].all():
        return items
    return {name: column[items["drawable"]] for name, column in items.items()}


def without_newest(sampler: Sampler, items: Columns, count: int) -> Columns:
    """The items as they were before the latest `count` adds, where the others keep their odds."""
    scheme = sampler.active_scheme
    older = items["age"] >= count
    if not count or not older.any() or scheme.plan(sampler.steps, sampler.drawable).newest:
        return items
    if scheme.revisit or (replaces(scheme, "mass") and "rank" in (scheme.depends_on or ("rank",))):
        return items
    return {name: column[older] for name, column in items.items()}


def describe(
    sampler: Sampler, items: Columns, drawn: dict[str, Floats], history: History, batches: Rows
) -> Look:
    """A snapshot with its histograms.

    `drawn` has the running histograms of all draws, and `batches` those not yet in `history`.
    """
    step = sampler.steps
    shares = age_shares(items["age"], sampler.drawable, len(sampler))
    totals = {**drawn, "age_uniform": history.uniform_ages(batches, shares)}
    bins = [priority_bins(step, items["priority"]), *total_bins(step, totals)]
    return Look(step, {"histograms": tables.join("histograms", bins)}, totals, shares)


def scalars_of(news: dict[str, Any]) -> dict[str, float]:
    """A snapshot's finite numbers, and the means over the latest batches, as `table/column`."""
    scalars = {
        f"{table}/{name}": float(rows[name].mean())
        for table in ("batches", "distribution", "staleness")
        if len(rows := news.get(table, ()))
        for name in rows.dtype.names
        if name not in ("step", "looked")
    }
    groups = news.get("groups", {"by": (), "group": ()})
    for row, (by, label) in enumerate(zip(groups["by"], groups["group"], strict=True)):
        for name in ("stored", "drawn", "weight_mean"):
            scalars[f"groups/{by}={label}/{name}"] = float(groups[name][row])
    return {name: value for name, value in scalars.items() if np.isfinite(value)}


def gini(ascending: Floats) -> float:
    """0 when all values are equal, towards 1 when one holds everything."""
    count = len(ascending)
    total = ascending.sum()
    if total == 0 or ascending[0] == ascending[-1]:
        return 0.0
    return float((np.arange(1 - count, count, 2) * ascending).sum() / (count * total))


def _lorenz_curve(values: Floats) -> Floats:
    """The share of the total that each smallest fraction of the values holds."""
    running = np.concatenate([[0.0], np.cumsum(np.sort(values), dtype=np.float64)])
    if running[-1] == 0:
        return LORENZ_POINTS
    return np.interp(LORENZ_POINTS * len(values), np.arange(len(running)), running / running[-1])


def normalized(masses: Floats) -> Floats:
    """Probabilities in proportion to the masses, and equal ones where all are 0."""
    largest = masses.max()
    scaled = masses / largest if largest > 0 else np.ones(len(masses))
    return scaled / scaled.sum()


def distribution(sampler: Sampler, items: Columns, share_seen: float) -> Rows:
    """A row of the `distribution` table. `items` is `share_seen` of those that can be drawn."""
    count = len(items["id"])
    probability = normalized(items["probability"])
    ascending = np.sort(probability)
    positive = ascending[np.searchsorted(ascending, 0, side="right") :]
    replays = np.sort(items["replays"])
    priorities = np.sort(items["priority"])
    ess = 1 / np.square(positive).sum()
    whole, part = divmod(count, 100)
    top = ascending[count - whole :].sum() + ascending[count - whole - 1] * part / 100
    return tables.make(
        "distribution",
        step=sampler.steps,
        size=len(sampler),
        looked=count,
        entropy=abs((positive * np.log(positive)).sum()) - np.log(share_seen),
        ess=ess / share_seen,
        ess_fraction=ess / count,
        gini=gini(ascending),
        top1_mass=top,
        zero_probability=1 - len(positive) / count,
        never_replayed=np.count_nonzero(replays == 0) / count,
        replay_gini=gini(replays.astype(np.float64)),
        age_drawn=(probability * items["age"]).sum(),
        age_uniform=items["age"].mean(),
        priority_median=priorities[(count - 1) // 2] / 2 + priorities[count // 2] / 2,
        priority_max=priorities[-1],
        declined=sampler.declined,
    )


def lorenz(items: Columns) -> Rows:
    replays, mass = map(_lorenz_curve, (items["replays"], normalized(items["probability"])))
    return tables.make("lorenz", items=LORENZ_POINTS, replays=replays, probability=mass)
