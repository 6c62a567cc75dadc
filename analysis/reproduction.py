"""Our DQN on MinAtar Space Invaders beside the published one: the tables and the figure.

    python -m analysis.reproduction [RESULTS_FOLDER]

The published scores are those of Sujit et al. (2023), from MinAtar/results/
baseline_avg_return.jsonl in github.com/shivakanthsujit/reducible-loss.
"""

import sys

import numpy as np
import pandas as pd

from analysis.studies import ROOT, load, panels, save
from pertools import study

STEPS = [100_000, 150_000, 200_000, 250_000]
# A published score is the mean of what was logged in the 50,000 steps before it, and a log comes
# just after its step. Their dqn.py logs every 50,000 steps, and their per_dqn.py every 5,000.
WINDOW = 50_000
LOGGED_EVERY = {"uniform": 50_000, "by loss": 5000}
COLORS = {"uniform": "0.35", "by loss": "C0", "by error": "C1"}


def logged(step: int, every: int) -> list[int]:
    return list(range(step - WINDOW, step, every))


def scores(curves: pd.DataFrame, every: int) -> pd.DataFrame:
    """Each run's score at STEPS, had it been logged this often."""
    return pd.DataFrame({step: curves[logged(step, every)].mean(axis=1) for step in STEPS})


def show(title: str, columns: dict[str, pd.DataFrame]) -> None:
    """A Markdown table of means over seeds, with standard deviations."""
    print(f"\n{title}; seeds: {[len(runs) for runs in columns.values()]}\n")
    print(f"| steps | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for step in STEPS:
        cells = (f"{runs[step].mean():.2f} ({runs[step].std():.2f})" for runs in columns.values())
        print(f"| {step:,} | {' | '.join(cells)} |")


def draw(ours: dict[str, pd.DataFrame], theirs: dict[str, pd.DataFrame]) -> None:
    figure, (left, right) = panels(9.6, 3.6, sharey=True, sharex=True)
    for arm, curves in ours.items():
        lines = {right: curves}
        if arm in theirs:
            lines[left] = scores(curves, LOGGED_EVERY[arm])
        for ax, runs in lines.items():
            x, mean, sd = runs.columns.to_numpy(float) / 1000, runs.mean(), runs.std()
            ax.plot(x, mean, color=COLORS[arm], label=f"{arm}, ours")
            ax.fill_between(x, mean - sd, mean + sd, color=COLORS[arm], alpha=0.16, linewidth=0)
    for arm, runs in theirs.items():
        measured_at = [np.mean(logged(step, LOGGED_EVERY[arm])) for step in STEPS]
        style = {"color": COLORS[arm], "fmt": "o", "markersize": 5, "label": f"{arm}, published"}
        for ax, x in ((left, STEPS), (right, measured_at)):
            ax.errorbar(np.divide(x, 1000), runs[STEPS].mean(), runs[STEPS].std(), **style)
    titles = "Logged and plotted as in the paper", "At the steps where the scores were measured"
    for ax, title in zip((left, right), titles, strict=True):
        ax.set_title(title, loc="left", fontsize="medium")
        ax.set_xlabel("thousands of environment steps")
        ax.spines[["top", "right"]].set_visible(False)
    left.set_ylabel("moving average of the return")
    right.legend(frameon=False, loc="lower right")
    save(figure, "minatar_published")


def main() -> None:
    results = study.load(sys.argv[1]) if sys.argv[1:] else load("minatar_published")
    ours = {
        arm: rows.pivot(index="seed", columns="step", values="value").rename(columns=int)
        for arm, rows in results.table("curves").groupby("arm", sort=False, observed=True)
    }
    published = pd.read_csv(ROOT / "experiments/data/minatar_published.csv", index_col=[0, 1])
    theirs = {arm: published.loc[arm].rename(columns=int) for arm in LOGGED_EVERY}

    beside = {}
    for arm in filter(ours.__contains__, theirs):
        beside[f"{arm}, published"] = theirs[arm]
        beside[f"{arm}, ours"] = scores(ours[arm], LOGGED_EVERY[arm])
    show("Logged as in the paper", beside)
    show("Ours, all logged every 5,000 steps", {arm: scores(ours[arm], 5000) for arm in ours})
    draw(ours, theirs)


if __name__ == "__main__":
    main()
