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

    latest_errors = tables.empty("errors")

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
        self.consecutive = np.zeros_like(self.totals["age"])  # since the last look
        self.age_shares = np.zeros((2, len(self.consecutive)))

    def add_batches(self, batches: Rows) -> None:
        self.series["batches"].append(batches)
        self.consecutive = self._consecutive_with(batches)

    def _consecutive_with(self, batches: Rows) -> Floats:
        more = histograms.consecutive_ages(batches["size"], batches["batch_size"])
        return self.consecutive + more

    def uniform_ages(self, batches: Rows, age_shares: Floats) -> Floats:
        """The running total of the ages that uniform draws would have had.

        Each batch's size gives that exactly while ages are consecutive. Where they are not, the
        looks at both ends of the stretch say how far they are from it.
        """
        exact = self._consecutive_with(batches)
        seen, consecutive = self.age_shares + age_shares
        counts = seen * np.divide(
            exact / max(exact.sum(), 1), consecutive / consecutive.sum(),
            out=np.ones_like(exact), where=consecutive > 0,
        )  # fmt: skip
        return self.totals["age_uniform"] + counts * exact.sum() / (counts.sum() or 1)

    def keep(self, look: Look) -> None:
        for table in self.series.keys() & look.rows.keys():
            self.series[table].append(look.rows[table])
        self.latest_errors = look.rows.get("errors", self.latest_errors)
        self.looked_at, self.totals, self.age_shares = look.step, look.totals, look.age_shares
        self.consecutive = np.zeros_like(self.consecutive)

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
            "consecutive": self.consecutive,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for table, series in self.series.items():
            series.restore(state["series"][table])
        self.looked_at = int(state["looked_at"])
        self.totals = {name: np.array(state["totals"][name]) for name in self.totals}
        self.age_shares = np.array(state["age_shares"])
        self.consecutive = np.array(state["consecutive"])
