"""The calls that a `Sampler` and a `ReplayBuffer` have in common: those that touch no item."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pertools.kernels.slots import END, PIN, REMOVE, UNPIN
from pertools.sampling.arguments import Ids, checked_scheme, unmasked_update
from pertools.sampling.core import Core
from pertools.sampling.evaluator import carried_over
from pertools.sampling.eviction import check_eviction
from pertools.sampling.signals import Signals
from pertools.schemes import Scheme
from pertools.support.arrays import integers
from pertools.support.checks import true_or_false


class Prioritized:
    """Ids with priorities, under a scheme."""

    _core: Core
    lock: Any

    @property
    def capacity(self) -> int:
        """How many items it holds before it evicts one."""
        return self._core.native.capacity

    @property
    def scheme(self) -> Scheme:
        """The scheme that it follows."""
        return self._core.state.scheme

    @property
    def steps(self) -> int:
        """Calls of `sample` so far."""
        return self._core.state.counters.steps

    @property
    def added(self) -> int:
        """Items added so far."""
        return self._core.state.counters.added

    @property
    def declined(self) -> int:
        """Items that the scheme's `admit` rule has turned away. They do not count in `added`."""
        return self._core.state.counters.declined

    @property
    def offered(self) -> int:
        """Items that `add` and `extend` have been given: added, declined, or overwritten by key."""
        counters = self._core.state.counters
        return counters.added + counters.declined + counters.overwritten

    @property
    def stale_updates(self) -> int:
        """Errors that came for an item which was no longer stored."""
        return self._core.state.counters.stale_updates

    def __len__(self) -> int:
        return self._core.native.size

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of {self.capacity:,}, {self.scheme!r})"

    def update(
        self,
        ids: ArrayLike,
        errors: ArrayLike | None,
        *,
        reduce: str | None = None,
        signals: Signals = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """Give items new signed errors.

        Args:
            ids: As `sample` gave them. Of duplicates the last wins, and an item that is no longer
                stored is passed over and counted in `stale_updates`.
            errors: Real numbers of shape (n,) or (n, 1), as an array or a tensor. With None only
                the `signals` change.
            reduce: With "mean" or "max" an item may have several errors, and gets the mean or the
                largest of their sizes.
            signals: For each of the scheme's signals that it names, a number an item. The others
                stay. A name that the scheme does not declare is ignored, unless it is a near miss.
            mask: A window's mask. The ids, errors and signals then begin with its shape, and
                entries where it is false are passed over.
        """
        if mask is not None:
            ids, errors, signals = unmasked_update(ids, errors, signals, mask)
        with self.lock:
            self._core.update(ids, errors, reduce, signals)

    def end_episode(self, ids: ArrayLike | None = None) -> None:
        """Say that an episode has ended, where steps are linked. A writer ends its own episodes.

        Args:
            ids: The last steps of their episodes. By default the last of `add` or `extend`.
        """
        with self.lock:
            state = self._core.state
            last = state.stream["last"].copy() if ids is None else state.issued_ids(ids)
            self._core.edit(END, last)

    def pin(self, ids: ArrayLike, pinned: bool = True) -> None:
        """Keep items from eviction. They are drawn as ever, and leave by `remove` or `clear`.

        Args:
            ids: One id or several. An item that is no longer stored is passed over.
            pinned: `True`, the default, pins them, and `False` lets them be evicted again.
        """
        with self.lock:
            checked = self._core.state.issued_ids(ids)
            if true_or_false("pinned", pinned):
                self._core.require("unpinned")
            self._core.edit(PIN if pinned else UNPIN, checked)

    def remove(self, ids: ArrayLike) -> None:
        """Drop these items. New items fill their slots before anything is evicted.

        The first `remove` or `pin` builds an index of the items' ages, in O(N).

        Args:
            ids: One id or several. An item that is no longer stored is passed over.
        """
        with self.lock:
            self._core.require("queue")
            self._core.edit(REMOVE, self._core.state.issued_ids(ids))

    def set_scheme(self, scheme: Scheme) -> None:
        """Follow another scheme from now on, from the stored errors. O(N).

        Args:
            scheme: Any scheme; with `Frames`, one that evicts the oldest item. A schedule that is
                equal in both goes on.
        """
        with self.lock:
            core = self._core
            core.before_change()
            check_eviction(checked_scheme(scheme), core.state.episodes)
            if core.storage is not None:
                core.storage.check_scheme(scheme)
            core.rebuild(scheme, carried_over(core.state.history(), self.scheme, scheme))

    def ids(self, positions: ArrayLike | slice | None = None) -> Ids:
        """The ids of stored items.

        Args:
            positions: One, several or a slice; 0 is the oldest and -1 the newest. By default all,
                oldest first.
        """
        with self.lock:
            state, size = self._core.state, len(self)
            if positions is None:
                return state.ids_in(state.slots_by_age())
            if isinstance(positions, slice):
                positions = np.arange(*positions.indices(size))
            checked = integers(positions, "positions")
            if (outside := (checked < -size) | (checked >= size)).any():
                raise ValueError(f"position {checked[outside][0]} is outside {size} items")
            if not state.counters.in_ring:
                self._core.require("ages")
                state = self._core.state
            return state.ids_in(state.slots_by_age(checked % max(size, 1)))

    def snapshot(self) -> Any:
        """A DataFrame with one row for each stored item, oldest first.

        Its columns are `id`, `slot`, `age` (items added since), `error` (NaN before the first),
        `priority`, `probability`, `replays`, `since_update` (calls of `sample`) and `drawable`;
        then one for each of the scheme's signals, `pinned` while any item is, `sample_age` if
        items fade by that clock, and under `revisit` the calls `since_draw`, or since the add.

        `probability` is the chance that a row of the next batch holds the item. Under
        `draw="reweighted"` that is 1/N, and the further column `scheme_probability` has the P that
        the scheme would have drawn with, from which the weights follow.
        """
        import pandas as pd

        with self.lock:
            self._core.refresh()
            columns = self._core.state.columns(self._core.state.slots_by_age())
        return pd.DataFrame(columns)
