"""Items as packed rows of bytes: writing one, and gathering a batch."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import Structure, c_int64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pertools.native.compile import kernel
from pertools.native.memory import (
    AHEAD,
    LINE,
    copy_bytes,
    copy_pieces,
    prefetch,
    scratch_ints,
    zero_bytes,
)
from pertools.native.structs import (
    Bytes,
    Ints,
    address_of,
    bytes_at,
    int_fields,
    part,
    span_of,
)

_SMALL_BYTES = 2**24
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


class Expectation(Structure):
    """The bytes that a field holds when its step just goes on with an episode.

    They lie at `address`, or `in_previous` in the previous step's row, where slot 0 has `address`.
    """

    _fields_ = int_fields("field address in_previous")


class Rows(Structure):
    """What the kernels know of an array of rows.

    Args:
        data: The rows' bytes, as a 1-D array.
        fields: The dtype and shape of each field, in the order in which they are packed.
        keys: The fields' keys, if an item is a flat dict. Otherwise it is passed as a list.
        only: The indices of the fields that are read and written. By default all are.
    """

    _fields_ = (
        ("bytes", Bytes),
        ("fields", span_of(RowField)),
        *int_fields("stride width"),  # the bytes of a row, and of these fields
        *int_fields("start extent"),  # the part of a row in which these fields lie
        ("lead", c_int64),  # rows to have on their way from memory
        ("template", c_int64),  # the address of a dict of the keys, or 0
        ("has_expectations", c_int64),
        ("expectations", span_of(Expectation)),
    )

    def __init__(
        self,
        data: NDArray[np.uint8],
        fields: Sequence[tuple[np.dtype[Any], tuple[int, ...]]],
        keys: Sequence[Any] | None = None,
        only: Sequence[int] | None = None,
    ) -> None:
        indices = range(len(fields)) if only is None else only
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in fields]
        table = (RowField * len(indices))()
        template = dict.fromkeys(keys[i] for i in indices) if keys else None
        shapes = [np.array([0, *shape], np.int64) for _, shape in fields]
        self.stride, self.width = sum(sizes), sum(sizes[i] for i in indices)
        for field, i in zip(table, indices, strict=True):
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
        self._alive = data, list(fields), table, template, shapes
        # A larger batch is checked against the memory limit first.
        self.small_batch = _SMALL_BYTES // (self.stride + LINE)

    def expect(self, constants: dict[int, NDArray[Any]], previous: list[tuple[int, int]]) -> None:
        """Let the kernels link the steps that have these bytes, without asking Python.

        Args:
            constants: The values of some fields, by index.
            previous: Pairs of a field and the field of the previous step that it equals.
        """
        offsets = [field.offset for field in self._alive[2]]
        listed = [(i, value.ctypes.data, False) for i, value in constants.items()]
        listed += [(i, self.bytes.address + offsets[other], True) for i, other in previous]
        self._expected = np.array(listed, np.int64), constants
        self.expectations.point_at(self._expected[0])
        self.has_expectations = True


@kernel
def write_row(rows: Rows, slot: int, index: int) -> None:
    """Copy item number `index` of the bound arrays into a slot."""
    for i in range(len(rows.fields)):
        field = rows.fields[i]
        source = bytes_at(field.array + index * field.size, field.size)
        copy_bytes(part(rows.bytes, slot * rows.stride + field.offset, field.size), source)


@kernel
def _prefetch_row(address: int, last_byte: int) -> None:
    offset = 0
    while offset < last_byte:
        prefetch(address + offset)
        offset += LINE
    prefetch(address + last_byte)


@kernel
def gather(rows: Rows, slots: Ints) -> None:
    """Copy the rows in any number of slots to the bound arrays. Slot -1 is read as slot 0.

    It copies a few rows at a time, while later ones are on their way from memory.
    """
    source, stride, fields = rows.bytes, rows.stride, rows.fields
    origin = address_of(source) + rows.start
    last_byte = (rows.extent if rows.extent < _PREFETCHED_BYTES else _PREFETCHED_BYTES) - 1
    starts = scratch_ints()
    first = asked = 0
    while first < len(slots) and rows.extent:
        while asked < first + rows.lead and asked < len(slots):
            _prefetch_row(origin + slots[asked] * stride, last_byte)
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
    """After `gather`, turn the rows of slot -1 into zeros."""
    for row in range(len(slots)):
        for f in range(len(rows.fields) if slots[row] < 0 else 0):
            field = rows.fields[f]
            zero_bytes(bytes_at(field.array + row * field.size, field.size))
