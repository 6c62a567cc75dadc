"""What a recorder has kept so far, and the rows that one more snapshot would add.

Priorities are counted at a snapshot. Weights and ages are kept as running totals, so that
thinning the snapshots loses no draw: `_since_previous` turns the totals into counts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.record import tables
from pertools.record.tables import QUANTITIES, Floats, Rows, Thinned
from pertools.sampling.tracking import AGE_EDGES, WEIGHT_EDGES

BINS_PER_DECADE = 10
_RUNNING = ("histograms", "groups")
RUNNING_EDGES = {"weight": WEIGHT_EDGES, "age": AGE_EDGES, "age_uniform": AGE_EDGES}


@dataclass(frozen=True)
class Look:
    """The buffer at one step. Its weight and age histograms are running totals."""

    step: int
    rows: dict[str, Rows]
    totals: dict[str, Floats]
    age_shares: Floats

    def __setstate__(self, saved: dict[str, Any]) -> None:
        rows = {table: tables.upgraded(table, rows) for table, rows in saved["rows"].items()}
        vars(self).update(saved, rows=rows)


class History:
    """Reading never changes it, so a table read mid-run leaves no trace in later ones."""

    latest_groups = tables.empty("groups")

    def __init__(self, max_batches: int, max_looks: int, max_histograms: int, every: int) -> None:
        self.series = {
            "batches": Thinned("batches", max_batches),
            "distribution": Thinned("distribution", max_looks, every),
            "staleness": Thinned("staleness", max_looks, every),
            "groups": Thinned("groups", max_looks, every),
            "histograms": Thinned("histograms", max_histograms, every),
            "bias": Thinned("bias", max_histograms, every),
        }
        self.looked_at = 0
        self.totals = {name: np.zeros(len(edges) - 1) for name, edges in RUNNING_EDGES.items()}
        self.consecutive = np.zeros_like(self.totals["age"])  # since the last snapshot
        self.age_shares = np.zeros((2, len(self.consecutive)))

    def add_batches(self, batches: Rows) -> None:
        self.series["batches"].append(batches)
        self.consecutive = self.consecutive + _consecutive_ages(batches)

    def uniform_ages(self, batches: Rows, age_shares: Floats) -> Floats:
        """The running total of the ages that uniform draws would have had.

        Each batch's size gives that exactly while ages are consecutive. Where they are not, the
        snapshots at both ends of the stretch say how far they are from it.
        """
        exact = self.consecutive + _consecutive_ages(batches)
        seen, consecutive = self.age_shares + age_shares
        counts = seen * np.divide(
            exact / max(exact.sum(), 1), consecutive / consecutive.sum(),
            out=np.ones_like(exact), where=consecutive > 0,
        )  # fmt: skip
        return self.totals["age_uniform"] + counts * exact.sum() / (counts.sum() or 1)

    def keep(self, look: Look) -> None:
        for table in self.series.keys() & look.rows.keys():
            self.series[table].append(look.rows[table])
        self.latest_groups = look.rows.get("groups", self.latest_groups)
        self.looked_at = look.step
        self.totals = look.totals
        self.age_shares = look.age_shares
        self.consecutive = np.zeros_like(self.consecutive)

    def table(self, table: str, present: Look | None) -> Rows:
        """A table of snapshots, ending with the present one."""
        latest = present.rows.get(table) if present else None
        rows = self.series[table].rows() if table in self.series else tables.empty(table)
        if present and latest is not None:
            earlier = rows[rows["step"] < present.step] if len(rows) else rows
            rows = tables.join(table, [earlier, latest])
        return _since_previous(rows) if table == "histograms" else rows

    def news(self, look: Look) -> dict[str, Rows]:
        """The snapshot's rows, with histograms of the draws since the snapshot before.

        The groups' rows are the totals of both snapshots.
        """
        news = {table: rows for table, rows in look.rows.items() if table not in _RUNNING}
        if look.step > self.looked_at and "groups" in look.rows:
            news["groups"] = tables.join("groups", [self.latest_groups, look.rows["groups"]])
        if look.step > self.looked_at and "histograms" in look.rows:
            both = [*total_bins(self.looked_at, self.totals), look.rows["histograms"]]
            rows = _since_previous(tables.join("histograms", both))
            news["histograms"] = rows[rows["step"] == look.step]
        return news

    def state(self) -> dict[str, Any]:
        return {
            "series": {table: series.state() for table, series in self.series.items()},
            "looked_at": self.looked_at,
            "totals": dict(self.totals),
            "age_shares": self.age_shares,
            "consecutive": self.consecutive,
            "latest_groups": tables.to_columns(self.latest_groups),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for table, series in state["series"].items():
            self.series[table].restore(series)
        if "latest_groups" in state:  # Version 0.1 had no groups.
            self.latest_groups = tables.make("groups", **state["latest_groups"])
        self.looked_at = int(state["looked_at"])
        self.totals = {name: np.array(state["totals"][name]) for name in self.totals}
        self.age_shares = np.array(state["age_shares"])
        self.consecutive = np.array(state["consecutive"])


def _bins(step: int, quantity: str, edges: Floats, counts: NDArray[Any]) -> Rows:
    used = counts > 0
    return tables.make(
        "histograms", step=step, quantity=QUANTITIES.index(quantity), low=edges[:-1][used],
        high=edges[1:][used], count=counts[used], share=counts[used] / counts.sum(),
    )  # fmt: skip


def priority_bins(step: int, priorities: Floats) -> Rows:
    """Log bins on one grid for every snapshot and run. Zeros have the bin from 0 to 0."""
    positive = priorities[priorities > 0]
    bins = np.floor(np.log10(positive) * BINS_PER_DECADE).astype(np.int64)
    first = bins.min() if len(bins) else 0
    counts = np.bincount(bins - first)
    edges = 10.0 ** ((first + np.arange(len(counts) + 1)) / BINS_PER_DECADE)
    counts = np.append([len(priorities) - len(positive), 0], counts)
    return _bins(step, "priority", np.append([0.0, 0.0], edges), counts)


def total_bins(step: int, totals: dict[str, Floats]) -> list[Rows]:
    return [_bins(step, name, edges, totals[name]) for name, edges in RUNNING_EDGES.items()]


def _consecutive_ages(batches: Rows) -> Floats:
    """Uniform draws by age bin, from buffers that hold every age below their size once."""
    distinct, index = np.unique(batches["size"], return_inverse=True)
    each_item = np.bincount(index, batches["batch_size"]) / distinct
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


def _since_previous(rows: Rows) -> Rows:
    """Turn running totals into counts since the step before."""
    parts = [rows[rows["quantity"] == QUANTITIES.index("priority")]]
    for quantity, edges in RUNNING_EDGES.items():
        chosen = rows[rows["quantity"] == QUANTITIES.index(quantity)]
        steps, index = np.unique(chosen["step"], return_inverse=True)
        totals = np.zeros((len(steps) + 1, len(edges) - 1))
        totals[index + 1, np.searchsorted(edges, chosen["low"])] = chosen["count"]
        for step, counts in zip(steps, np.diff(totals, axis=0), strict=True):
            parts.append(_bins(step, quantity, edges, counts))
    joined = tables.join("histograms", parts)
    return joined[np.argsort(joined["step"], kind="stable")]
