"""Copies the drawn rows to a batch's arrays, a large batch's on several threads."""

import ctypes
import os
from typing import Any

import numba
from numba import types

from pertools.kernels.compile import Hook, kernel
from pertools.kernels.memory import (
    AHEAD,
    I64,
    LINE,
    Emitter,
    Span,
    address_of,
    bytes_at,
    call_hook,
    copy_bytes,
    instruction,
    prefetch,
)
from pertools.kernels.state import MAX_HELPERS, Rows, rows_at

SHARED_BYTES = 2**21  # A smaller batch gains less than it costs to start a thread.
_TURN_BYTES = 2**16  # what a thread takes at a time
REST = 64  # batches copied alone after one for which no other core was free
_PREFETCHED_BYTES = 512  # The hardware follows a longer row on its own.


@kernel
def _copy_rows(rows: Rows, first: int, stop: int) -> None:
    """Fill these places of the batch. Each copy asks for one more row, which paces the asking."""
    source, stride, fields, slots = rows.bytes, rows.stride, rows.fields, rows.slots
    last_byte = (stride if stride < _PREFETCHED_BYTES else _PREFETCHED_BYTES) - 1
    lead = AHEAD // ((last_byte >> 6) + 1)
    for asked in range(first, stop + lead):
        if asked < stop:
            start = address_of(source) + slots[asked] * stride
            offset = 0
            while offset < last_byte:
                prefetch(start + offset)
                offset += LINE
            prefetch(start + last_byte)
        place = asked - lead
        for f in range(len(fields) if place >= first else 0):
            field = fields[f]
            target = bytes_at(field.target + place * field.size, field.size)
            copy_bytes(target, 0, source, slots[place] * stride + field.offset, field.size)


@instruction(types.int64)
def _fetch_and_add(emit: Emitter, counter: Any, amount: Any) -> Any:
    pointer = emit.builder.bitcast(emit.pointer(counter, I64(0), 8), I64.as_pointer())
    return emit.builder.atomic_rmw("add", pointer, amount, "monotonic")


@Hook
def _take_turns(rows_address: int, _: int, __: int) -> int:
    """Copy rows until none is left; how many. Threads start here, so only one argument is real."""
    rows = rows_at(rows_address)
    n, turn, copied = len(rows.slots), _TURN_BYTES // rows.stride + 1, 0
    while True:
        first = _fetch_and_add(rows.crew.taken, turn)
        if first >= n:
            return copied
        stop = first + turn if first + turn < n else n
        _copy_rows(rows, first, stop)
        copied += stop - first


@Hook
def _share(rows_address: int, _: int, __: int) -> int:
    """A thread that starts late, or cannot start, leaves its turns to the others."""
    rows = rows_at(rows_address)
    crew, started = rows.crew, 0
    crew.taken[0] = 0
    for _helper in range(min(crew.size - 1, len(rows.slots) * rows.stride // SHARED_BYTES)):
        handle = address_of(crew.handles) + 8 * started
        failure = call_hook(crew.create, handle, 0, crew.routine, rows_address) & 0xFFFFFFFF
        started += failure == 0
    copied = call_hook(crew.routine, rows_address, 0, 0)
    # If one side did all the work the cores are busy, and waiting for a thread costs a time slice.
    crew.resting = REST if copied == 0 or copied == len(rows.slots) else 0
    for helper in range(started):
        call_hook(crew.join, crew.handles[helper], 0)
    return 0


@kernel
def gather(rows: Rows, slots: Span) -> None:
    """Copy the rows in these slots to the new batch's arrays."""
    rows.slots = slots
    large = rows.crew.size > 1 and len(slots) * rows.stride >= SHARED_BYTES
    if large and rows.crew.resting == 0:
        call_hook(rows.crew.share, address_of(rows), 0, 0)
    else:
        rows.crew.resting -= large
        _copy_rows(rows, 0, len(slots))


def hire(rows: Rows) -> None:
    """Settle how many threads may share a large batch. They live for one call, so fork is safe."""
    crew, limit = rows.crew, os.environ.get("OMP_NUM_THREADS", "")
    size = min(numba.config.NUMBA_NUM_THREADS, MAX_HELPERS + 1)
    if limit.isdecimal():
        size = max(1, min(size, int(limit)))
    library = ctypes.CDLL(None) if os.name == "posix" else None
    if size > 1 and library is not None and hasattr(library, "pthread_create"):
        crew.create = ctypes.cast(library.pthread_create, ctypes.c_void_p).value
        crew.join = ctypes.cast(library.pthread_join, ctypes.c_void_p).value
        crew.share, crew.routine, crew.size = _share.address, _take_turns.address, size
    else:
        crew.size = 1
