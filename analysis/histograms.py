"""Draw docs/figures/histograms.png: train a DQN on CartPole under each base scheme.

It takes about a minute, and needs the `agents` extra.
"""

import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import pertools as pt
from pertools import plots, study

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "histograms.png"
SCHEMES = [
    pt.Uniform(),
    *(
        kind(beta=0.4)
        for kind in (pt.Proportional, pt.RankBased, pt.DequePriority, pt.DictPriority)
    ),
]


def main() -> None:
    one_run_each = study.Study(
        study.DQN(env="CartPole-v1", steps=10_000),
        [study.Arm(type(scheme).__name__, scheme) for scheme in SCHEMES],
        seeds=1,
        buffer={"capacity": 5000},
        recorder={"microscope": False},
    )
    with tempfile.TemporaryDirectory() as folder:
        results = study.run(one_run_each, folder, jobs=1, report=False)
        bins, looks = results.table("histograms"), results.table("distribution")
    figure = Figure(figsize=(10, 3.1), layout="constrained")
    figure.get_layout_engine().set(wspace=0.05)  # type: ignore[union-attr, call-arg]
    left, right = figure.subplots(1, 2)
    plots.priority_histogram(bins, left, distribution=looks)
    plots.weight_histogram(bins, right).tick_params(labelleft=False)
    figure.savefig(FIGURE, dpi=110)


if __name__ == "__main__":
    main()
