"""A study's runs as its findings and figures compare them."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pertools.study import statistics
from pertools.study.directions import each_way, is_higher_better
from pertools.study.folder import Meta, read_table, table_names
from pertools.support.bootstrap import RESAMPLES

NORMALIZED = "normalised score"


class Standings:
    """The runs of a results folder, and the statistics that several parts of a report need.

    Tasks, and likewise the values of a grid over `env`, are never pooled raw: `task` then names
    their column, and `runs` has normalised scores of which higher is better. `raw` has the scores
    as they are. Give it to judge runs of which the folder has no table yet.
    """

    def __init__(
        self, folder: Path, meta: Meta, raw: pd.DataFrame | None = None, resamples: int = RESAMPLES
    ) -> None:
        self.folder = folder
        self.meta = meta
        self.tables = table_names(folder, meta) if raw is None else []
        self.resamples = resamples
        self.tuned = meta["tuning"]["factors"] if "tuning" in self.tables else []
        raw = read_table(folder, "runs") if raw is None else raw
        self.looks = math.ceil(meta["max_seeds"] / meta["seeds_a_round"])
        first = meta.get("first_verdicts")
        self.seeds_added_to = first if first and first < len(meta["seeds"]) else None
        self.factors = [f for f in meta["factors"] if f in raw and raw[f].nunique(False) > 1]
        self.task = "task" if meta["tasks"] else "env" if "env" in self.factors else None
        self.strata = [self.task] if self.task else []
        self.factors = [factor for factor in self.factors if factor != self.task]
        # For each label in the tables, the arm that it is a part of.
        self.arm_of = {label: label for label in meta["arms"]}
        if self.task == "env":
            for label, env in raw[["arm", "env"]].drop_duplicates().itertuples(index=False):
                self.arm_of[label] = f"{label} ".replace(f" env={env} ", " ", 1)[:-1]
        self.raw = self.arranged(raw)
        self.tasks = self.raw[self.task].unique().tolist() if self.task else []
        self.raw_scale = {"label": meta["score_label"], "log_scale": meta["log_scale"]}
        self.runs, self.higher, self.scale = self.raw, meta["higher_is_better"], self.raw_scale
        if self.task:
            self.runs = self.raw.assign(score=self.normalized(self.raw))
            self.higher, self.scale = True, {"label": NORMALIZED, "log_scale": False}
        self.ratio = bool(self.scale["log_scale"] and not (self.runs["score"] <= 0).any())

    def arranged(self, table: pd.DataFrame) -> pd.DataFrame:
        """A table of the folder with the report's arms, in the study's order."""
        labels = table["arm"].astype(object)
        order = labels.map({label: index for index, label in enumerate(self.arm_of)})
        return table.assign(arm=labels.map(self.arm_of)).iloc[np.argsort(order, kind="stable")]

    @cached_property
    def ranges(self) -> dict[object, tuple[float, float]]:
        """For each task, its worse and its better end: those given, or else its runs'."""
        ranges = {}
        for task, scores in self.raw.groupby(self.task, sort=False, dropna=False)["score"]:
            ends = self.meta["tasks"].get(task) or (scores.min(), scores.max())
            worse, better = sorted(ends, reverse=not is_higher_better(self.meta, task))
            ranges[task] = worse, better
        return ranges

    def normalized(self, table: pd.DataFrame) -> pd.Series:
        ranges = {task: self.ranges[task] for task in table[self.strata[0]].unique()}
        return statistics.normalize(table, ranges, by=self.strata[0])

    def cases(self, table: pd.DataFrame) -> pd.Series:
        """Each row's arm and task, such as "rank on pong"."""
        return table["arm"] + (" on " + table[self.task].astype(str) if self.task else "")

    def on_shared_tasks(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows of the tasks that all of the table's arms have, since only those pool."""
        if not self.task:
            return table
        arms = table.groupby(self.task, dropna=False)["arm"].transform("nunique")
        return table[arms == table["arm"].nunique()]

    @cached_property
    def pooled(self) -> pd.DataFrame:
        pooled = self.on_shared_tasks(self.runs)
        if pooled.empty:
            raise ValueError(f"no {self.task} has runs of every arm, so they cannot be compared")
        return pooled

    @property
    def asks_questions(self) -> bool:
        """Whether each of several tasks asks its own question. Their pool then answers none."""
        return len(self.tasks) > 1 and set(self.tasks) <= set(self.meta.get("questions", ()))

    @cached_property
    def workloads(self) -> dict[Any, str]:
        """By task, which is None for a study without any."""
        return {
            point["columns"].get(self.task): point.get("workload", self.meta["workload"])
            for point in self.meta["points"]
        }

    @cached_property
    def summary(self) -> pd.DataFrame:
        return statistics.summary(self.pooled, strata=self.strata, higher_is_better=self.higher)

    @cached_property
    def summary_by_task(self) -> pd.DataFrame:
        """Of the scores as they are."""
        return each_way(self.meta, statistics.summary, self.raw, by=[*self.strata, "arm"])

    @cached_property
    def ranked(self) -> pd.DataFrame:
        return self.summary.sort_values("iqm", ascending=not self.higher, kind="stable")

    @cached_property
    def baselines(self) -> dict[str, str]:
        """Each arm's first baseline, as far as both have runs. Without any, the first arm is."""
        arms = self.runs["arm"].unique().tolist()
        return self._present(self.meta["baselines"]) or dict.fromkeys(arms[1:], arms[0])

    def _present(self, baselines: dict[str, str]) -> dict[str, str]:
        wanted = {self.arm_of[arm]: self.arm_of.get(other) for arm, other in baselines.items()}
        present = set(self.runs["arm"])
        return {a: b for a, b in wanted.items() if b and a != b and present.issuperset((a, b))}

    @cached_property
    def compared(self) -> dict[str, list[str]]:
        """Each arm's baselines. Controls are judged apart, so that they cost the arms no power."""
        controls = {self.arm_of[label] for label in self.meta.get("controls", ())}
        found: dict[str, list[str]] = {}
        for each in [self.baselines, *map(self._present, self.meta["more_baselines"])]:
            for arm, baseline in each.items():
                if arm not in controls:
                    found.setdefault(arm, []).append(baseline)
        return found

    @cached_property
    def comparisons(self) -> int:
        """The rows that share the error rate: those of each task, and those over all tasks."""
        scopes = len(self.tasks) + 1 if len(self.tasks) > 1 else 1
        return max(1, scopes * sum(map(len, self.compared.values())))

    def _judge(self, runs: pd.DataFrame, strata: list[str]) -> pd.DataFrame:
        present = set(runs["arm"])
        compared = {arm: [b for b in of if b in present] for arm, of in self.compared.items()}
        return statistics.differences(
            runs[["arm", *strata, "seed", "score", "status"]],
            {arm: baselines for arm, baselines in compared.items() if baselines},
            strata=strata, ratio=self.ratio, higher_is_better=self.higher,
            comparisons=self.comparisons, looks=self.looks, resamples=self.resamples,
        )  # fmt: skip

    @cached_property
    def differences(self) -> pd.DataFrame:
        """A row per arm and baseline, over all tasks."""
        return self._judge(self.pooled, self.strata)

    @cached_property
    def differences_by_task(self) -> pd.DataFrame:
        """A row per `task`, arm and baseline. Without tasks, `task` is None."""
        if not self.task:
            return self.differences.assign(task=None)
        tasks = self.runs.groupby(self.task, sort=False, dropna=False)
        tables = [self._judge(runs, []).assign(task=task) for task, runs in tasks]
        return pd.concat([t for t in tables if len(t)] or tables[:1], ignore_index=True)

    @cached_property
    def tuning(self) -> pd.DataFrame:
        """A row per arm, task and point that was tried: its IQM, and whether it is `chosen`."""
        if "tuning" not in self.tables:
            return pd.DataFrame()
        runs = self.arranged(read_table(self.folder, "tuning"))
        by = ["arm", *self.strata, *self.tuned]
        return each_way(self.meta, statistics.summary, runs, by=by, resamples=500)

    def tried(self, setting: str) -> pd.DataFrame:
        """The rows of `tuning` that show this setting's effect.

        On a grid only this setting differs from the chosen point. Over ranges, all do.
        """
        keys = ["arm", *self.strata]
        rows = self.tuning
        if not self.meta["tuning"].get("spread"):
            others = [*keys, *(name for name in self.tuned if name != setting)]
            rows = rows.merge(rows.loc[rows["chosen"], others])
        texts = rows[setting].astype(object).map(str)  # None is a value too.
        values = texts.groupby([rows[key] for key in keys], dropna=False)
        return rows[values.transform("nunique") > 1]

    def rivals(self, table: pd.DataFrame) -> list[pd.Series]:
        """Keys that group a table's rows by what they are compared with: baseline and task."""
        baselines = table["arm"].map(lambda arm: self.baselines.get(arm, arm))
        return [baselines, *(table[name] for name in self.strata)]

    @cached_property
    def differing(self) -> pd.DataFrame:
        """A row per arm and task, with each setting in which arms of one baseline differ.

        None is a value, and NaN stands for a setting that the arm does not have.
        """
        points = pd.DataFrame([point["columns"] for point in self.meta["points"]], dtype=object)
        # A control differs from its arm by design.
        points = self.arranged(points[~points["arm"].isin(list(self.meta.get("controls", ())))])
        settings = points.drop(columns=["arm", "name", *self.strata])
        texts = settings.map(lambda value: repr(float(value) if type(value) is int else value))
        counts = texts.groupby(self.rivals(points)).nunique().max()
        return points[["arm", *self.strata, *settings.columns[counts > 1]]]
