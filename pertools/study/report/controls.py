"""How control arms differ from their arms and baselines, and what that says of each effect."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from pertools.study import statistics
from pertools.study.definition.controls import FRESH, MEAN_WEIGHT, SAME_OBJECTIVE
from pertools.study.report.standings import Standings
from pertools.study.report.wording import brief_difference

MEASURES = ["difference", "low", "high", "verdict"]
CONDITIONS = {
    MEAN_WEIGHT: "when the weights have mean 1",
    SAME_OBJECTIVE: "when only the objective is kept",
}
CAUSES = {
    (MEAN_WEIGHT, "goes"): ", so it comes from their scale",
    (MEAN_WEIGHT, "mostly goes"): ", so it comes mostly from their scale",
    (SAME_OBJECTIVE, "goes"): ", so it comes from the sampling",
    (SAME_OBJECTIVE, "mostly goes"): ", so it comes mostly from the sampling",
    # It may come from the objective, or from what else the control keeps, such as the eviction.
    (SAME_OBJECTIVE, "stays"): ", so it does not need the sampling",
}
# An effect has gone if a control clearly loses some of it, and keeps less than this share.
GONE = 0.25


def compared(standings: Standings) -> pd.DataFrame:
    """A row per task, arm and control. Its verdicts share an error rate of their own."""
    arm_of = standings.arm_of
    named = [
        (arm_of[label], arm_of[arm], control, standings.baselines.get(arm_of[arm], arm_of[arm]))
        for label, (arm, control) in standings.meta.get("controls", {}).items()
    ]
    controls = pd.DataFrame(named, columns=["label", "arm", "control", "baseline"])
    controls = controls.drop_duplicates()
    runs = standings.runs
    by_task = (
        dict(list(runs.groupby(standings.task, sort=False))) if standings.task else {None: runs}
    )
    present = {task: controls[controls["label"].isin(own["arm"])] for task, own in by_task.items()}
    comparisons = 2 * sum(map(len, present.values()))
    tables = []
    for task, own in by_task.items():
        table = present[task].assign(task=task)
        for rival in ("arm", "baseline"):
            judged = table[table[rival].isin(own["arm"])]
            found = statistics.differences(
                own[["arm", "seed", "score", "status"]],
                dict(zip(judged["label"], judged[rival], strict=True)),
                higher_is_better=standings.higher, comparisons=comparisons, looks=standings.looks,
            )  # fmt: skip
            measures = found.set_index("arm")[MEASURES].add_suffix(f"_from_{rival}")
            table = table.join(measures, on="label")
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    return table[["task", *table.columns.drop(["task", "label"])]]


def explanations(standings: Standings, controls: pd.DataFrame) -> list[str]:
    """A sentence for each gain or loss of an arm that has rows in `controls`."""
    table = standings.differences_by_task
    sentences = []
    for row in table[table["verdict"] != "unclear"].itertuples():
        own = controls[(controls["arm"] == row.arm) & (controls["baseline"] == row.baseline)]
        if standings.task:
            own = own[own["task"].astype(str) == str(row.task)]
        if len(own):
            effect = "gain" if row.verdict == "better" else "loss"
            where = f" on {row.task}" * bool(standings.task)
            shown = "; ".join(_shown(str(row.verdict), own))
            sentences.append(f"The {effect} of {row.arm}{where}: {shown}.")
    return sentences or ["No arm has a clear gain or loss for the controls to explain."]


def _shown(verdict: str, controls: pd.DataFrame) -> Iterator[str]:
    judged = controls.dropna(subset=["verdict_from_arm", "verdict_from_baseline"])
    by_control: dict[Any, Any] = {row.control: row for row in judged.itertuples()}
    cause = ""
    for control, condition in CONDITIONS.items():
        if (row := by_control.get(control)) is None:
            yield f"no run shows whether it stays {condition}"
        elif (fate := _fate(verdict, row)) is None:
            yield f"the controls cannot tell whether it stays {condition}"
        else:
            kept = row.difference_from_baseline
            sizes = " to ".join(map(brief_difference, (kept - row.difference_from_arm, kept)))
            # Reweighted draws change the weights' scale too, so an effect of that is named once.
            cause = "" if cause else CAUSES.get((control, fate), "")
            yield f"it {fate} {condition} ({sizes}){cause}"
    if (fresh := by_control.get(FRESH)) is None:
        yield "no run has fresh priorities"
    elif _scores_as_its_arm(fresh):
        yield "fresh priorities change nothing"
    elif fresh.verdict_from_arm == "unclear":
        yield "the controls cannot tell whether fresh priorities change it"
    else:
        change = brief_difference(fresh.difference_from_arm)
        yield f"fresh priorities make the arm {fresh.verdict_from_arm} ({change})"


def _scores_as_its_arm(control: Any) -> bool:
    """On every seed, as when a scheme has no weights to scale or reads no priorities."""
    return bool(control.low_from_arm == control.high_from_arm == 0)


def _fate(verdict: str, control: Any) -> str | None:
    """Only a verdict counts as evidence: an unclear difference never shows that nothing moved."""
    if _scores_as_its_arm(control):
        return "stays"
    if control.verdict_from_baseline not in (verdict, "unclear"):
        return "is reversed"
    remains = control.verdict_from_baseline == verdict
    if control.verdict_from_arm in (verdict, "unclear"):
        return "stays" if remains else None
    kept = control.difference_from_baseline
    effect = kept - control.difference_from_arm
    if kept * effect < GONE * effect**2:
        return "mostly goes" if remains else "goes"
    return "stays, though smaller," if remains else "shrinks"
