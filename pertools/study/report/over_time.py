"""The part of a report that follows the runs: learning curves and what was recorded."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pertools.plots import curves
from pertools.plots.report import add_recorded
from pertools.record.tables import LAYOUTS
from pertools.study.folder import read_table
from pertools.study.report.draft import MAX_LINES, Draft

MAX_SEEDS = 50


def add_over_time(draft: Draft) -> None:
    arms, all_seeds = (
        draft.chosen(MAX_LINES, finished=True),
        sorted(draft.runs["seed"].unique().tolist()),
    )
    if not arms:
        return
    seeds = all_seeds[:MAX_SEEDS]
    tables = {
        name: _read(
            draft, name, LAYOUTS[name].names if name in LAYOUTS else ["step", "value"], arms, seeds
        )
        for name in draft.tables
        if name in LAYOUTS or name == "curves"
    }
    if not any(map(len, tables.values())):
        return
    learning = tables.pop("curves", pd.DataFrame())
    if len(learning):
        draft.page.section("Learning")
    draft.say_if_chosen(len(arms), "The figures from here on show")
    if len(seeds) < len(all_seeds):
        draft.page.text(f"The figures from here on show the first {len(seeds)} seeds.")
    if len(learning):
        draw = partial(
            curves.learning_curves, learning, label=draft.meta["curve_label"],
            step_label=draft.meta["step_label"], log_scale=draft.meta["log_scale"],
        )  # fmt: skip
        draft.page.figure(
            "learning_curves", "Learning curves",
            "A line is the interquartile mean over seeds and a band its 95% interval. A run "
            "that has ended keeps its last value.",
            [draw], height=3.6,
        )  # fmt: skip
    add_recorded(draft.page, tables)


def _read(draft: Draft, name: str, columns: Any, arms: list[str], seeds: list[int]) -> pd.DataFrame:
    """Only the rows that are drawn: a large study's tables need not fit in memory."""
    filters = [("arm", "in", arms), ("seed", "in", seeds)]
    table = read_table(draft.folder, name, ["arm", "seed", *columns], filters)
    place = table["arm"].astype(object).map({arm: index for index, arm in enumerate(arms)})
    return draft.styled(table.iloc[np.lexsort((table["seed"], place))])
