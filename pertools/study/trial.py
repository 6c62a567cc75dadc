"""What a workload is handed for one run: a seed, a buffer on request, and a log for its curve."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from time import perf_counter
from typing import Any

import numpy as np

from pertools.buffer import ReplayBuffer
from pertools.record import Recorder
from pertools.sampling.sampler import core_of
from pertools.schemes import Scheme
from pertools.study.settings import BufferSettings, RecorderSettings

TrueErrors = Callable[[Any], Any]
MAX_CURVE_POINTS = 2000


@dataclass
class Clock:
    """Seconds spent in the buffer's calls, and in what a training loop would not normally do."""

    start: float = field(default_factory=perf_counter)
    buffer: float = 0.0
    watching: float = 0.0

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Count a block as watching, though it runs inside a timed `sample`."""
        start = perf_counter()
        yield
        spent = perf_counter() - start
        self.watching += spent
        self.buffer -= spent


# What a copy of a run's buffer, such as a loaded checkpoint, counts its time on.
_UNREAD = Clock()


class _TimedRecorder(Recorder):
    clock = _UNREAD

    def observe(self) -> None:
        with self.clock.watch():
            super().observe()


def _timed(call: Callable[..., Any]) -> Any:
    @wraps(call)
    def timed(buffer: "_StudyBuffer", *args: Any, **kwargs: Any) -> Any:
        start = perf_counter()
        returned = call(buffer, *args, **kwargs)
        buffer.clock.buffer += perf_counter() - start
        return returned

    return timed


class _StudyBuffer(ReplayBuffer):
    clock = _UNREAD
    is_only_timed = True

    add = _timed(ReplayBuffer.add)
    extend = _timed(ReplayBuffer.extend)
    sample = _timed(ReplayBuffer.sample)
    update = _timed(ReplayBuffer.update)


def _refresh(buffer: _StudyBuffer, every: int, true_errors: TrueErrors) -> None:
    if buffer.steps % every == 0:
        with buffer.clock.watch():
            buffer.recompute(true_errors)


class Trial:
    """One run of one arm: the first argument of a training function. The study builds it.

    Args:
        scheme: The arm's scheme, kept as `scheme`.
        seed: The run's seed, kept as `seed`. `rng` is a NumPy generator that follows from it.
        buffer: The study's `[buffer]`. Its `min_size`, the items needed before the first batch, is
            kept as `min_size`.
        recorder: The study's `[recorder]`.
    """

    def __init__(
        self, scheme: Scheme, seed: int, buffer: BufferSettings, recorder: RecorderSettings
    ) -> None:
        own, for_buffer = np.random.SeedSequence(seed).spawn(2)
        self.seed = seed
        self.rng = np.random.default_rng(own)
        self.scheme = scheme
        self.min_size = buffer.min_size
        self.clock = Clock()
        self.curve: list[tuple[float, float]] = []
        # Further tables of a built-in workload, made once the clock has stopped.
        self.tables: dict[str, Callable[[], Any]] = {}
        self.recorder: Recorder | None = None
        self._buffer_seed = int(for_buffer.generate_state(1)[0])
        self._buffer_settings = buffer
        self._recorder_settings = recorder
        self._buffer: ReplayBuffer | None = None
        self._logged = 0
        self._last_is_extra = False
        self._log_stride = 1

    def buffer(
        self,
        capacity: int | None = None,
        *,
        true_errors: TrueErrors | None = None,
        every: int | None = None,
        min_size: int = 1,
        by: Any = None,
        **options: Any,
    ) -> ReplayBuffer:
        """The run's one buffer: with the arm's scheme, seeded, recorded and timed.

        Args:
            capacity: The most items, unless the study sets its own.
            true_errors: Given stored items, returns their present errors. The microscope and
                `refresh_every` need it.
            every: Sample calls between the recorder's snapshots, unless the study sets its own.
            min_size: Items needed before the first batch, if that is more than the study's.
            by: Fields or functions to group the draws by, as for `Recorder`, unless the study
                names its own.
            **options: Further keywords of `ReplayBuffer`, such as `storage` or `end_flags`.
        """
        settings = self._buffer_settings
        watching = self._recorder_settings
        capacity = settings.capacity or capacity
        if self._buffer is not None:
            raise ValueError("a run has one buffer: call trial.buffer() once")
        if capacity is None:
            raise ValueError("no capacity: set it in the study's [buffer], or in trial.buffer()")
        if settings.refresh_every and true_errors is None:
            raise ValueError("refresh_every needs fresh errors: call trial.buffer(true_errors=...)")
        if watching.records(self.seed):
            self.recorder = recorder = _TimedRecorder(
                true_errors=true_errors if watching.microscope else None,
                every=watching.every or every,
                max_batches=watching.max_batches,
                max_looks=watching.max_looks,
                max_histograms=watching.max_histograms,
                by=watching.by or by,
            )
            recorder.clock = self.clock
        buffer = _StudyBuffer(
            capacity,
            self.scheme,
            seed=self._buffer_seed,
            recorder=self.recorder,
            min_size=max(settings.min_size, min_size),
            **options,
        )
        buffer.clock = self.clock
        if settings.refresh_every and true_errors is not None:
            core = core_of(buffer.sampler)
            weak = weakref.proxy(buffer)
            core.on_draw = partial(_refresh, weak, settings.refresh_every, true_errors)
            core.choose_paths()
        self._buffer = buffer
        return buffer

    def release(self) -> Callable[[], object] | None:
        """Called after the run: let go of its buffer, and return a weak reference to that."""
        buffer = self._buffer
        self._buffer = None
        self.recorder = None
        self.tables = {}
        return None if buffer is None else weakref.ref(buffer)

    def log(self, step: float, value: float) -> None:
        """Add a point to the learning curve. Past 2,000 points the curve is thinned evenly.

        Args:
            step: How far the run is, in any unit.
            value: The curve's height there.
        """
        # The latest point is always there, since figures hold a run's last value.
        if self._last_is_extra:
            self.curve.pop()
        if len(self.curve) == MAX_CURVE_POINTS:
            del self.curve[1::2]
            self._log_stride *= 2
        self.curve.append((float(step), float(value)))
        self._last_is_extra = self._logged % self._log_stride != 0
        self._logged += 1
