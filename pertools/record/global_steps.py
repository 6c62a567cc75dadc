"""The user's own step count, such as environment steps, at each sample call."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.record import tables
from pertools.record.tables import MOMENT_TABLES, Columns, Rows

_FEWEST_TO_PRUNE = 16_384


class GlobalSteps:
    """A reading for each call, by the count of calls that it completes.

    A snapshot has the reading of the call before it, so that reading a table runs no user code.
    """

    def __init__(self, calls: Any = (), readings: Any = ()) -> None:
        self.calls = array("q", calls)
        self.readings = array("q", readings)
        self._prune_at = _FEWEST_TO_PRUNE

    def latest(self) -> int:
        return self.readings[-1] if self.readings else 0

    def added_to(self, table: str, rows: Rows | Columns) -> Rows | Columns:
        """The rows with `global_step` after `step`. It is NaN where there was no reading."""
        if table in MOMENT_TABLES:
            return rows
        columns = rows if isinstance(rows, Mapping) else tables.to_columns(rows)
        wanted = columns["step"] + (table == "batches")
        # The first entry is for steps before any reading.
        calls = np.append(-1, np.frombuffer(self.calls, np.int64))
        at = np.searchsorted(calls, wanted, side="right") - 1
        found = np.append(0, np.frombuffer(self.readings, np.int64))[at]
        if (unknown := calls[at] != wanted).any():
            found = np.where(unknown, np.nan, found)
        return {"step": columns["step"], "global_step": found, **columns}

    def prune(self, series: Mapping[str, tables.Thinned]) -> None:
        """Now and then, drop the readings that no kept row needs."""
        if len(self.calls) < self._prune_at:
            return
        needed = [kept.rows()["step"] + (name == "batches") for name, kept in series.items()]
        state = self.state()
        keep = np.isin(state["calls"], np.concatenate([*needed, state["calls"][-1:]]))
        self.calls = array("q", state["calls"][keep].tobytes())
        self.readings = array("q", state["readings"][keep].tobytes())
        self._prune_at = max(_FEWEST_TO_PRUNE, 2 * len(self.calls))

    def state(self) -> dict[str, NDArray[np.int64]]:
        return {"calls": np.array(self.calls), "readings": np.array(self.readings)}
