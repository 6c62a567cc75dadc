"""Prints the numbers of docs/results.md about Stable-Baselines3, and draws their figure.

python -m analysis.agents
"""

import pandas as pd

from analysis.studies import ESTIMATE, ROOT, load, panels, save, show
from pertools import plots
from pertools.study import statistics

CLAIM = ["difference", "low", "high", "verdict"]


def hindsight() -> None:
    runs = pd.read_csv(ROOT / "experiments/results/hindsight.csv")
    table = statistics.summary(runs).set_index("arm")[ESTIMATE]
    table["above_90"] = (runs.score > 0.9).groupby(runs.arm).sum()
    claims = statistics.differences(runs, "HerReplayBuffer").set_index("arm")[CLAIM]
    show("Bit flipping", table.join(claims.add_suffix("_against")))


def td3() -> None:
    curves = load("td3").table("curves")
    show("TD3 on Pendulum", curves.pivot(index="step", columns="seed", values="value"))


def sac() -> None:
    results = load("sac")
    runs, curves = results.table("runs"), results.table("curves")
    figure, axes = panels(9.6, 3.4)
    for ax, (task, own) in zip(axes, runs.groupby("task", sort=False), strict=True):
        labels = {"label": results.meta["curve_label"], "step_label": results.meta["step_label"]}
        plots.learning_curves(curves[curves.task == task], ax, **labels)
        ax.set_title(task, loc="left", fontsize="medium")
        show(f"SAC on {task}", statistics.summary(own).set_index("arm")[ESTIMATE])
    axes[0].get_legend().remove()
    save(figure, "sac")
    print(*results.findings(), sep="\n")


if __name__ == "__main__":
    hindsight()
    td3()
    sac()
