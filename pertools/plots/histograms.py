"""Figures of the recorder's `histograms` table."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgb

from pertools.plots import style
from pertools.plots.curves import STEP_LABEL
from pertools.plots.text import distinct, number
from pertools.support.bootstrap import Floats
from pertools.support.checks import one_of

_LABELS = {"priority": "priority", "weight": "importance weight", "age": "age (items added since)"}


def _select(histograms: pd.DataFrame, *quantities: str) -> pd.DataFrame:
    columns = ["step", "quantity", "low", "high", "count", "share"]
    style.require(histograms, columns, "recorder.histograms()")
    return histograms[histograms["quantity"].isin(quantities)]


def _drawable(rows: pd.DataFrame) -> pd.DataFrame:
    """Bins for a log axis: none for zeros, and shares evened out to bins of one width.

    The weights' bins follow the bits of a float, so their widths would draw a sawtooth.
    """
    rows = rows[rows["high"] > 0]
    if rows["low"].max() == 1 and (rows["quantity"] == "weight").all():
        # These are scaled by their largest: a bar beyond 1 would show weights that there are not.
        rows = rows.assign(low=rows["low"].clip(upper=7 / 8), high=rows["high"].clip(upper=1))
    low = rows["low"].where(rows["low"] > 0, rows["high"] / 2)
    widths = np.log(rows["high"] / low)
    return rows.assign(low=low, share=rows["share"] * widths.mean() / widths)


def _edges(rows: pd.DataFrame) -> Floats:
    return np.unique(rows[["low", "high"]].to_numpy())


def _log_limits(edges: Any) -> tuple[float, float]:
    """At least a decade, so that a single bin looks like the spike that it is."""
    low, high = np.min(edges), np.max(edges)
    margin = max(1.15, (10 * (low / high)) ** 0.5)
    return low / margin, high * margin


class _Histogram:
    """One arm's bins, with each seed counting alike, and the numbers that are marked on them."""

    def __init__(
        self, arm: style.Series, quantity: str, distribution: pd.DataFrame | None, floor: float
    ) -> None:
        """Bins up to `floor` count as `zeros`."""
        self.arm = arm
        runs = style.runs_of(arm.rows)
        if quantity == "priority":
            runs = [run[run["step"] == run["step"].max()] for run in runs]
        runs = [run.assign(share=run["count"] / run["count"].sum()) for run in runs]
        pooled = pd.concat(runs)
        pooled["share"] /= len(runs)
        low = pooled["high"] <= floor
        bins = _drawable(pooled[~low])
        self.zeros = pooled["share"][low].sum()
        self.edges = _edges(bins)
        indices = np.searchsorted(self.edges, bins["low"])
        self.heights: Any = np.bincount(indices, bins["share"].astype(float))
        self.median, self.ess = np.median([_median_and_ess(run) for run in runs], axis=0)
        if distribution is not None:
            keys = [name for name in ("arm", "seed", "step") if name in pooled]
            last = pooled[keys].drop_duplicates().merge(distribution, on=keys)
            if last.empty:
                raise ValueError("distribution has no row for the histograms' last snapshot")
            self.median, self.ess = last[["priority_median", "ess_fraction"]].median()


def _median_and_ess(run: pd.DataFrame) -> tuple[float, float]:
    """The median and (Σx)² / nΣx² of the values that fell in these bins."""
    bins = run.groupby(["low", "high"])["share"].sum()
    low, high = (bins.index.get_level_values(name).to_numpy(float) for name in ("low", "high"))
    shares = bins.to_numpy()
    if low[-1] == 1:  # Weights that are scaled by their largest, and first priorities, are 1.
        high = np.append(high[:-1], 1.0)
    at = np.searchsorted(shares.cumsum(), 0.5 - 1e-12)
    median = high[at] - (high[at] - low[at]) * (shares[: at + 1].sum() - 0.5) / shares[at]
    middles = (low / 2 + high / 2) / (high[-1] or 1)
    return median, (shares @ middles) ** 2 / (shares @ middles**2) if high[-1] else 1.0


def _draw_histograms(
    table: pd.DataFrame, ax: Axes | None, quantity: str, distribution: pd.DataFrame | None = None
) -> Axes:
    arms = style.arms(_select(table, quantity))
    floor = style.NOISE * min(arm.rows["high"].max() for arm in arms) if len(arms) > 1 else 0
    found = [_Histogram(arm, quantity, distribution, floor) for arm in arms]
    if quantity == "weight":
        height, ess = "share of draws", "ESS / n"
    else:
        height, ess = "share of items", "ESS / N" + " at α = 1" * (distribution is None)
    if len(found) > 1:
        ax = style.prepare(ax, _LABELS[quantity], "", (7.0, ridge_height(len(found))))
        _draw_ridges(ax, found, ess)
    else:
        ax = style.prepare(ax, _LABELS[quantity], height)
        if not found or not len(found[0].edges):
            return style.nothing(ax, "All are 0" if found else "No data")
        _draw_one(ax, found[0], ess)
    style.scale(ax, "x", log=True)
    ax.set_xlim(_log_limits([edge for one in found for edge in one.edges] or [1]))
    return ax


