"""The part of a report that says which settings matter, and which values tuning chose."""

from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from pertools.plots import ablation, scheme_color
from pertools.plots.page import Draw, titled
from pertools.plots.text import plain, setting
from pertools.study import statistics
from pertools.study.folder import read_table
from pertools.study.report.draft import MAX_LINES, MAX_ROWS, MAX_TASKS, Draft

MAX_FACTOR_PANELS = 4


def add_tuning(draft: Draft) -> None:
    if draft.tuning.empty:
        return
    draft.page.section("Tuning")
    columns = "arm", *draft.strata, *draft.tuned, "iqm", "failed", "unconverged", "chosen"
    printed = draft.export("tuning", draft.tuning, *columns)

    def draw(x: str, rows: pd.DataFrame, ax: Axes) -> None:
        ablation.score_by(rows, ax, x=x, by="arm", **draft.raw_scale)
        best = rows[rows["chosen"]]
        colors = [scheme_color(scheme) for scheme in best["scheme"]]
        ax.scatter(best[x], best["iqm"], s=150, facecolors="none", edgecolors=colors, zorder=4)

    arms, panels = draft.chosen(MAX_LINES), []
    for name in draft.tuned:
        tried = draft.tried(name)
        tried = tried[tried["arm"].isin(arms)].drop_duplicates(["arm", *draft.strata, name])
        if len(tried) and tried[name].dtype.kind in "fiu":
            panels += draft.task_panels(draft.styled(tried), partial(draw, name))
    others = "vary too" if draft.meta["tuning"].get("spread") else "are at their chosen values"
    if panels:
        draft.page.figure(
            "tuning", "Score against each tuned setting",
            "On the tuning seeds, which no other figure uses. A ring marks the chosen value; one "
            "with a failed or unconverged run, which counts at its cap, loses to any without."
            + f" The other tuned settings {others}." * (len(draft.tuned) > 1),
            panels[:MAX_TASKS], columns=2, height=3.4,
        )  # fmt: skip
        draft.say_if_chosen(len(arms), "The figure shows")
    chosen = printed[printed["chosen"]].drop(columns="chosen")
    draft.page.table(chosen, "The chosen values", "With their scores on the tuning seeds.")


def add_ablation(draft: Draft) -> None:
    scored = draft.summary.dropna(subset=["iqm"])
    with_ess = "ess_fraction" in scored and scored["ess_fraction"].notna().sum() > 1
    with_factors = bool(draft.factors) and len(scored) > 1
    if with_ess or with_factors or "alphas" in draft.tables:
        draft.page.section("Ablation")
    if with_factors:
        _effects(draft)
        _heat_maps(draft)
        _sweeps(draft)
    if with_ess:
        draft.page.figure(
            "score_vs_ess", "Score against effective sample size",
            "Equal α is not equal concentration, so this puts all schemes on one axis: the "
            "further left an arm lies, the harder it prioritizes.",
            [partial(ablation.score_vs_ess, draft.styled(draft.summary), **draft.scale)],
            height=4.0 if scored["name"].nunique() > 14 else 3.4,
        )  # fmt: skip
    if "alphas" in draft.tables:
        keys = ["arm", *draft.strata]
        alphas = read_table(draft.folder, "alphas").drop_duplicates([*keys, "target_ess"])
        wide = alphas.pivot(index=keys, columns="target_ess", values="alpha")
        wide = wide.loc[alphas.set_index(keys).index.unique()]
        wide = wide.rename(columns="ESS / N = {:g}".format).reset_index()
        draft.page.table(
            draft.export("alphas", alphas, printed=wide),
            "The α that gives a wanted effective sample size",
            "Compare schemes at these values, not at equal α. A dash means out of reach.",
        )  # fmt: skip


def _effects(draft: Draft) -> None:
    factors, ratio = list(dict.fromkeys(["name", *draft.factors])), draft.ratio
    table = statistics.factor_effects(
        draft.pooled, factors, strata=draft.strata, ratio=ratio, higher_is_better=draft.higher
    )
    draft.export("effects", table)
    most = max(2, MAX_ROWS // max(table["factor"].nunique(), 1))
    by_factor = table.groupby("factor", sort=False)["effect"]
    rank, size = by_factor.rank(method="first"), by_factor.transform("size")
    shown = table[(len(table) <= MAX_ROWS) | (rank <= most // 2) | (rank > size - most // 2)]
    draft.page.figure(
        "effects", "The effect of each factor",
        "How far each level moves the score, averaged over the other factors: the wider a "
        "factor's levels lie apart, the more it matters."
        + " Of many levels, the best and worst are shown." * (len(shown) < len(table)),
        [partial(ablation.factor_effects, shown, label=draft.scale["label"], ratio=ratio)],
        height=ablation.rows_height((shown["factor"] + " = " + shown["level"]).tolist()),
    )  # fmt: skip


def _pooled(draft: Draft, *by: str) -> pd.DataFrame:
    """A summary for each name that the grid spreads, pooled over the other factors."""
    return statistics.summary(
        draft.pooled,
        by=["name", *by],
        strata=["arm", *draft.strata],
        higher_is_better=draft.higher,
        resamples=500,
    )


def _heat_maps(draft: Draft) -> None:
    if len(draft.factors) < 2:
        return
    x, y = ("alpha", "beta") if {"alpha", "beta"} <= {*draft.factors} else draft.factors[:2]
    maps = [
        (name, cells)
        for name, cells in _pooled(draft, x, y).groupby("name", sort=False, observed=True)
        if cells[[x, y]].nunique(dropna=False).min() > 1
    ][:MAX_FACTOR_PANELS]
    if maps:
        scores = pd.concat([cells["iqm"] for _, cells in maps])
        options = {"x": x, "y": y, "limits": (scores.min(), scores.max()), **draft.scale}
        draw = partial(ablation.heat_map, higher_is_better=draft.higher, **options)
        draft.page.figure(
            "heat_map", f"{setting(x)} × {setting(y)}",
            "Brighter is better. A star marks failed or unconverged runs."
            + " Other factors are pooled." * (len(draft.factors) > 2),
            [titled(plain(name, 44), partial(draw, cells)) for name, cells in maps],
            columns=2, height=3.5,
        )  # fmt: skip


def _sweeps(draft: Draft) -> None:
    names = draft.ranked["name"].unique()[:MAX_LINES]
    swept = [
        factor
        for factor in draft.factors
        if draft.runs[factor].dtype.kind in "fiu" and draft.runs[factor].nunique() > 2
    ]
    panels: list[Draw] = []
    for factor in swept[:MAX_FACTOR_PANELS]:
        pooled = _pooled(draft, factor)
        shown = pooled[pooled["name"].isin(names)]
        panels.append(partial(ablation.score_by, shown, x=factor, **draft.scale))
    if panels:
        draft.page.figure(
            "sweeps", "Score against each setting",
            "A line for each arm of the study file, with 95% intervals."
            + " Other factors are pooled." * (len(draft.factors) > 1),
            panels, columns=2, height=3.2,
        )  # fmt: skip
