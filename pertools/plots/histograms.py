"""Histograms of priorities, weights and ages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm, is_color_like, to_hex, to_rgb
from numpy.typing import ArrayLike

from pertools.plots import binning, sources, style
from pertools.plots.binning import Histogram
from pertools.plots.sources import Source
from pertools.plots.text import distinct, number
from pertools.support.bootstrap import Floats
from pertools.support.checks import one_of, true_or_false, whole_number

Colors = str | Sequence[Any] | Mapping[Any, Any] | None
LINEAR_BINS = 40
_LABELS = {"priority": "priority", "weight": "importance weight", "age": "age (items added since)"}


def _log_limits(edges: Any) -> tuple[float, float]:
    """At least a decade, so that a single bin looks like the spike that it is."""
    low, high = np.min(edges), np.max(edges)
    margin = max(1.15, (10 * (low / high)) ** 0.5)
    return low / margin, high * margin


def _recolor(found: list[Histogram], colors: Colors) -> None:
    labels = [one.arm.label for one in found]
    if isinstance(colors, Mapping):
        chosen = {one_of("a label in colors", str(key), labels): colors[key] for key in colors}
    elif is_color_like(colors):
        chosen = dict.fromkeys(labels, colors)
    elif isinstance(colors, str) or colors is None or len(colors) < len(labels):
        raise ValueError(f"colors must be a colour, or one for each of {labels}, not {colors!r}")
    else:
        chosen = dict(zip(labels, colors, strict=False))
    for one in found:
        one.arm = replace(one.arm, color=to_hex(chosen.get(one.arm.label, one.arm.color)))


def _draw_histograms(
    found: list[Histogram],
    ax: Axes | None,
    quantity: str,
    bins: int | ArrayLike | None,
    log: bool,
    colors: Colors,
    annotate: bool,
) -> Axes:
    log = true_or_false("log", log)
    if bins is not None or not log:
        edges = binning.shared_edges(found, LINEAR_BINS if bins is None else bins, log)
        for one in found:
            one.rebin(edges, log=log)
    if colors is not None:
        _recolor(found, colors)
    if quantity == "weight":
        height, ess = "share of draws", "ESS / n"
    elif all(one.scheme_ess is not None for one in found):
        height, ess = "share of items", "ESS / N"
        for one in found:
            one.ess = one.scheme_ess
    else:
        height, ess = "share of items", "ESS / N at α = 1"
    marks = ess if true_or_false("annotate", annotate) else None
    if len(found) > 1:
        ax = style.prepare(ax, _LABELS[quantity], "", (7.0, ridge_height(len(found))))
        _draw_ridges(ax, found, marks, log)
    else:
        ax = style.prepare(ax, _LABELS[quantity], height)
        if not found:
            return style.nothing(ax)
        if not found[0].heights.any():
            return style.nothing(ax, "None in these bins" if found[0].outside else "All are 0")
        _draw_one(ax, found[0], marks)
    if outside := max(one.outside for one in found):
        style.note(ax, f"{'up to ' * (len(found) > 1)}{100 * outside:.3g}% outside the bins")
    style.scale(ax, "x", log=log)
    shown = [edge for one in found for edge in one.edges] or [1]
    ax.set_xlim(_log_limits(shown) if log else (min(shown), max(shown)))
    return ax


def _outline(edges: Floats, heights: Floats) -> tuple[Floats, Floats]:
    return np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1)


def _draw_one(ax: Axes, histogram: Histogram, ess: str | None) -> None:
    arm = histogram.arm
    heights = histogram.heights[histogram.heights > 0]
    outline = _outline(histogram.edges, histogram.heights)
    ax.plot(*outline, **arm.line)
    ax.fill_between(*outline, color=arm.color, alpha=0.15, linewidth=0)
    log = style.spans_decades(heights, 100)
    style.scale(ax, "y", log=log)
    low, high = max(heights.min(), 1e-7), heights.max()
    ax.set_ylim((low / 2, high * 2) if log else (0, high * 1.08))
    if ess:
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


def _draw_ridges(ax: Axes, histograms: list[Histogram], ess: str | None, log: bool) -> None:
    """A row an arm, from the top, each scaled to its own tallest bin."""
    rows = np.arange(len(histograms))[::-1]
    for row, histogram in zip(rows, histograms, strict=True):
        if histogram.heights.any():
            # A spike, as at eps or at a weight of 1, would flatten the rest, so it is cut short.
            second, top = np.sort(np.append(histogram.heights, 0))[-2:]
            if top > 3 * second > 0:
                top = 1.3 * second
                at = histogram.heights.argmax()
                ends = histogram.edges[at : at + 2]
                middle = np.sqrt(ends).prod() if log else ends.mean()
                ax.plot(middle, row + 0.82, "^", color=histogram.arm.color, markersize=5, zorder=4)
            # The rare, large values are the ones that get replayed, so no bin may vanish.
            heights = np.minimum(histogram.heights / top, 1)
            x, y = _outline(histogram.edges, np.where(heights > 0, 0.04 + 0.78 * heights, 0))
            ax.fill_between(x, row, row + y, color=histogram.arm.color, alpha=0.45, linewidth=0)
            ax.plot(x, row + y, color=histogram.arm.color, linewidth=0.9)
        if ess and histogram.median > 0:
            ax.vlines(histogram.median, row, row + 0.88, color=style.INK, linewidth=1.1, zorder=3)
        ax.axhline(row, color="#CCCCCC", linewidth=0.6, zorder=1)
    labels = distinct([histogram.arm.label for histogram in histograms], 30, 2)
    style.name_rows(ax, rows + 0.4, labels)
    ax.set_ylim(0, len(rows))
    ax.grid(False, axis="y")
    columns = {}
    if ess:
        columns["median"] = [_short(histogram.median) for histogram in histograms]
        columns[ess.replace(" at ", "\nat ")] = [_short(histogram.ess) for histogram in histograms]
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
    histograms: Source,
    ax: Axes | None = None,
    *,
    bins: int | ArrayLike | None = None,
    log: bool = True,
    colors: Colors = None,
    annotate: bool = True,
    distribution: pd.DataFrame | None = None,
) -> Axes:
    """The stored priorities, now or at a run's last snapshot. Several arms get a row each.

    Args:
        histograms: A buffer, a sampler, a recorder or its folder, `Results`, an array of
            priorities, a `histograms` table, or a dict of labels to any of these.
        distribution: For a bare table, the same runs' `distribution`. It has the exact median and
            the scheme's effective sample size, which otherwise come from the bins, at α = 1.
    """
    if distribution is not None:
        columns = ["step", "priority_median", "ess_fraction"]
        style.require(distribution, columns, "recorder.distribution()")
        if not isinstance(histograms, pd.DataFrame):
            raise ValueError("distribution goes with one histograms table: leave it out")
    found = binning.gather(histograms, "priority", distribution, 0)
    if distribution is not None and any(one.scheme_ess is None for one in found):
        raise ValueError("distribution has no row for the histograms' last snapshot")
    return _draw_histograms(found, ax, "priority", bins, log, colors, annotate)


def weight_histogram(
    histograms: Source,
    ax: Axes | None = None,
    *,
    bins: int | ArrayLike | None = None,
    log: bool = True,
    colors: Colors = None,
    annotate: bool = True,
    batch_size: int = 32,
) -> Axes:
    """The importance weights of all recorded draws. Several arms get a row each.

    A buffer with no recorded draw gives the weights that its next batch may have, from many tries
    on copies of its sampler, so its own draws stay as they would have been.

    Recorded bins are up to 25% wide, and the marked numbers are estimated from them. In a bare
    table where no weight reaches 1.25, those from 1 up are taken to be exactly 1.

    Args:
        histograms: A buffer, a sampler, a recorder or its folder, `Results`, an array of weights,
            a `histograms` table, or a dict of labels to any of these.
        batch_size: Of those next draws, since weights are usually scaled by batch. Default 32.
    """
    sources.check_weights_are_known(histograms)
    found = binning.gather(histograms, "weight", None, whole_number("batch_size", batch_size, 1))
    return _draw_histograms(found, ax, "weight", bins, log, colors, annotate)


def histogram_over_time(
    histograms: Source, ax: Axes | None = None, *, quantity: str = "priority"
) -> Axes:
    """A column a snapshot of the first seed's `quantity`: "priority", "weight" or "age"."""
    rows = binning.select(histograms, one_of("quantity", quantity, _LABELS))
    if quantity == "weight" and len(style.arms(rows)) == 1:
        rows = binning.recorded_weights(next(sources.labelled(histograms))[1])
    rows, step_label = sources.on_user_steps(rows)
    if step_label != "sample calls":  # Several snapshots may share one of the user's steps.
        totals = rows.groupby(style.keys_of(rows, "step"), observed=True)["count"].transform("sum")
        rows = rows.assign(share=rows["count"] / totals)
    arms = style.arms(rows)
    if len(arms) > 1:
        raise ValueError(f"this figure shows one arm, and the table has {len(arms)}: select one")
    ax = style.prepare(ax, step_label, _LABELS[quantity])
    if not arms:
        return style.nothing(ax)
    run = style.runs_of(arms[0].rows)[0]
    low = run["high"] <= style.NOISE * run.groupby("step")["high"].max().median()
    bins = binning.for_log_axis(run[~low])
    if bins.empty:
        return style.nothing(ax, "All are 0")
    steps, edges = np.unique(run["step"]), binning.edges_of(bins)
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


def age_of_draws(histograms: Source, ax: Axes | None = None) -> Axes:
    """How often items of each age were drawn, over how often uniform replay would draw them."""
    rows = binning.select(histograms, "age", "age_uniform")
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
