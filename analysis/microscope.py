"""Draw docs/figures/microscope.png from the stored tables of one CartPole run.

With `--run`, first train that DQN again (under a minute; it needs the `agents` extra).
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from pertools import plots, study
from pertools.record.tables import LAYOUTS
from pertools.schemes import Proportional

ROOT = Path(__file__).parents[1]
TABLES = {
    name: ROOT / "experiments" / "results" / f"microscope_{name}.csv"
    for name in ("staleness", "errors", "bias")
}


def train() -> None:
    workload = study.DQN(env="CartPole-v1", steps=30_000)
    one_run = study.Study(
        workload, [Proportional()], seeds=1, buffer={"capacity": 10_000}, recorder={"every": 250}
    )
    with tempfile.TemporaryDirectory() as folder:
        results = study.run(one_run, folder, report=False)
        for name, path in TABLES.items():
            table = results.table(name, LAYOUTS[name].names)
            table.to_csv(path, index=False, float_format="%.5g")


def draw() -> None:
    staleness, errors, bias = (pd.read_csv(path) for path in TABLES.values())
    figure = Figure(figsize=(11, 6), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    plots.stored_vs_true(errors, top[0])
    plots.staleness(staleness, top[1])
    plots.staleness(staleness, top[2], column="total_variation")
    for ax, column in zip(bottom, ("bias", "variance_ratio", "scale"), strict=True):
        plots.bias(bias, ax, column=column)
    figure.savefig(ROOT / "docs" / "figures" / "microscope.png", dpi=90)
    print(staleness.drop(columns=["step", "looked"]).quantile([0.25, 0.5, 0.75]).T)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true", help="train again before drawing")
    if parser.parse_args().run:
        train()
    draw()
