"""Draw docs/figures/gallery.png from the built-in study's results.

pertools run --out DIR && python analysis/gallery.py DIR
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from pertools import plots, study
from pertools.study import statistics

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "gallery.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the --out folder of the built-in study")
    results = study.load(parser.parse_args().results)
    meta, table = results.meta, results.table
    figure = Figure(figsize=(11.5, 6), layout="constrained")
    axes = figure.subplots(2, 3).ravel()
    summary = statistics.summary(table("runs"), higher_is_better=meta["higher_is_better"])
    plots.comparison(summary, axes[0], label=meta["score_label"], log_scale=True)
    plots.learning_curves(
        table("curves"), axes[1], label=meta["curve_label"], step_label="updates", log_scale=True
    )
    plots.weight_histogram(table("histograms"), axes[2])
    plots.histogram_over_time(table("histograms").query("arm == 'proportional'"), axes[3])
    plots.expected_vs_observed(table("items").query("arm == 'rank-based'"), axes[4])
    plots.lorenz_curve(table("lorenz"), axes[5])
    for ax in axes:
        if legend := ax.get_legend():
            legend.remove()  # the first panel names the colours
    figure.savefig(FIGURE, dpi=90)


if __name__ == "__main__":
    main()
