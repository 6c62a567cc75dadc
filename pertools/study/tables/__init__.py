"""Findings and a report for runs that were made elsewhere."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pertools.study.definition.grid import Task
from pertools.study.folder import (
    FORMAT,
    FORMAT_VERSION,
    Meta,
    begin,
    claim,
    first_verdicts,
    read_meta,
    write_meta,
    write_whole,
)
from pertools.study.results import Results
from pertools.study.settings import Labels, build, table, text
from pertools.study.tables.runs import read_curves, read_runs
from pertools.study.tables.source import Source, Table
from pertools.support.checks import suggestion, true_or_false

WORKLOAD = "a table of scores"


def from_tables(
    runs: Table,
    curves: Table | None = None,
    *,
    out: str | os.PathLike[str],
    baseline: str | Sequence[str] | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    name: str | None = None,
    arm: str = "arm",
    seed: str = "seed",
    score: str = "score",
    task: str | None = None,
    step: str = "step",
    value: str | None = None,
    report: bool = True,
    **labels: Any,
) -> Results:
    """`Results`, with findings and a report, for a table that has a row per run.

    A run has failed if it has no finite score, or if a column `state` or `status` says so. Arms
    that have the same seeds are taken to share them.

    >>> import pandas as pd
    >>> from pertools import study
    >>> runs = pd.DataFrame({"arm": ["old", "new"] * 5, "seed": range(10), "score": [1, 3] * 5})
    >>> study.from_tables(runs, out="results", report=False).findings()[0][:35]
    'Compared with old, 1 arm is better.'

    Args:
        runs: A DataFrame, or a CSV or Parquet file, with `arm`, `seed`, `score` and perhaps `task`.
        curves: Likewise, with a row per run and `step`, and its `value`. Rows that share a step are
            averaged. A chart that W&B exported will do too, if `runs` has each run's `Name`.
        out: A new or empty folder, or one that this function wrote before.
        baseline: An arm, or a list of arms. By default the one called uniform, or else the first.
        ranges: By task, the scores that count as 0 and 1. By default its worst and best run.
        name: The report's title. By default the file's name.
        arm: The name of that column, if it is another. Likewise `seed`, `score`, `task`, `step`
            and `value`.
        report: Whether to draw the figures and write `report.html`. Default True.
        **labels: The keys of a study's `[report]`, such as `higher_is_better=False`.
    """
    names = {"arm": arm, "seed": seed, "score": score, "task": task, "step": step, "value": value}
    wanted = [text(role, given) for role, given in names.items() if given is not None]
    defaults = {"score_label": score, "curve_label": value or score, "step_label": step}
    described = build(Labels, "from_tables", defaults | labels)
    true_or_false("report", report)
    if not os.fspath(out):
        raise ValueError("the results folder has no name")
    source = Source("runs", runs, wanted)
    tables = {"runs": read_runs(source, names)}
    if curves is not None:
        of_curves = Source("curves", curves, wanted)
        tables["curves"] = read_curves(of_curves, names, tables["runs"], source)
    tables = _with_whole_seeds(tables)
    meta = {
        **_design(tables["runs"], baseline),
        **vars(described),
        "name": source.path.stem if name is None else text("name", name),
        "tasks": _tasks(tables["runs"], ranges, described.higher_is_better),
    }
    tables["runs"] = _as_a_study(tables["runs"], meta)
    results = _store(Path(out).expanduser().absolute(), meta, tables)
    if report:
        results.report()
    return results


def _with_whole_seeds(tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Seeds that are no whole numbers are numbered, and kept as `seed_name`."""
    seeds = sorted(set(tables["runs"]["seed"]))
    if all(seed.isdecimal() and int(seed) < 2**63 for seed in seeds):
        return {name: t.assign(seed=t["seed"].map(int)) for name, t in tables.items()}
    numbers = {seed: number for number, seed in enumerate(seeds)}
    return {
        n: t.assign(seed=t["seed"].map(numbers), seed_name=t["seed"]) for n, t in tables.items()
    }


def _design(runs: pd.DataFrame, baseline: Any) -> Meta:
    arms = runs["arm"].unique().tolist()
    if baseline is None:
        baseline = next((arm for arm in arms if arm.lower() == "uniform"), arms[0])
    listed = baseline if isinstance(baseline, list | tuple) else [baseline]
    baselines = list(dict.fromkeys(map(str, listed)))
    if not baselines:
        raise ValueError("the list of baselines is empty: name one arm or more")
    for other in baselines:
        if other not in arms:
            raise ValueError(f"the baseline {other!r} is no arm: {suggestion(other, arms)}")
    first, *more = ({a: a if a in baselines else other for a in arms} for other in baselines)
    seeds = sorted(runs["seed"].unique().tolist())
    cells = runs.filter(["arm", "task"]).drop_duplicates().to_dict("records")
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "workload": WORKLOAD,
        "baseline": baselines[0],
        "baselines": first,
        "more_baselines": more,
        "arms": arms,
        "factors": [],
        "seeds": seeds,
        "seeds_a_round": len(seeds),
        "max_seeds": len(seeds),
        "planned": len(runs),
        "points": [{"key": "", "columns": {**cell, "name": cell["arm"]}} for cell in cells],
        "tuning": {"factors": [], "seeds": [], "points": []},
    }


def _tasks(runs: pd.DataFrame, ranges: Any, higher_is_better: bool) -> dict[str, Any]:
    tasks: dict[str, Any] = dict.fromkeys(runs.get("task", ()))
    for name, ends in table("ranges", ranges).items():
        if str(name) not in tasks:
            raise ValueError(f"ranges has {name!r}, which no run has: {suggestion(name, tasks)}")
        task = Task.read({"name": str(name), "range": ends}, higher_is_better=higher_is_better)
        tasks[task.name] = task.range and list(task.range)
    if tasks and runs.groupby("task")["arm"].nunique().max() < runs["arm"].nunique():
        raise ValueError("no task has runs of every arm: keep only arms that share a task")
    return tasks


def _as_a_study(runs: pd.DataFrame, meta: Meta) -> pd.DataFrame:
    from pertools.study.statistics import normalize  # Workers need no Matplotlib.

    if meta["tasks"]:
        scaled = normalize(runs, meta["tasks"], higher_is_better=meta["higher_is_better"])
        runs = runs.assign(normalized=scaled)
    # The scheme gives an arm its colour.
    return runs.assign(name=runs["arm"], scheme=runs["arm"], weight_mean=np.nan)


def _store(folder: Path, meta: Meta, tables: dict[str, pd.DataFrame]) -> Results:
    with claim(folder):
        earlier = read_meta(folder)
        if earlier and earlier["workload"] != WORKLOAD:
            raise ValueError(f"{folder} holds a study that pertools ran: name another folder")
        meta = meta | {"first_verdicts": first_verdicts(earlier, meta)}
        begin(folder, meta)
        for name, frame in tables.items():
            write_whole(folder / f"{name}.parquet", frame.to_parquet(index=False))
        meta |= {"tables": list(tables), "report_files": [], "finished": meta["planned"]}
        write_meta(folder, meta)
    return Results(folder, meta)
