"""The counters that the kernels keep for a recorder."""

import ctypes
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pertools.kernels import plans
from pertools.kernels import tracking as native
from pertools.native.memory import Arena
from pertools.sampling.history import from_columns, to_columns
from pertools.sampling.state import SamplerState
from pertools.support.checks import whole_number

_edge_bits = np.arange(native.WEIGHT_BINS + 1, dtype=np.uint32) << native.WEIGHT_SHIFT
_FINITE_BINS = int(np.isfinite(_edge_bits[:-1].view(np.float32)).sum())
WEIGHT_EDGES = np.append(_edge_bits[:_FINITE_BINS].view(np.float32).astype(np.float64), 2.0**128)
AGE_EDGES = np.append(0.0, 2.0 ** np.arange(native.AGE_BINS))

_COUNTERS = tuple(name for name, *_ in native.TrackerCounters._fields_)
_DEPARTED_PER_WATCHED = 8


class DrawTracker:
    """A row for each batch, two histograms, and the lives of an even sample of the items."""

    ROWS = 4096

    def __init__(self, items: int) -> None:
        items = whole_number("the number of items to follow", items, 1, 2**20)
        self._native, self._arena, self._taken = native.Tracker(), Arena(), 0
        self._counters = self._native.count
        self._counters.every, self._counters.share = 1, 1.0
        self._arrays = {
            name: self._arena.allocate(getattr(self._native, name), count)
            for name, count in (
                ("rows", self.ROWS),
                ("weight_counts", native.WEIGHT_BINS),
                ("age_counts", native.AGE_BINS),
                ("slots", items),
                ("expected", items),
                ("lives", items),
                ("departed", items * _DEPARTED_PER_WATCHED),
            )
        }

    def connect(self, state: SamplerState) -> None:
        """Have this state's kernels count from now on."""
        hooks = native.track_arrival, native.track_departure, native.track_batch
        state.native.hooks.enable(*hooks, plans.probabilities_of)
        self._state, state.native.tracker = state, ctypes.addressof(self._native)

    def slots(self) -> NDArray[np.int64]:
        """Those of the stored items that are followed, in order."""
        return np.sort(self._arrays["slots"][: self._counters.watched])

    @property
    def every(self) -> int:
        """Only steps divisible by this get a row and count in the histograms."""
        return self._counters.every

    @every.setter
    def every(self, every: int) -> None:
        self._counters.every = whole_number("every", every, 1, 2**62)

    def take_batches(self) -> NDArray[Any]:
        """The rows since the last take; at most the latest `ROWS`."""
        written = self._counters.written
        rows = self._arrays["rows"].take(
            np.arange(max(self._taken, written - self.ROWS), written), mode="wrap"
        )
        self._taken = written
        return rows

    @property
    def weight_counts(self) -> NDArray[np.int64]:
        return self._arrays["weight_counts"][:_FINITE_BINS].copy()

    @property
    def age_counts(self) -> NDArray[np.int64]:
        return self._arrays["age_counts"].copy()

    def items(self) -> dict[str, NDArray[Any]]:
        """The latest followed items to leave, and then those still stored."""
        ring = self._arrays["departed"]
        gone, watched = self._counters.departed, self._counters.watched
        departed = ring[np.arange(max(gone - len(ring), 0), gone) % len(ring)]
        stored = self._arrays["lives"][:watched].copy()
        stored["expected"] = self._arrays["expected"][:watched]
        slots, links = self._arrays["slots"][:watched], self._state.links
        in_windows = 0 if links is None else links["in_windows"][slots]
        stored["observed"] = self._state.records["replays"][slots] - in_windows
        stored["lifetime"] = self._state.counters.steps - stored["born"]
        lives = np.concatenate([departed, stored[np.argsort(stored["id"])]])
        return to_columns(lives) | {"stored": np.arange(len(lives)) >= len(departed)}

    def to_data(self) -> dict[str, Any]:
        arrays = {
            name: to_columns(array) if array.dtype.names else array.copy()
            for name, array in self._arrays.items()
        }
        counters = {name: getattr(self._counters, name) for name in _COUNTERS}
        return {"counters": counters, "taken": self._taken, **arrays}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        tracker = cls(len(data["slots"]))
        for name, array in tracker._arrays.items():
            array[:] = from_columns(data[name], array.dtype) if array.dtype.names else data[name]
        counters, tracker._taken = data["counters"], data["taken"]
        tracker.every, tracker._counters.share = counters["every"], counters["share"]
        tracker._counters.watched = whole_number(
            "watched", counters["watched"], 0, len(data["slots"])
        )
        for name in ("written", "departed"):
            setattr(tracker._counters, name, whole_number(name, counters[name], 0, 2**62))
        return tracker
