"""The buffer without storage."""

import ctypes
import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.kernels import bridge
from pertools.kernels.episodes import link_steps
from pertools.kernels.rows import Rows
from pertools.kernels.slots import (
    END,
    HOLD,
    PIN,
    RELEASE,
    REMOVE,
    SET_PRIORITY,
    UNPIN,
    edit,
    next_priority,
)
from pertools.kernels.state import (
    BAD_VALUE,
    DRAWABLE,
    NEEDS_UNIFORM,
    NO_MEMORY,
    PINNED,
    STORED,
    TRACKED,
    UNREADABLE,
)
from pertools.kernels.updates import set_masses, would_update
from pertools.sampling.arguments import (
    as_errors,
    as_ids,
    check_signals,
    checked_scheme,
    stream_position,
)
from pertools.sampling.episodes import Episodes
from pertools.sampling.evaluator import (
    NOTHING_GIVEN,
    Evaluator,
    Given,
    carried_over,
    checked_plan,
    first_max_seen,
    needs_recency,
)
from pertools.sampling.history import BYTES_PER_SLOT, SamplerHistory
from pertools.sampling.owners import Owners, StorageGuard
from pertools.sampling.state import Ids, SamplerState
from pertools.sampling.tracking import DrawTracker
from pertools.schemes import Proportional, Schedule, Scheme
from pertools.schemes.base import MAX_EXPONENT, Floats, extremes, with_alpha
from pertools.support import processes
from pertools.support.arrays import check_range, integers, reals
from pertools.support.checks import fits_in_memory, real_number, true_or_false, whole_number

