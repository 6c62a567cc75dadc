"""A recorder's snapshots as Weights & Biases scalars and histograms."""

import os
from typing import Any

import numpy as np

from pertools.record.tables import Rows
from pertools.record.tensorboard_log import Histogram, tagged_histograms

# Not "global_step", which the user's own row may hold with another value.
AXIS = "replay/global_step"
_MAX_BINS = 512  # W&B's limit


class WandbLog:
    """Adds to the run's open row. Committing a row would advance the run's `step`."""

    def __init__(self, run: Any) -> None:
        if not all(hasattr(run, name) for name in ("log", "define_metric")):
            raise TypeError(f"wandb must be the run that wandb.init() returns, not {run!r:.60}")
        run.define_metric(AXIS, hidden=True)
        self._defined: set[str] = set()
        self._run = run
        self._process = os.getpid()

    def write(self, step: int, scalars: dict[str, float], histograms: Rows) -> None:
        if os.getpid() != self._process:  # A forked child's steps would mix with its parent's.
            return
        drawn = {tag: _histogram(fields) for tag, fields in tagged_histograms(histograms)}
        row = scalars | drawn
        # One by one, since "histograms/*" would move the user's own histograms to our axis. W&B
        # takes a "*" only at the end of a name, so a label that holds one is cut there.
        for name in sorted(row.keys() - self._defined):
            self._run.define_metric("".join(name.partition("*")[:2]), step_metric=AXIS)
            self._defined.add(name)
        self._run.log({AXIS: step, **row}, commit=False)


def _histogram(fields: Histogram) -> Any:
    import wandb

    edges = np.array(fields["bucket_limit"])
    if len(edges) == 1:  # All are 0.
        return wandb.Histogram(np_histogram=(fields["bucket"], [0.0, 0.0]))
    counts = np.array(fields["bucket"][1:])
    counts[0] += fields["bucket"][0]  # the zeros
    starts = np.arange(0, len(counts), -(-len(counts) // _MAX_BINS))
    merged = np.add.reduceat(counts, starts)
    return wandb.Histogram(np_histogram=(merged.tolist(), [*edges[starts].tolist(), edges[-1]]))
