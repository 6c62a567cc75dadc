"""The memory layout of a sampler, shared by the kernels and by Python."""

from ctypes import Structure, c_double, c_float, c_int32, c_int64, c_uint8, c_uint32

from pertools.kernels.memory import span_of, struct_at
from pertools.kernels.simd import WIDE

CHUNK = 256  # Long inputs pass through scratch arrays of this length, which stay in cache.
MAX_CAPACITY = 2**30
MAX_DEPTH = 10
MAX_HELPERS = 3  # threads beside the caller's; a copy soon meets the memory's own limit
MAX_MASS = 1e290  # MAX_CAPACITY of these still add up to a finite number.
MAX_REPLAYS = 2**32 - 1

SUM, MIN, MAX = range(3)
# Where masses come from: nowhere, a power of the priority or of the rank, or the caller.
NO_MASS, PRIORITY_POWER, RANK_POWER, GIVEN_MASS = range(4)
MAX_SEEN, MAX_STORED, MEAN, FIXED, UNTIL_FULL, SHARE_OF_TOTAL = range(6)
STRATIFIED, IID, WITHOUT_REPLACEMENT = range(3)
BY_BATCH, BY_BUFFER, UNSCALED = range(3)

# A record's tag: the flags below, and above them how many items the slot has held.
STORED, DRAWABLE, HAS_ERROR, WATCHED, REPLAYED, TAKEN = (1 << bit for bit in range(6))
FLAG_BITS = 8

# What a call returns in place of its result. Nothing has changed.
UNREADABLE, BAD_VALUE, TOO_FEW, NO_CREW = -1, -2, -3, -4
ADDED, LEFT, SAMPLED = range(3)  # what the tap is told

Ints, Floats, SmallInts = span_of(c_int64), span_of(c_double), span_of(c_int32)


def ints(names: str) -> list[tuple[str, type]]:
    return [(name, c_int64) for name in names.split()]


def floats(names: str) -> list[tuple[str, type]]:
    return [(name, c_double) for name in names.split()]


class Tree(Structure):
    """levels[0] holds the leaves; each later level has one value for eight of the one before."""

    _fields_ = (*ints("depth kind"), ("top", c_double), ("levels", Floats * MAX_DEPTH))


class Record(Structure):
    """All that `sample` and `update` need to know of a slot, in half a cache line."""

    _fields_ = (
        ("tag", c_int64),
        *floats("error priority"),
        ("replays", c_uint32),
        ("updated", c_uint32),
    )


class Node(Structure):
    """Entries in order, with gaps where `child` is 0. A leaf's child is a slot plus 1."""

    _fields_ = (("child", c_int32 * WIDE), ("key", c_double * WIDE), ("serial", c_double * WIDE))


class NodeLink(Structure):
    _fields_ = (
        ("cell", c_int32),  # parent · WIDE + lane; 0 for the root
        ("split_in", c_int32),  # the batch of insertions that last split it; -1 while it is free
        ("next", c_int32),  # the leaf to its right
        ("owed", c_int32),  # a change of its count that its parent has yet to hear of
    )


class Entry(Structure):
    _fields_ = (*floats("key serial"), *ints("child count source"))


class RankIndex(Structure):
    """A counted B+-tree of the drawable slots, by falling key and then newest first."""

    _fields_ = (
        *ints("by_priority root height first_leaf batch"),
        ("unused", c_int64 * 2),  # [inner nodes, leaves]
        ("freed", c_int64 * 2),
        ("nodes", span_of(Node)),
        ("links", span_of(NodeLink)),
        ("counts", SmallInts),
        ("leaf_of", SmallInts),
        ("moving", Entry * (2 * WIDE + 1)),
        ("path", c_int64 * CHUNK),
        ("pending", c_int64 * CHUNK),
        ("keys", c_double * CHUNK),
        ("serials", c_double * CHUNK),
    )


class Hooks(Structure):
    _fields_ = (
        *ints("follow_records follow_keys choose_victims draw_batch draw_planned chances"),
        *ints("reindex select rank_of spread tap"),
    )


class NumPy(Structure):
    """Addresses in the running interpreter. Compiled code holds none, so it can be cached."""

    _fields_ = ints(
        "new_array set_base ndarray int64 float64 float32 uint8 "
        "none true dict list float int bool numpy_float"
    )


class Counters(Structure):
    """With the records, serials, links and free slots, all that a checkpoint needs."""

    _fields_ = (
        *ints("added steps stale_updates random used free in_ring cursor last_id batch_size"),
        ("max_seen", c_double),
    )


class State(Structure):
    _fields_ = (
        ("changed", c_int64 * CHUNK),
        ("values", c_double * CHUNK),
        ("work", c_int64 * CHUNK),
        ("lowered", c_int64 * CHUNK),
        ("raised", c_int64 * CHUNK),
        ("count", Counters),
        *ints("capacity slot_bits min_size size drawable positive ranked"),
        *ints("law initial draw normalize evict_lowest plain_masses"),
        *floats("alpha eps clip max_error max_priority initial_value initial_cap"),
        ("records", span_of(Record)),
        ("serials", Floats),  # 1 + how many items came before; 0 in an empty slot
        ("keys", Floats),  # priorities, for the trees that need them side by side
        ("follows", Ints),  # the id of the step before, in the same episode
        ("spread", Floats),
        ("free_slots", SmallInts),
        ("drawable_bits", Ints),
        ("hooks", Hooks),
        ("numpy", NumPy),
        ("tap", c_int64),
        # The batch being drawn, or the update being spread.
        ("ids", Ints),
        ("probabilities", Floats),
        ("weights", span_of(c_float)),
        ("errors", Floats),
        ("priorities", Floats),
        ("spare", Ints),
        *floats("beta uniform_share least_probability"),
        *ints("window with_newest"),
        # A tree that the scheme does not need has depth 0.
        *((name, Tree) for name in ("mass", "least_mass", "drawable_count", "oldest")),
        *((name, Tree) for name in ("lowest_key", "highest_key", "key_sum")),
        ("ranks", RankIndex),
        ("recency", RankIndex),
    )


OTHER, FLOAT32, FLOAT64, INT64, BOOL = range(5)  # which Python scalars a field takes as they are


class Field(Structure):
    _fields_ = (
        *ints("offset size kind dtype scalar_type key"),
        ("shape", Ints),  # with a leading axis, which each batch overwrites
        *ints("source target"),
        ("scalar", c_int64 * 1),
    )


class Crew(Structure):
    """The threads that share a large batch's copies. `size` is 0 until that is first needed."""

    _fields_ = (
        *ints("size create join share routine resting"),
        ("handles", c_int64 * MAX_HELPERS),
        ("taken", c_int64 * 1),
    )


class Rows(Structure):
    """Items as rows of bytes. `template` is a dict with the fields' keys, if items are one."""

    _fields_ = (
        ("bytes", span_of(c_uint8)),
        ("fields", span_of(Field)),
        *ints("stride template"),
        ("slots", Ints),  # of the batch being copied
        ("crew", Crew),
    )


state_at, rows_at = struct_at(State), struct_at(Rows)
tree_at, index_at = struct_at(Tree), struct_at(RankIndex)
