"""Insert, draw, update and edit: what `Sampler` and `ReplayBuffer` both stand on.

Each is one compiled call. Python comes before it only for a scheme's own methods, a recorder, a
folder on disk, or input that needs converting.
"""

import ctypes
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pertools.kernels import bridge, slots
from pertools.kernels import state as native
from pertools.kernels.rows import Rows
from pertools.kernels.updates import set_masses
from pertools.sampling.arguments import as_errors, stream_position
from pertools.sampling.episodes import Streams, is_another_living
from pertools.sampling.evaluator import Evaluator, Update, checked_plan, needs_recency
from pertools.sampling.eviction import check_eviction, crowds_out
from pertools.sampling.guards import StorageGuard, position_in_child, warn_of_private_copy
from pertools.sampling.history import BYTES_PER_SLOT, SamplerHistory
from pertools.sampling.signals import Signals
from pertools.sampling.state import Ids, SamplerState
from pertools.sampling.tracking import DrawTracker
from pertools.schemes import Scheme
from pertools.schemes.base import MAX_EXPONENT, Floats, extremes, with_alpha
from pertools.support import processes
from pertools.support.arrays import reals
from pertools.support.checks import fits_in_memory, real_number, whole_number

NO_ROWS = Rows(np.zeros(0, np.uint8), ())


class Observer(Protocol):
    """What a sampler needs of a recorder. All calls are made under the sampler's lock."""

    due: int  # `observe` is called once there have been this many draws
    waiting: bool  # and, while this is set, before the next draw
    wants_batches: bool

    def attach(self, sampler: Any, fetch: Any) -> None: ...
    def detach(self, sampler: Any) -> None: ...
    def observe(self) -> None: ...
    def observe_batch(self, ids: Ids, weights: NDArray[np.float32]) -> None: ...
    def observe_update(self, added: int) -> None: ...


class Arrival(NamedTuple):
    """All that comes with new items, apart from their fields."""

    errors: Any = None
    signals: Signals = None
    drawable: bool = True
    marks: NDArray[np.uint8] | None = None  # each item's PINNED, ENDS, STARTS and AFTER_GAP
    follows: Ids | None = None
    streams: Streams | None = None  # by default the sampler's own
    stream_of: Ids | None = None  # each item's index in `streams`; by default 0
    keys: Any = None  # for a buffer with a key
    ids: Ids | None = None  # to be filled, for a caller that must know them after an interrupt


