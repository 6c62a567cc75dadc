"""Items as packed rows of bytes: writing one, and gathering a batch."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import Structure, c_int64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.kernels.sharing import (
    SHARED_DRAWS,
    Sharing,
    is_worth_sharing,
    join_helpers,
    start_helpers,
    take_turn,
)
from pertools.native.compile import hook, kernel
from pertools.native.cpython import HAS_GIL
from pertools.native.memory import (
    AHEAD,
    CHUNK,
    LINE,
    copy_bytes,
    copy_pieces,
    prefetch,
    scratch_ints,
    zero_bytes,
)
from pertools.native.structs import (
    Bytes,
    HookTable,
    Ints,
    address_of,
    bytes_at,
    int_fields,
    part,
    span_of,
)

SHARED_BYTES = 2**21  # A smaller batch gains less than it costs to start a thread.
_DRAW_BYTES = 48  # Sharing a descent gains about as much as sharing the copying of so many.
RECENT_BATCHES = 2  # A training loop still holds one batch while it draws the next.
_TURN_BYTES = 2**16  # what a thread takes at a time
_PREFETCHED_BYTES = 512  # The hardware follows a longer row on its own.
_ROWS_AT_ONCE = max(AHEAD // 15, 4)  # With fewer, choosing each field's copy costs too much.

OTHER, FLOAT32, FLOAT64, INT64, BOOL = range(5)  # which Python scalars a field takes as they are
_SCALAR_KINDS = {"float32": FLOAT32, "float64": FLOAT64, "int64": INT64, "bool": BOOL}


class RowField(Structure):
    _fields_ = (
        *int_fields("offset size kind"),
        *int_fields("dtype scalar_type key"),  # addresses of Python objects
        ("shape", Ints),  # with a leading axis, which each call overwrites
        ("array", c_int64),  # the address of the values that this call reads or fills
        ("scalar", c_int64 * 1),  # room for a Python scalar, once it is converted
    )


class GatherHooks(HookTable):
    _fields_ = int_fields("gather_in_threads copy_in_turns")


class Rows(Structure):
    """What the kernels know of an array of rows.

    Args:
        data: The rows' bytes, as a 1-D array.
        fields: The dtype and shape of each field, in the order in which they are packed.
        keys: The fields' keys, if an item is a flat dict. Otherwise it is passed as a list.
        only: The places of the fields that are read and written. By default all are.
    """

    _fields_ = (
        ("bytes", Bytes),
        ("fields", span_of(RowField)),
        *int_fields("stride width"),  # the bytes of a row, and of these fields
        *int_fields("start extent"),  # the part of a row in which these fields lie
        ("shared_draws", c_int64),  # Threads share the draw and the copying of so many rows.
        ("lead", c_int64),  # rows to have on their way from memory
        ("template", c_int64),  # the address of a dict of the keys, or 0
        ("recent", c_int64),  # that of a list of the last batches' arrays, or 0 to reuse none
        ("hooks", GatherHooks),
        ("sharing", Sharing),
        ("shared_slots", Ints),  # of the batch that threads are copying
    )

    def __init__(
        self,
        data: NDArray[np.uint8],
        fields: Sequence[tuple[np.dtype[Any], tuple[int, ...]]],
        keys: Sequence[Any] | None = None,
        only: Sequence[int] | None = None,
    ) -> None:
        places = range(len(fields)) if only is None else only
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in fields]
        table = (RowField * len(places))()
        template = dict.fromkeys(keys[i] for i in places) if keys else None
        shapes = [np.array([0, *shape], np.int64) for _, shape in fields]
        self.stride, self.width = sum(sizes), sum(sizes[i] for i in places)
        for field, i in zip(table, places, strict=True):
            dtype, field.offset, field.size = fields[i][0], sum(sizes[:i]), sizes[i]
            field.dtype, field.kind = id(dtype), _SCALAR_KINDS.get(dtype.name, OTHER)
            # A wider scalar's value does not start right behind its object header.
            field.scalar_type = id(dtype.type) if dtype.alignment <= 8 else 0
            field.key = id(keys[i]) if keys else 0
            field.shape.point_at(shapes[i])
        self.start = min((field.offset for field in table), default=0)
        self.extent = max((field.offset + field.size for field in table), default=0) - self.start
        lines = -(-min(self.extent, _PREFETCHED_BYTES) // LINE)
        self.lead = AHEAD // lines if lines else 0
        self.bytes.point_at(data)
        self.fields.address, self.fields.length = ctypes.addressof(table), len(table)
        self.template = id(template) if keys else 0
        recent = [None] * (4 * RECENT_BATCHES)  # for each place of a batch's tuple
        self.recent = id(recent) if HAS_GIL else 0
        self._alive = data, list(fields), table, template, shapes, recent
        self.shared_draws = max(
            SHARED_DRAWS * _DRAW_BYTES // (_DRAW_BYTES + self.stride), 8 * CHUNK
        )
        # A larger batch needs `prepare_large_batch`, and a check that it fits in memory.
        self.small_batch = min(self.shared_draws - 1, (SHARED_BYTES - 1) // max(self.stride, 1))

    def prepare_large_batch(self, n: int) -> None:
        """Let threads share the copying from now on, if a batch of n is worth it."""
        if n * self.stride >= SHARED_BYTES:
            self.sharing.prepare(self.hooks, gather_in_threads, copy_in_turns)


@kernel
def write_row(rows: Rows, slot: int, index: int) -> None:
    """Copy item number `index` of the bound arrays into a slot."""
    for i in range(len(rows.fields)):
        field = rows.fields[i]
        source = bytes_at(field.array + index * field.size, field.size)
        copy_bytes(part(rows.bytes, slot * rows.stride + field.offset, field.size), source)


@kernel
def gather(rows: Rows, slots: Ints) -> None:
    """Copy the rows in any number of slots to the bound arrays. Slot -1 is read as slot 0."""
    if is_worth_sharing(rows.sharing, len(slots) * rows.stride >= SHARED_BYTES):
        rows.hooks.gather_in_threads(rows, slots)
    elif rows.extent:
        copy_rows(rows, slots, 0)


@kernel
def copy_rows(rows: Rows, slots: Ints, first: int) -> None:
    """Fill the places from `first` on, a few at a time, while later rows are on their way."""
    source, stride, fields, starts = rows.bytes, rows.stride, rows.fields, scratch_ints()
    origin, asked = address_of(source) + rows.start, first
    last_byte = (rows.extent if rows.extent < _PREFETCHED_BYTES else _PREFETCHED_BYTES) - 1
    while first < len(slots):
        while asked < first + rows.lead and asked < len(slots):
            start, offset = origin + slots[asked] * stride, 0
            while offset < last_byte:
                prefetch(start + offset)
                offset += LINE
            prefetch(start + last_byte)
            asked += 1
        count = len(slots) - first if len(slots) - first < _ROWS_AT_ONCE else _ROWS_AT_ONCE
        for i in range(count):
            starts[i] = slots[first + i] * stride if slots[first + i] > 0 else 0
        for f in range(len(fields)):
            field = fields[f]
            target = bytes_at(field.array + first * field.size, count * field.size)
            copy_pieces(target, source, part(starts, 0, count), field.offset, field.size)
        first += count


@kernel
def zero_missing(rows: Rows, slots: Ints) -> None:
    """After `gather`, turn the places of slot -1 into zeros."""
    for place in range(len(slots)):
        for f in range(len(rows.fields) if slots[place] < 0 else 0):
            field = rows.fields[f]
            zero_bytes(bytes_at(field.array + place * field.size, field.size))


@hook
def copy_in_turns(rows: Rows) -> int:
    """Copy shared rows until none is left, and return how many. Threads start here."""
    slots, turn, copied = rows.shared_slots, _TURN_BYTES // rows.stride + 1, 0
    while True:
        first = take_turn(rows.sharing, turn)
        if first >= len(slots):
            return copied
        stop = min(first + turn, len(slots))
        copy_rows(rows, part(slots, 0, stop), first)
        copied += stop - first


@hook
def gather_in_threads(rows: Rows, slots: Ints) -> None:
    rows.shared_slots, wanted = slots, len(slots) * rows.stride // SHARED_BYTES
    start_helpers(rows.sharing, address_of(rows.hooks.copy_in_turns), address_of(rows), wanted)
    join_helpers(rows.sharing, rows.hooks.copy_in_turns(rows), len(slots))
