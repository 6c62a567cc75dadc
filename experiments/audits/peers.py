"""Audits cpprb, Tianshou and TorchRL, and compares their weights with their presets'.

python -m experiments.audits.peers [LIBRARY ...] [--capacity N]

TorchRL needs the environment of experiments/benchmark/run.
"""

import argparse
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

from pertools.auditing import audit
from pertools.auditing.probe import Make
from pertools.auditing.subjects import PEERS, pertools_subject
from pertools.support.arrays import to_numpy

EXPERIMENTS = Path(__file__).parents[1]


def trace() -> np.ndarray:
    return pd.read_csv(EXPERIMENTS / "data/cartpole_td.csv").iloc[:, -1].to_numpy()


def mean_weight(make: Make, errors: np.ndarray, batch_size: int = 64, batches: int = 2000) -> float:
    """The mean weight of a buffer that holds one item for each of `errors`."""
    subject = make(len(errors), 0)
    for tag in range(len(errors)):
        subject.add(tag)
    # Only a drawn item can be updated, so draw until every item has been.
    seen = np.zeros(len(errors), bool)
    while not seen.all():
        tags, handles, _ = subject.sample(20 * len(errors))
        drawn = to_numpy(tags, "tags").ravel()
        subject.update(handles, errors[drawn])
        seen[drawn] = True
    # Each mean is taken at once, since cpprb overwrites a batch with the next.
    means = [to_numpy(subject.sample(batch_size)[2], "weights").mean() for _ in range(batches)]
    return float(np.mean(means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=list(PEERS))
    parser.add_argument("--capacity", type=int, default=2**20)
    options = parser.parse_args()
    for name in options.libraries:
        peer = PEERS[name]
        report = audit(peer, peer.expect, late_updates=True, capacity=options.capacity)
        weights = {
            "mean_weight": mean_weight(peer, trace()),
            "preset_mean_weight": mean_weight(pertools_subject(peer.expect), trace()),
        }
        print(name, version(name), weights, report, sep="\n", flush=True)
        table = report.table.assign(version=version(name), capacity=options.capacity, **weights)
        table.to_csv(EXPERIMENTS / f"results/audit_{name}.csv", index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
