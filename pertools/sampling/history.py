"""What a sampler knows apart from its scheme. Every tree is a function of this and the scheme."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.state import DIRTY, FLAG_BITS, STORED, Counters, Record
from pertools.kernels.trees import MAX_CAPACITY, MAX_MASS
from pertools.support.checks import fits_in_memory, whole_number

VERSION = 1
BYTES_PER_SLOT = 64
COUNTERS = tuple(name for name, *_ in Counters._fields_)
_RECORD = np.dtype(Record)
_RECORD_FIELDS = tuple(name for name, *_ in Record._fields_)


@dataclass(frozen=True)
class SamplerHistory:
    capacity: int
    min_size: int
    origins: tuple[int, int]  # the steps at which the schedules of α and β started
    counters: dict[str, Any]
    records: NDArray[Any]  # of the slots that were ever used
    serials: NDArray[np.float64]
    free_slots: NDArray[np.int32]
    follows: NDArray[np.int64] | None = None

    @classmethod
    def blank(cls, capacity: int, min_size: int, random: int, max_seen: float) -> Self:
        counters: dict[str, Any] = dict.fromkeys(COUNTERS, 0)
        # Until a batch is drawn, its size counts as endless: no place in it weighs anything.
        counters.update(random=random, max_seen=max_seen, in_ring=1, last_id=-1, batch_size=2**53)
        empty = np.zeros(0, _RECORD), np.zeros(0, np.float64), np.zeros(0, np.int32)
        return cls(*_checked_sizes(capacity, min_size), (0, 0), counters, *empty)

    def with_counters(self, **changes: Any) -> Self:
        return replace(self, counters={**self.counters, **changes})

    def to_data(self) -> dict[str, Any]:
        """Copies, as plain numbers and arrays."""
        slots = {
            "counters": dict(self.counters),
            **{name: self.records[name].copy() for name in _RECORD_FIELDS},
            "serials": self.serials.copy(),
            "free_slots": self.free_slots.copy(),
            "follows": None if self.follows is None else self.follows.copy(),
        }
        slots["tag"] &= ~DIRTY  # Masses are not saved, so all are out of date when they load.
        sizes = {"capacity": self.capacity, "min_size": self.min_size}
        return {"version": VERSION, **sizes, "origins": list(self.origins), "history": slots}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """The inverse of `to_data`. Kernels trust a history, so a damaged one stops here."""
        if data["version"] != VERSION:
            raise ValueError(f"sampler format {data['version']} is newer: upgrade pertools")
        slots, (alpha_origin, beta_origin) = data["history"], data["origins"]
        records = np.zeros(len(slots["tag"]), _RECORD)
        for name in _RECORD_FIELDS:
            records[name] = slots[name]
        history = cls(
            *_checked_sizes(data["capacity"], data["min_size"]),
            (alpha_origin, beta_origin),
            {name: slots["counters"][name] for name in COUNTERS},
            records,
            np.asarray(slots["serials"], np.float64),
            np.asarray(slots["free_slots"], np.int32),
            None if slots["follows"] is None else np.asarray(slots["follows"], np.int64),
        )
        if not history._is_sound():
            raise ValueError("the saved sampler is damaged: its slots and counters disagree")
        return history

    def _is_sound(self) -> bool:
        count, tags, slots = self.counters, self.records["tag"], len(self.records)
        stored, used, priorities = tags & STORED != 0, count["used"], self.records["priority"]
        if not (0 <= used <= slots == min(count["added"], self.capacity) == len(self.serials)):
            return False
        serials = self.serials[stored]
        return bool(
            (self.follows is None or self.follows.shape == (slots,))
            and 0 <= count["cursor"] < self.capacity
            and count["steps"] >= 0
            and count["batch_size"] >= 1
            and count["free"] == len(self.free_slots)
            and not (count["in_ring"] and count["free"])
            and np.array_equal(np.sort(self.free_slots), np.flatnonzero(~stored[:used]))
            and not stored[used:].any()
            and (tags[stored] >> FLAG_BITS > 0).all()
            and not (tags[~stored] % (1 << FLAG_BITS)).any()
            and not self.serials[~stored].any()
            and ((serials >= 1) & (serials <= count["added"]) & (serials % 1 == 0)).all()
            and len(np.unique(serials)) == len(serials)
            and ((priorities >= 0) & (priorities <= MAX_MASS)).all()
            and 0 <= count["max_seen"] <= MAX_MASS
        )


def _checked_sizes(capacity: int, min_size: int) -> tuple[int, int]:
    capacity = whole_number("capacity", capacity, 1, MAX_CAPACITY)
    size = capacity * BYTES_PER_SLOT
    fits_in_memory(f"a capacity of {capacity:,}, even without items,", size, "lower the capacity")
    return capacity, whole_number("min_size (at most the capacity)", min_size, 1, capacity)
