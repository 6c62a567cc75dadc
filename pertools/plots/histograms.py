"""Figures of the recorder's `histograms` table."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgb

from pertools.plots import style
from pertools.plots.curves import STEP_LABEL
from pertools.plots.fonts import with_fonts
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


def _histogram(ax: Axes, rows: pd.DataFrame, *, last_look: bool) -> Axes:
    all_zeros, all_edges, heights = [], [], []
    arms = style.arms(rows)
    for arm in arms:
        runs = style.runs_of(arm.rows)
        if last_look:
            runs = [run[run["step"] == run["step"].max()] for run in runs]
        pooled = pd.concat([run.assign(share=run["count"] / run["count"].sum()) for run in runs])
        zeros = pooled["share"][pooled["high"] == 0].sum() / len(runs)
        all_zeros.append(zeros)
        bins = _drawable(pooled)
        if len(bins):
            edges = _edges(bins)
            shares = np.bincount(np.searchsorted(edges, bins["low"]), bins["share"]) / len(runs)
            outline = np.repeat(edges, 2), np.pad(np.repeat(shares, 2), 1)
            ax.plot(*outline, **arm.line)
            if len(arms) <= 2:
                ax.fill_between(*outline, color=arm.color, alpha=0.15, linewidth=0)
            all_edges += [edges[0], edges[-1]]
            heights += list(shares[shares > 0])
    if not heights:
        return style.nothing(ax, "All are 0" if arms else "No data")
    style.scale(ax, "x", log=True)
    ax.set_xlim(_log_limits(all_edges))
    log = style.spans_decades(heights, 100)
    style.scale(ax, "y", log=log)
    ax.set_ylim(
        (max(min(heights), 1e-7) / 2, max(heights) * 2) if log else (0, max(heights) * 1.08)
    )
    if most := max(all_zeros):
        whose = "up to " if len(arms) > 1 else ""
        style.note(ax, f"{whose}{100 * most:.3g}% at 0")
    style.legend(ax, [arm.entry() for arm in arms])
    return ax


@with_fonts
def priority_histogram(histograms: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The stored priorities at each run's last look. Filter on `step` for an earlier one.

    Args:
        histograms: `recorder.histograms()`, or a study's table of that name.
        ax: The axes to draw on. By default a new pyplot figure's.
    """
    rows = _select(histograms, "priority")
    return _histogram(style.prepare(ax, "priority", "share of items"), rows, last_look=True)


@with_fonts
def weight_histogram(histograms: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The importance weights of all draws.

    Args:
        histograms: `recorder.histograms()`, or a study's table of that name.
        ax: The axes to draw on. By default a new pyplot figure's.
    """
    rows = _select(histograms, "weight")
    return _histogram(style.prepare(ax, _LABELS["weight"], "share of draws"), rows, last_look=False)


@with_fonts
def histogram_over_time(
    histograms: pd.DataFrame, ax: Axes | None = None, *, quantity: str = "priority"
) -> Axes:
    """One run's histogram of `"priority"`, `"weight"` or `"age"`, a column a look.

    Of several seeds it shows the first.

    Args:
        histograms: `recorder.histograms()`, or a study's table of that name.
        ax: The axes to draw on. By default a new pyplot figure's.
        quantity: `"priority"` (default), `"weight"` or `"age"`.
    """
    rows = _select(histograms, one_of("quantity", quantity, _LABELS))
    arms = style.arms(rows)
    if len(arms) > 1:
        raise ValueError(f"this figure shows one arm, and the table has {len(arms)}: select one")
    ax = style.prepare(ax, STEP_LABEL, _LABELS[quantity])
    if not arms:
        return style.nothing(ax)
    run = style.runs_of(arms[0].rows)[0]
    bins = _drawable(run)
    if bins.empty:
        return style.nothing(ax, "All are 0")
    steps, edges = np.unique(run["step"]), _edges(bins)
    shares = np.full((len(edges) - 1, len(steps)), np.nan)
    places = np.searchsorted(edges, bins["low"]), np.searchsorted(steps, bins["step"])
    shares[places] = bins["share"]
    color = np.array(to_rgb(arms[0].color))
    shades = LinearSegmentedColormap.from_list("", [0.93 + 0.07 * color, color, 0.35 * color])
    start = max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0
    mesh = ax.pcolormesh(
        np.append(min(start, steps[0] - 1), steps), edges, shares,
        cmap=shades, norm=LogNorm(1e-3, 1), rasterized=True,
    )  # fmt: skip
    ax.grid(False)
    style.scale(ax, "x")
    style.scale(ax, "y", log=True)
    ax.set_ylim(_log_limits(edges))
    bar = ax.figure.colorbar(mesh, ax=ax, pad=0.02, aspect=25)
    bar.set_ticks([1e-3, 0.01, 0.1, 1], labels=["0.1%", "1%", "10%", "100%"])
    bar.minorticks_off()
    bar.outline.set_visible(False)  # type: ignore[operator]
    if (zeros := run["share"][run["high"] == 0]).any():
        style.note(ax, f"up to {100 * zeros.max():.3g}% at 0")
    return ax


@with_fonts
def age_of_draws(histograms: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """How often items of each age were drawn, over how often uniform replay would draw them.

    Args:
        histograms: `recorder.histograms()`, or a study's table of that name.
        ax: The axes to draw on. By default a new pyplot figure's.
    """
    rows = _select(histograms, "age", "age_uniform")
    ax = style.prepare(ax, _LABELS["age"], "draws / uniform replay's")
    entries, ratios, oldest = [], [], 0.0
    for arm in style.arms(rows):
        centred = arm.rows.assign(centre=(arm.rows["low"] + arm.rows["high"] - 1) / 2)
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
    merged, start = [], 0
    for end in range(1, len(ages) + 1):
        seen, expected = drawn[start:end].sum(), uniform[start:end].sum()
        if max(seen, expected) >= enough and expected > 0:
            merged.append((ages[start:end] @ uniform[start:end] / expected, seen, expected))
            start = end
    return np.array(merged).reshape(-1, 3).T
