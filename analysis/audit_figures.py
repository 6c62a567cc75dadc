"""Draws the audit's figures: power from the stored results, and one failed audit.

python -m analysis.audit_figures
"""

from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import binomtest

from experiments.audits.plain_sampler import PlainSampler
from pertools.auditing import audit
from pertools.schemes import Proportional

ROOT = Path(__file__).parent.parent


def power_figure(runs: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    ax = figure.subplots()
    runs = runs[runs["draw"] == "iid"]
    for offset, group in runs.groupby("offset"):
        points = group.groupby("effort").agg(
            draws=("draws", "mean"), caught=("caught", "sum"), audits=("caught", "count")
        )
        bounds = [
            binomtest(caught, audits).proportion_ci(method="wilson")
            for caught, audits in zip(points["caught"], points["audits"], strict=True)
        ]
        ax.plot(points["draws"], points["caught"] / points["audits"], "o-", label=f"{offset:g}")
        low, high = zip(*bounds, strict=True)
        ax.fill_between(points["draws"], low, high, alpha=0.15)
    default = runs.loc[runs["effort"] == 1, "draws"].mean()
    ax.axvline(default, color="0.4", linestyle=":")
    ax.annotate("default", (default, 0.02), xytext=(4, 0), textcoords="offset points")
    ax.set(xscale="log", xlabel="draws in the whole audit", ylabel="share of audits that fail")
    figure.legend(title="α is off by", loc="outside right upper", frameon=False)
    return figure


def main() -> None:
    figures = ROOT / "docs/figures"
    runs = pd.read_csv(ROOT / "experiments/results/audit_power.csv")
    power_figure(runs).savefig(figures / "audit_power.png", dpi=130)
    report = audit(partial(PlainSampler, Proportional(alpha=0.36)), Proportional())
    report.figure().savefig(figures / "audit_counts.png", dpi=110)


if __name__ == "__main__":
    main()