def _outline(edges: Floats, heights: Floats) -> tuple[Floats, Floats]:
    return np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1)


def _draw_one(ax: Axes, histogram: _Histogram, ess: str) -> None:
    arm = histogram.arm
    heights = histogram.heights[histogram.heights > 0]
    outline = _outline(histogram.edges, histogram.heights)
    ax.plot(*outline, **arm.line)
    ax.fill_between(*outline, color=arm.color, alpha=0.15, linewidth=0)
    log = style.spans_decades(heights, 100)
    style.scale(ax, "y", log=log)
    low, high = max(heights.min(), 1e-7), heights.max()
    ax.set_ylim((low / 2, high * 2) if log else (0, high * 1.08))
    if histogram.median > 0:
        ax.axvline(histogram.median, color=style.INK, linewidth=1.1)
    marks = f"median {_short(histogram.median)}, {ess}: {_short(histogram.ess)}"
    ax.set_title(marks, loc="left", fontsize="small")
    if histogram.zeros:
        style.note(ax, f"{100 * histogram.zeros:.3g}% at 0")
    style.legend(ax, [arm.entry()])


def ridge_height(arms: int) -> float:
    """Inches for a ridge plot."""
    return 0.9 + arms * (0.48 if arms <= 8 else 0.38)


def _draw_ridges(ax: Axes, histograms: list[_Histogram], ess: str) -> None:
    """A row an arm, from the top, each scaled to its own tallest bin."""
    rows = np.arange(len(histograms))[::-1]
    for row, histogram in zip(rows, histograms, strict=True):
        if len(histogram.edges):
            # A spike, as at eps or at a weight of 1, would flatten the rest, so it is cut short.
            second, top = np.sort(np.append(histogram.heights, 0))[-2:]
            if top > 3 * second > 0:
                top = 1.3 * second
                at = histogram.heights.argmax()
                middle = np.sqrt(histogram.edges[at : at + 2]).prod()
                ax.plot(middle, row + 0.82, "^", color=histogram.arm.color, markersize=5, zorder=4)
            # The rare, large values are the ones that get replayed, so no bin may vanish.
            heights = np.minimum(histogram.heights / top, 1)
            x, y = _outline(histogram.edges, np.where(heights > 0, 0.04 + 0.78 * heights, 0))
            ax.fill_between(x, row, row + y, color=histogram.arm.color, alpha=0.45, linewidth=0)
            ax.plot(x, row + y, color=histogram.arm.color, linewidth=0.9)
        if histogram.median > 0:
            ax.vlines(histogram.median, row, row + 0.88, color=style.INK, linewidth=1.1, zorder=3)
        ax.axhline(row, color="#CCCCCC", linewidth=0.6, zorder=1)
    labels = distinct([histogram.arm.label for histogram in histograms], 30, 2)
    style.name_rows(ax, rows + 0.4, labels)
    ax.set_ylim(0, len(rows))
    ax.grid(False, axis="y")
    columns = {
        "median": [_short(histogram.median) for histogram in histograms],
        ess.replace(" at ", "\nat "): [_short(histogram.ess) for histogram in histograms],
    }
    if any(histogram.zeros for histogram in histograms):
        columns["≈ 0"] = [f"{100 * histogram.zeros:.3g}%" for histogram in histograms]
    for column, (heading, cells) in enumerate(columns.items(), 1):
        for level, text in zip([len(rows), *(rows + 0.4)], [heading, *cells], strict=True):
            ax.annotate(
                text, (1, level), (4.4 * column, 0), ax.get_yaxis_transform(), "offset fontsize",
                ha="right", va="bottom" if text is heading else "center", fontsize="small",
                color="#666666" if text is heading else style.INK, annotation_clip=False,
            )  # fmt: skip


def _short(value: float) -> str:
    """Two significant digits, which is what a bin can tell."""
    return number(float(f"{value:.2g}"))


def priority_histogram(
    histograms: pd.DataFrame, ax: Axes | None = None, *, distribution: pd.DataFrame | None = None
) -> Axes:
    """The stored priorities at each run's last snapshot, with the median and effective sample size.

    Several arms get a row each, on one axis. Filter on `step` for an earlier snapshot.

    Args:
        distribution: The same runs' `distribution` table, which has the exact median and the
            effective sample size of the scheme's draws. Without it both come from the bins, the
            latter for draws in proportion to the priorities.
    """
    if distribution is not None:
        columns = ["step", "priority_median", "ess_fraction"]
        style.require(distribution, columns, "recorder.distribution()")
    return _draw_histograms(histograms, ax, "priority", distribution)


