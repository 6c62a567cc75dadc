"""The recorder's figures as parts of a page, for a single run and for a study's arms."""

import os
import tomllib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from pertools.plots import curves, groups, histograms, items, sources, style
from pertools.plots.page import Draw, Page, titled
from pertools.plots.text import distinct, plain
from pertools.support.recording import read_tables

Tables = Mapping[str, pd.DataFrame]
_FIGURES = tomllib.loads(Path(__file__).with_name("report.toml").read_text(encoding="utf-8"))

# Histograms get a row for every arm. A figure with a line or a panel for each takes the first few.
MAX_LINES = 9
MAX_GROUPS = 12
_OVERVIEW = ("ess_fraction", "entropy", "gini", "top1_mass", "never_replayed", "age_drawn")
_LATEST = {
    "distribution": {
        "step": "sample calls",
        "global_step": "global step",
        "size": "items",
        "declined": "declined",
        "ess_fraction": "ESS / N",
        "top1_mass": "top 1%",
        "never_replayed": "never replayed",
    },
    "staleness": {"rank_correlation": "rank correlation", "total_variation": "total variation"},
}
_STALENESS = ("rank_correlation", "total_variation", "since_update_mean")


def run_report(
    tables: sources.Source,
    path: str | os.PathLike[str] = "report.html",
    *,
    title: str = "Replay report",
    subtitle: str = "",
) -> Path:
    """Write the page for one run, and return its path.

    Args:
        tables: A recording's folder, or a dict of tables such as `recorder.tables()`.
        path: The file to write. Default `report.html`.
        title: The page's heading.
        subtitle: A line below it.
    """
    if isinstance(tables, str | os.PathLike):
        tables = read_tables(tables)
    if not isinstance(tables, Mapping):
        raise TypeError(
            f"tables must be a folder or recorder.tables(), not {type(tables).__name__}"
        )
    page = Page(title, subtitle)
    if not len(tables.get("batches", ())):
        page.text("No batch has been drawn yet.", warning=True)
    if latest := {
        label: tables[name][column].iloc[-1]
        for name, labels in _LATEST.items()
        if len(tables.get(name, ()))
        for column, label in labels.items()
        if column in tables[name]
    }:
        page.table(pd.DataFrame([latest]), "At the last snapshot")
    add_histograms(page, tables)
    add_recorded(page, tables)
    return page.write(path)


def _add(page: Page, name: str, panels: list[Draw], remark: str = "", **layout: Any) -> None:
    """The figure of this name in report.toml, with `remark` after its caption."""
    figure = _FIGURES[name] | layout
    figure["reading"] += remark
    page.figure(name, panels=panels, **figure)


def _by_column(plot: Callable[..., Axes], table: pd.DataFrame, *columns: str) -> list[Draw]:
    return [partial(plot, table, column=column) for column in columns]


def _by_arm(plot: Callable[..., Axes], table: pd.DataFrame, **options: Any) -> list[Draw]:
    """A titled panel for each arm."""
    arms = style.arms(table)
    panels: list[Draw] = [partial(plot, arm.rows, **options) for arm in arms]
    titles = distinct([arm.label for arm in arms], 30, 3)
    return [titled(*pair) for pair in zip(titles, panels, strict=True)]


def add_recorded(page: Page, tables: Tables) -> None:
    """Add a figure for whatever the tables hold, but for that of `add_histograms`."""
    tables = {name: table for name, table in tables.items() if len(table)}
    if tables.keys() & {"distribution", "batches", "histograms"}:
        page.section("Sampling")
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
    _add_items(page, tables)
    _add_microscope(page, tables)


