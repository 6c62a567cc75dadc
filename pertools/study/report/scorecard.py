"""Where each arm beats its baseline, task by task."""

from collections.abc import Iterator

import pandas as pd

from pertools.study.report.standings import Standings
from pertools.study.report.wording import brief_difference, joined
from pertools.study.settings import counted
from pertools.study.statistics.claims import fewest_seeds
from pertools.support.bootstrap import CONFIDENCE

MAX_COLUMNS = 16
COLUMNS = ["task", "arm", "baseline", "verdict", "probability", "difference", "low", "high"]


def rows(standings: Standings) -> pd.DataFrame:
    """A row per task, arm and baseline. The error rate holds for all rows together."""
    return standings.differences_by_task[COLUMNS]


def cells(standings: Standings) -> pd.DataFrame:
    """Tasks by arms, each cell such as "better +0.21". Empty for a study without tasks."""
    if not standings.task or (table := rows(standings)).empty:
        return pd.DataFrame()
    pairs = [(arm, baseline) for arm, of in standings.compared.items() for baseline in of]
    several = len(pairs) > len(standings.compared)
    texts = {
        (str(row.task), row.arm, row.baseline): f"{row.verdict} {brief_difference(row.difference)}"
        for row in table.itertuples()
    }
    columns = {
        arm + f" against {baseline}" * several: [
            texts.get((str(task), arm, baseline), "no result") for task in standings.tasks
        ]
        for arm, baseline in pairs[:MAX_COLUMNS]
    }
    return pd.DataFrame(columns, index=standings.tasks)


def caption(standings: Standings) -> str:
    """How to read the cells, with anything that must be known before trusting them."""
    rivals = standings.differences_by_task["baseline"].unique()
    parts = [
        f"Each arm against {rivals[0] if len(rivals) == 1 else 'its baseline'}, with the "
        f"difference in {standings.scale['label']}. Unclear does not mean equal.",
        *_assurance(standings),
    ]
    if failed := int((standings.runs["status"] == "failed").sum()):
        parts.append(f"{counted(failed, 'run')} failed: see the findings.")
    if (count := sum(map(len, standings.compared.values()))) > MAX_COLUMNS:
        parts.append(f"These are the first {MAX_COLUMNS} of {count:,} columns.")
    return " ".join(parts)


def _assurance(standings: Standings) -> Iterator[str]:
    table = standings.differences_by_task
    if standings.seeds_added_to:
        yield "Seeds were added after earlier verdicts, so no error rate is promised."
    else:
        yield f"The chance of any false verdict is at most {1 - CONFIDENCE:.0%}."
    if table["seeds"].min() < (fewest := fewest_seeds(table["level"].iloc[0])):
        yield f"A verdict on a task takes at least {fewest} seeds, which some arms lack."


def answers(standings: Standings) -> Iterator[str]:
    """The scorecard in words, for tasks that are not to be pooled. Losses come first."""
    table = rows(standings)
    if table.empty:
        yield "Nothing is compared: that takes two arms with finished runs."
        return
    opening = "Each task asks its own question, so the arms are judged task by task."
    yield " ".join([opening, *_assurance(standings)])
    for (arm, baseline), own in table.groupby(["arm", "baseline"], sort=False):
        clauses = [
            f"{verdict} on {joined(tasks, len(tasks))}"
            for verdict in ("worse", "better")
            if len(tasks := own.loc[own["verdict"] == verdict, "task"])
        ]
        shown = ", and ".join(clauses) or "not shown to be better or worse on any task"
        yield f"Compared with {baseline}, {arm} is {shown}."
