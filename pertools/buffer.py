"""One sampler joined to one storage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pertools.sampling.sampler import DEFAULT_SCHEME, NO_ROWS, Draw, Sampler
from pertools.sampling.tap import Observer
from pertools.schemes import Scheme
from pertools.storage.packed import PackedRows, leading_length
from pertools.storage.structure import Structure

EPISODE_END_FIELDS = ("done", "terminated", "truncated")
_new_tuple = tuple.__new__


class Batch(NamedTuple):
    """What `sample` returns. Its arrays are contiguous and the caller's own."""

    data: Any
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    probabilities: NDArray[np.float64]


class ReplayBuffer:
    """Stores up to `capacity` items and replays them as `scheme` says.

    >>> buffer = ReplayBuffer(1000, seed=0)
    >>> item_id = buffer.add({"obs": [0.1, 0.2], "reward": 1.0})
    >>> batch = buffer.sample(4)
    >>> buffer.update(batch.ids, batch.data["reward"] - 0.5)
    """

    def __init__(
        self,
        capacity: int,
        scheme: Scheme = DEFAULT_SCHEME,
        *,
        seed: Any = None,
        recorder: Observer | None = None,
        min_size: int = 1,
        example: Any = None,
    ) -> None:
        self._sampler = Sampler(capacity, scheme, seed=seed, min_size=min_size)
        self._lock = self._sampler.lock
        self.lock = self._lock
        self.writers: dict[str, Any] = {}
        self._rows: PackedRows | None = None
        if example is not None:
            self._rows = PackedRows.like(self.capacity, example, batched=False, declared=True)
        self._sampler.attach(recorder, self.get)

    @property
    def sampler(self) -> Sampler:
        return self._sampler

    @property
    def capacity(self) -> int:
        return self._sampler.capacity

    @property
    def scheme(self) -> Scheme:
        return self._sampler.scheme

    @property
    def recorder(self) -> Any:
        return self._sampler.recorder

    @property
    def stale_updates(self) -> int:
        return self._sampler.stale_updates

    @property
    def full(self) -> bool:
        return len(self) == self.capacity

    def __len__(self) -> int:
        return len(self._sampler)

    def __repr__(self) -> str:
        return f"ReplayBuffer({len(self):,} of {self.capacity:,}, {self.scheme!r})"

    def add(self, item: Any, error: Any = None, *, drawable: bool = True) -> int:
        """Store a copy of one item and return its id."""
        with self._lock:
            rows, sampler, new_id = self._rows, self._sampler, -1
            if rows is not None:
                leaves = item if rows.keyed and type(item) is dict else rows.structure.flatten(item)
                new_id = sampler._add(rows.address, leaves, error, drawable)
            if new_id < 0:
                new_id = self._convert_and(sampler._add, item, None, error, drawable)
            if sampler._core.follows is not None and self._ends(item):
                sampler.end_episode()
            return new_id

    def extend(
        self,
        items: Any,
        errors: ArrayLike | None = None,
        *,
        drawable: bool = True,
        follows: ArrayLike | None = None,
    ) -> NDArray[np.int64]:
        """Store several items, given with a leading axis, and return their ids."""
        with self._lock:
            rows, sampler = self._rows, self._sampler
            structure = Structure.of(items) if rows is None else rows.structure
            leaves = structure.flatten(items)
            first = leaves[0] if leaves else None
            if type(first) is np.ndarray and first.ndim:
                n = len(first)
            else:
                n = leading_length(structure.names(), leaves)
            if n == 0 and rows is None:
                return sampler.extend(0, errors).id
            settings = n, errors, drawable, self._ends(items) if sampler.tracks_episodes else None
            ids = (
                None if rows is None else sampler._extend(rows.address, leaves, *settings, follows)
            )
            if ids is None:
                ids = self._convert_and(sampler._extend, items, n, *settings, follows)
            return ids

    def _convert_and(self, store: Callable[..., Any], item: Any, n: int | None, *rest: Any) -> Any:
        before = self._rows
        rows = before or PackedRows.like(self.capacity, item, batched=n is not None, declared=False)
        used = min(self._sampler.added, self.capacity)
        rows, leaves = rows.prepare(rows.structure.flatten(item), n, used)
        added, self._rows = self._sampler.added, rows
        try:
            return store(rows.address, leaves, *rest)
        finally:
            if self._sampler.added == added:  # A refused item neither fixes nor widens the layout.
                self._rows = before

    def _ends(self, item: Any) -> Any:
        fields = item._asdict() if hasattr(item, "_asdict") else item
        if not isinstance(fields, dict):
            return None
        flags = [np.asarray(fields[name]) != 0 for name in EPISODE_END_FIELDS if name in fields]
        return np.logical_or.reduce(flags) if flags else None

    def sample(self, n: int, *, beta: float | None = None) -> Batch:
        """Draw n items. `beta` replaces the scheme's for this call."""
        with self._lock:
            rows = self._rows
            batch = self._sampler._sample(NO_ROWS if rows is None else rows.address, n, beta)
        if rows is None or rows.keyed:
            return _new_tuple(Batch, batch)
        return Batch(rows.structure.unflatten(iter(batch[0])), *batch[1:])

    def choose(self, n: int, *, beta: float | None = None) -> Draw:
        """`sample` without fetching the items; `get` fetches them."""
        return self._sampler.sample(n, beta=beta)

    def update(self, ids: ArrayLike, errors: ArrayLike, *, reduce: str | None = None) -> None:
        """Give items new signed errors. Of duplicate ids the last wins; a late one is ignored."""
        self._sampler.update(ids, errors, reduce=reduce)

    def get(self, ids: ArrayLike) -> Any:
        """Copies of stored items, with a leading axis."""
        with self._lock:
            slots = self._sampler.slots(ids)
            if self._rows is None:
                raise ValueError("the buffer is empty and has no layout yet: add an item first")
            return self._rows.read(slots)

    def ids(self, positions: ArrayLike | None = None) -> NDArray[np.int64]:
        """The ids at these positions (0 the oldest, -1 the newest), or all, oldest first."""
        return self._sampler.ids(positions)

    def remove(self, ids: ArrayLike) -> None:
        self._sampler.remove(ids)

    def clear(self) -> None:
        self._sampler.clear()

    def end_episode(self) -> None:
        self._sampler.end_episode()

    def set_scheme(self, scheme: Scheme) -> None:
        self._sampler.set_scheme(scheme)

    def snapshot(self) -> Any:
        return self._sampler.snapshot()
