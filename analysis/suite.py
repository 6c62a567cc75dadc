"""Prints the suite's tables for docs/results.md and the README, and its findings.

python -m analysis.suite
"""

import pandas as pd

from analysis.studies import load
from pertools.study.report.standings import Standings

BUILT_IN = ["uniform", "proportional", "rank-based", "deque-priority", "dict-priority"]


def cell(verdict: str, difference: float) -> str:
    text = f"{difference:+.2f}".replace("-", "−") if round(difference, 2) else "0.00"
    return text if verdict == "unclear" else f"**{text}**"


def markdown(rows: pd.DataFrame, index: str, columns: str) -> str:
    """A table of differences, in bold where they have a verdict. Rows that share a cell stack."""
    rows = rows.assign(cell=list(map(cell, rows["verdict"], rows["difference"])))
    wide = rows.pivot_table("cell", index, columns, aggfunc="<br>".join, sort=False)
    head, *body = (f"| {' | '.join(line)} |" for line in [[index, *wide], *wide.itertuples()])
    return "\n".join([head, "|---" * (1 + wide.shape[1]) + "|", *body])


def scorecards() -> dict[str, str]:
    """By the page that shows each. The README's arms are judged alone, as the built-in study's."""
    results = load("suite")
    runs = results.table("runs")
    built_in = Standings(results.folder, results.meta, runs[runs.arm.isin(BUILT_IN)])
    return {
        "README.md": markdown(built_in.differences_by_task, "task", "arm"),
        "docs/results.md": markdown(results.scorecard(), "arm", "task"),
    }


def controls() -> str:
    """Each control's difference from the baseline."""
    table = load("suite").table("controls")
    table.columns = table.columns.str.removesuffix("_from_baseline")
    return markdown(table, "arm", "task")


if __name__ == "__main__":
    print(*scorecards().values(), controls(), sep="\n\n", end="\n\n")
    print(*load("suite").findings(), sep="\n")
