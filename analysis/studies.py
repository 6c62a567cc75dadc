"""Draws the figures of docs/results.md from experiments/results/, and prints its numbers.

python -m analysis.studies
"""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from pertools import plots, study
from pertools.study import statistics

ROOT = Path(__file__).parent.parent
ESTIMATE = ["iqm", "low", "high"]
TASKS = {"cliffwalk": "Blind Cliffwalk", "noisy": "Noisy chain"}


def load(name: str) -> study.Results:
    return study.load(ROOT / "experiments/results" / name)


def summarize(results: study.Results) -> pd.DataFrame:
    higher = results.meta["higher_is_better"]
    return statistics.summary(results.table("runs"), higher_is_better=higher)


def against_baseline(results: study.Results) -> pd.DataFrame:
    claims = results.scorecard().set_index("arm")[["difference", "low", "high", "verdict"]]
    return claims.rename(columns={"low": "difference_low", "high": "difference_high"})


def show(title: str, table: pd.DataFrame | pd.Series) -> None:
    print(f"\n{title}\n{table.to_string(float_format='{:.4g}'.format)}")


def panels(width: float, height: float, **options: Any) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, list(figure.subplots(1, 2, **options))


def save(figure: Figure, name: str) -> None:
    figure.savefig(ROOT / "docs/figures" / f"{name}.png", dpi=130)


def reference() -> None:
    keys = ["states", "scheme", "alpha"]
    ours = load("cliffwalk_reference").table("runs").groupby(keys, as_index=False).score.median()
    both = ours.merge(pd.read_csv(ROOT / "experiments/data/cliffwalk_reference.csv"))
    both["inside"] = both.score.between(both.lower_quartile, both.upper_quartile)
    both["off_by"] = both.score / both["median"] - 1
    show("Cliffwalk against the reference", both)


def cliffwalk() -> None:
    summary = summarize(load("cliffwalk"))
    alphas = (" α = " + summary.alpha.map("{:g}".format)).where(summary.scheme != "Uniform", "")
    summary["line"] = summary["name"] + alphas
    figure, axes = panels(9.6, 4.0, sharey=True)
    for ax, (features, rows) in zip(axes, summary.groupby("features", sort=False), strict=True):
        plots.score_by(
            rows, ax, x="states", by="line", label="updates to convergence", log_scale=True
        )
        ax.set_title(f"{features} Q-learning", loc="left", fontsize="medium", color="0.3")
        largest = rows[rows.states == rows.states.max()]
        _mark_gap(ax, largest.states.max(), largest.iqm.min(), largest.iqm.max())
    _legend_inside(axes[0], "upper left")
    axes[1].get_legend().remove()
    axes[1].set_ylabel("")
    title = "Blind Cliffwalk: how long each replay scheme takes to learn Q"
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    save(figure, "cliffwalk")
    largest = summary[summary.states == summary.states.max()]
    show("The longest Cliffwalk", largest.set_index("arm")[ESTIMATE].round(-2).astype(int))
    print("unconverged or failed:", summary.unconverged.sum() + summary.failed.sum())


def _mark_gap(ax: Any, x: float, low: float, high: float) -> None:
    arrow = {"arrowstyle": "<->", "color": "0.3", "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", (x + 0.55, low), (x + 0.55, high), arrowprops=arrow)
    ax.text(x + 0.75, (low * high) ** 0.5, f"{high / low:.0f}×", va="center", fontweight="bold")
    ax.set_xlim(right=x + 2)


def _legend_inside(ax: Any, where: str) -> None:
    legend = ax.get_legend()
    labels = [text.get_text() for text in legend.get_texts()]
    ax.legend(legend.legend_handles, labels, loc=where, frameon=False, handlelength=2.8)


def agents(name: str) -> None:
    results = load(name)
    summary, meta = summarize(results), results.meta
    figure, (left, right) = panels(9.6, 3.4, width_ratios=[3, 2])
    plots.learning_curves(
        results.table("curves"), left, label=meta["curve_label"], step_label=meta["step_label"]
    )
    left.get_legend().remove()
    plots.comparison(summary, right, label=meta["score_label"])
    save(figure, name)

    wanted = [*ESTIMATE, "beta", "seeds", "failed", "ess_fraction", "weight_mean"]
    table = summary.set_index("arm").filter(wanted).join(against_baseline(results))
    if "staleness" in results.names:
        table["correlation"] = results.table("staleness").groupby("arm").rank_correlation.median()
    table["buffer_share"] = results.table("timings").groupby("arm").buffer_share.median()
    show(meta["name"], table)


def alpha_beta() -> None:
    figure, axes = panels(9.6, 3.7)
    for ax, (task, title) in zip(axes, TASKS.items(), strict=True):
        results = load(f"alpha_beta_{task}")
        summary = summarize(results)
        cells = summary[summary.scheme != "Uniform"]
        label = results.meta["score_label"]
        plots.heat_map(cells, ax, label=label, log_scale=True, higher_is_better=False)
        ax.set_title(f"{title} (uniform: {summary.iqm[0]:,.{4 if task == 'noisy' else 0}f})")
        show(title, summary[["arm", *ESTIMATE, "weight_mean", "unconverged", "failed"]])
    save(figure, "alpha_beta")


def choices() -> None:
    runs = load("choices_cliffwalk").table("runs")
    factors = ["scheme", "draw", "normalize", "step_size"]
    # Uniform replay has no use for the other choices, so it would water their effects down.
    prioritized = runs[runs.scheme != "Uniform"]
    effects = statistics.factor_effects(prioritized, factors, ratio=True, higher_is_better=False)
    show("Worst level over best", effects.groupby("factor", sort=False).span.first())
    keys = ["scheme", "normalize", "step_size"]
    pooled = statistics.summary(runs, by=keys, strata="arm", higher_is_better=False)
    show("By step size", pooled[[*keys, *ESTIMATE, "weight_mean", "unconverged", "failed"]])


def concentration() -> None:
    trace = load("trace")
    columns = ["score", "never_replayed", "trace_ess_fraction", "trace_top1_share"]
    show("Trace", trace.table("runs").groupby("arm", sort=False)[columns].mean())
    show("Its α", trace.table("alphas").pivot_table("alpha", "scheme", "target_ess"))


def main() -> None:
    reference()
    cliffwalk()
    agents("cartpole")
    agents("minatar")
    alpha_beta()
    choices()
    concentration()


if __name__ == "__main__":
    main()
