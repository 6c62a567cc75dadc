"""What a sampler knows apart from its scheme. Every tree is a function of this and the scheme."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.state import FLAG_BITS, MAX_MASS, STORED, Counters, Record

RECORD = np.dtype(Record)
COUNTERS = tuple(name for name, *_ in Counters._fields_)
_RECORD_FIELDS = tuple(name for name, *_ in Record._fields_)


@dataclass(frozen=True)
class History:
    counters: dict[str, Any]
    records: NDArray[Any]  # of the slots that were ever used
    serials: NDArray[np.float64]
    free_slots: NDArray[np.int32]
    follows: NDArray[np.int64] | None

    @classmethod
    def blank(cls, random: int, max_seen: float) -> "History":
        counters: dict[str, Any] = dict.fromkeys(COUNTERS, 0)
        # Until a batch is drawn, its size counts as endless: no place in it weighs anything.
        counters.update(random=random, max_seen=max_seen, in_ring=1, last_id=-1, batch_size=2**53)
        return cls(
            counters, np.zeros(0, RECORD), np.zeros(0, np.float64), np.zeros(0, np.int32), None
        )

    def with_counters(self, **changes: Any) -> "History":
        return replace(self, counters={**self.counters, **changes})

    def to_data(self) -> dict[str, Any]:
        """Copies, as plain numbers and arrays."""
        return {
            "counters": dict(self.counters),
            **{name: self.records[name].copy() for name in _RECORD_FIELDS},
            "serials": self.serials.copy(),
            "free_slots": self.free_slots.copy(),
            "follows": None if self.follows is None else self.follows.copy(),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any], capacity: int) -> "History":
        """The inverse of `to_data`. Kernels trust a history, so a damaged one stops here."""
        records = np.zeros(len(data["tag"]), RECORD)
        for name in _RECORD_FIELDS:
            records[name] = data[name]
        follows = None if data["follows"] is None else np.asarray(data["follows"], np.int64)
        history = cls(
            {name: data["counters"][name] for name in COUNTERS},
            records,
            np.asarray(data["serials"], np.float64),
            np.asarray(data["free_slots"], np.int32),
            follows,
        )
        if not history._is_sound(capacity):
            raise ValueError("the saved sampler is damaged: its slots and counters disagree")
        return history

    def _is_sound(self, capacity: int) -> bool:
        count, tags, slots = self.counters, self.records["tag"], len(self.records)
        stored, used, priorities = tags & STORED != 0, count["used"], self.records["priority"]
        if not (0 <= used <= slots == min(count["added"], capacity) == len(self.serials)):
            return False
        serials = self.serials[stored]
        return bool(
            (self.follows is None or self.follows.shape == (slots,))
            and 0 <= count["cursor"] < capacity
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
