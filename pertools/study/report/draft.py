"""A report while it is written: its page, and which arms its figures draw."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pertools.plots import scheme_color
from pertools.plots.page import Draw, Page, titled
from pertools.plots.report import MAX_LINES
from pertools.plots.text import plain
from pertools.study import export
from pertools.study.folder import Meta
from pertools.study.report.standings import Standings
from pertools.study.settings import counted

# Figures show at most this many arms or tasks, so that they stay readable. Tables hold them all.
MAX_ROWS = 40
MAX_TASKS = 12


class Draft(Standings):
    def __init__(self, folder: Path, meta: Meta) -> None:
        super().__init__(folder, meta)
        counts = [
            counted(len(self.summary), "arm"),
            *([counted(len(self.tasks), "task")] if self.tasks else []),
            counted(self.runs["seed"].nunique(), "seed"),
            counted(len(self.runs), "run"),
        ]
        # Several workloads are named by their tasks.
        workload = f"Workload: {meta['workload']}. " * (len(set(self.workloads.values())) < 2)
        subtitle = f"{workload}{', '.join(counts)}."
        self.page = Page(str(meta["name"]), subtitle, folder / "figures")

    def export(
        self, name: str, table: pd.DataFrame, *columns: str, printed: Any = None, **headings: str
    ) -> pd.DataFrame:
        """Write it all as CSV, and as LaTeX the columns to print, which are returned."""
        if printed is None:
            printed = table[list(columns or table)].rename(columns={"iqm": "IQM", **headings})
        export.to_csv(table, self.folder / "tables" / f"{name}.csv")
        export.to_latex(printed, self.folder / "tables" / f"{name}.tex")
        return printed

    def chosen(self, most: int, *, finished: bool = False) -> list[str]:
        """Up to `most` arms: the baseline, the best of each name, then some from best to worst."""
        arms = self.ranked.dropna(subset=["iqm"]) if finished else self.ranked
        ranked = arms["arm"].tolist()
        first = [arm for arm in list(self.baselines.values())[:1] if arm in ranked]
        best = arms.drop_duplicates("name")["arm"].tolist()
        chosen = list(dict.fromkeys(first + best))[:most]
        rest = [arm for arm in ranked if arm not in chosen]
        indices = np.linspace(len(rest) - 1, 0, min(most - len(chosen), len(rest)))
        picked = {*chosen, *(rest[round(index)] for index in indices)}
        return [arm for arm in self.summary["arm"] if arm in picked]

    def say_if_chosen(self, shown: int, what: str) -> None:
        if shown < len(self.summary):
            self.page.text(
                f"{what} {shown} of the {len(self.summary):,} arms: any baseline, the best of "
                "each name, and a spread from best to worst."
            )

    def styled(self, table: pd.DataFrame) -> pd.DataFrame:
        """Fix each arm's line style, so that it is the same in every figure."""
        shown = self.chosen(MAX_LINES, finished=True)
        schemes = dict(zip(self.summary["arm"], self.summary["scheme"], strict=True))
        used, variants = Counter[str](), {}
        for arm in dict.fromkeys([*shown, *schemes]):
            variants[arm] = used[scheme_color(schemes[arm])]
            used[scheme_color(schemes[arm])] += 1
        arms = table["arm"].astype(object)
        return table.assign(scheme=arms.map(schemes), variant=arms.map(variants))

    def task_panels(self, table: pd.DataFrame, draw: Callable[..., object]) -> list[Draw]:
        """`draw(rows, ax)` for each task's rows under its name, or for all if there is no task."""
        if not self.task:
            return [partial(draw, table)]
        tasks = table.groupby(self.task, sort=False, dropna=False)
        return [titled(plain(t, 40), partial(draw, rows)) for t, rows in islice(tasks, MAX_TASKS)]
