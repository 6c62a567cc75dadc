"""The buffer without storage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.kernels import calls, upkeep
from pertools.kernels.state import MAX_CAPACITY, STORED, WATCHED
from pertools.sampling import changes, methods, succession
from pertools.sampling.core import Ids
from pertools.sampling.engine import BYTES_PER_SLOT, NO_ROWS, Engine, StorageGuard, stream_start
from pertools.sampling.history import History
from pertools.sampling.tap import Observer, Tap
from pertools.schemes import Proportional, Scheme
from pertools.support.arrays import integers
from pertools.support.checks import fits_in_memory, whole_number

DEFAULT_SCHEME = Proportional()
STATE_VERSION = 1


class Placement(NamedTuple):
    """Where to write a new item, and its id. From `extend`, both are arrays."""

    slot: Any
    id: Any


class Draw(NamedTuple):
    """Which slots to read, with one id, weight and probability each."""

    slots: NDArray[np.int64]
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    probabilities: NDArray[np.float64]


class Sampler(Engine):
    """Says which slot of your own arrays to write and which to read.

    >>> sampler, rewards = Sampler(4, seed=0), np.zeros(4)
    >>> rewards[sampler.add().slot] = 1.5
    >>> draw = sampler.sample(2)
    >>> sampler.update(draw.ids, rewards[draw.slots])
    """

    def __init__(
        self,
        capacity: int,
        scheme: Scheme = DEFAULT_SCHEME,
        *,
        seed: Any = None,
        recorder: Observer | None = None,
        min_size: int = 1,
    ) -> None:
        scheme = succession.checked_scheme(scheme)
        history = History.blank(stream_start(seed), succession.first_max_seen(scheme))
        self._start(succession.build(*_sizes(capacity, min_size), scheme, history), None)
        self.attach(recorder)

    @property
    def capacity(self) -> int:
        return self._core.state.capacity

    @property
    def min_size(self) -> int:
        return self._core.state.min_size

    @property
    def scheme(self) -> Scheme:
        return self._core.scheme

    @property
    def active_scheme(self) -> Scheme:
        """The scheme, with the number now in force for α."""
        return self._core.active

    @property
    def alpha(self) -> float:
        return self._core.active.alpha

    @property
    def beta(self) -> float:
        """The β of the next `sample`."""
        return self._core.scheduled_beta()

    @property
    def recorder(self) -> Any:
        return self._recorder

    @property
    def steps(self) -> int:
        """Calls of `sample` so far."""
        return self._core.counters.steps

    @property
    def progress(self) -> tuple[int, int, int]:
        """`steps`, and the steps at which the schedules of α and β began.

        Set it on a new sampler that has no recorder yet, and the schedules go on from there.
        """
        return (self.steps, *self._core.origins)

    @progress.setter
    def progress(self, progress: tuple[int, int, int]) -> None:
        steps = whole_number("steps", progress[0], 0, 2**62)
        alpha, beta = (whole_number("a schedule's beginning", s, 0, steps) for s in progress[1:])
        with self.lock:
            if self.added or self._tap is not None:
                raise ValueError("progress can be set only before any item or recorder is added")
            history = self._core.history().with_counters(steps=steps)
            sizes = self.capacity, self.min_size
            self._adopt(succession.build(*sizes, self.scheme, history, (alpha, beta)), None)

    @property
    def added(self) -> int:
        """Items added so far."""
        return self._core.counters.added

    @property
    def stale_updates(self) -> int:
        """Errors that came for an item which had already left."""
        return self._core.counters.stale_updates

    @property
    def drawable(self) -> int:
        """Stored items that are not held back."""
        return self._core.state.drawable

    @property
    def tracks_episodes(self) -> bool:
        """Whether the scheme needs to know which step follows which."""
        return self._core.follows is not None

    def __len__(self) -> int:
        return self._core.state.size

    def __repr__(self) -> str:
        return f"Sampler({len(self):,} of {self.capacity:,}, {self.scheme!r})"

    def add(self, error: Any = None, *, drawable: bool = True) -> Placement:
        """Make room for one item. Without an error it gets the scheme's `initial` priority."""
        self._check_no_storage()
        with self.lock:
            new_id = self._add(NO_ROWS, [], error, drawable)
        return Placement(new_id & self._core.slot_mask, new_id)

    def extend(
        self,
        n: int,
        errors: ArrayLike | None = None,
        *,
        drawable: bool = True,
        ends: ArrayLike | None = None,
        follows: ArrayLike | None = None,
    ) -> Placement:
        """Make room for n items. Write them in order: past the capacity, slots repeat.

        For a scheme that spreads priorities, an item follows the one before unless that one is
        marked in `ends`; or `follows` gives the id of each item's previous step, or -1.
        """
        n = whole_number("n", n)
        fits_in_memory(f"adding {n:,} items at once", 16 * n, "add them in parts")
        if n:
            self._check_no_storage()
        with self.lock:
            ids = self.extend_rows(NO_ROWS, [], n, errors, drawable, ends, follows)
        assert ids is not None
        return Placement(ids & self._core.slot_mask, ids)

    def sample(self, n: int, *, beta: float | None = None) -> Draw:
        """Draw n slots. `beta` replaces the scheme's for this call."""
        with self.lock:
            _, ids, weights, probabilities = self.sample_rows(NO_ROWS, n, beta)
        return Draw(ids & self._core.slot_mask, ids, weights, probabilities)

    def update(self, ids: ArrayLike, errors: ArrayLike, *, reduce: str | None = None) -> None:
        """Give items new signed errors. Of duplicate ids the last wins; a late one is ignored.

        With `reduce="mean"`, an item may have several errors, and gets the mean of their sizes.
        """
        with self.lock:
            if self._checks_changes:
                self._check_change()
            core = self._core
            if (
                not core.plain_update
                or reduce is not None
                or calls.update.run(core.address, ids, errors, None, None)
            ):
                changes.update(core, ids, errors, reduce)

    def set_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Write priorities as they are, without `eps` or `clip`. The items' errors are dropped."""
        with self.lock:
            self._check_change()
            changes.set_priorities(self._core, ids, priorities)

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        with self.lock:
            return self._core.records["priority"][self.slots(ids)]

    def set_drawable(self, ids: ArrayLike, drawable: bool = True) -> None:
        """Hold stored items back from every draw, or let them be drawn."""
        with self.lock:
            self._check_change()
            core, action = self._core, upkeep.RELEASE if drawable else upkeep.HOLD
            checked = changes.issued_ids(core, ids)
            methods.unsettle(core, checked, lambda: core.edit(action, checked))

    def remove(self, ids: ArrayLike) -> None:
        """Free these items' slots. An item that has already left is passed over."""
        with self.lock:
            self._check_change()
            self._core.edit(upkeep.REMOVE, changes.issued_ids(self._core, ids))

    def clear(self) -> None:
        """Remove every item. The schedules, the random stream and `max_seen` go on."""
        with self.lock:
            self._check_change()
            self._core.edit(upkeep.REMOVE, self._core.ids_in(self._core.slots_with(STORED)))

    def end_episode(self) -> None:
        """The next item does not follow the last. Only schemes that spread priorities care."""
        with self.lock:
            self._check_change()
            self._core.counters.last_id = -1

    def link(self, ids: ArrayLike, previous: ArrayLike) -> None:
        """Say afterwards which step each item follows: an id, or -1 for none."""
        with self.lock:
            self._check_change()
            core, earlier = self._core, integers(previous, "previous")
            checked = changes.issued_ids(core, ids)
            if len(earlier) != len(checked):
                raise ValueError(f"previous must hold {len(checked)} ids, not {len(earlier)}")
            if core.follows is not None:
                stored = core.stored(checked)
                core.follows[checked[stored] & core.slot_mask] = earlier[stored]

    def set_scheme(self, scheme: Scheme) -> None:
        """Follow another scheme from now on, from the stored errors. O(N)."""
        with self.lock:
            self._check_change()
            if self._guard is not None:
                self._guard.check_scheme(succession.checked_scheme(scheme))
            successor = succession.under_scheme(self._core, succession.checked_scheme(scheme))
            self._adopt(successor, self._tap)

    def reseed(self, seed: Any) -> None:
        """Start the random stream that a new sampler with this `seed` has."""
        with self.lock:
            if self._guard is not None and self._guard.can_close:
                self._guard.check_open()
            self._core.counters.random, self._shares_stream = stream_start(seed), False

    def serve_storage(self, guard: StorageGuard) -> None:
        """Belong to a buffer from now on, whose storage is asked before each change."""
        self._guard = guard
        self._checks_changes |= guard.can_close

    def _check_no_storage(self) -> None:
        if self._guard is not None:
            raise ValueError(
                "this sampler belongs to a buffer, where a slot needs an item: call the buffer's "
                "own add or extend"
            )

    def stored_slots(self) -> Ids:
        """The slots that hold an item, in rising order."""
        return self._core.slots_with(STORED)

    def __del__(self) -> None:
        detach = getattr(getattr(self, "_recorder", None), "detach", None)
        if detach is not None:
            detach(self)

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id is that of a stored item."""
        with self.lock:
            return self._core.stored(changes.as_ids(ids))

    def slots(self, ids: ArrayLike) -> Ids:
        """The slots of stored items."""
        with self.lock:
            checked = changes.as_ids(ids)
            stored = self._core.stored(checked)
            if not stored.all():
                changes.issued_ids(self._core, checked)
                raise ValueError(
                    f"the item with id {checked[stored.argmin()]} is no longer stored: it was "
                    "evicted or removed"
                )
            return checked & self._core.slot_mask

    def ids(self, positions: ArrayLike | None = None) -> Ids:
        """The ids at these positions (0 the oldest, -1 the newest), or all, oldest first."""
        with self.lock:
            core, size, checked = self._core, len(self), None
            if positions is not None:
                checked = integers(positions, "positions")
                outside = (checked < -size) | (checked >= size)
                if outside.any():
                    raise ValueError(f"position {checked[outside][0]} is outside {size} items")
                checked = checked % max(size, 1)
            return core.ids_in(core.slots_by_age(checked))

    def columns(
        self, ids: ArrayLike | None = None, *, at_most: int | None = None
    ) -> dict[str, NDArray[Any]]:
        """`snapshot` as arrays: for these ids, for an even sample of `at_most`, or for all."""
        with self.lock:
            core = self._ready()
            if ids is not None:
                slots = self.slots(ids)
            elif at_most is None or len(self) <= whole_number("at_most", at_most, 1):
                slots = core.slots_by_age()
            else:
                slots = core.scattered_slots(int(at_most))
            return core.columns(slots)

    def snapshot(self) -> Any:
        """A DataFrame with one row for each stored item, oldest first."""
        import pandas as pd

        return pd.DataFrame(self.columns())

    def attach(self, recorder: Observer | None, fetch: Callable[[Ids], Any] | None = None) -> None:
        """Report to `recorder`, which reads items with `fetch`."""
        if recorder is None:
            return
        if isinstance(recorder, type) or not hasattr(recorder, "observe"):
            raise TypeError(f"recorder must be a Recorder(), not {recorder!r}")
        with self.lock:
            if self._recorder is not None:
                raise ValueError("this sampler already has a recorder")
            recorder.attach(self, fetch)
            self._recorder = recorder

    def watch(self, items: int = 512) -> Tap:
        """Start the counters that a recorder reads. They follow items added from now on."""
        with self.lock:
            if self._tap is None:
                self._adopt(self._core, Tap(items))
            assert self._tap is not None
            return self._tap

    def state(self) -> dict[str, Any]:
        """A copy of all but the scheme and the recorder, as plain numbers and arrays."""
        with self.lock:
            core = self._core
            return {
                "version": STATE_VERSION,
                "capacity": self.capacity,
                "min_size": self.min_size,
                "origins": list(core.origins),
                "history": core.history().to_data(),
                "tap": None if self._tap is None else self._tap.to_data(),
            }

    @classmethod
    def from_state(cls, state: dict[str, Any], scheme: Scheme) -> "Sampler":
        """The sampler that gave `state` under `scheme`. It continues bit for bit."""
        sampler = cls.__new__(cls)
        sampler._load(state, scheme)
        return sampler

    def _load(self, state: dict[str, Any], scheme: Scheme) -> None:
        if state["version"] != STATE_VERSION:
            raise ValueError(f"sampler format {state['version']} is newer: upgrade pertools")
        sizes, (alpha, beta) = _sizes(state["capacity"], state["min_size"]), state["origins"]
        history = History.from_data(state["history"], sizes[0])
        core = succession.build(*sizes, succession.checked_scheme(scheme), history, (alpha, beta))
        tap = None if state["tap"] is None else Tap.from_data(state["tap"])
        if not np.array_equal(core.slots_with(WATCHED), [] if tap is None else tap.slots()):
            raise ValueError("the saved sampler is damaged: it follows items that it lacks")
        self._start(core, tap)

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            return {"state": self.state(), "scheme": self.scheme, "recorder": self._recorder}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._load(saved["state"], saved["scheme"])
        self.attach(saved["recorder"])


def _sizes(capacity: int, min_size: int) -> tuple[int, int]:
    capacity = whole_number("capacity", capacity, 1, MAX_CAPACITY)
    size = capacity * BYTES_PER_SLOT
    fits_in_memory(f"a capacity of {capacity:,}, even without items,", size, "lower the capacity")
    return capacity, whole_number("min_size (at most the capacity)", min_size, 1, capacity)
