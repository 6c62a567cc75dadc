"""The calls that a training step makes: the shortest way to the kernels."""

import ctypes
import math
import warnings
from typing import Any, Protocol

import numpy as np

from pertools.kernels import calls, gather, plans
from pertools.kernels.state import NO_CREW, UNREADABLE, Rows
from pertools.kernels.tap import notify
from pertools.sampling import changes, methods, succession
from pertools.sampling.core import Core, Ids
from pertools.sampling.tap import Observer, Tap
from pertools.schemes.base import MAX_EXPONENT, Scheme
from pertools.support import processes
from pertools.support.arrays import reals
from pertools.support.checks import fits_in_memory, real_number, whole_number

_NO_FIELDS = Rows()
NO_ROWS = ctypes.addressof(_NO_FIELDS)
_SMALL_BATCH = 65536  # Above this, a batch's size is held against the machine's memory.
BYTES_PER_SLOT = 64


class StorageGuard(Protocol):
    """What a buffer's storage has to say about changes to its sampler."""

    can_close: bool

    def check_open(self) -> None: ...

    def check_scheme(self, scheme: Scheme) -> None: ...


class Engine:
    """The base of `Sampler`. A buffer passes its `rows`, so that items move in the same call.

    Callers hold `lock`.
    """

    _tap: Tap | None

    def _start(self, core: Core, tap: Tap | None) -> None:
        self.lock = processes.fork_safe_lock()
        self._recorder: Observer | None = None
        self._guard: StorageGuard | None = None
        self._checks_changes = self._unwarned_copy = self._shares_stream = False
        self._adopt(core, tap)
        processes.call_in_child(self)
        if processes.is_being_spawned():
            self.after_fork()

    def after_fork(self) -> None:
        """Note that this is now a child process's copy."""
        self._checks_changes = self._unwarned_copy = self._shares_stream = True

    def _check_change(self) -> None:
        if self._guard is not None and self._guard.can_close:
            self._guard.check_open()
        elif self._unwarned_copy and not processes.is_being_spawned():
            self._checks_changes = self._unwarned_copy = False
            warnings.warn(
                "this process has a private copy of its parent's buffer, so the parent will not "
                "see the change; to share one buffer, use pertools.serve(buffer)",
                RuntimeWarning,
                stacklevel=4,
            )

    def _leave_shared_stream(self) -> None:
        self._shares_stream, seed = False, processes.data_loader_seed()
        if seed is not None:
            counters = self._core.counters
            counters.random = stream_start([counters.random % 2**64, seed])

    def _adopt(self, core: Core, tap: Tap | None) -> None:
        if tap is None:
            self._core, self._tap = core, None
            return
        core.state.hooks.chances, core.state.hooks.tap = plans.chances.address, notify.address
        # No call on this line, so no interrupt can come between its parts.
        self._core, self._tap, tap.core, core.state.tap = core, tap, core, tap.address

    def add_row(self, rows: int, item: Any, error: Any, drawable: bool) -> int | None:
        """The new id, or None if `item` needs converting first."""
        new_id = self._add(rows, item, error, drawable)
        return None if new_id == UNREADABLE else new_id

    def _add(self, rows: int, item: Any, error: Any, drawable: bool) -> int:
        if self._checks_changes:
            self._check_change()
        core = self._core
        if drawable is True and not core.own_mass:
            if error is None:
                return calls.add.run(core.address, rows, item, math.nan, None)
            if not core.own_priority:
                if not isinstance(error, float | np.float32):
                    error = reals(error, "error", 1, "item")[0]
                if abs(float(error)) <= core.max_error:
                    return calls.add.run(core.address, rows, item, error, None)
        ids = changes.add(core, rows, item, None, error, drawable, None, None)
        return UNREADABLE if ids is None else int(ids[0])

    def extend_rows(
        self, rows: int, items: Any, n: int, errors: Any, drawable: bool, ends: Any, follows: Any
    ) -> Ids | None:
        if self._checks_changes:
            self._check_change()
        return changes.add(self._core, rows, items, n, errors, drawable, ends, follows)

    def sample_rows(self, rows: int, n: int, beta: float | None) -> tuple[Any, ...]:
        """(data, ids, weights, probabilities)"""
        if self._shares_stream:
            self._leave_shared_stream()
        core = self._core
        if type(n) is not int or not 0 < n <= _SMALL_BATCH:
            n = whole_number("the batch size", n, 1)
            size = n * (Rows.from_address(rows).stride + BYTES_PER_SLOT)
            fits_in_memory(f"a batch of {n:,}", size, "draw a smaller one")
        if beta is None:
            beta = core.fixed_beta
            if beta is None:
                beta = core.scheduled_beta()
        elif type(beta) is not float or not 0 <= beta <= MAX_EXPONENT:
            beta = real_number("beta", beta, high=MAX_EXPONENT)
        if core.plain_draw:
            batch = calls.sample.run(core.address, rows, n, beta)
        else:
            batch = self._sample_with_help(rows, n, beta)
        if type(batch) is int:
            if batch != NO_CREW:
                raise self._too_few(n)
            gather.hire(Rows.from_address(rows))
            return self.sample_rows(rows, n, beta)
        recorder = self._recorder
        if recorder is not None and core.counters.steps >= recorder.due:
            recorder.observe()
        return batch

    _extend, _sample = extend_rows, sample_rows

    def _sample_with_help(self, rows: int, n: int, beta: float) -> Any:
        core = self._ready()
        if core.active.draw == "without_replacement":
            if n > core.state.drawable:
                return 0
            core.reserve(n)
        if core.reads_replays:
            core.unsettled = None
            batch = calls.sample.run(core.address, rows, n, beta)
            core.unsettled = methods.NO_IDS if type(batch) is int else batch[1].copy()
        else:
            batch = calls.sample.run(core.address, rows, n, beta)
        if core.moving_alpha:
            self._follow_alpha()
        return batch

    def _follow_alpha(self) -> None:
        if self._core.scheduled_alpha() != self._core.active.alpha:
            self._adopt(succession.rebuilt(self._core), self._tap)

    def _ready(self) -> Core:
        """The core, with everything that Python owes the next draw done."""
        if self._core.moving_alpha:
            self._follow_alpha()
        core = self._core
        if core.has_plan and (size := core.state.drawable):
            plan = core.plan(size)
            if not core.has_recency and (plan.newest or plan.window is not None):
                self._adopt(core := succession.rebuilt(core, needs_recency=True), self._tap)
            core.follow(plan)
        if core.own_mass and not (core.tree_mass and core.unsettled is methods.NO_IDS):
            methods.settle(core)
        return core

    def _too_few(self, n: int) -> ValueError:
        core, state = self._core, self._core.state
        if state.size == 0:
            return ValueError("cannot sample from an empty buffer: add items first")
        if state.drawable < state.min_size:
            return ValueError(
                f"cannot sample yet: {state.drawable:,} of {state.size:,} stored items can be "
                f"drawn, and min_size is {state.min_size:,}; add more first"
            )
        possible = np.count_nonzero(core.probabilities(core.slots_by_age()))
        return ValueError(
            f"cannot draw {n:,} distinct items without replacement: only {possible:,} can be "
            "drawn; ask for fewer, or use draw='iid'"
        )


def stream_start(seed: Any) -> int:
    """A position in the kernels' random stream, from anything that seeds NumPy."""
    try:
        if isinstance(seed, bool):
            raise TypeError
        return int(np.random.default_rng(seed).integers(-(2**63), 2**63))
    except (TypeError, ValueError) as error:
        raise type(error)(f"seed must be None or an integer from 0 up, not {seed!r}") from None
