"""Copies between arrays and a pool's cells. Every array is contiguous; callers check sizes."""

import ctypes

import numpy as np

from pertools.kernels.compile import INT, OBJECT, entry, kernel
from pertools.kernels.cpython import object_at, release_gil, take_gil
from pertools.kernels.memory import Span, address_of, bytes_at, copy_bytes, ints_at, span_at

WAYS = 4  # entries in one bucket of the index of recent cells
CURSOR, FREE = range(2)
_MIX = -0x61C8864680B583EB
_LOW = 0xFFFFFFFF
_handles_at = span_at(ctypes.c_int32)


@kernel
def _data(array: object) -> int:
    return object_at(address_of(array)).data


@kernel
def _length(array: object) -> int:
    return ints_at(object_at(address_of(array)).shape, 1)[0]


@kernel
def _cell(blocks: Span, handle: int, size: int) -> int:
    """`blocks` holds each block's first handle and its address, the last block first."""
    at = 0
    while handle < blocks[at]:
        at += 2
    return blocks[at + 1] + (handle - blocks[at]) * size


@kernel
def _hash(address: int, size: int) -> int:
    """Each word is mixed with its place and summed, which compiles to vector instructions."""
    words, tail, total, key = ints_at(address, size >> 3), bytes_at(address, size), 0, 0
    for i in range(len(words)):
        key += _MIX
        word = words[i] ^ key
        total += (word & _LOW) * (word >> 32 & _LOW) + words[i]
    for i in range(size & -8, size):
        total = total * _MIX + tail[i]
    total = (total ^ (total >> 32 & _LOW)) * _MIX
    return (total ^ (total >> 32 & _LOW)) * _MIX


@kernel
def _equal(first: int, second: int, size: int) -> bool:
    left, right, difference = bytes_at(first, size), bytes_at(second, size), np.uint8(0)
    for i in range(size):
        difference = np.uint8(difference | (left[i] ^ right[i]))
    return bool(difference == 0)


@entry(INT, OBJECT, OBJECT, OBJECT, OBJECT, OBJECT, OBJECT, INT, INT, INT)
def put_cells(
    block_array: object,
    used_array: object,
    count_array: object,
    index_array: object,
    source: object,
    handle_array: object,
    start: int,
    stop: int,
    size: int,
) -> int:
    """Give each of the source's cells from `start` a handle. Returns where the room ran out.

    The index is only a hint: a cell is shared after all of its bytes have been compared.
    """
    blocks = ints_at(_data(block_array), _length(block_array))
    used, counts = bytes_at(_data(used_array), _length(used_array)), ints_at(_data(count_array), 2)
    index = ints_at(_data(index_array), _length(index_array))
    handles = _handles_at(_data(handle_array), stop)
    for i in range(start, stop):
        cell, found, bucket, check = _data(source) + i * size, -1, 0, 0
        if len(index):
            mixed = _hash(cell, size)
            bucket, check = (mixed >> 40 & (len(index) // WAYS - 1)) * WAYS, mixed >> 8 << 32
            for way in range(WAYS):
                handle = (index[bucket + way] & _LOW) - 1
                alike = (index[bucket + way] ^ check) >> 32 == 0 and 0 <= handle < len(used)
                if alike and used[handle] and _equal(_cell(blocks, handle, size), cell, size):
                    found = handle
                    break
        if found < 0:
            if counts[FREE] == 0:
                return i
            found = counts[CURSOR]
            while used[found]:
                found += 1
            target = bytes_at(_cell(blocks, found, size), size)
            copy_bytes(target, 0, bytes_at(cell, size), 0, size)
            used[found], counts[CURSOR], counts[FREE] = 1, found + 1, counts[FREE] - 1
            if len(index):
                for way in range(WAYS - 1, 0, -1):
                    index[bucket + way] = index[bucket + way - 1]
                index[bucket] = check | (found + 1)
        handles[i] = found
    return stop


@kernel
def _interleave(blocks: Span, handles: Span, first: int, out: Span, size: int, lanes: int) -> None:
    if lanes == 4:  # The usual stack. With a known stride this becomes vector shuffles.
        a = bytes_at(_cell(blocks, handles[first], size), size)
        b = bytes_at(_cell(blocks, handles[first + 1], size), size)
        c = bytes_at(_cell(blocks, handles[first + 2], size), size)
        d = bytes_at(_cell(blocks, handles[first + 3], size), size)
        for j in range(size):
            out[4 * j], out[4 * j + 1], out[4 * j + 2], out[4 * j + 3] = a[j], b[j], c[j], d[j]
        return
    for lane in range(lanes):
        cell = bytes_at(_cell(blocks, handles[first + lane], size), size)
        for j in range(size):
            out[j * lanes + lane] = cell[j]


@entry(INT, OBJECT, OBJECT, OBJECT, INT, INT, INT)
def take_cells(
    block_array: object, handle_array: object, target: object, count: int, size: int, lanes: int
) -> int:
    """Copy out `count` cells. The bytes of each `lanes` cells in turn are interleaved."""
    blocks = ints_at(_data(block_array), _length(block_array))
    handles, out = _handles_at(_data(handle_array), count), _data(target)
    thread = release_gil(count, size)
    for i in range(0, count, lanes):
        place = bytes_at(out + i * size, size * lanes)
        if lanes == 1:
            copy_bytes(place, 0, bytes_at(_cell(blocks, handles[i], size), size), 0, size)
        else:
            _interleave(blocks, handles, i, place, size, lanes)
    take_gil(thread)
    return 0


@entry(INT, OBJECT, OBJECT, INT, INT, INT)
def separate(source: object, target: object, count: int, size: int, lanes: int) -> int:
    """Undo that interleaving."""
    for i in range(0, count, lanes):
        mixed = bytes_at(_data(source) + i * size, size * lanes)
        out = bytes_at(_data(target) + i * size, size * lanes)
        for lane in range(lanes):
            if lanes == 4:
                words = _handles_at(address_of(mixed), size)
                for j in range(size):
                    out[lane * size + j] = words[j] >> (8 * lane)
            else:
                for j in range(size):
                    out[lane * size + j] = mixed[j * lanes + lane]
    return 0
