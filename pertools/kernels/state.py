"""The memory layout of a sampler, shared by the kernels and by Python."""

from ctypes import Structure, c_double, c_int32, c_int64, c_uint8, c_uint32
from typing import Any

from pertools.kernels.ranks import RankIndex
from pertools.kernels.trees import Bitset, Tree
from pertools.native.compile import kernel
from pertools.native.structs import (
    Bytes,
    Floats,
    HookTable,
    Int32s,
    Ints,
    Span,
    float_fields,
    int_fields,
    pointer_at,
    span_of,
    truncate,
)

MAX_REPLAYS = 2**32 - 1

# A mass is an unnormalised probability. It comes from nowhere, from a power of the priority or of
# the rank, or from the caller. Equal masses need a tree only if they fade.
NO_MASS, EQUAL_MASS, PRIORITY_POWER, RANK_POWER, GIVEN_MASS = range(5)
MAX_SEEN, MAX_STORED, MEAN, FIXED, UNTIL_FULL, SHARE_OF_TOTAL = range(6)
STRATIFIED, IID, WITHOUT_REPLACEMENT, REWEIGHTED = range(4)
BY_BATCH, BY_BUFFER, UNSCALED, BY_MEAN = range(4)
OLDEST, LOWEST, RANDOM = range(3)
ALWAYS, IF_HIGHER, RESERVOIR = range(3)

# A record's tag holds these flags, and above them how many items the slot has held.
STORED, DRAWABLE, HAS_ERROR = 1, 2, 4
TRACKED, REPLAYED = 8, 16  # A recorder follows the item's life, and has seen it drawn.
SEEN = 32  # Marks repeats within one call.
PINNED = 64
DIRTY = 128  # Its given mass is out of date.
FLAG_BITS = 8

# A new item's marks are PINNED and these. AFTER_GAP is a start that only its observation shows.
ENDS, STARTS, AFTER_GAP = 1, 2, 4
SPENT = 2  # in a link's `held`: the step has had its `max_replays`

# What a call returns in place of its result. Nothing has changed.
UNREADABLE, BAD_VALUE, TOO_FEW, NO_MEMORY, ALL_PINNED = -1, -2, -3, -4, -5
UNDERFLOW = -6  # A weight is too small for a float32.
DECLINED = -7  # The `admit` rule has turned the item away, and counted it.


class Record(Structure):
    """All that `sample` and `update` need to know of a slot, in half a cache line."""

    _fields_ = (
        ("tag", c_int64),
        *float_fields("error priority"),
        ("replays", c_uint32),
        ("updated", c_uint32),
    )


class Link(Structure):
    """A step's neighbours in time, each as its slot plus 1, or 0 for none."""

    _fields_ = (
        ("previous", c_int32),
        ("next", c_int32),
        ("in_windows", c_uint32),  # of its replays, those in the window of another step
        ("ends", c_uint8),  # It is the last step of its episode.
        ("held", c_uint8),  # It is not drawable, however long its run.
    )


class Links(Span):
    element = Link


class Stream(Structure):
    """Steps that come one after another: a buffer's own adds, or those of one environment."""

    _fields_ = (
        ("last", c_int64),  # the id of its latest step, or -1
        ("gaps", c_int64),  # a bit for each of its last 64 links, the latest lowest
        ("refused", c_int64),  # whether a step was refused since the latest
    )


class Streams(Span):
    element = Stream


class Run(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("first", "last", "length")),
        ("first_depth", c_uint32),
    )


class RunMember(Structure):
    """`jump` is the slot of the step that lies `reach` steps earlier, if the run has as many."""

    _fields_ = (*((name, c_int32) for name in ("run", "jump", "reach")), ("depth", c_uint32))


class RunIndex(Structure):
    _fields_ = (
        ("members", span_of(RunMember)),
        ("runs", span_of(Run)),
        *int_fields("used free over_ends"),
    )


class Neighbours(Structure):
    _fields_ = (("older", c_int32), ("newer", c_int32))


class Eviction(Structure):
    """Once the oldest item is not simply the next in a ring, `queue` or `unpinned` finds it."""

    _fields_ = (
        *int_fields("rule admit"),
        ("queue", span_of(Neighbours)),  # a circular list by age, whose head is at `capacity`
        ("unpinned", RankIndex),  # by age. It is slower, but an unpinned item can rejoin it.
        ("lowest", Tree),  # bounds on the priorities
    )


class Spent(Structure):
    """The unpinned items that have had their `max_replays`, and leave at the next draw or add."""

    _fields_ = (
        *int_fields("max_replays count"),
        ("listed", c_int64),  # entries of `slots`: `count`, except during an edit
        ("slots", Int32s),
        ("flags", Bytes),  # by slot: SEEN if it is listed, and a spent item's STORED and DRAWABLE
    )


class Visits(Structure):
    _fields_ = int_fields("count total")


class Revisit(Structure):
    _fields_ = (
        ("share", c_double),
        ("last", Ints),  # by slot: `steps` just after the item was last drawn or added
        ("first_leaf", c_int64),
        ("nodes", span_of(Visits)),
    )


class PendingDraw(Structure):
    """What `choose_slots` leaves for `finish_draw`. The probability `reference` gets weight 1."""

    _fields_ = (("random", c_int64), *float_fields("beta reference"))


class FadeRecord(Structure):
    """2^(birth / half_life) is `factor` × 2^`doublings`. `mass` is the one before fading."""

    _fields_ = (*float_fields("mass factor birth"), ("doublings", c_int64))


