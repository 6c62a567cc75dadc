"""What a sampler knows apart from its scheme. Every tree is a function of this and the scheme."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.state import (
    DIRTY,
    DRAWABLE,
    FLAG_BITS,
    PINNED,
    STORED,
    Counters,
    Link,
    Record,
    id_in,
)
from pertools.kernels.trees import MAX_CAPACITY, MAX_MASS
from pertools.sampling.episodes import Episodes, Streams, new_streams
from pertools.support.checks import fits_in_memory, whole_number

VERSION = 4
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
    stream: Streams
    episodes: Episodes | None = None
    links: NDArray[Any] | None = None  # with episodes, and once a scheme has spread priorities
    signals: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    unseen_signals: tuple[str, ...] = ()  # declared, and neither given nor warned of yet
    distinct_signals: tuple[tuple[str, str], ...] = ()  # as in `SignalNames`
    births: NDArray[np.float64] | None = None  # in `sample` calls, if the scheme fades by those
    fade_shift: int = 0
    visits: NDArray[np.int64] | None = None  # under `revisit`: `steps` at each item's last visit
    spent: NDArray[np.int32] | None = None  # under `max_replays`: the slots to empty, in order

    @classmethod
    def blank(cls, capacity: int, min_size: int, **counters: Any) -> Self:
        # Until a batch is drawn, its size counts as endless: no row of it weighs anything.
        counters = dict.fromkeys(COUNTERS, 0) | {"in_ring": 1, "batch_size": 2**53} | counters
        sizes = _checked_sizes(capacity, min_size)
        records, serials, free = np.zeros(0, _RECORD), np.zeros(0, float), np.zeros(0, np.int32)
        return cls(*sizes, (0, 0), counters, records, serials, free, new_streams(1))

    def with_episodes(self, episodes: Episodes | None) -> Self:
        """For a blank history."""
        if episodes is None:
            return self
        if not isinstance(episodes, Episodes):
            raise TypeError(f"episodes must be Episodes(...) or None, not {episodes!r}")
        if episodes.before + episodes.horizon > self.capacity:
            raise ValueError(
                f"no run of {episodes.before + episodes.horizon:,} steps fits in a capacity of "
                f"{self.capacity:,}; lower the horizon or before, or raise the capacity"
            )
        return replace(self, episodes=episodes, links=np.zeros(0, _LINK))

    def with_counters(self, **changes: Any) -> Self:
        return replace(self, counters={**self.counters, **changes})

    def to_data(self) -> dict[str, Any]:
        """Copies, as plain numbers and arrays."""
        slots: dict[str, Any] = {
            "counters": dict(self.counters),
            **to_columns(self.records),
            "serials": self.serials.copy(),
            "free_slots": self.free_slots.copy(),
        }
        slots["tag"] &= ~DIRTY  # Masses are not saved, so all are out of date when they load.
        return {
            "version": VERSION,
            "capacity": self.capacity,
            "min_size": self.min_size,
            "origins": list(self.origins),
            "history": slots,
            "stream": to_columns(self.stream),
            "episodes": self.episodes and asdict(self.episodes),
            "links": None if self.links is None else to_columns(self.links),
            "signals": {name: values.copy() for name, values in self.signals.items()},
            "unseen_signals": list(self.unseen_signals),
            "distinct_signals": sorted(self.distinct_signals),
            "births": None if self.births is None else self.births.copy(),
            "fade_shift": self.fade_shift,
            "visits": None if self.visits is None else self.visits.copy(),
            "spent": self.spent,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """The inverse of `to_data`. Kernels trust a history, so a damaged one stops here."""
        if data["version"] in (1, 2):
            data = _upgraded(data)
        elif data["version"] not in (3, VERSION):
            raise ValueError(f"sampler format {data['version']} is newer: upgrade pertools")
        slots, visits = data["history"], data.get("visits")
        counters = slots["counters"]
        if data["version"] < 4:  # These did not note when they were last empty.
            since_empty = counters["added" if counters["used"] == data["capacity"] else "used"]
            candidates = since_empty - int(np.count_nonzero(slots["tag"] & PINNED))
            counters = counters | {"candidates": candidates, "declined": 0, "overwritten": 0}
        alpha_origin, beta_origin = data["origins"]
        history = cls(
            *_checked_sizes(data["capacity"], data["min_size"]),
            origins=(alpha_origin, beta_origin),
            counters={name: counters[name] for name in COUNTERS},
            records=from_columns(slots, _RECORD),
            serials=np.asarray(slots["serials"], np.float64),
            free_slots=np.asarray(slots["free_slots"], np.int32),
            stream=from_columns(data["stream"], new_streams(0).dtype),
            episodes=data["episodes"] and Episodes(**data["episodes"]),
            links=data["links"] and from_columns(data["links"], _LINK),
            signals={name: np.asarray(s, np.float64) for name, s in data["signals"].items()},
            unseen_signals=tuple(data["unseen_signals"]),
            distinct_signals=tuple(map(tuple, data["distinct_signals"])),
            births=None if data["births"] is None else np.asarray(data["births"], np.float64),
            fade_shift=whole_number("the fade's shift", data["fade_shift"], -(2**61), 2**61),
            visits=None if visits is None else np.asarray(visits, np.int64),
            spent=data.get("spent"),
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
            len(self.stream) == 1
            and all(s.shape == (slots,) and np.isfinite(s).all() for s in self.signals.values())
            and (self.births is None or self.births.shape == (slots,))
            and (
                self.births is None or ((self.births >= 0) & (self.births <= count["steps"])).all()
            )
            and not (count["in_ring"] and (tags & PINNED).any())
            and 0 <= count["cursor"] < self.capacity
            and all(count[name] >= 0 for name in ("steps", "candidates", "declined", "overwritten"))
            and (
                self.visits is None or (self.visits.shape == (slots,) and (self.visits >= 0).all())
            )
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
            return self.episodes is None
        earlier = np.flatnonzero(self.links["next"])
        later = self.links["next"][earlier] - 1
        return bool(
            len(self.links) == len(self.records)
            and np.array_equal(np.sort(later), np.flatnonzero(self.links["previous"]))
            and np.array_equal(self.links["previous"][later] - 1, earlier)
            and ((self.serials[earlier] > 0) & (self.serials[earlier] < self.serials[later])).all()
        )


def _upgraded(data: dict[str, Any]) -> dict[str, Any]:
    """A state of version 1 or 2 in the present form."""
    slots, links = data["history"], data.get("links")
    if links is None and slots["follows"] is not None:
        links = to_columns(_links_of(slots, (data["capacity"] - 1).bit_length()))
    if links is not None:
        links = links | {"in_windows": np.zeros(len(links["next"]), np.uint32)}
    last = -1 if links is None else slots["counters"]["last_id"]
    absent: dict[str, Any] = {
        "episodes": None,
        "signals": {},
        "unseen_signals": (),
        "births": None,
        "fade_shift": 0,
    }
    new = {
        "history": slots | {"counters": slots["counters"] | {"is_seeded": 1}},
        "stream": {"last": [last], "gaps": [0], "refused": [0]},
        "links": links,
        "distinct_signals": (),
    }
    return absent | data | new


def _links_of(slots: dict[str, Any], slot_bits: int) -> NDArray[Any]:
    """The link table, from each step's id of the one before. Of two successors the later stays."""
    follows, tags, serials = slots["follows"], slots["tag"], slots["serials"]
    links = np.zeros(len(tags), _LINK)
    links["held"] = tags & (STORED | DRAWABLE) == STORED
    earlier = np.minimum(follows & ((1 << slot_bits) - 1), len(tags) - 1)
    is_stored = (id_in(tags[earlier], earlier, slot_bits) == follows) & (serials[earlier] > 0)
    later = np.flatnonzero(is_stored & (serials[earlier] < serials))
    later = later[np.argsort(-serials[later])]
    later = later[np.unique(earlier[later], return_index=True)[1]]
    links["next"][earlier[later]], links["previous"][later] = later + 1, earlier[later] + 1
    return links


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
