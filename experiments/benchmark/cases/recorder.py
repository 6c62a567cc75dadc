"""What a recorder adds to a cycle, with exact and with sampled snapshots, with groups and W&B."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

import pertools as pt
from experiments.benchmark.contestants import Ours
from experiments.benchmark.table import Medians, Rows, Target, row
from experiments.benchmark.timing import Task, race, seconds_a_step
from experiments.benchmark.work import STANDARD
from pertools.record.snapshots import spacing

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
    # Each turn holds exactly one snapshot of the whole buffer, so that none is lucky.
    gap = spacing(0, STANDARD.capacity)
    turns = {name: partial(_turn, c.cycle(256), gap) for name, c in field.items()}
    for name, times in race(turns, rounds):
        yield row("cycle", name, times, "µs", capacity=STANDARD.capacity, batch=256)


def _turn(task: Task, steps: int, _proposed: int) -> float:
    return seconds_a_step(task, steps)


def targets(median: Medians) -> Iterator[Target]:
    cost = median.ratios("cycle", "Recorder", "Proportional")
    yield Target("with a Recorder ÷ without, cycle of 256", cost, at_most=1.25)
    cost = median.ratios("cycle", "Recorder(exact=False)", "Proportional")
    yield Target("with Recorder(exact=False) ÷ without, cycle of 256", cost, at_most=1.25)
    cost = median.ratios("cycle", "Recorder(by=)", "Recorder")
    yield Target("grouped by one field ÷ recorded, cycle of 256", cost, at_most=1.25)
    cost = median.ratios("cycle", WANDB, "Recorder")
    yield Target("logged to W&B ÷ recorded, cycle of 256", cost, at_most=1.1)