class Fading(Structure):
    _fields_ = (
        ("half_life", c_double),
        *int_fields("by_samples shift"),
        ("positive", c_int64),  # records with a mass above 0
        ("records", span_of(FadeRecord)),
    )


class Ramp(Structure):
    """A linear schedule that began at the step `origin`. With 0 `steps` it stays at its end."""

    _fields_ = (*float_fields("start end"), *int_fields("steps jumps origin"))


class Counters(Structure):
    """With the records, serials, links and free slots, all that a checkpoint needs."""

    _fields_ = (
        *int_fields(
            "added steps stale_updates random is_seeded used free in_ring cursor batch_size"
        ),
        *int_fields("declined overwritten"),
        ("candidates", c_int64),  # unpinned items added or declined since it was last empty
        ("max_seen", c_double),
    )


class Settings(Structure):
    """The scheme's keywords, and the limits that follow from them."""

    _fields_ = (
        *int_fields("mass_source initial draw normalize has_plan mass_reads_replays"),
        *float_fields("alpha eps clip max_error max_priority initial_value initial_cap"),
        ("beta", Ramp),
    )


class Plan(Structure):
    """How the next batch departs from plain draws by mass."""

    _fields_ = (("uniform_share", c_double), *int_fields("window with_newest"))


class Hooks(HookTable):
    _fields_ = (
        *int_fields("mean_reference reweight"),
        *int_fields("insert refresh other_masses refresh_priority_sum mark_dirty spread"),
        *int_fields("widen_bounds find_extreme anticipate_lowest choose_victims"),
        *int_fields("random_victim contest spend unspend drop_spent"),
        *int_fields("refresh_visits note_visits draw_revisiting mix_in_staleness"),
        *int_fields("choose_slots finish_draw draw_uniformly"),
        *int_fields("draw_planned probabilities_of"),
        *int_fields("reindex slots_at_ranks ranks_of_slots"),
        *int_fields("track_arrival track_departure track_batch"),
        *int_fields("link_arrival link_departure link_end unite_runs part_runs is_uneventful"),
        *int_fields("fade_from fade_masses faded_total write_signals"),
    )


class State(Structure):
    """Zero means empty everywhere, so capacity that was never used takes no memory."""

    _fields_ = (
        ("count", Counters),
        ("settings", Settings),
        ("plan", Plan),
        ("draw", PendingDraw),
        ("hooks", Hooks),
        *int_fields("capacity slot_bits min_size size drawable pinned largest_id"),
        ("issued_below", c_int64),  # Every smaller id of a slot that exists was given out.
        ("drawn", c_int64),  # items, since the sampler was built or loaded
        ("positive", c_int64),  # leaves of `mass` above 0
        ("ranked", c_int64),  # ranks that have their mass
        ("tracker", c_int64),  # the address of a recorder's `Tracker`
        ("dirty_count", c_int64),
        ("dirty", Ints),  # ids that were marked DIRTY, some of them no longer
        ("records", span_of(Record)),
        ("serials", Floats),  # 1 + how many items came before; 0 in an empty slot
        ("spread", Floats),
        ("signals", Floats),  # a row for each slot
        ("default_signals", Floats),
        ("fade", Fading),
        ("links", Links),
        ("stream", Streams),  # that of the adds which name none
        *int_fields("horizon before across"),
        ("horizon_runs", RunIndex),  # kept if a step needs neighbours in order to be drawn
        ("episode_runs", RunIndex),  # kept once a view has looked for goals
        ("eviction", Eviction),
        ("spent", Spent),
        ("revisit", Revisit),
        ("free_slots", Int32s),
        ("drawable_slots", Bitset),
        *((name, Tree) for name in ("mass", "least_mass", "priority_sum")),
        ("highest", Tree),  # bounds on the priorities
        ("ranks", RankIndex),
        ("recency", RankIndex),
        ("ages", RankIndex),  # of all stored items, once a position is looked up outside a ring
    )


class Handle(Structure):
    """What compiled callers and a mix hold, since a sampler's `State` is replaced now and then."""

    _fields_ = (*int_fields("state needs_python has_storage"), ("busy", c_int64 * 1))


_handle_at, _state_at = pointer_at(Handle), pointer_at(State)


@kernel
def state_of(handle: int) -> State:
    """The present state behind the `Handle` at this address."""
    return _state_at(_handle_at(handle).state)


@kernel
def age_of(state: State, slot: int) -> int:
    """How many items came after a stored one. In a ring its slot tells, which spares a miss."""
    counters = state.count
    if counters.in_ring:
        return counters.cursor - 1 - slot + (state.capacity if slot >= counters.cursor else 0)
    return counters.added - truncate(state.serials[slot])


# An id is the slot in its low bits, and above them how many items held that slot before.


@kernel
def id_in(tag: Any, slot: Any, slot_bits: int) -> Any:
    """The id of the item that has this tag. NumPy arrays work too."""
    return ((tag >> FLAG_BITS) - 1) << slot_bits | slot


@kernel
def slot_of(records: Span, slot_bits: int, item: int) -> int:
    """The slot of a stored item; -1 for any other id."""
    slot = item & ((1 << slot_bits) - 1)
    if item < 0 or slot >= len(records):
        return -1
    tag = records[slot].tag
    return slot if (id_in(tag, slot, slot_bits) == item) & (tag & STORED != 0) else -1
