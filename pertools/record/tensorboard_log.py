"""A recorder's snapshots as TensorBoard scalars and histograms."""

import os
import time
import uuid
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from pertools.record.tables import QUANTITIES, Floats, Rows
from pertools.support.files import file_path

Histogram = dict[str, Any]  # the fields of TensorBoard's HistogramProto


class TensorBoardLog:
    """Writes through a `SummaryWriter`, or to an event file of its own in a folder."""

    def __init__(self, target: Any) -> None:
        if isinstance(target, str | os.PathLike):
            folder = file_path(target, "pass a SummaryWriter that writes there").absolute()
            if folder.is_file():
                raise ValueError(f"{folder} is a file: tensorboard must be a folder")
            if find_spec("tensorboard") is None:
                raise ImportError("a folder needs TensorBoard: pip install 'pertools[tensorboard]'")
            target = folder / f"events.out.tfevents.{time.time():.0f}.{uuid.uuid4().hex[:8]}"
        elif not all(hasattr(target, name) for name in ("add_scalar", "add_histogram_raw")):
            raise TypeError(f"tensorboard must be a folder or a SummaryWriter, not {target!r:.60}")
        self._target = target
        self._process = os.getpid()

    def write(self, step: int, scalars: dict[str, float], histograms: Rows) -> None:
        if os.getpid() != self._process:  # A forked child's steps would mix with its parent's.
            return
        if isinstance(self._target, Path):
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
            values += [
                {"tag": tag, "histo": fields} for tag, fields in tagged_histograms(histograms)
            ]
            _append_event(self._target, step, values)
            return
        for tag, value in scalars.items():
            self._target.add_scalar(tag, value, step)
        for tag, fields in tagged_histograms(histograms):
            self._target.add_histogram_raw(tag, *fields.values(), global_step=step)
        self._target.flush()


def tagged_histograms(histograms: Rows) -> Iterator[tuple[str, Histogram]]:
    for quantity in ("priority", "weight", "age"):
        bins = histograms[histograms["quantity"] == QUANTITIES.index(quantity)]
        if len(bins):
            yield f"histograms/{quantity}", _histogram(bins["low"], bins["high"], bins["count"])
        # TensorBoard's axis is linear, which would show only the largest values.
        if quantity != "age" and len(bins := bins[bins["low"] > 0]):
            low, high = np.log10(bins["low"]), np.log10(bins["high"])
            yield f"histograms/log10_{quantity}", _histogram(low, high, bins["count"])


def _histogram(low: Floats, high: Floats, counts: Floats) -> Histogram:
    """The fields come in the order of the arguments of `add_histogram_raw`."""
    # A bucket starts where the one before it ends, so each gap needs an empty one.
    limits = np.unique([low, high])
    middle = (low + high) / 2
    with np.errstate(over="ignore"):
        sums = {"num": counts.sum(), "sum": counts @ middle, "sum_squares": counts @ middle**2}
    buckets = np.bincount(limits.searchsorted(high), counts).tolist()
    return {"min": low[0], "max": high[-1], **sums, "bucket_limit": [*limits], "bucket": buckets}


def _append_event(path: Path, step: int, values: list[dict[str, Any]]) -> None:
    """TensorBoard's own writer would keep a thread and an open file for each recorder."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    events: list[Any] = [] if path.exists() else [{"file_version": "brain.Event:2"}]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        for event in [*events, {"step": step, "summary": {"value": values}}]:
            RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
