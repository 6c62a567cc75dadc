"""What a sampler knows apart from its scheme. Every tree is a function of this and the scheme."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.state import DIRTY, FLAG_BITS, PINNED, STORED, Counters, Link, Record
from pertools.kernels.trees import MAX_CAPACITY, MAX_MASS
from pertools.sampling.episodes import Episodes
from pertools.support.checks import fits_in_memory, whole_number

VERSION = 2  # A sampler that uses nothing new is saved as version 1, which older releases read.
BYTES_PER_SLOT = 64
COUNTERS = tuple(name for name, *_ in Counters._fields_)
_RECORD, _LINK = np.dtype(Record), np.dtype(Link)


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
    episodes: Episodes | None = None
    links: NDArray[Any] | None = None
    signals: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    unseen_signals: tuple[str, ...] = ()  # declared, and neither given nor warned of yet
    births: NDArray[np.float64] | None = None  # in `sample` calls, if the scheme fades by those
    fade_shift: int = 0

    @classmethod
    def blank(cls, capacity: int, min_size: int, random: int, max_seen: float) -> Self:
        counters: dict[str, Any] = dict.fromkeys(COUNTERS, 0)
        # Until a batch is drawn, its size counts as endless: no place in it weighs anything.
        counters.update(random=random, max_seen=max_seen, in_ring=1, last_id=-1, batch_size=2**53)
        capacity, min_size = _checked_sizes(capacity, min_size)
        records, serials = np.zeros(0, _RECORD), np.zeros(0, np.float64)
        return cls(capacity, min_size, (0, 0), counters, records, serials, np.zeros(0, np.int32))

    def with_episodes(self, episodes: Episodes | None) -> Self:
        """For a blank history."""
        if episodes is None:
            return self
        if not isinstance(episodes, Episodes):
            raise TypeError(f"episodes must be Episodes(...) or None, not {episodes!r}")
        if episodes.horizon > self.capacity:
            raise ValueError(
                f"no run of horizon={episodes.horizon:,} steps fits in a capacity of "
                f"{self.capacity:,}; lower the horizon, or raise the capacity"
            )
        return replace(self, episodes=episodes, links=np.zeros(0, _LINK))

    @property
    def has_pins(self) -> bool:
        return bool((self.records["tag"] & PINNED).any())

    def with_counters(self, **changes: Any) -> Self:
        return replace(self, counters={**self.counters, **changes})

    def to_data(self) -> dict[str, Any]:
        """Copies, as plain numbers and arrays."""
        slots: dict[str, Any] = {
            "counters": dict(self.counters),
            **to_columns(self.records),
            "serials": self.serials.copy(),
            "free_slots": self.free_slots.copy(),
            "follows": None if self.follows is None else self.follows.copy(),
        }
        slots["tag"] &= ~DIRTY  # Masses are not saved, so all are out of date when they load.
        data = {"capacity": self.capacity, "min_size": self.min_size, "origins": list(self.origins)}
        new: dict[str, Any] = {}
        if self.episodes is not None:
            new |= {"episodes": asdict(self.episodes), "links": to_columns(self.links)}
        if self.signals:
            new["signals"] = {name: values.copy() for name, values in self.signals.items()}
            new["unseen_signals"] = list(self.unseen_signals)
        if self.births is not None:
            new["births"] = self.births.copy()
        if self.fade_shift:
            new["fade_shift"] = self.fade_shift
        return {"version": VERSION if new or self.has_pins else 1, **data, "history": slots, **new}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """The inverse of `to_data`. Kernels trust a history, so a damaged one stops here."""
        if data["version"] not in (1, VERSION):
            raise ValueError(f"sampler format {data['version']} is newer: upgrade pertools")
        slots, (alpha_origin, beta_origin) = data["history"], data["origins"]
        history = cls(
            *_checked_sizes(data["capacity"], data["min_size"]),
            (alpha_origin, beta_origin),
            {name: slots["counters"][name] for name in COUNTERS},
            from_columns(slots, _RECORD),
            np.asarray(slots["serials"], np.float64),
            np.asarray(slots["free_slots"], np.int32),
            None if slots["follows"] is None else np.asarray(slots["follows"], np.int64),
            Episodes(**data["episodes"]) if "episodes" in data else None,
            from_columns(data["links"], _LINK) if "episodes" in data else None,
            {name: np.asarray(s, np.float64) for name, s in data.get("signals", {}).items()},
            tuple(data.get("unseen_signals", ())),
            np.asarray(data["births"], np.float64) if "births" in data else None,
            whole_number("the fade's shift", data.get("fade_shift", 0), -(2**61), 2**61),
        )
        if not (history._is_sound() and history._links_are_sound()):
            raise ValueError("the saved sampler is damaged: its slots and counters disagree")
        return history

    def _is_sound(self) -> bool:
        count, tags, slots = self.counters, self.records["tag"], len(self.records)
        stored, used, priorities = tags & STORED != 0, count["used"], self.records["priority"]
        if not (0 <= used <= slots == min(count["added"], self.capacity) == len(self.serials)):
            return False
        serials = self.serials[stored]
        ages_in_ring = (count["cursor"] - 1 - np.flatnonzero(stored)) % self.capacity
        return bool(
            (self.follows is None or self.follows.shape == (slots,))
            and all(s.shape == (slots,) and np.isfinite(s).all() for s in self.signals.values())
            and (self.births is None or self.births.shape == (slots,))
            and (
                self.births is None or ((self.births >= 0) & (self.births <= count["steps"])).all()
            )
            and not (count["in_ring"] and self.has_pins)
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
            and not (count["in_ring"] and (count["added"] - serials != ages_in_ring).any())
            and ((priorities >= 0) & (priorities <= MAX_MASS)).all()
            and 0 <= count["max_seen"] <= MAX_MASS
        )

    def _links_are_sound(self) -> bool:
        """Each link is stored at both of its ends, and leads to a later item."""
        if self.links is None:
            return True
        earlier = np.flatnonzero(self.links["next"])
        later = self.links["next"][earlier] - 1
        return bool(
            len(self.links) == len(self.records)
            and np.array_equal(np.sort(later), np.flatnonzero(self.links["previous"]))
            and np.array_equal(self.links["previous"][later] - 1, earlier)
            and ((self.serials[earlier] > 0) & (self.serials[earlier] < self.serials[later])).all()
        )


def to_columns(records: Any) -> dict[str, NDArray[Any]]:
    """A structured array as one plain array for each field, which is how files hold it."""
    return {name: records[name].copy() for name in records.dtype.names}


def from_columns(columns: dict[str, Any], dtype: Any) -> NDArray[Any]:
    records = np.zeros(len(columns[dtype.names[0]]), dtype)
    for name in dtype.names:
        records[name] = columns[name]
    return records


def _checked_sizes(capacity: int, min_size: int) -> tuple[int, int]:
    capacity = whole_number("capacity", capacity, 1, MAX_CAPACITY)
    size = capacity * BYTES_PER_SLOT
    fits_in_memory(f"a capacity of {capacity:,}, even without items,", size, "lower the capacity")
    return capacity, whole_number("min_size (at most the capacity)", min_size, 1, capacity)
