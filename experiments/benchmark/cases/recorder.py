"""What a recorder adds to a cycle, with exact and with sampled snapshots, with groups and W&B."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import numpy as np

import pertools as pt
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import Medians, Rows, Target, row
from experiments.benchmark.timing import race
from experiments.benchmark.work import STANDARD

WANDB = "Recorder(wandb=)"


def measure(rounds: int) -> Rows:
    with ExitStack() as stack:
        run = None
        if find_spec("wandb"):
            import wandb

            os.environ["WANDB_ERROR_REPORTING"] = "false"
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            run = stack.enter_context(wandb.init(mode="offline", dir=folder))
        yield from _measure(rounds, run)


def _measure(rounds: int, run: Any) -> Rows:
    field = {"Proportional": Ours(STANDARD), "Recorder": Ours(STANDARD, recorder=pt.Recorder())}
    field["Recorder(exact=False)"] = Ours(STANDARD, recorder=pt.Recorder(exact=False))
    field["Recorder(by=)"] = Ours(STANDARD, recorder=pt.Recorder(by=["done"]))
    if run is not None:
        field[WANDB] = Ours(STANDARD, recorder=pt.Recorder(wandb=run))
    # Many rounds and their mean, since a median would miss the rare snapshots of the whole buffer.
    for name, times in race({name: c.cycle(256) for name, c in field.items()}, 4 * rounds):
        means = np.reshape(times, (4, -1)).mean(axis=1).tolist()
        yield row("cycle", name, means, "µs", capacity=STANDARD.capacity, batch=256)


def targets(median: Medians) -> Iterator[Target]:
    cost = median.ratios("cycle", "Recorder", "Proportional")
    yield Target("with a Recorder ÷ without, cycle of 256", cost, at_most=1.25)
    cost = median.ratios("cycle", "Recorder(exact=False)", "Proportional")
    yield Target("with Recorder(exact=False) ÷ without, cycle of 256", cost, at_most=1.25)
    cost = median.ratios("cycle", "Recorder(by=)", "Recorder")
    yield Target("grouped by one field ÷ recorded, cycle of 256", cost, at_most=1.25)
    cost = median.ratios("cycle", WANDB, "Recorder")
    yield Target("logged to W&B ÷ recorded, cycle of 256", cost, at_most=1.1)
