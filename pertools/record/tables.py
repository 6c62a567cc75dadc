"""The recorder's tables as plain arrays: their columns, and how they are kept bounded."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pertools.sampling.history import to_columns as to_columns
from pertools.support.recording import typed_labels

if TYPE_CHECKING:
    import pandas as pd

Floats = NDArray[np.float64]
Rows = NDArray[np.void]
Columns = Mapping[str, NDArray[Any]]

QUANTITIES = ("priority", "weight", "age", "age_uniform")


def _layout(**names_by_kind: str) -> np.dtype[np.void]:
    kinds = {"whole": np.int64, "real": np.float64, "flag": np.bool_, "code": np.int8}
    kinds |= {"count": np.int64, "share": np.float64}
    return np.dtype(
        [(name, kinds[kind]) for kind, names in names_by_kind.items() for name in names.split()]
    )


LAYOUTS = {
    "batches": _layout(
        whole="step size batch_size unique",
        real="beta weight_min weight_mean weight_max weight_std weight_ess age_mean",
    ),
    "items": _layout(whole="id observed lifetime", real="expected first_replay", flag="stored"),
    "distribution": _layout(
        whole="step size looked",
        real="entropy ess ess_fraction gini top1_mass zero_probability never_replayed "
        "replay_gini age_drawn age_uniform priority_median priority_max",
        count="declined",
    ),
    "histograms": _layout(whole="step", code="quantity", real="low high count share"),
    "groups": _layout(
        whole="step by group", share="stored", count="draws", real="drawn weight_mean"
    ),
    "lorenz": _layout(real="items replays probability"),
    "staleness": _layout(
        whole="step looked",
        real="rank_correlation total_variation since_update_mean since_update_median "
        "since_update_max never_updated bias variance_ratio scale",
    ),
    "errors": _layout(
        whole="id since_update",
        real="stored_error true_error priority fresh_priority probability fresh_probability",
    ),
    "bias": _layout(
        whole="step",
        real="beta bias variance_ratio scale total_bias scale_batch scale_buffer scale_none",
    ),
}
MICROSCOPE_TABLES = ("staleness", "errors", "bias")
# These describe one moment. The others have a `step` column and grow.
MOMENT_TABLES = ("items", "lorenz", "errors")


def empty(table: str) -> Rows:
    return np.empty(0, LAYOUTS[table])


def make(table: str, /, **columns: Any) -> Rows:
    """Rows from their columns. Scalars are repeated; extras are left out."""
    names = LAYOUTS[table].names or ()
    rows = np.empty(np.size(columns[names[-1]]), LAYOUTS[table])
    for name in names:
        rows[name] = columns[name]
    return rows


def upgraded(table: str, stored: Rows | Columns) -> Rows:
    """Stored rows in today's layout. Releases that had no column `declined` declined nothing."""
    columns = stored if isinstance(stored, Mapping) else to_columns(stored)
    if table == "distribution":
        columns = {"declined": np.zeros_like(columns["step"]), **columns}
    return make(table, **columns)


def join(table: str, parts: Iterable[Rows]) -> Rows:
    return np.concatenate([empty(table), *parts])


def to_frame(rows: Rows | Columns, scheme: str | None) -> "pd.DataFrame":
    import pandas as pd

    columns = dict(rows) if isinstance(rows, Mapping) else to_columns(rows)
    if "quantity" in columns:
        columns["quantity"] = np.array(QUANTITIES)[columns["quantity"]]
    frame = pd.DataFrame(columns, copy=False)
    if "group" in frame:
        frame["group"] = typed_labels(columns["group"])
    if scheme:
        frame.attrs["scheme"] = scheme  # gives the figures their colour
    return frame


class Thinned:
    """A table over time that keeps at most `limit` steps: those that `stride` divides.

    The stride doubles whenever there are too many, so what is kept is evenly spaced, depends on
    the steps alone, and lines up between runs.
    """

    def __init__(self, table: str, limit: int, stride: int = 1) -> None:
        self.table = table
        self.limit = limit
        self.stride = stride
        self._parts: list[Rows] = []
        self._steps = 0

    def append(self, rows: Rows) -> None:
        """Add rows in order of step, all later than those here."""
        if self.stride > 1:
            rows = rows[rows["step"] % self.stride == 0]
        if not len(rows):
            return
        self._parts.append(rows)
        self._steps += 1 + int(np.count_nonzero(np.diff(rows["step"])))
        if self._steps > self.limit:
            kept = self.rows()
            self._parts = []
            self._steps = 0
            self.stride *= 2
            self.append(kept)

    def rows(self) -> Rows:
        return join(self.table, self._parts)

    def plus(self, rows: Rows) -> Rows:
        """The table as it would be after `append(rows)`."""
        twin = Thinned(self.table, self.limit, self.stride)
        twin._parts = list(self._parts)
        twin._steps = self._steps
        twin.append(rows)
        return twin.rows()

    def state(self) -> dict[str, Any]:
        return {"stride": self.stride, "rows": to_columns(self.rows())}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.stride = int(state["stride"])
        self.append(upgraded(self.table, state["rows"]))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        self._parts = [upgraded(self.table, part) for part in self._parts]
