"""What a recorder has kept so far, and the rows that one more look would add."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.record import histograms, tables
from pertools.record.tables import Rows, Thinned

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Look:
    """The buffer at one step. Its weight and age histograms are running totals."""

    step: int
    rows: dict[str, Rows]
    totals: dict[str, Floats]
    age_shares: Floats


class History:
    """Reading never changes it, so a table read mid-run leaves no trace in later ones."""

    def __init__(self, max_batches: int, max_looks: int, max_histograms: int, every: int) -> None:
        self.series = {
            "batches": Thinned("batches", max_batches),
            "distribution": Thinned("distribution", max_looks, every),
            "staleness": Thinned("staleness", max_looks, every),
            "histograms": Thinned("histograms", max_histograms, every),
            "bias": Thinned("bias", max_histograms, every),
        }
        self.looked_at = 0
        self.totals = {
            quantity: np.zeros(len(edges) - 1)
            for quantity, edges in histograms.RUNNING_EDGES.items()
        }
        self.age_shares = np.zeros_like(self.totals["age"])

    def totals_with(self, weights: Floats, ages: Floats, age_shares: Floats) -> dict[str, Floats]:
        """Running totals up to now, with the ages that uniform draws would have had."""
        draws = ages.sum() - self.totals["age"].sum()
        between = (self.age_shares + age_shares) / 2 if self.age_shares.any() else age_shares
        uniform = self.totals["age_uniform"] + draws * between
        return {"weight": weights, "age": ages, "age_uniform": uniform}

    def keep(self, look: Look) -> None:
        for table in self.series.keys() & look.rows.keys():
            self.series[table].append(look.rows[table])
        self.looked_at, self.totals, self.age_shares = look.step, look.totals, look.age_shares

    def table(self, table: str, present: Look | None) -> Rows:
        """A table of looks, ending with the present one."""
        latest = present.rows.get(table) if present else None
        rows = self.series[table].rows() if table in self.series else tables.empty(table)
        if present and latest is not None:
            earlier = rows[rows["step"] < present.step] if len(rows) else rows
            rows = tables.join(table, [earlier, latest])
        return histograms.windows(rows) if table == "histograms" else rows

    def news(self, look: Look) -> dict[str, Rows]:
        """The look's rows, with histograms of the draws since the look before."""
        news = dict(look.rows)
        if look.step == self.looked_at:
            del news["histograms"]
        else:
            both = [*histograms.of_totals(self.looked_at, self.totals), look.rows["histograms"]]
            rows = histograms.windows(tables.join("histograms", both))
            news["histograms"] = rows[rows["step"] == look.step]
        return news

    def state(self) -> dict[str, Any]:
        return {
            "series": {table: series.state() for table, series in self.series.items()},
            "looked_at": self.looked_at,
            "totals": dict(self.totals),
            "age_shares": self.age_shares,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for table, series in self.series.items():
            series.restore(state["series"][table])
        self.looked_at = int(state["looked_at"])
        self.totals = {name: np.array(state["totals"][name]) for name in self.totals}
        self.age_shares = np.array(state["age_shares"])
