"""A study's runs as its findings and figures compare them."""

from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from pertools.study import statistics
from pertools.study.folder import Meta, read_table, table_names

NORMALIZED = "normalised score"


class Standings:
    """The runs of a results folder, and the statistics that several parts of a report need.

    Tasks, and likewise the values of a grid over `env`, are never pooled raw: `task` then names
    their column, and `runs` has normalised scores of which higher is better. `raw` has the scores
    as they are.
    """

    def __init__(self, folder: Path, meta: Meta) -> None:
        self.folder = folder
        self.meta = meta
        self.tables = table_names(folder, meta)
        self.tuned = meta["tuning"]["factors"] if "tuning" in self.tables else []
        raw = read_table(folder, "runs")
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
            worse, better = sorted(ends, reverse=not self.meta["higher_is_better"])
            ranges[task] = worse, better
        return ranges

    def normalized(self, table: pd.DataFrame) -> pd.Series:
        return statistics.normalize(table, self.ranges, by=self.strata[0])

    @cached_property
    def summary(self) -> pd.DataFrame:
        return statistics.summary(self.runs, strata=self.strata, higher_is_better=self.higher)

    @cached_property
    def ranked(self) -> pd.DataFrame:
        return self.summary.sort_values("iqm", ascending=not self.higher, kind="stable")

    @cached_property
    def baselines(self) -> dict[str, str]:
        """Each arm's baseline, as far as both have runs. Without any, the first arm is."""
        arms = self.runs["arm"].unique().tolist()
        named = self.meta["baselines"]
        wanted = {self.arm_of[arm]: self.arm_of.get(other) for arm, other in named.items()}
        present = set(arms)
        found = {a: b for a, b in wanted.items() if b and a != b and present.issuperset((a, b))}
        return found or dict.fromkeys(arms[1:], arms[0])

    @cached_property
    def differences(self) -> pd.DataFrame:
        return statistics.differences(
            self.runs, self.baselines, strata=self.strata, ratio=self.ratio,
            higher_is_better=self.higher,
        )  # fmt: skip

    @cached_property
    def tuning(self) -> pd.DataFrame:
        """A row per arm, task and point that was tried: its IQM, and whether it is `chosen`."""
        if "tuning" not in self.tables:
            return pd.DataFrame()
        runs = self.arranged(read_table(self.folder, "tuning"))
        return statistics.summary(
            runs, by=["arm", *self.strata, *self.tuned], resamples=500,
            higher_is_better=self.meta["higher_is_better"],
        )  # fmt: skip

    def tried(self, setting: str) -> pd.DataFrame:
        """The rows of `tuning` in which only this setting differs from the chosen point."""
        keys = ["arm", *self.strata]
        others = [*keys, *(name for name in self.tuned if name != setting)]
        rows = self.tuning.merge(self.tuning.loc[self.tuning["chosen"], others])
        return rows[rows.groupby(keys, dropna=False)["arm"].transform("size") > 1]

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
        points = self.arranged(points)
        settings = points.drop(columns=["arm", "name", *self.strata])
        texts = settings.map(lambda value: repr(float(value) if type(value) is int else value))
        counts = texts.groupby(self.rivals(points)).nunique().max()
        return points[["arm", *self.strata, *settings.columns[counts > 1]]]