def weight_histogram(histograms: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The importance weights of all n draws, with the median and effective sample size.

    That is (Σw)² / Σw², as a share of n. Several arms get a row each, on one axis.
    """
    return _draw_histograms(histograms, ax, "weight")


def histogram_over_time(
    histograms: pd.DataFrame, ax: Axes | None = None, *, quantity: str = "priority"
) -> Axes:
    """A column a snapshot of the first seed's `quantity`: "priority", "weight" or "age"."""
    rows = _select(histograms, one_of("quantity", quantity, _LABELS))
    arms = style.arms(rows)
    if len(arms) > 1:
        raise ValueError(f"this figure shows one arm, and the table has {len(arms)}: select one")
    ax = style.prepare(ax, STEP_LABEL, _LABELS[quantity])
    if not arms:
        return style.nothing(ax)
    run = style.runs_of(arms[0].rows)[0]
    low = run["high"] <= style.NOISE * run.groupby("step")["high"].max().median()
    bins = _drawable(run[~low])
    if bins.empty:
        return style.nothing(ax, "All are 0")
    steps, edges = np.unique(run["step"]), _edges(bins)
    shares = np.zeros((len(edges) - 1, len(steps)))
    indices = np.searchsorted(edges, bins["low"]), np.searchsorted(steps, bins["step"])
    np.add.at(shares, indices, bins["share"])
    color = np.array(to_rgb(arms[0].color))
    shades = LinearSegmentedColormap.from_list("", [0.93 + 0.07 * color, color, 0.35 * color])
    start = max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0
    mesh = ax.pcolormesh(
        np.append(min(start, steps[0] - 1), steps), edges, np.ma.masked_equal(shares, 0),
        cmap=shades, norm=LogNorm(1e-3, 1), rasterized=True,
    )  # fmt: skip
    ax.grid(False)
    style.scale(ax, "y", log=True)
    ax.set_ylim(_log_limits(edges))
    bar = ax.figure.colorbar(mesh, ax=ax, pad=0.02, aspect=25)
    bar.set_ticks([1e-3, 0.01, 0.1, 1], labels=["0.1%", "1%", "10%", "100%"])
    bar.minorticks_off()
    bar.outline.set_visible(False)  # type: ignore[operator]
    if (zeros := run[low].groupby("step")["share"].sum()).any():
        style.note(ax, f"up to {100 * zeros.max():.3g}% ≈ 0")
    return ax


def age_of_draws(histograms: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """How often items of each age were drawn, over how often uniform replay would draw them."""
    rows = _select(histograms, "age", "age_uniform")
    ax = style.prepare(ax, _LABELS["age"], "draws / uniform replay's")
    entries = []
    ratios = []
    oldest = 0.0
    for arm in style.arms(rows):
        # Each seed counts alike, or one that never converged would decide the line.
        runs = style.runs_of(arm.rows)
        usual = np.median([run["count"].sum() for run in runs])
        alike = pd.concat(
            run.assign(count=run["count"] * usual / run["count"].sum()) for run in runs
        )
        centred = alike.assign(centre=(alike["low"] + alike["high"] - 1) / 2)
        counts = centred.pivot_table("count", "centre", "quantity", "sum", observed=True)
        counts = counts.reindex(columns=["age", "age_uniform"]).fillna(0)
        ages, drawn, uniform = _merged(counts.index.to_numpy(), *counts.to_numpy().T)
        if len(ages):
            ax.plot(ages, drawn / uniform, **arm.line | {"marker": arm.line.get("marker", ".")})
            entries.append(arm.entry())
            ratios += list(drawn / uniform)
            oldest = max(oldest, ages[-1])
    if not entries:
        return style.nothing(ax, "Too few draws" if len(rows) else "No data")
    ax.axhline(1, **style.GUIDE)
    style.count_scale(ax, "x", oldest)
    ax.set_xlim(-0.2, oldest * 1.15 + 0.2)
    log = style.spans_decades([*ratios, 1], 10)
    style.scale(ax, "y", log=log)
    if not log:
        ax.set_ylim(0, max(*ratios, 1.5) * 1.1)
    style.legend(ax, entries)
    return ax


def _merged(ages: Floats, drawn: Floats, uniform: Floats) -> Floats:
    """Join neighbouring bins until each has the draws for a steady ratio."""
    enough = min(100, drawn.sum() / 5)
    merged = []
    start = 0
    for end in range(1, len(ages) + 1):
        seen, expected = drawn[start:end].sum(), uniform[start:end].sum()
        if max(seen, expected) >= enough and expected > 0:
            merged.append((ages[start:end] @ uniform[start:end] / expected, seen, expected))
            start = end
    return np.array(merged).reshape(-1, 3).T