def add_histograms(page: Page, tables: Tables) -> None:
    if not len(tables.get("histograms", ())):
        return
    bins = tables["histograms"]
    arms = len(style.arms(bins))
    if arms > MAX_LINES:  # They come in the order of choice, which parts those of one name.
        bins = bins.sort_values("arm", key=lambda names: names.astype(str), kind="stable")

    both = {name: tables[name] for name in ("batches", "distribution") if name in tables}
    both["histograms"] = bins

    def weights(ax: Axes) -> None:
        histograms.weight_histogram(both, ax)
        if arms == len(style.arms(bins[bins["quantity"] == "weight"])) > 1:
            ax.tick_params(labelleft=False)  # The priorities' rows are named already.

    priorities = partial(histograms.priority_histogram, both)
    remark = " Each row has its own scale; a triangle tops a bin that is cut short." * (arms > 1)
    height = histograms.ridge_height(arms) if arms > 1 else 3.0
    _add(page, "histograms", [priorities, weights], remark, height=height)


def _add_groups(page: Page, table: pd.DataFrame) -> None:
    def draw(rows: pd.DataFrame, label: str, ax: Axes) -> None:
        groups.group_shares(rows, ax, group=label).set_ylabel("share")

    for number, (by, rows) in enumerate(table.groupby("by", sort=False, observed=True), 1):
        labels = groups.most_skewed(rows, MAX_GROUPS)
        count = rows["group"].map(str).nunique()
        title, reading = _FIGURES["groups"]["title"], _FIGURES["groups"]["reading"]
        if count > MAX_GROUPS:
            reading += f" Of {count} groups, these {MAX_GROUPS} are drawn least like their share."
        page.figure(
            f"groups_{number}", f"{title}, by {by}", reading,
            [titled(plain(f"{by} = {g}", 34), partial(draw, rows, g)) for g in labels],
            columns=2 if len(labels) == 4 else 3, height=2.8 if len(labels) <= 3 else 2.1,
        )  # fmt: skip


def _add_sampling(page: Page, tables: Tables) -> None:
    if (rows := tables.get("distribution")) is not None:
        declined = ["declined"] if "declined" in rows and rows["declined"].any() else []
        _add(page, "distribution", _by_column(curves.over_time, rows, *_OVERVIEW, *declined))
    if (batches := tables.get("batches")) is not None:
        if "distribution" in tables:
            _warn_of_crowding(page, tables["distribution"], batches)
        sizes = _by_column(curves.over_time, batches, "weight_ess", "unique")
        _add(page, "weights", [partial(curves.weights_over_time, batches), *sizes])
    if (bins := tables.get("histograms")) is not None:
        priorities = _by_arm(histograms.histogram_over_time, bins, quantity="priority")
        weights = _by_arm(histograms.histogram_over_time, bins, quantity="weight")
        if "arm" in bins:
            _add(page, "priority_over_time", priorities)
            _add(page, "weight_over_time", weights)
        else:
            _add(page, "histograms_over_time", priorities + weights)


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
    if tables.keys() & {"items", "lorenz"}:
        page.section("Items")
    if "items" in tables:
        panels = _by_arm(items.expected_vs_observed, tables["items"])
        _add(page, "expected_vs_observed", panels, height=2.7 if len(panels) > 1 else 3.6)
        lives = items.time_to_first_replay, items.replays_by_eviction, items.lifetimes
        _add(page, "lives", [partial(plot, tables["items"]) for plot in lives])
    if "lorenz" in tables:
        panels = [partial(items.lorenz_curve, tables["lorenz"])]
        if "histograms" in tables:
            panels.append(partial(histograms.age_of_draws, tables["histograms"]))
        remark = " On the right, 1 is the rate at which uniform replay draws that age."
        _add(page, "replays", panels, remark if len(panels) > 1 else "")


def _add_microscope(page: Page, tables: Tables) -> None:
    if tables.keys() & {"staleness", "errors", "bias"}:
        page.section("Microscope")
    if "staleness" in tables:
        _add(page, "staleness", _by_column(curves.staleness, tables["staleness"], *_STALENESS))
    if "errors" in tables:
        panels = _by_arm(items.stored_vs_true, tables["errors"])
        _add(page, "stored_vs_true", panels, height=2.7 if len(panels) > 1 else 3.6)
    if "bias" in tables:
        panels = _by_column(curves.bias, tables["bias"], "bias", "variance_ratio", "scale")
        _add(page, "bias", panels)
