"""A study's report: its statistics as tables and figures, and one page that holds them all."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pertools.plots import ablation, curves, scheme_color
from pertools.plots.page import Draw, Page
from pertools.plots.report import add_recorded
from pertools.plots.text import plain, setting
from pertools.record.tables import LAYOUTS
from pertools.study import export, statistics

if TYPE_CHECKING:
    from pertools.study.results import Results

__all__ = ["write_report"]

# Figures show at most this much, so that they stay readable. The tables hold every arm.
MAX_ROWS = 40
MAX_LINES = 9
MAX_SEEDS = 50
MAX_FACTOR_PANELS = 4


def write_report(results: "Results") -> Path:
    """Write `report.html`, `figures/` (PNG and PDF) and `tables/` (CSV and LaTeX)."""
    return _Report(results).write()


class _Report:
    def __init__(self, results: "Results") -> None:
        self.results, self.meta, self.folder = results, results.meta, Path(results.folder)
        runs = results.table("runs")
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
            _count(len(self.summary), "arm"),
            _count(self.runs["seed"].nunique(), "seed"),
            _count(len(self.runs), "run"),
        )
        return f"Workload: {self.meta['workload']}. {', '.join(counts)}."

    def write(self) -> Path:
        for name in ("figures", "tables"):
            (self.folder / name).mkdir(exist_ok=True)
        self.page.section("Comparison")
        self._comparison()
        self._improvement()
        self._ablation()
        self._over_time()
        self.page.section("Method")
        self.page.text(
            "A score is the interquartile mean (IQM) over seeds, with a 95% percentile bootstrap "
            "interval; so is each point of a curve. Arms share seeds. An unconverged run counts "
            "at its cap, and a failed one as its arm's worst."
        )
        if "timings" in self.results.names:
            timings = self.results.table("timings", ["arm", "wall_seconds", "buffer_share"])
            medians = timings.groupby("arm", sort=False, observed=True).median().reset_index()
            medians.columns = ["arm", "seconds a run", "the buffer's share"]
            self.page.table(medians, "Wall time", "Medians over seeds.")
        self.page.code("The study and package versions", json.dumps(self.meta, indent=1)[:100_000])
        return self.page.write(self.folder / "report.html")

    def _export(self, name: str, table: pd.DataFrame, printed: pd.DataFrame) -> None:
        export.to_csv(table, self.folder / "tables" / f"{name}.csv")
        export.to_latex(printed, self.folder / "tables" / f"{name}.tex")

    def _table(self, name: str, table: pd.DataFrame, headings: dict[str, str], *about: str) -> None:
        printed = table[[column for column in headings if column in table]].rename(columns=headings)
        self._export(name, table, printed)
        self.page.table(printed, *about)

    def _baselines(self) -> dict[str, str]:
        present = set(self.summary["arm"])
        wanted = self.meta.get("baselines") or dict.fromkeys(present, self.meta["baseline"])
        return {arm: other for arm, other in wanted.items() if other in present}

    def _chosen(self, most: int) -> list[str]:
        """Up to `most` arms: the baseline, the best of each name, then some from best to worst."""
        ranked = self.ranked["arm"].tolist()
        first = [self.meta["baseline"]] if self.meta["baseline"] in ranked else []
        best = self.ranked.drop_duplicates("name")["arm"].tolist()
        chosen = list(dict.fromkeys(first + best))[:most]
        rest = [arm for arm in ranked if arm not in chosen]
        places = np.linspace(len(rest) - 1, 0, min(most - len(chosen), len(rest)))
        picked = {*chosen, *(rest[round(place)] for place in places)}
        return [arm for arm in self.summary["arm"] if arm in picked]

    def _say_if_chosen(self, shown: int, what: str) -> None:
        if shown < len(self.summary):
            self.page.text(
                f"{what} {shown} of the {len(self.summary):,} arms: the baseline, the best of "
                "each name, and a spread from best to worst."
            )

    def _comparison(self) -> None:
        page, runs = self.page, self.runs
        shown = self.ranked[self.ranked["arm"].isin(self._chosen(MAX_ROWS))]
        page.figure(
            "comparison", "Scores",
            f"{'Higher' if self.higher else 'Lower'} is better, and the best is on top. A point is "
            "the interquartile mean over seeds and a bar its 95% interval.",
            [partial(ablation.comparison, shown, **self.scale)],
            height=ablation.rows_height(shown["arm"].tolist()),
        )  # fmt: skip
        self._say_if_chosen(len(shown), "The figure shows")
        for warning in self._warnings():
            page.text(warning, warning=True)
        headings = {
            "arm": "arm", "iqm": "IQM", "low": "low", "high": "high", "runs": "runs",
            "failed": "failed", "unconverged": "unconverged", "ess_fraction": "ESS / N",
            "weight_mean": "mean weight",
        }  # fmt: skip
        self._table("summary", self.ranked, headings)
        failures = runs[runs["status"] == "failed"]
        if len(failures):
            page.table(
                failures[["arm", "seed"]].assign(error=failures["error"].astype(str).str[-400:]),
                "Failed runs",
            )

    def _warnings(self) -> list[str]:
        found, total, counts = [], len(self.runs), self.summary[["failed", "unconverged"]].sum()
        few = self.summary[~self.summary["enough_seeds"]]
        if len(few):
            which = "every arm has" if len(few) == len(self.summary) else (
                f"{_count(len(few), 'arm')} {'has' if len(few) == 1 else 'have'}"
            )  # fmt: skip
            found.append(
                f"Too few seeds to conclude: {which} fewer than {statistics.ENOUGH_SEEDS} finished "
                "runs. Intervals from so few are too narrow, and a single run gives none."
            )
        if counts["failed"]:
            found.append(
                f"{counts['failed']:,} of {total:,} runs failed. Each counts as its arm's worst "
                "run, so an arm with many is worse than it looks."
            )
        if counts["unconverged"]:
            found.append(
                f"{counts['unconverged']:,} of {total:,} runs never converged. Each counts at the "
                "cap, so an arm with many is worse than it looks."
            )
        if self.meta.get("planned", total) > total:
            found.append(
                f"The study is unfinished: {total:,} of {self.meta['planned']:,} runs are here. "
                "Run it again on the same folder to go on."
            )
        return found

    def _improvement(self) -> None:
        table = statistics.improvement(self.runs, self._baselines(), higher_is_better=self.higher)
        if table.empty:
            return
        headings = {
            "arm": "arm", "baseline": "baseline", "probability": "P(better)", "low": "low",
            "high": "high", "paired": "same seed",
        }  # fmt: skip
        self._export("improvement", table, table[list(headings)].rename(columns=headings))
        chosen = set(self._chosen(MAX_ROWS)) & set(table["arm"])
        shown = table.set_index("arm").loc[[a for a in self.ranked["arm"] if a in chosen]]
        self.page.figure(
            "improvement", "Probability of improvement",
            "The chance that a run of the arm beats a run of the baseline. A bar that crosses "
            "0.5 shows no difference.",
            [partial(ablation.improvement, shown.reset_index())],
            height=ablation.rows_height(shown.index.tolist()),
        )  # fmt: skip

    def _ablation(self) -> None:
        scored = self.summary.dropna(subset=["iqm"])
        with_ess = "ess_fraction" in scored and scored["ess_fraction"].notna().sum() > 1
        with_factors = bool(self.factors) and len(scored) > 1
        if with_ess or with_factors or "alphas" in self.results.names:
            self.page.section("Ablation")
        if with_factors:
            self._effects()
            self._heat_maps()
            self._sweeps()
        if with_ess:
            self.page.figure(
                "score_vs_ess", "Score against effective sample size",
                "Equal α is not equal concentration, so this puts all schemes on one axis: arms "
                "on one curve differ only in how hard they prioritize.",
                [partial(ablation.score_vs_ess, self._styled(self.summary), **self.scale)],
                height=3.4,
            )  # fmt: skip
        if "alphas" in self.results.names:
            alphas = self.results.table("alphas").drop_duplicates(["arm", "target_ess"])
            self._table(
                "alphas", alphas, {"arm": "arm", "target_ess": "wanted ESS / N", "alpha": "α"},
                "The α that gives a wanted effective sample size",
                "Compare schemes at these values, not at equal α. A dash means out of reach.",
            )  # fmt: skip

    def _effects(self) -> None:
        ratio = bool(self.meta["log_scale"] and not (self.runs["score"] <= 0).any())
        factors = list(dict.fromkeys(["name", *self.factors]))
        table = statistics.factor_effects(
            self.runs, factors, ratio=ratio, higher_is_better=self.higher
        )
        self._export("effects", table, table)
        most = max(2, MAX_ROWS // max(table["factor"].nunique(), 1))
        by_factor = table.groupby("factor", sort=False)["effect"]
        place, size = by_factor.rank(method="first"), by_factor.transform("size")
        shown = table[(len(table) <= MAX_ROWS) | (place <= most // 2) | (place > size - most // 2)]
        self.page.figure(
            "effects", "The effect of each factor",
            "How far each level moves the score, averaged over the other factors: the wider a "
            "factor's levels lie apart, the more it matters."
            + " Of many levels, the best and worst are shown." * (len(shown) < len(table)),
            [partial(ablation.factor_effects, shown, label=self.scale["label"], ratio=ratio)],
            height=ablation.rows_height((shown["factor"] + " = " + shown["level"]).tolist()),
        )  # fmt: skip

    def _pooled(self, *by: str) -> pd.DataFrame:
        """A summary for each name that the grid spreads, pooled over the other factors."""
        return statistics.summary(
            self.runs, by=["name", *by], strata="arm", higher_is_better=self.higher, resamples=500
        )

    def _heat_maps(self) -> None:
        if len(self.factors) < 2:
            return
        x, y = ("alpha", "beta") if {"alpha", "beta"} <= {*self.factors} else self.factors[:2]

        def draw(name: str, cells: pd.DataFrame, ax: Axes) -> None:
            ablation.heat_map(cells, ax, x=x, y=y, higher_is_better=self.higher, **self.scale)
            ax.set_title(plain(name, 44), loc="left")

        panels: list[Draw] = [
            partial(draw, name, cells)
            for name, cells in self._pooled(x, y).groupby("name", sort=False, observed=True)
            if cells[[x, y]].nunique(dropna=False).min() > 1
        ]
        if panels:
            self.page.figure(
                "heat_map", f"{setting(x)} × {setting(y)}",
                "Brighter is better, on each map's own scale. A star marks failed or unconverged "
                "runs." + " Other factors are pooled." * (len(self.factors) > 2),
                panels[:MAX_FACTOR_PANELS], columns=2, height=3.5,
            )  # fmt: skip

    def _sweeps(self) -> None:
        names = self.ranked["name"].unique()[:MAX_LINES]
        swept = [
            factor
            for factor in self.factors
            if self.runs[factor].dtype.kind in "fiu" and self.runs[factor].nunique() > 2
        ]
        panels: list[Draw] = []
        for factor in swept[:MAX_FACTOR_PANELS]:
            pooled = self._pooled(factor)
            shown = pooled[pooled["name"].isin(names)]
            panels.append(partial(ablation.score_by, shown, x=factor, **self.scale))
        if panels:
            self.page.figure(
                "sweeps", "Score against each setting",
                "A line for each arm of the study file, with 95% intervals."
                + " Other factors are pooled." * (len(self.factors) > 1),
                panels, columns=2, height=3.2,
            )  # fmt: skip

    def _styled(self, table: pd.DataFrame) -> pd.DataFrame:
        """Fix each arm's line style, so that it is the same in every figure."""
        shown = self._chosen(MAX_LINES)
        schemes = dict(zip(self.summary["arm"], self.summary["scheme"], strict=True))
        used, variants = Counter[str](), {}
        for arm in dict.fromkeys([*shown, *schemes]):
            variants[arm] = used[scheme_color(schemes[arm])]
            used[scheme_color(schemes[arm])] += 1
        arms = table["arm"].astype(object)
        return table.assign(scheme=arms.map(schemes), variant=arms.map(variants))

    def _read(self, name: str, columns: Any, arms: list[str], seeds: list[int]) -> pd.DataFrame:
        """Only the rows that are drawn: a large study's tables need not fit in memory."""
        table = pd.read_parquet(
            self.folder / f"{name}.parquet",
            columns=["arm", "seed", *columns],
            filters=[("arm", "in", arms), ("seed", "in", seeds)],
        )
        place = table["arm"].astype(object).map({arm: index for index, arm in enumerate(arms)})
        return self._styled(table.iloc[np.lexsort((table["seed"], place))])

    def _over_time(self) -> None:
        arms, all_seeds = self._chosen(MAX_LINES), sorted(self.runs["seed"].unique().tolist())
        if not arms:
            return
        seeds = all_seeds[:MAX_SEEDS]
        tables = {
            name: self._read(
                name, LAYOUTS[name].names if name in LAYOUTS else ["step", "value"], arms, seeds
            )
            for name in self.results.names
            if name in LAYOUTS or name == "curves"
        }
        learning = tables.pop("curves", pd.DataFrame())
        if len(learning):
            self.page.section("Learning")
        self._say_if_chosen(len(arms), "The figures from here on show")
        if len(seeds) < len(all_seeds):
            self.page.text(f"The figures from here on show the first {len(seeds)} seeds.")
        if len(learning):
            draw = partial(
                curves.learning_curves, learning, label=self.meta["curve_label"],
                step_label=self.meta["step_label"], log_scale=self.meta["log_scale"],
            )  # fmt: skip
            self.page.figure(
                "learning_curves", "Learning curves",
                "A line is the interquartile mean over seeds and a band its 95% interval. A run "
                "that has ended keeps its last value.",
                [draw], height=3.6,
            )  # fmt: skip
        add_recorded(self.page, tables)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
