"""Figures of a study's statistics: each takes `Results`, or a table from `study.statistics`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from pertools.plots import sources, style
from pertools.plots.sources import Source
from pertools.plots.text import distinct, level, number, plain, setting

_SUMMARY = "statistics.summary(runs)"
_ROW_LABEL_SIZE = 46, 2  # characters and lines
MAX_TICKS = 16


def rows_height(labels: Sequence[object]) -> float:
    """Inches for a figure with a row for each label."""
    wraps = any("\n" in label for label in distinct(labels, *_ROW_LABEL_SIZE))
    return 1.0 + max(len(labels), 2) * (0.38 if wraps else 0.27)


def _summary_of(source: Source, label: str) -> tuple[pd.DataFrame, str]:
    """The arms' scores, and what the axis calls them: by default what the study does."""
    summary = sources.table(source, "summary", ())
    return summary, summary.attrs.get("label", label) if label == "score" else label


def _labels(table: pd.DataFrame) -> list[str]:
    """Each row's name, from the columns that it was grouped by: those before the estimates."""
    first = min(table.columns.get_loc(name) for name in ("iqm", "baseline", "low") if name in table)
    keys = ["arm"] if "arm" in table else list(table.columns[: max(first, 1)])
    if len(keys) == 1 and not pd.api.types.is_numeric_dtype(table[keys[0]]):
        return [level(value) for value in table[keys[0]]]
    return [
        " ".join(f"{key}={level(value)}" for key, value in zip(keys, row, strict=True))
        for row in table[keys].itertuples(index=False)
    ]


def _interval_rows(
    ax: Axes | None, table: pd.DataFrame, column: str, axis_label: str, labels: list[str]
) -> Axes:
    """A point and a bar in each row, with the label on the left and the value on the right."""
    ax = style.prepare(ax, axis_label, "", (7.0, rows_height(labels)))
    if table.empty:
        return style.nothing(ax)
    rows = np.arange(len(table))
    colors = style.INK if column == "effect" else style.colors_of(table)
    values, low, high = (table[name].to_numpy(float) for name in (column, "low", "high"))
    ax.hlines(rows, low, high, colors=colors, linewidth=5, alpha=0.4)
    ax.scatter(values, rows, c=colors, s=30, zorder=3, clip_on=False)
    style.name_rows(ax, rows, distinct(labels, *_ROW_LABEL_SIZE))
    ax.set_ylim(len(table) - 0.4, -0.6)
    for row, record in enumerate(table.to_dict("records")):
        troubles = [
            f"{record[kind]} {kind}" for kind in ("failed", "unconverged") if record.get(kind)
        ]
        text = number(record[column]) + (f"  ({', '.join(troubles)})" if troubles else "")
        ax.annotate(
            text, (1, row), (8, 0), ax.get_yaxis_transform(), "offset points",
            va="center", fontsize="small", annotation_clip=False,
        )  # fmt: skip
    if "enough_seeds" in table and not table["enough_seeds"].all():
        style.note(ax, "too few seeds to conclude")
    return ax


def _can_log(table: pd.DataFrame, column: str) -> bool:
    values = table[[column, "low"] if "low" in table else [column]].to_numpy(float)
    return bool((values > 0).any() and not (values <= 0).any())


def comparison(
    summary: Source,
    ax: Axes | None = None,
    *,
    label: str = "score",
    log_scale: bool = False,
) -> Axes:
    """Each arm's IQM and interval, in the table's order, with its failed and unconverged runs."""
    summary, label = _summary_of(summary, label)
    style.require(summary, ["iqm", "low", "high"], _SUMMARY)
    ax = _interval_rows(ax, summary, "iqm", label, _labels(summary))
    style.scale(ax, "x", log=log_scale and _can_log(summary, "iqm"))
    if summary["iqm"].isna().all():
        ax.set_xticks([])
    return ax


