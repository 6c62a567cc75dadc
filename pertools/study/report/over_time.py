"""The part of a report that follows the runs: learning curves and what was recorded."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pertools.plots import curves, tasks
from pertools.plots.report import Tables, add_histograms
from pertools.record.tables import LAYOUTS
from pertools.study import statistics
from pertools.study.directions import each_way
from pertools.study.folder import read_table
from pertools.study.report.draft import MAX_LINES, Draft

MAX_SEEDS = 50
MAX_RECORDED = 20


def add_learning(draft: Draft) -> None:
    arms = draft.chosen(MAX_LINES, finished=True)
    if not arms or "curves" not in draft.tables:
        return
    learning = _read(draft, "curves", ["step", "value", *draft.strata], arms)
    if learning.empty:
        return
    learning = _down_to_tolerance(draft, learning)
    draft.page.section("Learning")
    _say_what_is_shown(draft, arms)
    step_label = draft.meta["step_label"]
    if draft.task and len(shared := draft.on_shared_tasks(learning)):
        _sample_efficiency(draft, shared)
    draw = partial(
        curves.learning_curves, label=draft.meta["curve_label"], step_label=step_label,
        log_scale=draft.meta["log_scale"],
    )  # fmt: skip
    draft.page.figure(
        "learning_curves", "Learning curves",
        "A line is the interquartile mean over seeds and a band its 95% interval. A run "
        "that has ended keeps its last value."
        + " One that converged stays at the tolerance." * ("cliffwalk" in draft.workloads.values()),
        draft.task_panels(learning, draw), columns=2, height=3.0 if draft.task else 3.6,
    )  # fmt: skip


def _down_to_tolerance(draft: Draft, learning: pd.DataFrame) -> pd.DataFrame:
    """Curves stored by 0.2 or earlier end where a Cliffwalk overshot, which is no merit."""
    tasks = [task for task, workload in draft.workloads.items() if workload == "cliffwalk"]
    if not tasks:
        return learning
    keys = ["arm", *draft.strata]
    tolerances = learning[keys].merge(draft.raw.drop_duplicates(keys), "left")["tolerance"]
    stops = learning[draft.task].isin(tasks) if draft.task else True
    floor = np.where(stops, tolerances.to_numpy(float), -np.inf)
    return learning.assign(value=np.maximum(learning["value"], floor))


def _sample_efficiency(draft: Draft, learning: pd.DataFrame) -> None:
    values, task = learning.assign(score=learning["value"]), draft.strata[0]
    reading = (
        "The interquartile mean over seeds and tasks of the normalised curves, with 95% bands."
    )
    if draft.meta["curve_is_score"]:
        scaled, label = draft.normalized(values), f"normalised {draft.meta['curve_label']}"
    else:
        scaled = each_way(draft.meta, statistics.normalize, values, by=task)
        label = f"progress in {draft.meta['curve_label']}"
        reading += " On each task the worst point of any curve counts as 0 and the best as 1."
    learning, step_label = learning.assign(value=scaled), draft.meta["step_label"]
    lengths = learning.groupby(task, dropna=False)["step"].transform("max")
    if lengths.max() > 1.1 * lengths.min() > 0:
        learning = learning.assign(step=learning["step"] / lengths)
        step_label = "share of each task's training"
    table = statistics.sample_efficiency(learning, strata=task, resamples=500)
    draft.export("sample_efficiency", table)
    draw = partial(tasks.sample_efficiency, draft.styled(table), label=label, step_label=step_label)
    draft.page.figure("sample_efficiency", "Sample efficiency", reading, [draw], height=3.6)


def read_recordings(draft: Draft) -> Tables:
    """The recorder's tables for the first task, and for as many arms as figures can show."""
    # Figures with a line an arm take the first few.
    first = draft.chosen(MAX_LINES, finished=True)
    arms = list(dict.fromkeys(first + draft.chosen(MAX_RECORDED, finished=True)))[:MAX_RECORDED]
    one_task = [(draft.task, "==", draft.tasks[0])] if draft.task else []
    tables = {
        name: _read(draft, name, LAYOUTS[name].names or (), arms, *one_task)
        for name in draft.tables
        if name in LAYOUTS and arms
    }
    return {name: table for name, table in tables.items() if len(table)}


def add_recorded_histograms(draft: Draft, tables: Tables) -> None:
    if not tables:
        return
    draft.page.section("What was replayed")
    add_histograms(draft.page, tables)
    if draft.task:
        draft.page.text(
            f"The recorder's figures show {draft.tasks[0]} alone. Its tables hold every task."
        )
    arms = {arm for table in tables.values() for arm in table["arm"].unique()}
    _say_what_is_shown(draft, list(arms))


def _say_what_is_shown(draft: Draft, arms: list[str]) -> None:
    draft.say_if_chosen(len(arms), "The figures from here on show at most")
    if draft.runs["seed"].nunique() > MAX_SEEDS:
        draft.page.text(f"The figures from here on show the first {MAX_SEEDS} seeds.")


def _read(
    draft: Draft, name: str, columns: Sequence[str], arms: list[str], *filters: Any
) -> pd.DataFrame:
    """Only the rows that are drawn: a large study's tables need not fit in memory."""
    labels = [label for label, arm in draft.arm_of.items() if arm in arms]
    seeds = sorted(draft.runs["seed"].unique().tolist())[:MAX_SEEDS]
    wanted = [("arm", "in", labels), ("seed", "in", seeds), *filters]
    table = draft.arranged(read_table(draft.folder, name, ["arm", "seed", *columns], wanted))
    order = table["arm"].map({arm: index for index, arm in enumerate(arms)})
    return draft.styled(table.iloc[np.lexsort((table["seed"], order))])
