"""The figure of the recorder's `groups` table."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from pertools.plots import sources, style
from pertools.plots.curves import over_seeds
from pertools.plots.sources import Source
from pertools.support.checks import one_of

MAX_LINES = 8
_STORED: dict[str, Any] = {"linewidth": 5, "alpha": 0.28, "solid_capstyle": "butt"}
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#555555")


def most_skewed(rows: pd.DataFrame, most: int) -> list[str]:
    """Up to `most` groups of one `by`, as text: those drawn least like their share of the items."""
    snapshots = rows.groupby(style.keys_of(rows, "step"), observed=True, dropna=False)
    draws = snapshots["draws"].transform("sum")
    counts = pd.DataFrame({"drawn": rows["draws"], "fair": rows["stored"] * draws})
    keys = [rows["group"].map(str).astype(object), *([rows["arm"]] if "arm" in rows else [])]
    # A few draws more on both sides, so that a rare group's luck does not count as skew.
    totals = counts.groupby(keys, sort=False, observed=True).sum() + 10
    skew = np.log(totals["drawn"] / totals["fair"]).abs().groupby(level=0, sort=False).max()
    chosen = set(skew.nlargest(most).index)
    # The latest snapshot has the labels in their order.
    labels = keys[0][rows["step"] == rows["step"].max()].tolist() + keys[0].tolist()
    return [label for label in dict.fromkeys(labels) if label in chosen]


def _rows_of(rows: pd.DataFrame, group: str) -> pd.DataFrame:
    """A row for every snapshot: a group that is neither stored nor drawn has shares of 0."""
    keys = style.keys_of(rows, "step")
    snapshots = (
        rows.groupby(keys, sort=False, observed=True, dropna=False)["draws"].sum().reset_index()
    )
    own = rows.loc[rows["group"].map(str) == group, [*keys, "stored", "drawn"]]
    table = snapshots.merge(own, how="left", on=keys, indicator=True)
    table.loc[table["_merge"] == "left_only", ["stored", "drawn"]] = 0.0
    table.loc[table["draws"] == 0, "drawn"] = np.nan
    table.attrs = rows.attrs
    return table


def group_shares(
    groups: Source, ax: Axes | None = None, *, by: str | None = None, group: Any = None
) -> Axes:
    """A group's share of the draws (a line) against its share of the stored items (a pale band).

    A line below its band is a group that the scheme starves.

    Args:
        by: Which of the recorder's `by` to show. By default the first.
        group: The label of one group, which then gets a line for each arm. By default one arm
            shows up to 8 groups, and several arms one: those drawn least like their share.
    """
    groups = sources.table(groups, "groups", ["step", "by", "group", "stored", "draws", "drawn"])
    groups, step_label = sources.on_user_steps(groups)
    if groups.empty:
        return style.nothing(style.prepare(ax, step_label, "share"))
    names = list(groups["by"].unique())
    by = names[0] if by is None else one_of("by", by, names)
    rows = groups[groups["by"] == by]
    if group is None:
        labels = most_skewed(rows, MAX_LINES if len(style.arms(rows)) == 1 else 1)
    else:
        labels = [one_of("group", str(group), rows["group"].map(str).unique())]
    if len(labels) == 1:
        ax = style.prepare(ax, step_label, f"share with {by} = {labels[0]}")
        lines = style.arms(_rows_of(rows, labels[0]))
    else:
        ax = style.prepare(ax, step_label, "share")
        lines = [
            style.Series(f"{by} = {label}", color, 0, _rows_of(rows, label), 1.4)
            for label, color in zip(labels, _COLORS, strict=False)
        ]
    bands: list[Any] = []
    for line in sorted(lines, key=lambda line: -line.rows["step"].max()):
        steps, shares, *_ = over_seeds(line.rows, "step", "stored")
        lone: dict[str, Any] = {"marker": "o", "markevery": None} if len(steps) == 1 else {}
        # Lines with the same stored share have one band, since several would add up to a dark one.
        for band in bands:
            if np.allclose(np.interp(steps, *band.get_xydata().T), shares, rtol=0.03):
                band.set_color("#555555")
                break
        else:
            if len(steps):
                bands += ax.plot(steps, shares, color=line.color, zorder=1.5, **_STORED | lone)
        line.plot(ax, *over_seeds(line.rows, "step", "drawn")[:2])
    style.scale(ax, "x", log=style.spans_decades([line.rows["step"].max() for line in lines], 6))
    low, high = ax.get_ylim()
    top = float(np.clip(high * 1.05, 1e-3, 1.03))
    ax.set_ylim(max(low - 0.25 * top, -0.03 * top), top)
    ink = lines[0].color if len(lines) == 1 else "#555555"
    keys = [(Line2D([], [], color=ink), "drawn"), (Line2D([], [], color=ink, **_STORED), "stored")]
    style.legend(ax, [*keys, *(line.entry() for line in lines if len(lines) > 1)])
    return ax
