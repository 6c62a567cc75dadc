"""The bins of priorities and weights, from values or from a recorder's table."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pertools.plots import sources, style
from pertools.plots.sources import Source, Values
from pertools.support.bootstrap import Floats
from pertools.support.checks import whole_number

_COLUMNS = ("step", "quantity", "low", "high", "count", "share")


def select(source: Source, *quantities: str) -> pd.DataFrame:
    histograms = sources.table(source, "histograms", _COLUMNS)
    return histograms[histograms["quantity"].isin(quantities)]


def _as_recorded(found: Values, quantity: str) -> pd.DataFrame:
    """Values in the recorder's bins: ten a decade for priorities, four an octave for weights."""
    positive = found.values[found.values > 0]
    if quantity == "priority":
        index, counts = np.unique(np.floor(10 * np.log10(positive)), return_counts=True)
        low, high = 10 ** (np.array([index, index + 1]) / 10)
    else:
        fraction, exponent = np.frexp(positive)
        low, counts = np.unique(np.ldexp(np.floor(8 * fraction) / 8, exponent), return_counts=True)
        high = low + np.ldexp(1 / 8, np.frexp(low)[1])
    counts = np.append(len(found.values) - len(positive), counts)
    columns = {"low": np.append(0, low), "high": np.append(0, high), "count": counts}
    rows = pd.DataFrame({"step": 0, "quantity": quantity, **columns})[counts > 0]
    rows.attrs["scheme"] = found.scheme
    return rows.assign(share=rows["count"] / len(found.values))


def _with_exact_ones(rows: pd.DataFrame, largest: float) -> pd.DataFrame:
    """Where one arm's weights end at 1, their top bin becomes the point from 1 to 1.

    If the `largest` is NaN, weights that stop in that bin are taken to be scaled by their largest.
    """
    if rows["low"].max() != 1 or largest > 1:
        return rows
    return rows.assign(high=rows["high"].clip(upper=1))


def recorded_weights(source: Source) -> pd.DataFrame:
    """The bins of one source's weights. Its `batches`, if it has them, tell the largest."""
    rows = select(source, "weight")
    tables = {} if isinstance(source, pd.DataFrame) else sources.tables_in(source, "batches")
    batches = style.arms(tables["batches"]) if tables else []
    largest = {arm.label: arm.rows["weight_max"].max() for arm in batches}
    arms = [_with_exact_ones(arm.rows, largest.get(arm.label, np.nan)) for arm in style.arms(rows)]
    return pd.concat(arms) if arms else rows


def for_log_axis(rows: pd.DataFrame) -> pd.DataFrame:
    """Bins for a log axis: none for zeros, and shares evened out to bins of one width.

    The weights' bins follow the bits of a float, so their widths would draw a sawtooth.
    """
    rows = rows[rows["high"] > 0]
    low = rows["low"].where(rows["low"] > 0, rows["high"] / 2)
    low = low.where(low < rows["high"], 7 / 8)  # Weights of exactly 1 join the bin that ends there.
    widths = np.log(rows["high"] / low)
    return rows.assign(low=low, share=rows["share"] * widths.mean() / widths)


def edges_of(rows: pd.DataFrame) -> Floats:
    return np.unique(rows[["low", "high"]].to_numpy())


class Histogram:
    """One arm's bins, with each seed counting alike, and the numbers that are marked on them."""

    def __init__(
        self, arm: style.Series, quantity: str, exact: Values | pd.DataFrame | None, floor: float
    ) -> None:
        """`exact` is the values behind the bins, or their `distribution`. Up to `floor` is 0."""
        self.arm = arm
        self.values = exact.values if isinstance(exact, Values) else None
        runs = style.runs_of(arm.rows)
        if quantity == "priority":
            runs = [run[run["step"] == run["step"].max()] for run in runs]
        runs = [run.assign(share=run["count"] / run["count"].sum()) for run in runs]
        self.pooled = pooled = pd.concat(runs)
        pooled["share"] /= len(runs)
        low = pooled["high"] <= floor
        bins = for_log_axis(pooled[~low])
        self.zeros = pooled["share"][low].sum()
        self.outside = 0.0
        self.edges = edges_of(bins)
        indices = np.searchsorted(self.edges, bins["low"])
        self.heights: Any = np.bincount(indices, bins["share"].astype(float))
        self.median, self.ess = np.median([_median_and_ess(run) for run in runs], axis=0)
        self.scheme_ess: float | None = None
        if isinstance(exact, Values):
            scaled = exact.values / (exact.values.max() or 1)
            self.median = np.median(exact.values)
            self.ess = scaled.mean() ** 2 / np.square(scaled).mean() if scaled.any() else 1.0
            self.scheme_ess = exact.ess
        elif exact is not None and len(last := _at_same_steps(exact, pooled)):
            self.median, self.scheme_ess = last[["priority_median", "ess_fraction"]].median()

    def span(self) -> Floats:
        """The ends of what a log axis shows. Empty if all values are 0."""
        if self.values is None or not len(self.edges):
            return self.edges
        return np.array(
            [self.values[self.values >= self.edges[0] * 0.999].min(), self.values.max()]
        )

    def rebin(self, edges: Floats, *, log: bool) -> None:
        """Values are counted exactly. A recorded bin is shared among those that it overlaps."""
        if self.values is not None:
            self.heights = np.histogram(self.values, edges)[0] / len(self.values)
        else:
            bins = self.pooled.groupby(["low", "high"], as_index=False)["share"].sum()
            is_point = bins["low"] == bins["high"]  # zeros, and weights of exactly 1
            points = bins[is_point]
            low, high, shares = bins[~is_point].to_numpy(float).T
            spread = np.diff(np.clip((edges[:, None] - low) / (high - low), 0, 1) @ shares)
            self.heights = spread + np.histogram(points["low"], edges, weights=points["share"])[0]
        self.edges = edges
        self.zeros *= log
        self.outside = max(0.0, round(1 - self.zeros - self.heights.sum(), 9))


