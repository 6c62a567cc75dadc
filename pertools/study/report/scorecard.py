"""Where each arm beats its baseline, task by task, and what its controls say of the reason."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from pertools.study import statistics
from pertools.study.definition.controls import FRESH, MEAN_WEIGHT, SAME_OBJECTIVE
from pertools.study.report.standings import Standings
from pertools.support.bootstrap import CONFIDENCE

MAX_COLUMNS = 16
MEASURES = ["difference", "low", "high", "verdict"]
CONDITIONS = {
    SAME_OBJECTIVE: "when only the objective is kept",
    MEAN_WEIGHT: "when the weights have mean 1",
}


class Scorecard:
    """A study's verdicts by task. Controls are judged apart, so they cost the arms no power."""

    def __init__(self, standings: Standings) -> None:
        self.standings = standings
        self.control_of = {
            standings.arm_of[label]: (standings.arm_of[arm], control)
            for label, (arm, control) in standings.meta.get("controls", {}).items()
        }

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per task and arm. The error rate holds for all rows together."""
        columns = ["task", "arm", "baseline", *MEASURES, "probability"]
        return self.standings.differences_by_task[columns]

    @cached_property
    def controls(self) -> pd.DataFrame:
        """A row per task, arm and control: how it differs from the arm, and from the baseline."""
        rows = [
            (task, arm, control, label, self.standings.baselines.get(arm, arm))
            for task in self.standings.tasks or [None]
            for label, (arm, control) in self.control_of.items()
        ]
        pairs = [(task, label, arm) for task, arm, _, label, _ in rows]
        pairs += [(task, label, baseline) for task, _, _, label, baseline in rows]
        compared = self._compare(pairs)
        table = pd.DataFrame(rows, columns=["task", "arm", "control", "label", "baseline"])
        from_baseline = compared.set_axis(compared.index - len(rows))
        table = table.join(compared.add_suffix("_from_arm"), how="inner")
        table = table.join(from_baseline.add_suffix("_from_baseline"), how="inner")
        return table.drop(columns="label").reset_index(drop=True)

    def _compare(self, pairs: Sequence[tuple[Any, str, str]]) -> pd.DataFrame:
        """For each (task, arm, other arm) that has runs, a row with its place as the index."""
        standings = self.standings
        runs = standings.runs[["seed", "score", "status"]]
        tasks = standings.runs[standings.task] if standings.task else [None] * len(runs)
        found: dict[tuple[Any, str], list[int]] = {}
        for row, key in enumerate(zip(tasks, standings.runs["arm"], strict=True)):
            found.setdefault(key, []).append(row)
        sides = []
        rivals = {}
        for place, (task, arm, other) in enumerate(pairs):
            if (task, arm) in found and (task, other) in found:
                rivals[str(place)] = f"other {place}"
                sides.append(runs.iloc[found[task, arm]].assign(arm=str(place)))
                sides.append(runs.iloc[found[task, other]].assign(arm=f"other {place}"))
        if not rivals:
            return pd.DataFrame(columns=MEASURES, index=pd.RangeIndex(0))
        table = statistics.differences(
            pd.concat(sides, ignore_index=True), rivals, higher_is_better=standings.higher,
            looks=standings.looks,
        )  # fmt: skip
        return table[MEASURES].set_axis(table["arm"].astype(int).to_numpy())

    @property
    def reading(self) -> str:
        rivals = self.table["baseline"].unique()
        arms = self.table["arm"].nunique()
        return (
            f"Each arm against {rivals[0] if len(rivals) == 1 else 'its baseline'}, with the "
            f"difference in {self.standings.scale['label']}. The chance of any false verdict is at "
            f"most {1 - CONFIDENCE:.0%}. Unclear does not mean equal."
        ) + f" These are the first {MAX_COLUMNS} of {arms:,} arms." * (arms > MAX_COLUMNS)

    def cells(self) -> pd.DataFrame:
        """Tasks by arms, each cell such as "better +0.21". Empty for a study without tasks."""
        if not self.standings.task or self.table.empty:
            return pd.DataFrame()
        table = self.table.assign(
            cell=self.table["verdict"] + " " + self.table["difference"].map(_signed)
        )
        if table.duplicated(["task", "arm"]).any():
            table["arm"] += " against " + table["baseline"]
        wide = table.pivot(index="task", columns="arm", values="cell")
        wide = wide.loc[table["task"].unique(), table["arm"].unique()[:MAX_COLUMNS]]
        return wide.fillna("no runs").rename_axis(index=None, columns=None)

    def explanations(self) -> list[str]:
        """A sentence for each gain or loss that has controls."""
        if not self.control_of:
            return []
        sentences = []
        for row in self.table[self.table["verdict"] != "unclear"].itertuples():
            controls = self.controls[self.controls["arm"] == row.arm]
            if self.standings.task:
                controls = controls[controls["task"] == row.task]
            if len(controls):
                where = f" on {row.task}" * bool(self.standings.task)
                effect = "gain" if row.verdict == "better" else "loss"
                shown = "; ".join(_shown(str(row.verdict), controls))
                sentences.append(f"The {effect} of {row.arm}{where}: {shown}.")
        return sentences or ["No arm has a clear gain or loss for the controls to explain."]


def _signed(difference: float) -> str:
    return f"{difference:+.2f}" if abs(difference) >= 0.01 else f"{difference:+.1g}"


def _shown(verdict: str, controls: pd.DataFrame) -> Iterator[str]:
    """Only a clear difference counts as evidence: an unclear one never shows that nothing moved."""
    for row in controls.itertuples():
        moved = row.verdict_from_arm != "unclear"
        if row.control == FRESH:
            yield (
                f"fresh priorities make the arm {row.verdict_from_arm}"
                if moved
                else "the controls cannot tell whether fresh priorities change it"
            )
            continue
        condition = CONDITIONS[str(row.control)]
        shrinks = moved and row.verdict_from_arm != verdict
        if row.verdict_from_baseline == verdict:
            yield f"it stays{', though smaller,' * shrinks} {condition}"
        elif row.verdict_from_baseline != "unclear":
            yield f"it is reversed {condition}"
        elif shrinks:
            yield f"it goes {condition}"
        else:
            yield f"the controls cannot tell whether it stays {condition}"
