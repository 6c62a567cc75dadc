"""Copies between arrays and a pool's cells. Callers check the sizes, which may be any."""

from pertools.native.compile import entry, kernel
from pertools.native.cpython import release_gil, take_gil
from pertools.native.memory import copy_bytes, equal_bytes
from pertools.native.structs import (
    Bytes,
    Int32s,
    Ints,
    address_of,
    bytes_at,
    ints_at,
    part,
)

WAYS = 4  # entries in one bucket of the index of recent cells
CURSOR, FREE = range(2)
_MIX = -0x61C8864680B583EB
_LOW = 0xFFFFFFFF


@kernel
def _cell(blocks: Ints, handle: int, size: int) -> int:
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


@entry
def put_cells(
    blocks: Ints,
    used: Bytes,
    counts: Ints,
    index: Ints,
    source: Bytes,
    handles: Int32s,
    start: int,
    stop: int,
    size: int,
) -> int:
    """Give each of the source's cells from `start` a handle. Returns where the room ran out.

    The index is only a hint: a cell is shared after all of its bytes have been compared.
    """
    for i in range(start, stop):
        cell, found, bucket, check = address_of(source) + i * size, -1, 0, 0
        if len(index):
            mixed = _hash(cell, size)
            bucket, check = (mixed >> 40 & (len(index) // WAYS - 1)) * WAYS, mixed >> 8 << 32
            for way in range(WAYS):
                handle = (index[bucket + way] & _LOW) - 1
                alike = (index[bucket + way] ^ check) >> 32 == 0 and 0 <= handle < len(used)
                if alike and used[handle] and equal_bytes(_cell(blocks, handle, size), cell, size):
                    found = handle
                    break
        if found < 0:
            if counts[FREE] == 0:
                return i
            found = counts[CURSOR]
            while used[found]:
                found += 1
            copy_bytes(bytes_at(_cell(blocks, found, size), size), bytes_at(cell, size))
            used[found], counts[CURSOR], counts[FREE] = 1, found + 1, counts[FREE] - 1
            if len(index):
                for way in range(WAYS - 1, 0, -1):
                    index[bucket + way] = index[bucket + way - 1]
                index[bucket] = check | (found + 1)
        handles[i] = found
    return stop


@kernel
def _interleave(
    blocks: Ints, handles: Int32s, first: int, out: Bytes, size: int, lanes: int
) -> None:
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


@entry
def take_cells(
    blocks: Ints, handles: Int32s, target: Bytes, count: int, size: int, lanes: int
) -> None:
    """Copy out `count` cells. The bytes of each `lanes` cells in turn are interleaved."""
    thread = release_gil(count, size)
    for i in range(0, count, lanes):
        place = part(target, i * size, size * lanes)
        if lanes == 1:
            copy_bytes(place, bytes_at(_cell(blocks, handles[i], size), size))
        else:
            _interleave(blocks, handles, i, place, size, lanes)
    take_gil(thread)


@entry
def separate(source: Bytes, target: Bytes, count: int, size: int, lanes: int) -> None:
    """Undo that interleaving."""
    for i in range(0, count, lanes):
        mixed = part(source, i * size, size * lanes)
        out = part(target, i * size, size * lanes)
        for lane in range(lanes):
            for j in range(size):
                out[lane * size + j] = mixed[j * lanes + lane]