def _at_same_steps(distribution: pd.DataFrame, bins: pd.DataFrame) -> pd.DataFrame:
    """There may be none in a run that goes on between the reading of two tables."""
    keys = [name for name in ("arm", "seed", "step") if name in bins]
    return bins[keys].drop_duplicates().merge(distribution, on=keys)


def _median_and_ess(run: pd.DataFrame) -> tuple[float, float]:
    """The median and (Σx)² / nΣx² of the values that fell in these bins."""
    bins = run.groupby(["low", "high"])["share"].sum()
    low, high = (bins.index.get_level_values(name).to_numpy(float) for name in ("low", "high"))
    shares = bins.to_numpy()
    if low[-1] == 1 and (run["quantity"] == "priority").all():  # First priorities are exactly 1.
        high = np.append(high[:-1], 1.0)
    at = np.searchsorted(shares.cumsum(), 0.5 - 1e-12)
    median = high[at] - (high[at] - low[at]) * (shares[: at + 1].sum() - 0.5) / shares[at]
    middles = (low / 2 + high / 2) / (high[-1] or 1)
    return median, (shares @ middles) ** 2 / (shares @ middles**2) if high[-1] else 1.0


def gather(
    source: Source, quantity: str, distribution: pd.DataFrame | None, batch_size: int
) -> list[Histogram]:
    """A histogram for each arm of each source."""
    parts = []
    exact: dict[str, Values | pd.DataFrame | None] = {}
    for label, one in sources.labelled(source):
        known: Values | pd.DataFrame | None = sources.values_in(one, quantity, batch_size)
        if isinstance(known, Values):
            rows = _as_recorded(known, quantity)
            if quantity == "weight":
                rows = _with_exact_ones(rows, known.values.max(initial=0))
        elif quantity == "weight":
            rows = recorded_weights(one)
        else:
            rows = select(one, quantity)
            known = distribution
            if not isinstance(one, pd.DataFrame):
                known = sources.tables_in(one, "distribution").get("distribution")
                known = known if known is None else sources.with_label(known, label)
        if label and rows.empty:
            raise ValueError(
                f"{label!r} has no {quantity} to show: it is empty, or was never drawn"
            )
        parts.append(sources.with_label(rows, label))
        exact |= {arm.label: known for arm in style.arms(parts[-1])}
    arms = style.arms(parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True))
    floor = style.NOISE * min(arm.rows["high"].max() for arm in arms) if len(arms) > 1 else 0
    return [Histogram(arm, quantity, exact[arm.label], floor) for arm in arms]


def shared_edges(found: list[Histogram], bins: int | ArrayLike, log: bool) -> Floats:
    if np.ndim(bins) == 0:
        count = whole_number("bins", bins, 1, 10_000)
        ends = np.concatenate([np.empty(0), *(one.span() for one in found)])
        low, high = (ends.min(), ends.max()) if len(ends) else (1.0, 1.0)
        if not log:
            return np.linspace(0, high, count + 1)
        return np.geomspace(low if low < high else high / 1.25, high, count + 1)
    edges = np.asarray(bins, float)
    is_rising = edges.ndim == 1 and len(edges) > 1 and (np.diff(edges) > 0).all()
    if not (is_rising and np.isfinite(edges).all()):
        raise ValueError(f"bins must be a number, or two or more rising edges, not {bins!r:.60}")
    if log and edges[0] <= 0:
        raise ValueError("a log axis has no 0: start bins above it, or pass log=False")
    return edges
