"""A recorder's snapshots as TensorBoard scalars and histograms."""

import os
import socket
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from pertools.record.tables import QUANTITIES, Floats, Rows
from pertools.storage.parts import local_folder


class TensorBoardLog:
    """Writes through a `SummaryWriter`, or to an event file of its own in a folder."""

    def __init__(self, target: Any) -> None:
        if isinstance(target, str | os.PathLike):
            target = EventFile(local_folder(target, "pass a SummaryWriter that writes there"))
        elif not all(hasattr(target, name) for name in ("add_scalar", "add_histogram_raw")):
            raise TypeError(f"tensorboard must be a folder or a SummaryWriter, not {target!r:.60}")
        self._writer = target
        self._process = os.getpid()

    def write(self, step: int, scalars: dict[str, float], histograms: Rows) -> None:
        if os.getpid() != self._process:  # A forked child's steps would mix with its parent's.
            return
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)
        for quantity in ("priority", "weight", "age"):
            bins = histograms[histograms["quantity"] == QUANTITIES.index(quantity)]
            self._add_histogram(quantity, step, bins["low"], bins["high"], bins["count"])
            if quantity != "age":
                # TensorBoard's axis is linear, which would show only the largest values.
                bins = bins[bins["low"] > 0]
                low, high = np.log10(bins["low"]), np.log10(bins["high"])
                self._add_histogram(f"log10_{quantity}", step, low, high, bins["count"])
        self._writer.flush()

    def _add_histogram(
        self, name: str, step: int, low: Floats, high: Floats, counts: Floats
    ) -> None:
        if not len(counts):
            return
        # A bucket starts where the one before it ends, so each gap needs an empty one.
        limits = np.unique([low, high])
        middle = (low + high) / 2
        with np.errstate(over="ignore"):
            self._writer.add_histogram_raw(
                f"histograms/{name}", min=low[0], max=high[-1], num=counts.sum(),
                sum=counts @ middle, sum_squares=counts @ middle**2, bucket_limits=limits.tolist(),
                bucket_counts=np.bincount(limits.searchsorted(high), counts).tolist(),
                global_step=step,
            )  # fmt: skip


class EventFile:
    """The part of a `SummaryWriter` that is needed here, with no torch, thread or open file."""

    def __init__(self, folder: Path) -> None:
        try:
            import tensorboard.compat.proto.event_pb2  # noqa: F401
        except ImportError as error:
            message = "tensorboard=FOLDER needs TensorBoard: pip install 'pertools[tensorboard]'"
            raise ImportError(message) from error
        folder = folder.absolute()
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"{folder} is a file: tensorboard must be a folder")
        name = (
            f"events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.{uuid.uuid4().hex[:8]}"
        )
        self._path = folder / name
        self._step = 0
        self._values: list[dict[str, Any]] = []

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._values.append({"tag": tag, "simple_value": value})
        self._step = step

    def add_histogram_raw(
        self, tag: str, *, bucket_limits: Any, bucket_counts: Any, global_step: int, **sums: float
    ) -> None:
        histogram = {"bucket_limit": bucket_limits, "bucket": bucket_counts, **sums}
        self._values.append({"tag": tag, "histo": histogram})
        self._step = global_step

    def flush(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        values, self._values = self._values, []
        events: list[Any] = [] if self._path.exists() else [{"file_version": "brain.Event:2"}]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            for event in [*events, {"step": self._step, "summary": {"value": values}}]:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
