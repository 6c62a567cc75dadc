"""What the parts of a report share: the runs, their summary, and which arms to draw."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from pertools.plots import scheme_color
from pertools.plots.page import Page
from pertools.study import export, statistics
from pertools.study.folder import Meta, read_table, table_names

# Figures show at most this many arms, so that they stay readable. The tables hold every arm.
MAX_ROWS = 40
MAX_LINES = 9


class Draft:
    def __init__(self, folder: Path, meta: Meta) -> None:
        self.folder, self.meta, self.tables = folder, meta, table_names(folder, meta)
        runs = read_table(folder, "runs")
        place = {arm: index for index, arm in enumerate(self.meta["arms"])}
        order = np.argsort(runs["arm"].astype(object).map(place).to_numpy(), kind="stable")
        self.runs = runs.iloc[order]
        self.higher = bool(self.meta["higher_is_better"])
        self.scale = {"label": self.meta["score_label"], "log_scale": self.meta["log_scale"]}
        self.factors = [f for f in self.meta["factors"] if f in runs and runs[f].nunique(False) > 1]
        self.summary = statistics.summary(self.runs, higher_is_better=self.higher)
        self.ranked = self.summary.sort_values("iqm", ascending=not self.higher, kind="stable")
        self.page = Page(str(self.meta["name"]), self._subtitle(), self.folder / "figures")

    def _subtitle(self) -> str:
        counts = (
            counted(len(self.summary), "arm"),
            counted(self.runs["seed"].nunique(), "seed"),
            counted(len(self.runs), "run"),
        )
        return f"Workload: {self.meta['workload']}. {', '.join(counts)}."

    def export(self, name: str, table: pd.DataFrame, printed: pd.DataFrame) -> None:
        export.to_csv(table, self.folder / "tables" / f"{name}.csv")
        export.to_latex(printed, self.folder / "tables" / f"{name}.tex")

    def chosen(self, most: int, *, finished: bool = False) -> list[str]:
        """Up to `most` arms: the baseline, the best of each name, then some from best to worst."""
        arms = self.ranked.dropna(subset=["iqm"]) if finished else self.ranked
        ranked = arms["arm"].tolist()
        first = [self.meta["baseline"]] if self.meta["baseline"] in ranked else []
        best = arms.drop_duplicates("name")["arm"].tolist()
        chosen = list(dict.fromkeys(first + best))[:most]
        rest = [arm for arm in ranked if arm not in chosen]
        places = np.linspace(len(rest) - 1, 0, min(most - len(chosen), len(rest)))
        picked = {*chosen, *(rest[round(place)] for place in places)}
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


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