DEFAULT_SCHEME = Proportional()
NO_ROWS = Rows(np.zeros(0, np.uint8), ())
SLOW_SCAN = 20_000  # items, from which a mass over all of them costs far more than a usual draw
Signals = Mapping[str, ArrayLike] | None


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
        probabilities: The chance that a place in the batch holds each item, as float64.
    """

    slots: NDArray[np.int64]
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    probabilities: NDArray[np.float64]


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


@dataclass(frozen=True, slots=True)
class _FastPaths:
    """Which calls the kernels can serve alone, worked out once for a state."""

    add: bool
    update: bool
    draw: bool
    clean_draw: bool  # They can draw while no mass is out of date.
    moving_alpha: bool
    scans: bool  # Its mass is evaluated over all items for each draw.
    max_error: float
    default_beta: float | None  # NaN if the kernels work it out, and None if Python must

    @classmethod
    def of(cls, state: SamplerState) -> Self:
        moving_alpha = isinstance(state.scheme.alpha, Schedule)
        add = not (state.own_priority or state.own_mass)
        scans = state.own_mass and state.scheme.depends_on is None
        clean_draw = not (scans or state.settings.has_plan or moving_alpha)
        return cls(
            add=add,
            update=add and not (state.native.spread.length or state.signals),
            draw=clean_draw and not state.own_mass,
            clean_draw=clean_draw,
            moving_alpha=moving_alpha,
            scans=scans,
            max_error=state.settings.max_error,
            default_beta=math.nan if state.compiled_beta else None,
        )


class Sampler:
    """Says which slot of your own arrays to write and which to read. Threads may share it.

    It can be passed to an `@numba.njit` function, where it has `add`, `sample`, `update` and `len`.

    >>> sampler, rewards = Sampler(4, seed=0), np.zeros(4)
    >>> rewards[sampler.add().slot] = 1.5
    >>> draw = sampler.sample(2)
    >>> sampler.update(draw.ids, rewards[draw.slots])

    Args:
        capacity: The number of slots, from 1 to 2^30.
        scheme: The law to follow. The default is `Proportional()`.
        seed: An integer from 0 up, or anything else that seeds NumPy. None, the default, takes a
            fresh one.
        recorder: A `Recorder`, which watches the draws. By default there is none.
        min_size: `sample` refuses until this many items can be drawn. The default is 1.
        episodes: An `Episodes`, to draw only the steps that start a run. By default None.
    """

    _recorder: Observer | None = None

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
        max_seen = first_max_seen(checked_scheme(scheme))
        history = SamplerHistory.blank(capacity, min_size, stream_position(seed), max_seen)
        self._start(scheme, history.with_episodes(episodes), None)
        if episodes is not None and episodes.horizon > 1 and scheme.evict == "lowest":
            warnings.warn(
                'under evict="lowest", the steps that start no run of the horizon keep their first '
                "priority, and can crowd out all that may be drawn; use horizon=1 with the "
                'window\'s mask, or evict="oldest"',
                stacklevel=2,
            )
        self.attach(recorder)

    def _start(self, scheme: Scheme, history: SamplerHistory, tracker: DrawTracker | None) -> None:
        self.lock = processes.fork_safe_lock()  # Hold it to make several calls as one.
        self._recorder, self._tracker = None, tracker
        self._owners, self._scan_noted = Owners(), False
        self._rebuild(scheme, history)
        self.episodes = history.episodes
        self.slot_mask = self._state.slot_mask  # An id's low bits are its slot.

    def _rebuild(
        self,
        scheme: Scheme,
        history: SamplerHistory,
        *,
        by_recency: bool = False,
        with_pins: bool = False,
    ) -> None:
        """Swap in a new state. If that fails or is interrupted, the old one stays."""
        first = with_alpha(scheme, extremes(scheme.alpha)[0])
        plan = checked_plan(first, history.counters["steps"], history.capacity)
        state = SamplerState(
            scheme, history, by_recency=by_recency or needs_recency(plan), with_pins=with_pins
        )
        evaluator, fast = Evaluator(state), _FastPaths.of(state)
        if self._tracker is not None:
            self._tracker.connect(state)
        native = state.native
        native.drawn = self.drawn if hasattr(self, "_native") else 0
        self.tracks_episodes = state.follows is not None or state.links is not None
        self._state, self._native, self._evaluator, self._fast = state, native, evaluator, fast

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._native.capacity

    @property
    def min_size(self) -> int:
        """The drawable items below which `sample` refuses."""
        return self._native.min_size

    @property
    def scheme(self) -> Scheme:
        """The scheme that it follows."""
        return self._state.scheme

    @property
    def active_scheme(self) -> Scheme:
        """The scheme, with the number now in force for α."""
        return self._state.active

    @property
    def alpha(self) -> float:
        """The α of the next `sample`."""
        return self._state.active.alpha

    @property
    def beta(self) -> float:
        """The β of the next `sample`."""
        return self._state.scheduled_beta()

    @property
    def recorder(self) -> Any:
        """The recorder, or None."""
        return self._recorder

    @property
    def steps(self) -> int:
        """Calls of `sample` so far."""
        return self._state.counters.steps

    @property
    def added(self) -> int:
        """Items added so far."""
        return self._state.counters.added

    @property
    def drawn(self) -> int:
        """Items drawn since this sampler was built or loaded."""
        return self._native.drawn

    @property
    def last_step(self) -> int:
        """The id of the step that the next item follows unless it says otherwise, or -1.

        :meta private:
        """
        return self._state.counters.last_id

    @last_step.setter
    def last_step(self, item: int) -> None:
        self._state.counters.last_id = item

    @property
    def stale_updates(self) -> int:
        """Errors that came for an item which had already left."""
        return self._state.counters.stale_updates

    @property
    def drawable(self) -> int:
        """Stored items that are not held back."""
        return self._native.drawable

    @property
    def links(self) -> Any:
        """With `episodes`, each slot's `Link`. Read it under the lock.

        :meta private:
        """
        return self._state.links

    def __len__(self) -> int:
        return self._native.size

    def __repr__(self) -> str:
        return f"Sampler({len(self):,} of {self.capacity:,}, {self.scheme!r})"

    # Adding

    def add(
        self,
        error: Any = None,
        *,
        drawable: bool = True,
        signals: Signals = None,
        pinned: bool = False,
    ) -> Placement:
        """Make room for one item, and say where it goes.

        Args:
            error: Its signed error. By default it gets the scheme's `initial` priority.
            drawable: False holds it back from draws until `set_drawable`. The default is True.
            signals: A number for each of the scheme's signals that it names. The others start from
                their declared values, and a name that the scheme does not declare is ignored.
            pinned: True keeps it from eviction. The default is False.
        """
        self._owners.check_no_storage()
        with self.lock:
            new_id: Any = self.add_row(NO_ROWS, [], error, drawable, signals, pinned)
        return Placement(new_id & self.slot_mask, new_id)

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

        Args:
            n: How many.
            errors: One signed error each. By default they get the scheme's `initial` priority.
            drawable: False holds them back from draws until `set_drawable`. The default is True.
            ends: Which of them end an episode; by default none. An item follows the one before
                unless that one did.
            follows: Or the id of each item's previous step, with -1 for none.
            signals: As in `add`, with a number for each item.
            pinned: True keeps them from eviction. The default is False.
        """
        n = whole_number("n", n)
        fits_in_memory(f"adding {n:,} items at once", 16 * n, "add them in parts")
        if n:
            self._owners.check_no_storage()
        with self.lock:
            ids: Any = self.extend_rows(
                NO_ROWS, [], n, errors, drawable, ends, follows, signals, pinned
            )
        return Placement(ids & self.slot_mask, ids)

    def add_row(
        self,
        rows: Rows,
        item: Any,
        error: Any,
        drawable: bool,
        signals: Signals = None,
        pinned: bool = False,
    ) -> int | None:
        """For a buffer, which holds the lock: `add`, with `item` copied to `rows` in the same call.

        It returns None, and changes nothing, if the item needs converting first.

        :meta private:
        """
        if self._owners.need_checks:
            self._owners.check_change()
        if self._fast.add and drawable is True and signals is None and pinned is False:
            if error is not None and not isinstance(error, float | np.float32):
                error = reals(error, "error", 1, "item")[0]
            if error is None or abs(float(error)) <= self._fast.max_error:
                new_id = bridge.add.run(
                    self._native, rows, item, math.nan if error is None else error
                )
                if new_id >= UNREADABLE:
                    return None if new_id == UNREADABLE else new_id
        ids = self.extend_rows(rows, item, None, error, drawable, None, None, signals, pinned)
        return None if ids is None else int(ids[0])

    def extend_rows(
        self,
        rows: Rows,
        items: Any,
        n: int | None,
        errors: Any,
        drawable: bool,
        ends: Any,
        follows: Any,
        signals: Signals = None,
        pinned: bool = False,
    ) -> Ids | None:
        """Like `add_row`, for n items with a leading axis or, for None, one without.

        :meta private:
        """
        if self._owners.need_checks:
            self._owners.check_change()
        check_signals(signals)
        flags = (DRAWABLE if drawable else 0) | (PINNED if self._ready_to_pin(pinned) else 0)
        count, state, evaluator = 1 if n is None else n, self._state, self._evaluator
        if count and self._native.pinned == self.capacity:
            raise ValueError(
                f"all {self.capacity:,} slots are pinned, so there is no room: remove or unpin an "
                "item, or raise the capacity"
            )
        errors = None if errors is None else as_errors(errors, count, "item")
        ids, given = np.empty(count, np.int64), NOTHING_GIVEN
        if count and (not self._fast.add or (signals and state.signals)):
            if errors is not None:
                given = evaluator.for_errors(None, errors, signals)
            elif state.own_mass or signals:
                first = np.full(count if signals else 1, next_priority.run(self._native))
                given = evaluator.without_errors(None, first, signals)
                if count > 1:  # Later priorities may differ, so the masses wait for the next draw.
                    given = None, None, given[2]
        ends = None if ends is None else reals(ends, "ends", count, "item")
        if follows is not None and len(follows := integers(follows, "follows")) != count:
            raise ValueError(f"follows must hold {count} ids (or -1 for none), not {len(follows)}")
        status = bridge.extend.run(
            self._native, rows, items, n is not None, ids, errors, *given, ends, follows, flags
        )
        if status == UNREADABLE:
            return None
        if status == BAD_VALUE:
            self._refuse(ids[:0], errors, given)
        if signals and count and state.unseen_signals:
            state.unseen_signals = [name for name in state.unseen_signals if name not in signals]
        return ids

    def end_episode(self, ids: ArrayLike | None = None) -> None:
        """Say that an episode has ended, for `episodes` and for schemes that spread priorities.

        Args:
            ids: The last steps of their episodes. By default the newest item is one.
        """
        with self.lock:
            last = np.array([self.last_step])
            self._edit(END, last if ids is None else self._issued(ids))

    def link(self, ids: ArrayLike, previous: ArrayLike) -> None:
        """Say afterwards which step each item follows.

        Args:
            ids: The items.
            previous: For each, the id of its previous step, or -1 for none.
        """
        with self.lock:
            self._owners.check_change()
            checked, earlier = self._issued(ids), integers(previous, "previous")
            if len(earlier) != len(checked):
                raise ValueError(f"previous must hold {len(checked)} ids, not {len(earlier)}")
            link_steps.run(self._native, checked, earlier)

    # Drawing

    def sample(self, n: int, *, beta: float | None = None) -> Draw:
        """Draw a batch of slots.

        Args:
            n: The batch size.
            beta: The weights' exponent for this call alone. By default it is the scheme's.
        """
        with self.lock:
            _, ids, weights, probabilities = self.sample_rows(NO_ROWS, n, beta)
        return tuple.__new__(Draw, (ids & self.slot_mask, ids, weights, probabilities))

    def sample_rows(self, rows: Rows, n: int, beta: float | None, kind: type = tuple) -> Any:
        """For a buffer, which holds the lock: `sample`, with the data read in the same call.

        It returns a tuple of this `kind`: (data from `rows`, ids, weights, probabilities).

        :meta private:
        """
        if self._owners.need_checks:
            self._owners.prepare_draw(self._state.counters)
        if type(n) is not int or not 0 < n <= rows.small_batch:
            n = whole_number("the batch size", n, 1)
            size = n * (rows.stride + BYTES_PER_SLOT)
            fits_in_memory(f"a batch of {n:,}", size, "draw a smaller one")
        if beta is None:
            beta = self._fast.default_beta
            if beta is None:
                beta = self._state.scheduled_beta()
        elif type(beta) is not float or not 0 <= beta <= MAX_EXPONENT:
            beta = real_number("beta", beta, high=MAX_EXPONENT)
        recorder = self._recorder
        if recorder is not None and recorder.waiting:
            recorder.observe()
        if not self._fast.draw and (not self._fast.clean_draw or self._native.dirty_count):
            if self._fast.scans:
                self._note_scan()
            self._prepare_draw()
        run = bridge.sample.run  # Python 3.11 finds it faster than it would a method.
        batch = run(self._native, rows, n, beta, kind)
        if type(batch) is int:
            if batch == NEEDS_UNIFORM:
                self._state.prepare_uniform_draws()
                batch = run(self._native, rows, n, beta, kind)
            if type(batch) is int:
                raise MemoryError if batch == NO_MEMORY else self._too_few(n)
        if self._fast.moving_alpha:
            self._follow_alpha()
        if recorder is not None:
            if recorder.wants_batches:
                recorder.observe_batch(batch[1], batch[2])
            if self._state.counters.steps >= recorder.due:
                recorder.observe()
        return batch

    def check_sample(self, n: int) -> None:
        """Under the lock: raise what a draw of `n` items would, and draw nothing.

        :meta private:
        """
        if self._owners.need_checks:
            self._owners.prepare_draw(self._state.counters)
        if not self._fast.draw:
            self._prepare_draw()
        state, native = self._state, self._native
        distinct = state.scheme.draw == "without_replacement"
        if native.drawable < native.min_size or (distinct and n > state.count_possible(n)):
            raise self._too_few(n)

    def _prepare_draw(self) -> None:
        """Do what only Python can: follow α, ask for the plan, and evaluate masses."""
        if self._fast.moving_alpha:
            self._follow_alpha()
        state = self._state
        if state.settings.has_plan and self._native.drawable and not self._evaluator.follow_plan():
            self._rebuild(state.scheme, state.history(), by_recency=True)
            self._evaluator.follow_plan()
        self._evaluator.refresh_masses()

    def _note_scan(self) -> None:
        state = self._state
        if not self._scan_noted and self.drawable >= SLOW_SCAN:
            self._scan_noted = True
            warnings.warn(
                f"{type(state.scheme).__name__}.mass is evaluated over all {self.drawable:,} items "
                "for every batch, which is O(N). To make it fast, declare the columns that it "
                "reads, as in depends_on = ('priority', 'replays'); in place of items.age use "
                "fade=Fade(half_life), and in place of items.rank, RankBased with its own mass",
                RuntimeWarning,
                stacklevel=4,
            )

    def _follow_alpha(self) -> None:
        state = self._state
        if state.scheduled_alpha() != state.active.alpha:
            self._rebuild(state.scheme, state.history(), by_recency=state.by_recency)

    def _too_few(self, n: int) -> ValueError:
        if not len(self):
            return ValueError("cannot sample from an empty buffer: add items first")
        if self.drawable < self.min_size:
            if self.episodes is not None and self.episodes.horizon > 1:
                other = (
                    "" if self.episodes.across else ", or go on over their ends with across=True"
                )
                return ValueError(
                    f"cannot sample yet: {self.drawable:,} of {len(self):,} stored steps start a "
                    f"run of horizon={self.episodes.horizon:,} steps, and min_size is "
                    f"{self.min_size:,}; add more, or for short episodes lower the horizon{other}"
                )
            return ValueError(
                f"cannot sample yet: {self.drawable:,} of {len(self):,} stored items can be "
                f"drawn, and min_size is {self.min_size:,}; add more first"
            )
        possible = self._state.count_possible(n)
        return ValueError(
            f"cannot draw {n:,} distinct items without replacement: only {possible:,} can be "
            "drawn; ask for fewer, or use draw='iid'"
        )

    def reseed(self, seed: Any) -> None:
        """Start a new random stream.

        Args:
            seed: As for a new sampler, whose stream this then is.
        """
        with self.lock:
            self._owners.check_open()
            self._state.counters.random, self._owners.shares_stream = stream_position(seed), False

    @property
    def random_position(self) -> int:
        """Where the random stream stands.

        :meta private:
        """
        self._owners.leave_shared_stream(self._state.counters)
        return self._state.counters.random

    # Updating

    def update(
        self,
        ids: ArrayLike,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Signals = None,
    ) -> None:
        """Give items new errors. Of duplicate ids the last wins; a late one is ignored.

        Args:
            ids: Ids as `add`, `extend` and `sample` returned them.
            errors: One signed error each, of shape (n,) or (n, 1). None changes only `signals`.
            reduce: With `"mean"` or `"max"` an item may have several errors, and gets the mean or
                the largest of their sizes. The default is None.
            signals: For each of the scheme's signals that it names, a number an item. The others
                stay, and a name that the scheme does not declare is ignored.
        """
        self.update_rows(ids, errors, reduce, signals)

    def update_rows(self, ids: Any, errors: Any, reduce: str | None, signals: Any) -> None:
        """For a buffer: `update` without keywords, which slow a call.

        :meta private:
        """
        with self.lock:
            if self._owners.need_checks:
                self._owners.check_change()
            run = bridge.update.run
            if (
                not self._fast.update
                or reduce is not None
                or (signals is not None and type(signals) is not dict)
                or run(self._native, ids, errors, None, None, None)
            ):
                self._update_with_python(ids, errors, reduce, signals)
            if self._recorder is not None:
                self._recorder.observe_update(self._state.counters.added)

    def _update_with_python(self, ids: Any, errors: Any, reduce: str | None, signals: Any) -> None:
        ids, errors, given = self._evaluate_update(ids, errors, reduce, signals)
        state = self._state
        if not len(ids):
            return
        if errors is None:
            status = set_masses.run(self._native, ids, *given[1:])
        else:
            status = bridge.update.run(self._native, ids, errors, *given)
        if status:
            self._refuse(ids, errors, given)
        if state.unseen_signals:
            missing = [name for name in state.unseen_signals if name not in (signals or ())]
            state.unseen_signals = []
            if missing:
                warnings.warn(
                    f"{type(self.scheme).__name__} declares the signals {missing}, but no call has "
                    "given them, so every item has the declared value; pass them as in "
                    f"update(ids, errors, signals={{{missing[0]!r}: values}})",
                    stacklevel=4,
                )

    def _evaluate_update(
        self, ids: Any, errors: Any, reduce: str | None, signals: Any
    ) -> tuple[Ids, Any, Given]:
        """An update's arrays as the kernels take them. Nothing changes."""
        if signals is not None:
            if type(signals) is not dict:
                check_signals(signals)
            if errors is None:
                ids = self._issued(ids)
                some = len(ids) and self._state.signals
                return (
                    ids,
                    None,
                    self._evaluator.without_errors(ids, None, signals) if some else NOTHING_GIVEN,
                )
        ids = as_ids(ids)
        errors = as_errors(errors, len(ids), "id", reduce)
        if self._fast.update or not len(ids):
            return ids, errors, NOTHING_GIVEN
        return ids, errors, self._evaluator.for_errors(ids, errors, signals)

    def check_update(self, ids: Ids, errors: Floats | None, signals: Signals = None) -> None:
        """Under the lock: raise what `update` would for these contiguous arrays of one length.

        :meta private:
        """
        if self._owners.need_checks:
            self._owners.check_change()
        given = NOTHING_GIVEN
        if not self._fast.update:
            ids, errors, given = self._evaluate_update(ids, errors, None, signals)
        if not would_update.run(self._native, ids, errors, *given):
            self._refuse(ids, errors, given)

    def address_for_update(self) -> int:
        """Under the lock: that of the state, or 0 if an update needs more than the kernels.

        :meta private:
        """
        alone = self._fast.update and not self._owners.need_checks and self._recorder is None
        return ctypes.addressof(self._native) if alone else 0

    def _refuse(self, ids: Ids, errors: Floats | None, given: Given) -> None:
        """Name what a kernel has refused."""
        self._issued(ids)
        self._evaluator.check(errors, *given)
        raise ValueError("ids or errors changed while they were being read")

    def set_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Write priorities as they are, without `eps` or `clip`. The items' errors are dropped.

        Args:
            ids: The items. One that has left is ignored, and counted in `stale_updates`.
            priorities: One each, from 0 up.
        """
        with self.lock:
            checked = self._issued(ids)
            values = reals(priorities, "priorities", len(checked), "id") + 0.0  # -0.0 becomes 0.0
            check_range(values, "priorities", 0.0, self._state.settings.max_priority)
            if len(checked):
                self._evaluator.without_errors(checked, values, None)
            self._edit(SET_PRIORITY, checked, values)
            if self._recorder is not None:
                self._recorder.observe_update(self.added)

    def set_drawable(self, ids: ArrayLike, drawable: bool = True) -> None:
        """Hold stored items back from every draw, or let them be drawn.

        Args:
            ids: The items.
            drawable: True, the default, lets them be drawn. N, ranks and `min_size` leave out an
                item that is held back.
        """
        with self.lock:
            self._edit(RELEASE if drawable else HOLD, self._issued(ids))

    def pin(self, ids: ArrayLike, pinned: bool = True) -> None:
        """Keep items from eviction. They are drawn like any other, and leave by `remove`.

        Args:
            ids: The items. One that has already left is passed over.
            pinned: True, the default, pins them, and False lets them be evicted again.
        """
        with self.lock:
            checked = self._issued(ids)
            self._edit(PIN if self._ready_to_pin(pinned) else UNPIN, checked)

    def _ready_to_pin(self, pinned: bool) -> bool:
        """The first pin costs O(N), so that a sampler without any pays nothing for them."""
        if true_or_false("pinned", pinned) and not (state := self._state).with_pins:
            self._rebuild(
                state.scheme, state.history(), by_recency=state.by_recency, with_pins=True
            )
        return bool(pinned)

    def remove(self, ids: ArrayLike) -> None:
        """Free items' slots, which new items fill before anything is evicted.

        Args:
            ids: The items. One that has already left is passed over.
        """
        with self.lock:
            self._edit(REMOVE, self._issued(ids))

    def clear(self) -> None:
        """Remove every item. The schedules, the random stream and `max_seen` go on."""
        with self.lock:
            self._edit(REMOVE, self._state.ids_in(self.stored_slots()))

    def _edit(self, action: int, ids: Ids, priorities: Floats | None = None) -> None:
        self._owners.check_change()
        edit.run(self._native, action, ids, priorities)

    def set_scheme(self, scheme: Scheme) -> None:
        """Follow another scheme from now on, from the stored errors. O(N).

        Args:
            scheme: The new scheme. A schedule that is equal in both goes on.
        """
        with self.lock:
            self._owners.check_change()
            checked_scheme(scheme)
            if self._owners.storage is not None:
                self._owners.storage.check_scheme(scheme)
            self._rebuild(scheme, carried_over(self._state.history(), self.scheme, scheme))

    @property
    def progress(self) -> tuple[int, int, int]:
        """`steps`, and the steps at which the schedules of α and β began. Set it to go on there."""
        return self.steps, *self._state.origins

    @progress.setter
    def progress(self, progress: tuple[int, int, int]) -> None:
        steps = whole_number("steps", progress[0], 0, 2**62)
        alpha, beta = (whole_number("a schedule's start", at, 0, steps) for at in progress[1:])
        with self.lock:
            self._owners.check_change()
            history = replace(self._state.history(), origins=(alpha, beta))
            self._rebuild(self.scheme, history.with_counters(steps=steps))

    # Reading

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Whether each id is that of a stored item.

        Args:
            ids: Any integers.
        """
        with self.lock:
            return self._state.stored(as_ids(ids))

    def slots(self, ids: ArrayLike) -> Ids:
        """The slots of stored items.

        Args:
            ids: The items. One that has left is an error.
        """
        with self.lock:
            checked = as_ids(ids)
            stored = self._state.stored(checked)
            if not stored.all():
                self._issued(checked)
                raise ValueError(
                    f"the item with id {checked[stored.argmin()]} is no longer stored: it was "
                    "evicted or removed"
                )
            return checked & self.slot_mask

    def still_stored(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Under the lock, before a change to items: `contains`, for `ids` that must be issued.

        :meta private:
        """
        self._owners.check_change()
        return self._state.stored(self._issued(ids))

    def stored_slots(self) -> Ids:
        """The slots that hold an item, in rising order.

        :meta private:
        """
        return self._state.slots_with(STORED)

    def ids(self, positions: ArrayLike | None = None) -> Ids:
        """The ids of stored items, by age.

        Args:
            positions: 0 is the oldest and -1 the newest. By default all, oldest first.
        """
        with self.lock:
            state, size, checked = self._state, len(self), None
            if positions is not None:
                checked = integers(positions, "positions")
                outside = (checked < -size) | (checked >= size)
                if outside.any():
                    raise ValueError(f"position {checked[outside][0]} is outside {size} items")
                checked = checked % max(size, 1)
            return state.ids_in(state.slots_by_age(checked))

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """Priorities before the exponent.

        Args:
            ids: The items, which must be stored.
        """
        with self.lock:
            return self._state.records["priority"][self.slots(ids)]

    def columns(
        self, ids: ArrayLike | None = None, *, at_most: int | None = None
    ) -> dict[str, NDArray[Any]]:
        """`snapshot` as NumPy arrays.

        Args:
            ids: The items. By default all, oldest first.
            at_most: Without `ids`, an even sample of about this many. By default there is no limit.
        """
        with self.lock:
            self._prepare_draw()
            if ids is not None:
                chosen = self.slots(ids)
            elif at_most is None or len(self) <= whole_number("at_most", at_most, 1):
                chosen = self._state.slots_by_age()
            else:
                chosen = self._state.scattered_slots(int(at_most))
            return self._state.columns(chosen)

    def snapshot(self) -> Any:
        """A DataFrame with one row for each stored item, oldest first."""
        import pandas as pd

        return pd.DataFrame(self.columns())

    def _issued(self, ids: Any) -> Ids:
        checked = as_ids(ids)
        issued = self._state.issued(checked)
        if not issued.all():
            position = int(issued.argmin())
            raise ValueError(
                f"id {checked[position]} (position {position}) was never issued; pass ids as add, "
                "extend and sample of this buffer returned them"
            )
        return checked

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
            if self._recorder is not None:
                raise ValueError("this sampler already has a recorder")
            recorder.attach(self, fetch)
            self._recorder = recorder

    def watch(self, items: int = 512) -> DrawTracker:
        """Start the counters that a recorder reads.

        Args:
            items: How many lives to follow, of the items added from now on. The default is 512.
        """
        with self.lock:
            if self._tracker is None:
                self._tracker = DrawTracker(items)
            self._tracker.connect(self._state)
            return self._tracker

    def __del__(self) -> None:
        if self._recorder is not None:
            survivor, self._recorder = weakref.ref(self._recorder), None
            if (recorder := survivor()) is not None:  # Only one that outlives this needs to know.
                recorder.detach(self)

    # Other owners: compiled code, and a buffer's storage

    def for_compiled_code(self) -> tuple[Any, int, Any]:
        """Numba calls this when the sampler is passed to a compiled function.

        :meta private:
        """
        state, name = self._state, type(self.scheme).__name__
        own_methods = not self._fast.add or state.settings.has_plan or self._native.spread.length
        for needs_python, reason in (
            (own_methods, f"{name} has methods of its own, which are Python"),
            (self._fast.moving_alpha, "its alpha is a schedule, and each change rebuilds the tree"),
            (not state.compiled_beta, "its beta is a schedule other than Linear"),
            (self._tracker is not None, "it has a recorder"),
        ):
            if needs_python:
                raise ValueError(f"this sampler cannot be passed to compiled code: {reason}")
        self._owners.prepare_draw(self._state.counters)
        if not self._native.hooks.draw_uniformly:
            state.prepare_uniform_draws()
        self._native.has_storage = self._owners.storage is not None
        return self, ctypes.addressof(self._native), state

    def serve_storage(self, guard: StorageGuard) -> None:
        """Belong to a buffer from now on, whose storage, `guard`, is asked before each change.

        :meta private:
        """
        self._owners.serve(guard)

    # Saving

    def state(self) -> dict[str, Any]:
        """A copy of all but the scheme and the recorder, as plain numbers and arrays."""
        with self.lock:
            tracker = None if self._tracker is None else self._tracker.to_data()
            return self._state.history().to_data() | {"tap": tracker}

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
            return {"state": self.state(), "scheme": self.scheme, "recorder": self._recorder}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        history, counts = SamplerHistory.from_data(saved["state"]), saved["state"]["tap"]
        tracker = None if counts is None else DrawTracker.from_data(counts)
        tracked = np.flatnonzero(history.records["tag"] & TRACKED)
        if not np.array_equal(tracked, [] if tracker is None else tracker.slots()):
            raise ValueError("the saved sampler is damaged: it follows items that it lacks")
        self._start(checked_scheme(saved["scheme"]), history, tracker)
        self.attach(saved["recorder"])
