"""Quantities over time: a line an arm, with a 95% band where there are several seeds."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from pertools.plots import sources, style
from pertools.plots.sources import Source
from pertools.support.bootstrap import Floats, band

POINTS = 300
BATCH_POINTS = 50  # single batches are noisy, so their lines average more
LABELS = {
    "ess_fraction": "effective sample size / N",
    "ess": "effective sample size",
    "entropy": "entropy (nats)",
    "gini": "Gini of the probabilities",
    "top1_mass": "probability of the top 1%",
    "never_replayed": "share never replayed",
    "replay_gini": "Gini of the replays",
    "age_drawn": "mean age of a draw (items)",
    "declined": "items declined so far",
    "weight_mean": "mean weight",
    "weight_ess": "effective batch size",
    "unique": "distinct items in a batch",
    "rank_correlation": "rank correlation with the true errors",
    "total_variation": "total variation from fresh",
    "since_update_mean": "mean calls since update",
    "bias": "relative bias, scale removed",
    "total_bias": "relative bias, scale included",
    "variance_ratio": "variance / uniform replay's",
    "scale": "scale (mean weight)",
}
_COLUMNS = {  # Any other column is one of `distribution`.
    "batches": (
        "batch_size", "unique", "beta", "weight_min", "weight_mean", "weight_max", "weight_std",
        "weight_ess", "age_mean",
    ),
    "staleness": (
        "rank_correlation", "total_variation", "since_update_mean", "since_update_median",
        "since_update_max", "never_updated", "bias", "variance_ratio", "scale",
    ),
}  # fmt: skip
_SHARES = ("ess_fraction", "gini", "top1_mass", "never_replayed", "total_variation", "replay_gini")


def _points(run: pd.DataFrame, x: str, y: str) -> tuple[Floats, Floats]:
    """A run's finite points in order of x, averaged down to about as many as a figure shows."""
    points = run[[x, y]].to_numpy(float, na_value=np.nan)
    points = points[np.isfinite(points).all(axis=1)]
    xs, group = np.unique(points[:, 0], return_inverse=True)
    most = BATCH_POINTS if "weight_mean" in run and "unique" in run else POINTS
    if len(xs) > 2 * most:
        group = group * most // len(xs)
    counts = np.bincount(group)
    return np.bincount(group, points[:, 0]) / counts, np.bincount(group, points[:, 1]) / counts


def over_seeds(
    rows: pd.DataFrame, x: str, y: str, *, hold: bool = False
) -> tuple[Floats, Floats, Floats, Floats]:
    """x, and the IQM over seeds with its interval, wherever half of the runs have a value.

    With `hold`, a run that ended early keeps its last value, until four in five have ended. Runs
    that share no stretch of x give one point, of their last values.
    """
    runs = [points for run in style.runs_of(rows) if len((points := _points(run, x, y))[0])]
    if not runs:
        return (np.empty(0),) * 4
    grid = np.unique(np.concatenate([xs for xs, _ in runs]))
    ends = np.array([(xs[-1], ys[-1]) for xs, ys in runs])
    if hold:  # The few that go on are outside the IQM, and would take up most of the axis.
        grid = grid[grid <= np.quantile(ends[:, 0], 0.8, method="higher")]
    if len(grid) > 2 * POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, 2 * POINTS).astype(int)]
    values = np.column_stack(
        [np.interp(grid, xs, ys, left=np.nan, right=None if hold else np.nan) for xs, ys in runs]
    )
    shown = np.isfinite(values).mean(axis=1) >= 0.5
    if not shown.any():
        return np.median(ends[:, :1], axis=0), *band(ends[None, :, 1])
    return grid[shown], *band(values[shown])


def draw_lines(
    ax: Axes,
    table: pd.DataFrame,
    x: str,
    y: str,
    *,
    hold: bool = False,
    log_x: bool | None = None,
    log_y: bool | None = None,
) -> bool:
    """Draw each arm, and say whether there was anything to draw. None picks a scale to suit."""
    arms = style.arms(table)
    lines = [(arm, *over_seeds(arm.rows, x, y, hold=hold)) for arm in arms]
    lines = [line for line in lines if len(line[1])]
    if not lines:
        style.nothing(ax)
        return False
    heights = np.concatenate([line[2] for line in lines])
    if log_x is None:
        log_x = style.spans_decades([line[1][-1] for line in lines], 6)
    if log_y is None:
        log_y = heights.min() > 0 and style.spans_decades(heights, 100)
    log_x = log_x and max(line[1][-1] for line in lines) > 0
    style.scale(ax, "x", log=log_x)
    style.scale(ax, "y", log=log_y and heights.max() > 0)
    for arm, *columns in lines:
        shown = np.array(columns)[:, (columns[0] > 0) | (not log_x)]
        arm.plot(ax, *(shown if len(lines) <= style.MAX_LEGEND else shown[:2]))
    if log_x:
        # The first few steps would take up most of the axis.
        shortest = min(line[1][-1] for line in lines)
        ax.set_xlim(left=max(ax.get_xlim()[0], shortest / 30))
    if log_y and heights.min() > 0:  # A band may reach down to rounding noise.
        ax.set_ylim(*np.clip(ax.get_ylim(), heights.min() / 10, heights.max() * 10))
    if not log_y and np.ptp(heights) < 1e-9 * max(1, abs(heights[0])):
        # Do not magnify rounding noise.
        margin = 0.1 * max(1, abs(heights[0]))
        ax.set_ylim(heights[0] - margin, heights[0] + margin)
    style.legend(ax, [line[0].entry() for line in lines])
    return True