def improvement(improvement: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Each arm's probability of beating its baseline, from the statistics' `improvement`."""
    columns = ["baseline", "probability", "low", "high"]
    style.require(improvement, columns, "statistics.improvement(runs, baseline)")
    baselines = improvement["baseline"].unique()
    rival = baselines[0] if len(baselines) == 1 else "its baseline"
    axis_label = f"probability of beating {rival}"
    ax = _interval_rows(ax, improvement, "probability", axis_label, _labels(improvement))
    if improvement.empty:
        return ax
    ax.axvline(0.5, **style.GUIDE)
    ax.set(xlim=(-0.02, 1.02), xticks=[0, 0.25, 0.5, 0.75, 1])
    return ax


def factor_effects(
    effects: pd.DataFrame, ax: Axes | None = None, *, label: str = "score", ratio: bool = False
) -> Axes:
    """How far each level of each factor moves the score.

    Args:
        effects: From `statistics.factor_effects`.
        ratio: Whether the table was made with `ratio=True`. Default False.
    """
    columns = ["factor", "level", "effect", "low", "high"]
    style.require(effects, columns, "statistics.factor_effects(runs, factors)")
    labels = [
        f"{setting(f)} = {v}" for f, v in zip(effects["factor"], effects["level"], strict=True)
    ]
    axis_label = f"{label}: {'ratio to' if ratio else 'difference from'} the average"
    ax = _interval_rows(ax, effects, "effect", axis_label, labels)
    if effects.empty:
        return ax
    style.scale(ax, "x", log=ratio and _can_log(effects, "effect"))
    ax.axvline(float(ratio), **style.GUIDE)
    ax.grid(False, axis="y")
    factors = effects["factor"].to_numpy()
    for row in np.flatnonzero(factors[1:] != factors[:-1]):
        ax.axhline(row + 0.5, color="#CCCCCC", linewidth=0.7)
    return ax


def _levels(column: pd.Series) -> tuple[Any, list[str]]:
    """Each row's index among the column's levels, and their names. Numbers are put in order."""
    numeric = pd.api.types.is_numeric_dtype(column)
    indices, values = pd.factorize(column, sort=numeric, use_na_sentinel=False)
    return indices, [level(value) for value in values]


def _check_one_row_each(summary: pd.DataFrame, *by: str) -> None:
    if summary.duplicated(by).any():
        raise ValueError(
            f"several rows have the same {' and '.join(by)}: select one arm for each, or pool them "
            f"with statistics.summary(runs, by={list(by)}, strata='arm')"
        )


def heat_map(
    summary: Source,
    ax: Axes | None = None,
    *,
    x: str = "alpha",
    y: str = "beta",
    label: str = "score",
    log_scale: bool = False,
    higher_is_better: bool | None = None,
    limits: tuple[float, float] | None = None,
) -> Axes:
    """The IQM over two settings, brighter for better. A star marks failed or unconverged runs.

    Args:
        summary: `Results` or their `statistics.summary`, with one row for each pair of values.
        x: The setting along the bottom. Default "alpha".
        y: The setting up the side. Default "beta".
        log_scale: A logarithmic colour scale, if all scores are positive. Default False.
        higher_is_better: Which end is the bright one. By default as in the study, or else True.
        limits: The ends of the colour scale, for maps that are to share one.
    """
    summary, label = _summary_of(summary, label)
    style.require(summary, [x, y, "iqm"], f"statistics.summary(runs, by=[{x!r}, {y!r}])")
    _check_one_row_each(summary, x, y)
    if higher_is_better is None:
        higher_is_better = summary.attrs.get("higher_is_better", True)
    ax = style.prepare(ax, setting(x), setting(y), (5.6, 4.0))
    if summary["iqm"].isna().all():
        return style.nothing(ax)
    (columns, x_names), (rows, y_names) = _levels(summary[x]), _levels(summary[y])
    cells = np.full((len(y_names), len(x_names)), np.nan)
    cells[rows, columns] = summary["iqm"]
    log = log_scale and _can_log(summary, "iqm")
    mesh = ax.pcolormesh(
        cells, norm=(LogNorm if log else Normalize)(*limits or ()), edgecolors="white",
        linewidth=0.5, cmap="viridis" if higher_is_better else "viridis_r",
    )  # fmt: skip
    bar = ax.figure.colorbar(mesh, ax=ax, pad=0.02, label=plain(label, 38))
    if log:
        style.scale(bar.ax, "y", log=True)
    bar.outline.set_visible(False)  # type: ignore[operator]
    ax.grid(False)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0, labelsize="small")
    for axis, names in ((ax.xaxis, x_names), (ax.yaxis, y_names)):
        stride = -(-len(names) // (MAX_TICKS if axis is ax.yaxis else 10))
        width = 20 if axis is ax.yaxis else max(6, 56 * stride // len(names))
        shown = [plain(name, width, 3) for name in names[::stride]]
        axis.set_ticks(np.arange(len(names))[::stride] + 0.5, shown)
    if len(x_names) <= 10 and len(y_names) <= MAX_TICKS:
        for column, row, record in zip(columns, rows, summary.to_dict("records"), strict=True):
            red, green, blue, opacity = mesh.to_rgba(np.array([record["iqm"]]))[0]
            dark = opacity and 0.3 * red + 0.59 * green + 0.11 * blue < 0.5
            star = "*" if record.get("failed") or record.get("unconverged") else ""
            ax.text(
                column + 0.5, row + 0.5, number(record["iqm"]) + star, ha="center", va="center",
                color="white" if dark else "black", size="small" if len(x_names) < 8 else "x-small",
            )  # fmt: skip
    return ax


def _points_with_bars(ax: Axes, arm: style.Series, x: Any, rows: pd.DataFrame, **line: Any) -> None:
    ax.vlines(x, rows["low"], rows["high"], color=arm.color, alpha=0.5, linewidth=1.5)
    ax.plot(x, rows["iqm"], **arm.point | line, markersize=6, markeredgecolor="white", mew=0.5)


def score_vs_ess(
    summary: Source,
    ax: Axes | None = None,
    *,
    label: str = "score",
    log_scale: bool = False,
) -> Axes:
    """Each recorded arm's IQM in `summary`, against how concentrated its draws were."""
    summary, label = _summary_of(summary, label)
    style.require(summary, ["iqm", "low", "high", "ess_fraction"], _SUMMARY)
    ax = style.prepare(ax, "effective sample size / N (1 is uniform)", label)
    shown = summary.dropna(subset=["iqm", "ess_fraction"])
    if shown.empty:
        return style.nothing(ax)
    if len(shown) <= 10 or "name" not in shown:
        arms = style.arms(shown)
    else:
        arms = style.arms(shown.drop(columns="variant", errors="ignore"), "name")
    for arm in arms:
        _points_with_bars(ax, arm, arm.rows["ess_fraction"], arm.rows)
    log = style.spans_decades(shown["ess_fraction"], 10)
    style.scale(ax, "x", log=log)
    style.scale(ax, "y", log=log_scale and _can_log(shown, "iqm"))
    if not log:
        ax.set_xlim(0, 1.05)
    style.legend(ax, [arm.entry(**arm.point) for arm in arms], most=20)
    return ax


def score_by(
    summary: Source,
    ax: Axes | None = None,
    *,
    x: str,
    by: str = "name",
    label: str = "score",
    log_scale: bool = False,
) -> Axes:
    """The IQM against a numeric setting, with a line for each arm.

    Args:
        summary: `Results` or their `statistics.summary`, with one row for each line and value.
        x: The setting's column.
        by: The column that names the lines. Default "name".
    """
    summary, label = _summary_of(summary, label)
    style.require(summary, [x, "iqm", "low", "high"], _SUMMARY)
    if len(summary) and not pd.api.types.is_numeric_dtype(summary[x]):
        raise ValueError(f"{x} is not a number in every row: use comparison() for such a setting")
    shown = summary.dropna(subset=["iqm", x])
    arms = style.arms(shown, by)
    for arm in arms:
        _check_one_row_each(arm.rows.assign(**{by: arm.label}), by, x)
    ax = style.prepare(ax, setting(x), label)
    if not arms:
        return style.nothing(ax)
    for arm in arms:
        rows = arm.rows.sort_values(x)
        _points_with_bars(ax, arm, rows[x], rows, linestyle=arm.line["linestyle"])
    style.scale(ax, "x", log=shown[x].min() > 0 and style.spans_decades(shown[x], 15))
    style.scale(ax, "y", log=log_scale and _can_log(shown, "iqm"))
    if shown[x].nunique() <= 8:
        ax.set_xticks(shown[x].unique())
    style.legend(ax, [arm.entry(**arm.line | {"marker": arm.marker}) for arm in arms])
    return ax
