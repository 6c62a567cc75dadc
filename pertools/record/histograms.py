"""Histograms of priorities, weights and ages.

Priorities are counted at a look. The others are kept as running totals, so that thinning the
looks loses no draw: `windows` turns the totals into counts since the look before.
"""

import numpy as np
from numpy.typing import NDArray

from pertools.record import tables
from pertools.record.tables import QUANTITIES, Rows
from pertools.sampling.tracking import AGE_EDGES, WEIGHT_EDGES

Floats = NDArray[np.float64]

BINS_PER_DECADE = 10
RUNNING_EDGES = {"weight": WEIGHT_EDGES, "age": AGE_EDGES, "age_uniform": AGE_EDGES}


def _rows(step: int, quantity: str, low: Floats, high: Floats, counts: Floats) -> Rows:
    used = counts > 0
    columns = {
        "step": step,
        "quantity": QUANTITIES.index(quantity),
        "low": low[used],
        "high": high[used],
        "count": counts[used],
        "share": counts[used] / counts.sum(),
    }
    return tables.make("histograms", columns)


def of_priorities(step: int, priorities: Floats) -> Rows:
    """Log bins on one grid for every look and run. Zeros have the bin from 0 to 0."""
    positive = priorities[priorities > 0]
    bins = np.floor(np.log10(positive) * BINS_PER_DECADE).astype(np.int64)
    first = bins.min() if len(bins) else 0
    counts = np.bincount(bins - first)
    edges = 10.0 ** ((first + np.arange(len(counts) + 1)) / BINS_PER_DECADE)
    return _rows(
        step,
        "priority",
        np.concatenate([[0.0], edges[:-1]]),
        np.concatenate([[0.0], edges[1:]]),
        np.concatenate([[len(priorities) - len(positive)], counts]),
    )


def of_totals(step: int, totals: dict[str, Floats]) -> list[Rows]:
    return [
        _rows(step, quantity, edges[:-1], edges[1:], totals[quantity])
        for quantity, edges in RUNNING_EDGES.items()
    ]


def consecutive_ages(sizes: NDArray[np.int64], draws: NDArray[np.int64]) -> Floats:
    """Uniform draws by age bin, from buffers that hold every age below their size once."""
    distinct, place = np.unique(sizes, return_inverse=True)
    each_item = np.bincount(place, draws) / distinct
    used = AGE_EDGES[: np.searchsorted(AGE_EDGES, distinct.max(initial=0)) + 1]
    below = (np.minimum(used[:, None], distinct) * each_item).sum(axis=1)
    counts = np.zeros(len(AGE_EDGES) - 1)
    counts[: len(used) - 1] = np.diff(below)
    return counts


def age_shares(ages: NDArray[np.int64], count: int, size: int) -> Floats:
    """Two rows of shares by age bin: of the `count` drawable items, and of `size` consecutive ages.

    `ages` are those of some or all of the drawable items.
    """
    consecutive = np.minimum(AGE_EDGES, size)
    # Where the ages are consecutive, do without the sample: it misses the narrow, young bins.
    dense = count == size and ages.max() < size
    below = consecutive if dense else np.searchsorted(np.sort(ages), AGE_EDGES)
    return np.array([np.diff(below) / below[-1], np.diff(consecutive) / size])


def windows(rows: Rows) -> Rows:
    """Turn running totals into counts since the step before."""
    parts = [rows[rows["quantity"] == QUANTITIES.index("priority")]]
    for quantity, edges in RUNNING_EDGES.items():
        chosen = rows[rows["quantity"] == QUANTITIES.index(quantity)]
        steps, place = np.unique(chosen["step"], return_inverse=True)
        totals = np.zeros((len(steps) + 1, len(edges) - 1))
        totals[place + 1, np.searchsorted(edges, chosen["low"])] = chosen["count"]
        for step, counts in zip(steps, np.diff(totals, axis=0), strict=True):
            parts.append(_rows(step, quantity, edges[:-1], edges[1:], counts))
    joined = tables.join("histograms", parts)
    return joined[np.argsort(joined["step"], kind="stable")]
