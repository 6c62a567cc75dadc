"""Figures of normalised scores over several tasks, as Agarwal et al. (2021) recommend them."""

import pandas as pd
from matplotlib.axes import Axes

from pertools.plots import style


def performance_profile(
    profile: pd.DataFrame, ax: Axes | None = None, *, label: str = "normalised score"
) -> Axes:
    """Each arm's share of runs above a threshold, from the statistics' performance `profile`."""
    columns = ["threshold", "share", "low", "high"]
    style.require(profile, columns, "statistics.performance_profile(runs)")
    ax = style.prepare(ax, f"threshold: {label}", "share of runs above it")
    return _bands(ax, profile, "threshold", "share")


def sample_efficiency(
    curves: pd.DataFrame,
    ax: Axes | None = None,
    *,
    label: str = "normalised score",
    step_label: str = "step",
) -> Axes:
    """For each arm, the IQM over seeds and tasks as training goes on.

    Args:
        curves: From `statistics.sample_efficiency`.
        label: What the curves' values are.
    """
    style.require(curves, ["step", "iqm", "low", "high"], "statistics.sample_efficiency(curves)")
    return _bands(style.prepare(ax, step_label, label), curves, "step", "iqm")


def _bands(ax: Axes, table: pd.DataFrame, x: str, y: str) -> Axes:
    arms = style.arms(table.dropna(subset=[x, y]))
    if not arms:
        return style.nothing(ax)
    for arm in arms:
        arm.plot(ax, *arm.rows[[x, y, "low", "high"]].to_numpy(float).T)
    style.legend(ax, [arm.entry() for arm in arms])
    return ax
