"""The buffer without storage."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.kernels.episodes import link_steps
from pertools.kernels.slots import HOLD, RELEASE, REMOVE, SET_PRIORITY
from pertools.kernels.state import DECLINED, STORED, TRACKED, UNREADABLE
from pertools.sampling.arguments import (
    Ids,
    as_follows,
    as_ids,
    as_marks,
    checked_scheme,
    stream_position,
)
from pertools.sampling.core import NO_ROWS, Arrival, Core, Observer
from pertools.sampling.episodes import Episodes
from pertools.sampling.evaluator import first_max_seen
from pertools.sampling.eviction import check_eviction, check_no_turnover
from pertools.sampling.history import SamplerHistory
from pertools.sampling.prioritized import Prioritized
from pertools.sampling.signals import Signals
from pertools.sampling.tracking import DrawTracker
from pertools.schemes import Proportional, Scheme
from pertools.support import processes
from pertools.support.arrays import check_range, reals
from pertools.support.checks import fits_in_memory, whole_number

DEFAULT_SCHEME = Proportional()
_PLAIN = frozenset({type(None), int, float, np.float32, np.float64})  # These never fail to convert.


class Placement(NamedTuple):
    """Where to write a new item, and its id. From `extend`, both are arrays.

    Args:
        slot: The row of your own arrays that the item goes to.
        id: Its id, for `update`.
    """

    slot: Any
    id: Any


class Draw(NamedTuple):
    """A batch without its items.

    Args:
        slots: The rows of your own arrays to read, as int64.
        ids: Their items' ids, for `update`.
        weights: The importance-sampling weights, as float32.
        probabilities: The chance that a row of the batch holds each item, as float64.
    """

    slots: NDArray[np.int64]
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    probabilities: NDArray[np.float64]


class Sampler(Prioritized):
    """Says which slot of your own arrays to write and which to read. Threads may share it.

    It can be passed to an `@numba.njit` function, where it has `add`, `sample`, `update` and `len`.

    >>> sampler, rewards = Sampler(4, seed=0), np.zeros(4)
    >>> rewards[sampler.add().slot] = 1.5
    >>> draw = sampler.sample(2)
    >>> sampler.update(draw.ids, rewards[draw.slots])

    `capacity`, `scheme`, `seed`, `recorder`, `min_size` and `episodes` are as for `ReplayBuffer`.

    Attributes:
        lock: Every call holds it. Hold it yourself to make several calls as one.
        slot_mask: An id's slot is `id & slot_mask`.
    """

    def __init__(
        self,
        capacity: int,
        scheme: Scheme = DEFAULT_SCHEME,
        *,
        seed: Any = None,
        recorder: Observer | None = None,
        min_size: int = 1,
        episodes: Episodes | None = None,
    ) -> None:
        history = SamplerHistory.blank(
            capacity,
            min_size,
            max_seen=first_max_seen(checked_scheme(scheme)),
            random=stream_position(seed),
            is_seeded=int(seed is not None),
        ).with_episodes(episodes)
        check_eviction(scheme, episodes)
        self._use(Core(scheme, history), recorder)

    def _use(self, core: Core, recorder: Observer | None) -> None:
        self._core = core
        self.lock = core.lock
        self.episodes = core.state.episodes
        self.slot_mask = core.state.slot_mask
        self.attach(recorder)

    @property
    def min_size(self) -> int:
        """The drawable items below which `sample` refuses."""
        return self._core.native.min_size

    @property
    def active_scheme(self) -> Scheme:
        """The scheme, with the number now in force for α."""
        return self._core.state.active

    @property
    def alpha(self) -> float:
        """The α of the next `sample`."""
        return self._core.state.active.alpha

    @property
    def beta(self) -> float:
        """The β of the next `sample`."""
        return self._core.state.scheduled_beta()

    @property
    def recorder(self) -> Any:
        """The recorder, or None."""
        return self._core.recorder

    @property
    def drawn(self) -> int:
        """Items drawn since this sampler was built or loaded."""
        return self._core.native.drawn

    @property
    def drawable(self) -> int:
        """Stored items that are not held back."""
        return self._core.native.drawable

    # Adding

    def add(
        self,
        error: Any = None,
        *,
        drawable: bool = True,
        signals: Signals = None,
        pinned: bool = False,
    ) -> Placement | Any:  # With None for Any, every typed caller would have to check for it.
        """Make room for one item, and say where it goes. None if the scheme declines it.

        `error`, `drawable`, `signals` and `pinned` are as in `ReplayBuffer.add`.
        """
        with self.lock:
            new_id = UNREADABLE
            if drawable is True and signals is None and pinned is False and not self._core.storage:
                new_id = self._core.add(NO_ROWS, [], error) if type(error) in _PLAIN else new_id
            if new_id < 0 and new_id != DECLINED:
                new_id = int(self._insert(1, Arrival(error, signals, drawable), pinned)[0])
        return Placement(new_id & self.slot_mask, new_id) if new_id >= 0 else None

    def extend(
        self,
        n: int,
        errors: ArrayLike | None = None,
        *,
        drawable: bool = True,
        ends: ArrayLike | None = None,
        follows: ArrayLike | None = None,
        signals: Signals = None,
        pinned: bool = False,
    ) -> Placement:
        """Make room for several items. Write them in order: once room runs out, slots repeat.

        `n` is how many. `errors`, `drawable`, `ends`, `follows`, `signals` and `pinned` are as in
        `ReplayBuffer.extend`, except that there are no end flags to tell the ends.

        A declined item has the id -1 and the slot `capacity`, so that writing it is an error.
        """
        n = whole_number("n", n)
        fits_in_memory(f"adding {n:,} items at once", 16 * n, "add them in parts")
        with self.lock:
            ids = self._insert(n, Arrival(errors, signals, drawable), pinned, ends, follows)
        slots = ids & self.slot_mask
        if self._core.native.eviction.admit:
            slots[ids < 0] = self.capacity
        return Placement(slots, ids)

    def _insert(
        self, n: int, arrival: Arrival, pinned: bool, ends: Any = None, follows: Any = None
    ) -> Ids:
        core = self._core
        if n and core.storage is not None:
            raise ValueError(
                "this sampler belongs to a buffer, where a slot needs an item: call the buffer's "
                "own add or extend"
            )
        is_stream = n > 0 and core.state.links is not None and follows is None
        try:
            if is_stream:
                core.check_thread(None)
            follows = as_follows(follows, n, core.native.largest_id)
            arrival = arrival._replace(marks=as_marks(n, pinned, ends), follows=follows)
            ids: Any = core.insert(NO_ROWS, [], n, arrival)
        except Exception:
            if is_stream:  # The next step must not be linked over the missing one.
                self.end_episode()
            raise
        if is_stream:
            core.thread = threading.current_thread()
        return ids

    def link(self, ids: ArrayLike, previous: ArrayLike) -> None:
        """Say afterwards which step each item follows.

        Args:
            ids: The items.
            previous: For each, the id of its previous step, or -1 for none.
        """
        with self.lock:
            core = self._core
            core.before_change()
            checked, earlier = core.state.issued_ids(ids), as_ids(previous, core.native.largest_id)
            if len(earlier) != len(checked):
                raise ValueError(f"previous must hold {len(checked)} ids, not {len(earlier)}")
            if core.state.links is not None:
                link_steps.run(core.native, checked, earlier)

    # Drawing

    def sample(self, n: int, *, beta: float | None = None) -> Draw:
        """Draw a batch of slots.

        Args:
            n: The batch size.
            beta: The weights' exponent for this call alone. By default it is the scheme's.
        """
        with self.lock:
            _, ids, weights, probabilities = self._core.draw(NO_ROWS, n, beta)
        return tuple.__new__(Draw, (ids & self.slot_mask, ids, weights, probabilities))

    def reseed(self, seed: Any) -> None:
        """Start the random stream that a new sampler with this `seed` has."""
        with self.lock:
            self._core.reseed(seed)

    # Editing

    def set_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Write priorities as they are, without `eps` or `clip`. The items' errors are dropped.

        Args:
            ids: The items. One that is no longer stored is ignored, and counted in `stale_updates`.
            priorities: One each, from 0 up.
        """
        with self.lock:
            core = self._core
            checked = core.state.issued_ids(ids)
            values = reals(priorities, "priorities", len(checked), "id") + 0.0  # -0.0 becomes 0.0
            check_range(values, "priorities", 0.0, core.state.settings.max_priority)
            if len(checked):
                core.evaluator.without_errors(checked, values, None)
            core.edit(SET_PRIORITY, checked, values)
            if core.recorder is not None:
                core.recorder.observe_update(self.added)

    def set_drawable(self, ids: ArrayLike, drawable: bool = True) -> None:
        """Hold stored items back from every draw, or let them be drawn.

        Args:
            ids: The items.
            drawable: True, the default, lets them be drawn. N, ranks and `min_size` leave out an
                item that is held back.
        """
        with self.lock:
            self._core.edit(RELEASE if drawable else HOLD, self._core.state.issued_ids(ids))

    def clear(self) -> None:
        """Remove every item. The schedules, the random stream and `max_seen` go on."""
        with self.lock:
            state = self._core.state
            self._core.edit(REMOVE, state.ids_in(state.slots_with(STORED)))

    @property
    def progress(self) -> tuple[int, int, int]:
        """`steps`, and the steps at which the schedules of α and β began. Set it to go on there."""
        return self.steps, *self._core.state.origins

    @progress.setter
    def progress(self, progress: tuple[int, int, int]) -> None:
        steps = whole_number("steps", progress[0], 0, 2**62)
        alpha, beta = (whole_number("a schedule's start", at, 0, steps) for at in progress[1:])
        with self.lock:
            self._core.before_change()
            history = replace(self._core.state.history(), origins=(alpha, beta))
            self._core.rebuild(self.scheme, history.with_counters(steps=steps))

    # Reading

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each of these `ids`, which may be any integers, is that of a stored item."""
        with self.lock:
            return self._core.state.stored(as_ids(ids, self._core.native.largest_id))

    def slots(self, ids: ArrayLike) -> Ids:
        """The slots of these `ids`. An item that is no longer stored is an error."""
        with self.lock:
            return self._core.state.slots_of(ids)

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The priorities, before the exponent, of the stored items with these `ids`."""
        with self.lock:
            return self._core.state.records["priority"][self.slots(ids)]

    def columns(
        self, ids: ArrayLike | None = None, *, at_most: int | None = None
    ) -> dict[str, NDArray[Any]]:
        """`snapshot` as NumPy arrays.

        Args:
            ids: The items. By default all, oldest first.
            at_most: Without `ids`, an even sample of about this many. By default there is no limit.
        """
        with self.lock:
            self._core.refresh()
            if ids is not None:
                chosen = self.slots(ids)
            elif at_most is None or len(self) <= whole_number("at_most", at_most, 1):
                chosen = self._core.state.slots_by_age()
            else:
                chosen = self._core.state.scattered_slots(int(at_most))
            return self._core.state.columns(chosen)

    # A recorder

    def attach(self, recorder: Observer | None, fetch: Callable[[Ids], Any] | None = None) -> None:
        """Report to a recorder from now on.

        Args:
            recorder: A `Recorder`. None does nothing.
            fetch: Gives it the items for some ids. By default it sees the ids themselves.
        """
        if recorder is None:
            return
        if isinstance(recorder, type) or not hasattr(recorder, "observe"):
            raise TypeError(f"recorder must be a Recorder(), not {recorder!r}")
        with self.lock:
            if self._core.recorder is not None:
                raise ValueError("this sampler already has a recorder")
            recorder.attach(self, fetch)
            self._core.recorder = recorder
            self._core.choose_paths()

    def watch(self, items: int = 512) -> DrawTracker:
        """Start the counters that a recorder reads.

        Args:
            items: How many lives to follow, of the items added from now on. The default is 512.
        """
        with self.lock:
            if self._core.tracker is None:
                self._core.tracker = DrawTracker(items)
            self._core.tracker.connect(self._core.state)
            self._core.choose_paths()
            return self._core.tracker

    def __del__(self) -> None:
        if hasattr(self, "_core") and self._core.recorder is not None:
            survivor, self._core.recorder = weakref.ref(self._core.recorder), None
            if (recorder := survivor()) is not None:  # Only one that outlives this needs to know.
                recorder.detach(self)

    def _numba_handle_(self) -> tuple[Any, int, Any]:
        core = self._core
        if reason := core.evaluator.why_python() or (core.tracker and "it has a recorder"):
            raise ValueError(f"this sampler cannot be passed to compiled code: {reason}")
        core.before_draw(None)
        core.handle.has_storage = core.storage is not None
        return self, ctypes.addressof(core.handle), core

    # Saving

    def state(self) -> dict[str, Any]:
        """A copy of all but the scheme and the recorder, as plain numbers and arrays."""
        with self.lock:
            tracker = None if self._core.tracker is None else self._core.tracker.to_data()
            return self._core.state.history().to_data() | {"tap": tracker}

    @classmethod
    def from_state(cls, state: dict[str, Any], scheme: Scheme) -> Self:
        """A sampler that goes on as the saved one would have.

        Args:
            state: What `state()` gave.
            scheme: The scheme that it followed then.
        """
        sampler = cls.__new__(cls)
        sampler.__setstate__({"state": state, "scheme": scheme, "recorder": None})
        return sampler

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            state = self.state() | {"pickled_by": os.getpid()}
            return {"state": state, "scheme": self.scheme, "recorder": self._core.recorder}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        history, counts = SamplerHistory.from_data(saved["state"]), saved["state"]["tap"]
        if saved["state"]["version"] < 4:
            check_no_turnover(saved["scheme"])
        tracker = None if counts is None else DrawTracker.from_data(counts)
        tracked = np.flatnonzero(history.records["tag"] & TRACKED)
        if not np.array_equal(tracked, [] if tracker is None else tracker.slots()):
            raise ValueError("the saved sampler is damaged: it follows items that it lacks")
        core = Core(checked_scheme(saved["scheme"]), history, tracker)
        if processes.is_child_of(saved["state"].get("pickled_by")):
            core.after_fork()
        self._use(core, saved["recorder"])


def core_of(sampler: Sampler) -> Core:
    """What a buffer works on, behind its public sampler."""
    return sampler._core
