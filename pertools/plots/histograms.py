"""Histograms of priorities, weights and ages."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm, is_color_like, to_hex, to_rgb
from numpy.typing import ArrayLike

from pertools.plots import sources, style
from pertools.plots.sources import Source, Values
from pertools.plots.text import distinct, number
from pertools.support.bootstrap import Floats
from pertools.support.checks import one_of, true_or_false, whole_number

Colors = str | Sequence[Any] | Mapping[Any, Any] | None
LINEAR_BINS = 40
_COLUMNS = ("step", "quantity", "low", "high", "count", "share")
_LABELS = {"priority": "priority", "weight": "importance weight", "age": "age (items added since)"}


def _select(source: Source, *quantities: str) -> pd.DataFrame:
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


def _recorded_weights(source: Source) -> pd.DataFrame:
    """The bins of one source's weights. Its `batches`, if it has them, tell the largest."""
    rows = _select(source, "weight")
    tables = {} if isinstance(source, pd.DataFrame) else sources.tables_in(source, "batches")
    batches = style.arms(tables["batches"]) if tables else []
    largest = {arm.label: arm.rows["weight_max"].max() for arm in batches}
    arms = [_with_exact_ones(arm.rows, largest.get(arm.label, np.nan)) for arm in style.arms(rows)]
    return pd.concat(arms) if arms else rows


def _drawable(rows: pd.DataFrame) -> pd.DataFrame:
    """Bins for a log axis: none for zeros, and shares evened out to bins of one width.

    The weights' bins follow the bits of a float, so their widths would draw a sawtooth.
    """
    rows = rows[rows["high"] > 0]
    low = rows["low"].where(rows["low"] > 0, rows["high"] / 2)
    low = low.where(low < rows["high"], 7 / 8)  # Weights of exactly 1 join the bin that ends there.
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
        bins = _drawable(pooled[~low])
        self.zeros = pooled["share"][low].sum()
        self.outside = 0.0
        self.edges = _edges(bins)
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


def _gather(
    source: Source, quantity: str, distribution: pd.DataFrame | None, batch_size: int
) -> list[_Histogram]:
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
            rows = _recorded_weights(one)
        else:
            rows = _select(one, quantity)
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
    return [_Histogram(arm, quantity, exact[arm.label], floor) for arm in arms]


def _shared_edges(found: list[_Histogram], bins: int | ArrayLike, log: bool) -> Floats:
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


def _recolor(found: list[_Histogram], colors: Colors) -> None:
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
    found: list[_Histogram],
    ax: Axes | None,
    quantity: str,
    bins: int | ArrayLike | None,
    log: bool,
    colors: Colors,
    annotate: bool,
) -> Axes:
    log = true_or_false("log", log)
    if bins is not None or not log:
        edges = _shared_edges(found, LINEAR_BINS if bins is None else bins, log)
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


def _draw_one(ax: Axes, histogram: _Histogram, ess: str | None) -> None:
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


def _draw_ridges(ax: Axes, histograms: list[_Histogram], ess: str | None, log: bool) -> None:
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
    found = _gather(histograms, "priority", distribution, 0)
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
    found = _gather(histograms, "weight", None, whole_number("batch_size", batch_size, 1))
    return _draw_histograms(found, ax, "weight", bins, log, colors, annotate)


def histogram_over_time(
    histograms: Source, ax: Axes | None = None, *, quantity: str = "priority"
) -> Axes:
    """A column a snapshot of the first seed's `quantity`: "priority", "weight" or "age"."""
    rows = _select(histograms, one_of("quantity", quantity, _LABELS))
    if quantity == "weight" and len(style.arms(rows)) == 1:
        rows = _recorded_weights(next(sources.labelled(histograms))[1])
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


def age_of_draws(histograms: Source, ax: Axes | None = None) -> Axes:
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
