"""Someone's tables of runs and curves, in the columns that a study's own have."""

from typing import Any

import numpy as np
import pandas as pd

from pertools.study.tables.source import Source, plain
from pertools.support.checks import a_few

# A tracker keeps the last score that a crashed run logged, so only its state shows the failure.
STATUSES = {
    **dict.fromkeys(("", "ok", "finished", "completed", "complete", "done", "success"), "ok"),
    **dict.fromkeys(("failed", "crashed", "killed", "error", "timeout", "preempted"), "failed"),
    "unconverged": "unconverged",
}
# These names only ever lead to a message.
TASK_NAMES = ("env", "envid", "envname", "environment", "game", "taskname", "taskid")
TOTALS = ("total", "totals", "grandtotal", "sum", "average", "mean")


def read_runs(source: Source, names: dict[str, Any]) -> pd.DataFrame:
    """`arm`, perhaps `task`, `seed` as text, `score`, `status` and `error`."""
    runs = _keys(source, names)
    _check_no_totals(source)
    score = source.numbers(source.column("score", names["score"]))
    runs["score"] = score
    runs["status"] = "ok"
    runs["error"] = ""
    for name in ("state", "status"):
        at = source.find(name)
        if at is not None and name not in map(plain, names.values()):
            states = source.texts(at).str.lower()
            complaint = (
                f"is not the state of a run that has ended, such as {a_few([*STATUSES][1:], 20)}"
            )
            source.require(at, states.isin(STATUSES), complaint)
            runs["status"] = states.map(STATUSES).where(runs["status"] == "ok", runs["status"])
            runs["error"] = runs["error"].mask(states.map(STATUSES) == "failed", states)
    no_score = ~np.isfinite(score) & (runs["status"] != "failed")
    runs.loc[no_score, ["status", "error"]] = "failed", "no finite score"
    runs["score"] = score.where(runs["status"] != "failed")
    if "task" not in runs:
        _check_one_task(source, names)
    _check_one_row_a_seed(source, runs)
    return runs


def _keys(source: Source, names: dict[str, Any]) -> pd.DataFrame:
    keys = pd.DataFrame({"arm": source.labels(source.column("arm", names["arm"]))})
    task = source.column("task", names["task"]) if names["task"] else source.find("task")
    if task is not None:
        keys["task"] = source.labels(task)
    seeds = source.labels(source.column("seed", names["seed"]))
    return keys.assign(seed=seeds.map({seed: _seed(seed) for seed in seeds.unique()}))


def _seed(text: str) -> str:
    """One spelling for 1, 01 and 1.0."""
    whole, _, fraction = text.replace(",", ".").partition(".")
    is_whole = whole.isdecimal() and not fraction.strip("0") and len(fraction) != 3
    return str(int(whole)) if is_whole else text


def _check_no_totals(source: Source) -> None:
    """A spreadsheet's row of totals would pass for an arm with one run."""
    labels = source.texts(0).map(plain)
    is_total = labels.isin(TOTALS) & ~labels.duplicated(keep=False)
    source.require(0, ~is_total, "starts a row of totals; remove it, or rename it if it is a run")


def _check_one_task(source: Source, names: dict[str, Any]) -> None:
    used = {plain(name) for name in names.values()}
    for at, name in enumerate(source.names):
        if plain(name) in set(TASK_NAMES) - used and source.texts(at).nunique() > 1:
            raise ValueError(
                f"{source.path} has several values of {name!r}, whose scores cannot be pooled as "
                f"they are: pass --task {name!r}, or task= in Python"
            )


def _check_one_row_a_seed(source: Source, runs: pd.DataFrame) -> None:
    keys = runs.filter(["arm", "task", "seed"])
    repeated = keys[keys.duplicated()]
    if repeated.empty:
        return
    same = keys.eq(repeated.iloc[0]).all(axis=1)
    differing = [n for at, n in enumerate(source.names) if source.texts(at)[same].nunique() > 1]
    run = ", ".join(f"{key} {value!r}" for key, value in repeated.iloc[0].items())
    raise ValueError(
        f"{source.rows(list(keys.index[same][:2]))} both have {run}, but a seed is one run. They "
        f"differ in {a_few(differing) or 'nothing'}. Name a column of tasks with --task COLUMN, or "
        "task= in Python; average episodes or steps to one score; and drop runs that were repeated"
    )


def read_curves(
    source: Source, names: dict[str, Any], runs: pd.DataFrame, of_runs: Source
) -> pd.DataFrame:
    """The keys of `runs`, `step` and `value`. Rows that share a step are averaged."""
    keys = list(runs.filter(["arm", "task", "seed"]))
    step = source.numbers(source.column("step", names["step"]))
    charted = [name.removesuffix("__MIN") for name in source.names if name.endswith("__MIN")]
    if charted:
        curves = _from_chart(source, charted, step, runs[keys], of_runs)
    else:
        # A log often calls the curve what it calls the final score.
        lacking = names["value"] is None and source.find("value") is None
        usual = names["score"] if lacking and source.find(names["score"]) is not None else "value"
        value = source.numbers(source.column("value", names["value"] or usual))
        task = names["task"] or ("task" if "task" in runs else None)
        curves = _keys(source, names | {"task": task}).assign(step=step, value=value)
        if "task" in curves and "task" not in runs:
            raise ValueError(f"{source.path} has a column of tasks, but {of_runs.path} has none")
        known = pd.MultiIndex.from_frame(curves[keys]).isin(pd.MultiIndex.from_frame(runs[keys]))
        complaint = f"is, with this row's arm, no run of {of_runs.path}"
        source.require(source.column("seed", names["seed"]), known, complaint)
    curves = curves[np.isfinite(curves["step"]) & np.isfinite(curves["value"])]
    means = curves.groupby([*keys, "step"], as_index=False)["value"].mean()
    return runs[keys].merge(means)


def _from_chart(
    source: Source, columns: list[str], step: pd.Series, keys: pd.DataFrame, of_runs: Source
) -> pd.DataFrame:
    """A chart that W&B exported has a column for each run, called "NAME - METRIC"."""
    at = of_runs.find("Name")
    columns = [column for column in columns if not column.endswith(" - _step")]
    charted = [column.rpartition(" - ")[0] for column in columns]
    if len(set(charted)) < len(charted):
        raise ValueError(f"{source.path} has several columns for a run: export one metric's chart")
    curves = []
    for column, name in zip(columns, charted, strict=True):
        run = keys.iloc[:0] if at is None else keys[of_runs.texts(at) == name]
        if len(run) != 1:
            raise ValueError(
                f"{source.path} has a curve of {name!r}, which is the Name of {len(run)} runs in "
                f"{of_runs.path}: export the chart ungrouped, and give each run a name of its own"
            )
        value = source.numbers(source.column("value", column))
        curves.append(pd.DataFrame({**run.iloc[0], "step": step, "value": value}))
    return pd.concat(curves, ignore_index=True)