def learning_curves(
    curves: Source,
    ax: Axes | None = None,
    *,
    label: str = "value",
    step_label: str = "step",
    log_scale: bool = False,
) -> Axes:
    """A study's `curves`. A run that stopped early keeps its last value, until 4 in 5 have.

    Args:
        curves: `Results`, or a table of `step` and `value`, with `arm` and `seed` if there are
            several.
        label: Names the values. By default `Results` name their own.
        log_scale: Put the values on a logarithmic axis. Default False.
    """
    if label == "value" and hasattr(curves, "findings"):
        label = curves.meta["curve_label"]
    curves = sources.table(curves, "curves", ["step", "value"])
    ax = style.prepare(ax, step_label, label)
    draw_lines(ax, curves, "step", "value", hold=True, log_y=log_scale)
    return ax


def over_time(table: Source, ax: Axes | None = None, *, column: str = "ess_fraction") -> Axes:
    """Any column of `distribution`, `batches` or `staleness` against the step.

    Args:
        table: One of those tables, or a source that has it, such as a recorder.
        column: The column to draw. Default `"ess_fraction"`.
    """
    name = next((name for name, known in _COLUMNS.items() if column in known), "distribution")
    table, step_label = sources.on_user_steps(sources.table(table, name, ["step", column]))
    ax = style.prepare(ax, step_label, LABELS.get(column, column.replace("_", " ")))
    share = column in _SHARES
    if draw_lines(ax, table, "step", column, log_y=False if share else None):
        if share:
            top = float(np.clip(ax.get_ylim()[1], 0.02, 1.03))
            ax.set_ylim(-0.03 * top, top)
        elif column == "rank_correlation":
            ax.set_ylim(max(min(ax.get_ylim()[0], -0.03), -1.03), 1.03)
    return ax


def staleness(
    staleness: Source, ax: Axes | None = None, *, column: str = "rank_correlation"
) -> Axes:
    """How far stored priorities lag over time, by any `column`, such as "total_variation"."""
    staleness = sources.table(staleness, "staleness", ["step", "rank_correlation"])
    return over_time(staleness, ax, column=column)


def weights_over_time(batches: Source, ax: Axes | None = None) -> Axes:
    """The mean weight of a batch; for one arm, also its smallest and largest weight."""
    columns = ["step", "weight_min", "weight_mean", "weight_max"]
    batches = sources.table(batches, "batches", columns)
    batches, step_label = sources.on_user_steps(batches)
    arms = style.arms(batches)
    if len(arms) != 1:
        return over_time(batches, ax, column="weight_mean")
    ax = style.prepare(ax, step_label, "importance weight")
    steps, smallest, *_ = over_seeds(batches, "step", "weight_min")
    largest = over_seeds(batches, "step", "weight_max")[1]
    log = smallest.min(initial=1) > 0 and style.spans_decades([*smallest, *largest], 100)
    if draw_lines(ax, batches, "step", "weight_mean", log_y=log):
        fill: dict[str, Any] = {"color": arms[0].color, "alpha": 0.14, "linewidth": 0}
        ax.fill_between(steps, smallest, largest, **fill)
        if not log:
            ax.set_ylim(0, 1.05 * largest.max())
        mean, _ = arms[0].entry()
        style.legend(ax, [(mean, "mean"), (Patch(**fill), "smallest to largest")])
    return ax


def bias(bias: Source, ax: Axes | None = None, *, column: str = "bias") -> Axes:
    """Against β: a run's median of a `column`, such as "bias", "variance_ratio" or "scale"."""
    bias = sources.table(bias, "bias", ["beta", column])
    ax = style.prepare(ax, "β", LABELS.get(column, column.replace("_", " ")))
    keys = style.keys_of(bias, "beta")
    typical = bias.groupby(keys, sort=False, observed=True)[column].median().reset_index()
    typical.attrs = bias.attrs
    is_bias = column.endswith("bias")
    if draw_lines(ax, typical, "beta", column, log_x=False, log_y=False if is_bias else None):
        ax.axhline(0 if is_bias else 1, **style.GUIDE)
    return ax
