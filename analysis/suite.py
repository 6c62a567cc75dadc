"""Prints the suite's tables for docs/results.md and the README, and its findings.

python -m analysis.suite
"""

import pandas as pd

from analysis.studies import load

SHOWN_IN_README = ["proportional", "rank-based", "deque-priority", "dict-priority"]
EXPLAINED = "proportional"


def cell(verdict: str, difference: float) -> str:
    text = f"{round(difference, 2):+z.2f}".replace("-", "−")
    return text if verdict == "unclear" else f"**{text}**"


def markdown(rows: pd.DataFrame, index: str, columns: str) -> str:
    """A table of differences, in bold where they have a verdict."""
    cells = map(cell, rows["verdict"], rows["difference"])
    wide = rows.assign(cell=list(cells)).pivot(index=index, columns=columns, values="cell")
    wide = wide.loc[rows[index].unique(), rows[columns].unique()]
    lines = [[index, *wide.columns], ["---"] * (1 + len(wide.columns)), *wide.itertuples()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables() -> dict[str, list[str]]:
    """By the page that shows them."""
    results = load("suite")
    scorecard = results.scorecard()
    controls = results.table("controls")
    own = scorecard[scorecard.arm == EXPLAINED].assign(control="as it is")
    explained = controls[controls.arm == EXPLAINED].rename(
        columns={"verdict_from_baseline": "verdict", "difference_from_baseline": "difference"}
    )
    return {
        "README.md": [markdown(scorecard[scorecard.arm.isin(SHOWN_IN_README)], "task", "arm")],
        "docs/results.md": [
            markdown(scorecard, "arm", "task"),
            markdown(pd.concat([own, explained]), "control", "task"),
        ],
    }


if __name__ == "__main__":
    for page, found in tables().items():
        print(page, *found, sep="\n\n", end="\n\n")
    print(*load("suite").findings(), sep="\n")
