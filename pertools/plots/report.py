"""The recorder's figures as parts of a page, for a single run and for a study's arms."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from pertools.plots import curves, groups, histograms, items, style
from pertools.plots.page import Draw, Page
from pertools.plots.text import distinct, plain

Tables = Mapping[str, pd.DataFrame]

# Histograms get a row for every arm. A figure with a line or a panel for each takes the first few.
MAX_LINES = 9
MAX_GROUPS = 12
_OVERVIEW = ("ess_fraction", "entropy", "gini", "top1_mass", "never_replayed", "age_drawn")
_LATEST = {
    "distribution": {
        "step": "sample calls",
        "size": "items",
        "ess_fraction": "ESS / N",
        "top1_mass": "top 1%",
        "never_replayed": "never replayed",
    },
    "staleness": {"rank_correlation": "rank correlation", "total_variation": "total variation"},
}
_STALENESS = ("rank_correlation", "total_variation", "since_update_mean")


def run_report(
    tables: Tables,
    path: str | os.PathLike[str] = "report.html",
    *,
    title: str = "Replay report",
    subtitle: str = "",
) -> Path:
    """Write the page for one run, and return its path.

    Args:
        tables: `recorder.tables()` or `pertools.record.load(folder)`.
        path: The file to write. Default `report.html`.
        title: The page's heading.
        subtitle: A line below it.
    """
    if not isinstance(tables, Mapping):
        raise TypeError(f"tables must be recorder.tables(), not {type(tables).__name__}")
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder: name a file, such as {Path(path) / 'report.html'}")
    page = Page(title, subtitle)
    if not len(tables.get("batches", ())):
        page.text("No batch has been drawn yet.", warning=True)
    if latest := {
        label: tables[name][column].iloc[-1]
        for name, labels in _LATEST.items()
        if len(tables.get(name, ()))
        for column, label in labels.items()
    }:
        page.table(pd.DataFrame([latest]), "At the last snapshot")
    add_recorded(page, tables)
    return page.write(path)


def _by_column(plot: Callable[..., Axes], table: pd.DataFrame, *columns: str) -> list[Draw]:
    return [partial(plot, table, column=column) for column in columns]


def _by_arm(plot: Callable[..., Axes], table: pd.DataFrame, **options: Any) -> list[Draw]:
    """A titled panel for each arm."""

    def draw(arm: style.Series, title: str, ax: Axes) -> None:
        plot(arm.rows, ax, **options)
        if arm.label:
            remark = ax.get_title("right")
            ax.set_title("", loc="right")
            ax.set_title(title + (remark and f"\n({remark})"), loc="left", size=size)

    arms = style.arms(table)
    size = "small" if any(len(arm.label) > 22 for arm in arms) else "medium"
    titles = distinct([arm.label for arm in arms], 30, 3)
    return [partial(draw, arm, title) for arm, title in zip(arms, titles, strict=True)]


def add_recorded(page: Page, tables: Tables) -> None:
    """Add a figure for whatever the tables hold."""
    tables = {name: table for name, table in tables.items() if len(table)}
    if tables.keys() & {"distribution", "batches", "histograms"}:
        page.section("Sampling")
    if "histograms" in tables:
        _add_histograms(page, tables)
    arms = list(
        dict.fromkeys(arm for t in tables.values() if "arm" in t for arm in t["arm"].unique())
    )
    if len(arms) > MAX_LINES:
        page.text(f"The figures from here on show {MAX_LINES} of these {len(arms)} arms.")
        shown = {name: table[table["arm"].isin(arms[:MAX_LINES])] for name, table in tables.items()}
        tables = {name: table for name, table in shown.items() if len(table)}
    _add_sampling(page, tables)
    if "groups" in tables:
        page.section("Groups")
        _add_groups(page, tables["groups"])
    if tables.keys() & {"items", "lorenz"}:
        page.section("Items")
        _add_items(page, tables)
    if tables.keys() & {"staleness", "errors", "bias"}:
        page.section("Microscope")
        _add_microscope(page, tables)


def _add_histograms(page: Page, tables: Tables) -> None:
    bins = tables["histograms"]
    distribution = tables.get("distribution")
    arms = len(style.arms(bins))
    if arms > MAX_LINES:  # They come in the order of choice, which parts those of one name.
        bins = bins.sort_values("arm", key=lambda names: names.astype(str), kind="stable")

    def weights(ax: Axes) -> None:
        histograms.weight_histogram(bins, ax)
        if arms == len(style.arms(bins[bins["quantity"] == "weight"])) > 1:
            ax.tick_params(labelleft=False)  # The priorities' rows are named already.

    page.figure(
        "histograms", "Priorities and weights",
        "Stored priorities at the end, and the weights of all draws; a black line is the median. "
        "ESS / N is the share of the items that the draws are in effect spread over, and ESS / n "
        "the share of the draws that uneven weights leave."
        + " Each row has its own scale; a triangle tops a bin that is cut short." * (arms > 1),
        [partial(histograms.priority_histogram, bins, distribution=distribution), weights],
        height=histograms.ridge_height(arms) if arms > 1 else 3.0,
    )  # fmt: skip


def _add_groups(page: Page, table: pd.DataFrame) -> None:
    def draw(rows: pd.DataFrame, by: str, label: str, ax: Axes) -> None:
        groups.group_shares(rows, ax, group=label)
        ax.set_ylabel("share")
        ax.set_title(plain(f"{by} = {label}", 34), loc="left")

    for number, (by, rows) in enumerate(table.groupby("by", sort=False, observed=True), 1):
        labels = groups.most_skewed(rows, MAX_GROUPS)
        count = rows["group"].map(str).nunique()
        reading = (
            "A line is the group's share of the draws, and a pale band its share of the stored "
            "items. A line below its band is a group that the scheme starves."
        )
        if count > len(labels):
            reading += (
                f" These {len(labels)} of the {count} groups are drawn least like their share."
            )
        page.figure(
            f"groups_{number}", f"Which items are replayed, by {by}", reading,
            [partial(draw, rows, by, label) for label in labels],
            columns=2 if len(labels) == 4 else 3, height=2.8 if len(labels) <= 3 else 2.1,
        )  # fmt: skip


def _add_sampling(page: Page, tables: Tables) -> None:
    if "distribution" in tables:
        page.figure(
            "distribution", "How concentrated the draws are",
            "Uniform replay has an effective sample size of N, a Gini of 0 and 1% of the "
            "probability in its top 1%; the further from those, the fewer items do the teaching. "
            "Each snapshot follows an update, by which the newest items have had a first error.",
            _by_column(curves.over_time, tables["distribution"], *_OVERVIEW), height=2.5,
        )  # fmt: skip
        if "batches" in tables:
            _warn_of_crowding(page, tables["distribution"], tables["batches"])
    if "batches" in tables:
        batches = tables["batches"]
        page.figure(
            "weights", "Weights and batches",
            "A mean weight below 1 shrinks the step by that factor, and uneven weights or repeated "
            "items make a batch count for less than its size.",
            [
                partial(curves.weights_over_time, batches),
                *_by_column(curves.over_time, batches, "weight_ess", "unique"),
            ],
            height=2.7,
        )  # fmt: skip
    if "histograms" not in tables:
        return
    bins = tables["histograms"]
    over_time = {
        quantity: _by_arm(histograms.histogram_over_time, bins, quantity=quantity)
        for quantity in ("priority", "weight")
    }
    reading = "Each column is one histogram, darker where it holds more"
    if "arm" not in bins:
        panels = [*over_time["priority"], *over_time["weight"]]
        page.figure("histograms_over_time", "Their change over time", f"{reading}.", panels)
        return
    for quantity, title in (("priority", "Priorities"), ("weight", "Weights")):
        page.figure(
            f"{quantity}_over_time", f"{title} over time", f"{reading}; one seed of each arm.",
            over_time[quantity], height=2.4, shared_y=True,
        )  # fmt: skip


def _warn_of_crowding(page: Page, distribution: pd.DataFrame, batches: pd.DataFrame) -> None:
    """New items may take over each batch and yet be ordinary again by the time of a snapshot."""
    sizes = {arm.label: arm.rows["ess"].median() for arm in style.arms(distribution)}
    for arm in style.arms(batches):
        unique, n = arm.rows[["unique", "batch_size"]].median()
        # n draws are expected to hold at least n / (1 + n / ESS) distinct items.
        if arm.label in sizes and unique < 0.7 * n / (1 + n / sizes[arm.label]):
            page.text(
                f"{arm.label and arm.label + ': '}the draws are far more concentrated than these "
                f"snapshots show. A typical batch of {n:,.0f} holds {unique:,.0f} distinct "
                "items, as when new items start far above the others' priorities.",
                warning=True,
            )


def _add_items(page: Page, tables: Tables) -> None:
    if "items" in tables:
        followed = tables["items"]
        panels = _by_arm(items.expected_vs_observed, followed)
        page.figure(
            "expected_vs_observed", "Expected against observed draws",
            "Each point is an item. If draws follow the reported probabilities, about 95% or more "
            "lie in the grey band around the diagonal.",
            panels, height=2.7 if len(panels) > 1 else 3.6, shared_legend=False,
        )  # fmt: skip
        page.figure(
            "lives", "An item's life",
            "Left: the sooner a curve rises, the sooner new items are first seen. Right: its "
            "height at 0 is the share of items that were never replayed.",
            [
                partial(items.time_to_first_replay, followed),
                partial(items.replays_by_eviction, followed),
            ],
        )  # fmt: skip
    if "lorenz" in tables:
        panels = [partial(items.lorenz_curve, tables["lorenz"])]
        reading = (
            "The further the Lorenz curve sags below the diagonal, the fewer items get the replays."
        )
        if "histograms" in tables:
            panels.append(partial(histograms.age_of_draws, tables["histograms"]))
            reading += " On the right, 1 is the rate at which uniform replay draws that age."
        page.figure("replays", "Which items get the replays", reading, panels)


def _add_microscope(page: Page, tables: Tables) -> None:
    if "staleness" in tables:
        page.figure(
            "staleness", "How stale the priorities are",
            "Fresh priorities have a rank correlation of 1 with the true errors. The total "
            "variation is the share of draws that fresh priorities would send elsewhere.",
            _by_column(curves.staleness, tables["staleness"], *_STALENESS), height=2.8,
        )  # fmt: skip
    if "errors" in tables:
        panels = _by_arm(items.stored_vs_true, tables["errors"])
        page.figure(
            "stored_vs_true", "Stored against true error",
            "Each point is an item at the end. Below the diagonal its error has grown unnoticed; "
            "above it, the priority outlived the error or is still that of a new item.",
            panels, height=2.7 if len(panels) > 1 else 3.6, shared_legend=False,
        )  # fmt: skip
    if "bias" in tables:
        page.figure(
            "bias", "What β buys",
            "For the weighted estimate of the mean absolute error: β = 1 removes the bias, at "
            "this variance; the scale is what normalisation does besides, like a smaller step.",
            _by_column(curves.bias, tables["bias"], "bias", "variance_ratio", "scale"), height=2.8,
        )  # fmt: skip