class Core:
    """The state under its scheme, and the four operations on it. Callers hold `lock`."""

    state: SamplerState
    native: Any  # the kernels' part of it

    def __init__(
        self, scheme: Scheme, history: SamplerHistory, tracker: DrawTracker | None = None
    ) -> None:
        self.lock = processes.fork_safe_lock()
        self.handle = native.Handle()  # It stays, while the state is replaced.
        self.recorder: Observer | None = None
        self.storage: StorageGuard | None = None
        self.on_draw: Callable[[], None] | None = None  # called before each draw
        self.tracker = tracker
        self.adder: Any = bridge.add  # A buffer with a key has another.
        self.thread: threading.Thread | None = None  # whose step the own stream's latest is
        self._is_unwarned_copy = self._shares_random_stream = False
        self.rebuild(scheme, history)
        processes.call_in_child(self)
        if processes.is_being_spawned():
            self.after_fork()

    def rebuild(self, scheme: Scheme, history: SamplerHistory, *extras: str) -> None:
        """Swap in a new state. If that fails or is interrupted, the old one stays."""
        first = with_alpha(scheme, extremes(scheme.alpha)[0])
        if needs_recency(checked_plan(first, history.counters["steps"], history.capacity)):
            extras += ("recency",)
        state = SamplerState(scheme, history, set(extras))
        evaluator = Evaluator(state)
        if hasattr(self, "state"):
            state.native.drawn = self.native.drawn
        address = ctypes.addressof(state.native)
        if self.tracker is not None:
            self.tracker.connect(state)
        # No call comes between these, so no interrupt does.
        self._adds_plainly = self.updates_plainly = self.draws_plainly = False
        self.state, self.native, self.evaluator = state, state.native, evaluator
        self.handle.state, self.handle.needs_python = address, True
        self.choose_paths()

    def require(self, extra: str) -> None:
        """Build one of the state's `extras`. It takes O(N) once, so that others pay nothing."""
        if extra not in self.state.extras:
            self.rebuild(self.state.scheme, self.state.history(), extra, *self.state.extras)

    def choose_paths(self) -> None:
        """Work out which calls need nothing but their kernel. Call it when that may change."""
        evaluator, state = self.evaluator, self.state
        self._is_guarded = self._is_unwarned_copy or bool(self.storage and self.storage.is_on_disk)
        self._max_error = state.settings.max_error
        is_alone = not self._is_guarded and self.recorder is None
        is_sound = not crowds_out(state.scheme, state.episodes)
        self._adds_plainly = evaluator.adds_are_compiled
        self.updates_plainly = is_alone and evaluator.updates_are_compiled
        self.draws_plainly = (
            is_alone
            and is_sound
            and evaluator.draws_are_compiled
            and not (self._shares_random_stream or self.on_draw)
        )
        self.handle.needs_python = bool(evaluator.why_python() or self.tracker or not is_sound)

    def after_fork(self) -> None:
        """Note that this is now a child process's copy."""
        self._is_unwarned_copy = self._shares_random_stream = True
        self.choose_paths()

    def before_change(self) -> None:
        if self.storage is not None and self.storage.is_on_disk:
            self.storage.before_change()
        if self._is_unwarned_copy and not processes.is_being_spawned():
            self._is_unwarned_copy = False
            self.choose_paths()
            warn_of_private_copy()

    # Insert

    def add(self, rows: Rows, item: Any, error: Any) -> int:
        """The usual add of one item: its id, DECLINED, or another failure if it needs `insert`."""
        if not self._adds_plainly:
            return native.UNREADABLE
        if self.thread is not None and self.thread is not threading.current_thread():
            return native.UNREADABLE
        if self._is_guarded:
            self.before_change()
        if error is None:
            error = math.nan
        else:
            if not isinstance(error, float | np.float32):
                error = reals(error, "error", 1, "item")[0]
            if not abs(float(error)) <= self._max_error:
                return native.BAD_VALUE
        return self.adder.run(self.native, rows, item, error)

    def insert(self, rows: Rows, items: Any, n: int | None, arrival: Arrival) -> Ids | None:
        """Store n items or, for None, one without a leading axis, and return their ids.

        A declined item has the id -1. It returns None, and changes nothing, if the items need
        converting first.
        """
        if self._is_guarded:
            self.before_change()
        errors, signals, drawable, marks, follows, streams, stream_of, _, ids = arrival
        count = 1 if n is None else n
        if count:
            self.make_room(count, marks is not None and bool((marks & native.PINNED).any()))
        errors = None if errors is None else as_errors(errors, count, "item")
        given = self.evaluator.for_new_items(count, errors, signals)
        ids = np.empty(count, np.int64) if ids is None else ids
        flags = native.DRAWABLE if drawable else 0
        streams = self.state.stream if streams is None else streams
        status = bridge.extend.run(
            self.native, rows, items, n is not None, ids, errors, *given,
            flags, marks, streams, stream_of, follows,
        )  # fmt: skip
        if status == native.BAD_VALUE:
            self.evaluator.refuse(Update(ids[:0], errors, *given))
        if status == 0 and count:
            self.state.signal_names.note(signals)
        return None if status else ids

    def make_room(self, count: int, are_pinned: bool) -> None:
        """Refuse new items that the pins leave no room for."""
        capacity, pinned = self.native.capacity, self.native.pinned
        if pinned == capacity:
            raise ValueError(
                f"all {capacity:,} slots are pinned, so there is no room: remove or unpin an "
                "item, or raise the capacity"
            )
        if are_pinned and count > capacity - pinned:
            raise ValueError(
                f"{count:,} items with pinned=True do not fit in the {capacity - pinned:,} slots "
                "that are not pinned: add fewer, or raise the capacity"
            )
        if are_pinned:
            self.require("unpinned")

    def check_thread(self, streams: Streams | None, is_handed_over: bool = False) -> None:
        """Refuse a step that nothing can check, if another thread has its episode open."""
        if streams is None:
            streams, is_handed_over = self.state.stream, is_another_living(self.thread)
        if is_handed_over and self.state.open_slots(streams["last"])[0] >= 0:
            raise ValueError(
                "another thread has this episode open, so the steps of the two would be joined: "
                "give each actor a StepWriter of its own. One writer may pass between threads"
            )

    # Draw

    def draw(self, rows: Rows, n: int, beta: float | None, kind: type = tuple) -> Any:
        """A tuple of this `kind`: (data from `rows`, ids, weights, probabilities)."""
        if type(n) is not int or not 0 < n <= rows.small_batch:
            n = whole_number("the batch size", n, 1)
            size = n * (rows.stride + BYTES_PER_SLOT)
            fits_in_memory(f"a batch of {n:,}", size, "draw a smaller one")
        is_plain = self.draws_plainly and beta is None
        beta = math.nan if is_plain else self.before_draw(beta)
        run = bridge.sample.run  # Python 3.11 finds it faster than it would a method.
        batch = run(self.native, rows, n, beta, kind)
        if type(batch) is int:
            self.state.refuse_draw(batch, n)
        if not is_plain:
            self.after_draw(batch[1], batch[2])
        return batch

    def before_draw(self, beta: float | None) -> float:
        """Do what only Python can. Returns the draw's β, or NaN for the kernels to work it out."""
        if beta is None:
            beta = math.nan if self.state.compiled_beta else self.state.scheduled_beta()
        elif type(beta) is not float or not 0 <= beta <= MAX_EXPONENT:
            beta = real_number("beta", beta, high=MAX_EXPONENT)
        if self.draws_plainly:
            return beta
        if self._is_guarded or self._shares_random_stream:
            self.random_position()
        if self.state.episodes is not None:
            check_eviction(self.state.scheme, self.state.episodes)
        if self.on_draw is not None:
            self.on_draw()
        if self.recorder is not None and self.recorder.waiting:
            self.recorder.observe()
        if not self.evaluator.draws_are_compiled:
            self.refresh()
            self.evaluator.check_masses()
        return beta

    def after_draw(self, ids: Ids, weights: NDArray[np.float32]) -> None:
        if self.evaluator.alpha_moves:
            self._follow_alpha()
        if (recorder := self.recorder) is not None:
            if recorder.wants_batches:
                recorder.observe_batch(ids, weights)
            if self.state.counters.steps >= recorder.due:
                recorder.observe()

    def refresh(self) -> None:
        """Bring α, the plan and the masses up to date."""
        if self.evaluator.alpha_moves:
            self._follow_alpha()
        if self.evaluator.has_plan and self.native.drawable and not self.evaluator.follow_plan():
            self.require("recency")
            self.evaluator.follow_plan()
        self.evaluator.refresh_masses()

    def _follow_alpha(self) -> None:
        state = self.state
        if state.scheduled_alpha() != state.active.alpha:
            self.rebuild(state.scheme, state.history(), *state.extras)

    def random_position(self) -> int:
        """Where the random stream stands, for a call that is about to use it."""
        counters = self.state.counters
        if self.storage is not None and self.storage.is_on_disk:
            self.storage.before_change()
        if self._shares_random_stream:
            counters.random = position_in_child(counters.random, counters.is_seeded)
            self._shares_random_stream = False
            self.choose_paths()
        return counters.random

    def reseed(self, seed: Any) -> None:
        position = stream_position(seed)
        self.random_position()
        self.state.counters.random, self.state.counters.is_seeded = position, seed is not None

    # Update and edit

    def update(self, ids: Any, errors: Any, reduce: str | None, signals: Signals) -> None:
        run = bridge.update.run
        is_plain = self.updates_plainly and reduce is None and signals is None
        if is_plain and run(self.native, ids, errors, None, None, None) == 0:
            return
        update = self.prepare_update(ids, errors, reduce, signals)
        kernel, *arguments = self.update_call(update)
        if kernel(*arguments):
            self.evaluator.refuse(update)
        self.after_update(signals)

    def prepare_update(self, ids: Any, errors: Any, reduce: str | None, signals: Signals) -> Update:
        """An update's arrays as the kernels take them. Nothing changes."""
        if self._is_guarded:
            self.before_change()
        return self.evaluator.for_update(ids, errors, reduce, signals)

    def update_call(self, update: Update) -> tuple[Callable[..., int], *tuple[Any, ...]]:
        """The compiled function that makes a prepared update, and its arguments."""
        if update.errors is None:
            return set_masses.compiled(), self.native, update.ids, update.masses, update.signals
        return bridge.update.compiled(), self.native, *update

    def after_update(self, signals: Signals = None) -> None:
        names = self.state.signal_names
        if names.declared:
            names.note(signals)
            if names.unseen:
                names.warn_of_unseen(self.state.scheme)
        if self.recorder is not None:
            self.recorder.observe_update(self.state.counters.added)

    def edit(self, action: int, ids: Ids, priorities: Floats | None = None) -> None:
        """Do one of the kernels' edits to each of these items that is stored."""
        self.before_change()
        slots.edit.run(self.native, action, ids, priorities)
