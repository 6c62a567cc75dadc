"""Draw docs/figures/gallery.png from a study's results.

pertools run experiments/studies/tuned_cliffwalk.toml --out DIR
python analysis/gallery.py DIR
"""

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pertools import plots, study
from pertools.study import statistics

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "gallery.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the --out folder of that study")
    results = study.load(parser.parse_args().results)
    meta, table = results.meta, results.table
    figure = Figure(figsize=(12.5, 6), layout="constrained")
    rows: Any = figure.subfigures(2)
    axes = [ax for row in rows for ax in row.subplots(1, 3)]
    order: dict[str, Any] = {"higher_is_better": meta["higher_is_better"]}
    scores: dict[str, Any] = {"label": meta["score_label"], "log_scale": True}
    plots.comparison(statistics.summary(table("runs"), **order), axes[0], **scores)
    plots.learning_curves(
        table("curves"), axes[1], label=meta["curve_label"], step_label="updates", log_scale=True
    )
    tuning = statistics.summary(table("tuning"), by=["arm", "step_size"], **order)
    plots.score_by(tuning, axes[2], x="step_size", by="arm", **scores)
    plots.histogram_over_time(table("histograms").query("arm == 'proportional'"), axes[3])
    plots.expected_vs_observed(table("items").query("arm == 'rank-based'"), axes[4])
    plots.lorenz_curve(table("lorenz"), axes[5])
    for ax in axes:
        if legend := ax.get_legend():
            legend.remove()  # the first panel names the colours
    figure.savefig(FIGURE, dpi=90)


if __name__ == "__main__":
    main()
