"""Where each arm beats its baseline, task by task."""

import pandas as pd

from pertools.study.report.standings import Standings
from pertools.study.report.wording import brief_difference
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
    table = standings.differences_by_task
    rivals = table["baseline"].unique()
    parts = [
        f"Each arm against {rivals[0] if len(rivals) == 1 else 'its baseline'}, with the "
        f"difference in {standings.scale['label']}. Unclear does not mean equal."
    ]
    if standings.meta.get("seeds_added_to"):
        parts.append("Seeds were added after earlier verdicts, so no error rate is promised.")
    else:
        parts.append(f"The chance of any false verdict is at most {1 - CONFIDENCE:.0%}.")
    if table["seeds"].min() < (fewest := fewest_seeds(table["level"].iloc[0])):
        parts.append(f"A verdict takes at least {fewest} seeds, which some cells lack.")
    if failed := int((standings.runs["status"] == "failed").sum()):
        parts.append(f"{counted(failed, 'run')} failed: see the findings.")
    if (count := sum(map(len, standings.compared.values()))) > MAX_COLUMNS:
        parts.append(f"These are the first {MAX_COLUMNS} of {count:,} columns.")
    return " ".join(parts)
