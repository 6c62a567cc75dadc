"""Copies between arrays and a pool's cells. Callers check the sizes, which may be any."""

from pertools.native.compile import entry, kernel
from pertools.native.cpython import release_gil, take_gil
from pertools.native.memory import CHUNK, copy_bytes, equal_bytes, scratch_ints
from pertools.native.structs import (
    Bytes,
    Int32s,
    Ints,
    Span,
    address_of,
    bytes_at,
    int32s_at,
    ints_at,
    part,
)

WAYS = 4  # entries in one bucket of the index of recent cells
CURSOR, FREE = range(2)
_MIX = -0x61C8864680B583EB
_LOW = 0xFFFFFFFF
_WORDS = 2 * CHUNK  # groups of four bytes that fit in scratch


@kernel
def _cell(blocks: Ints, handle: int, size: int) -> int:
    """`blocks` holds each block's first handle and its address, the last block first."""
    at = 0
    while handle < blocks[at]:
        at += 2
    return blocks[at + 1] + (handle - blocks[at]) * size


@kernel
def _hash(address: int, size: int) -> int:
    """Each word is mixed with its position and summed, which compiles to vector instructions."""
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
def _weave(a: Span, b: Span, c: Span, d: Span, lanes: int, out: Span) -> None:
    """Fill `out` from the first two, three or four spans in turn. They hold bytes or words.

    With a stride that the compiler knows, each loop becomes vector shuffles.
    """
    if lanes == 2:
        for j in range(len(a)):
            out[2 * j], out[2 * j + 1] = a[j], b[j]
    elif lanes == 3:
        for j in range(len(a)):
            out[3 * j], out[3 * j + 1], out[3 * j + 2] = a[j], b[j], c[j]
    else:
        for j in range(len(a)):
            out[4 * j], out[4 * j + 1], out[4 * j + 2], out[4 * j + 3] = a[j], b[j], c[j], d[j]


@kernel
def _interleave_few(blocks: Ints, handles: Int32s, size: int, start: int, out: Bytes) -> None:
    """Fill `out` from two to four cells, from their byte `start` on."""
    lanes = len(handles)
    count = len(out) // lanes
    a = bytes_at(_cell(blocks, handles[0], size) + start, count)
    b = bytes_at(_cell(blocks, handles[1], size) + start, count)
    c = bytes_at(_cell(blocks, handles[min(2, lanes - 1)], size) + start, count)
    d = bytes_at(_cell(blocks, handles[lanes - 1], size) + start, count)
    _weave(a, b, c, d, lanes, out)


@kernel
def _interleave_many(blocks: Ints, handles: Int32s, size: int, out: Bytes) -> None:
    """Fill `out` from more than four cells: each four become words, and then those are placed."""
    lanes, rooms = len(handles), scratch_ints()
    rooms[0], rooms[1] = address_of(scratch_ints()), address_of(scratch_ints())
    rooms[2], rooms[3] = address_of(scratch_ints()), address_of(scratch_ints())
    is_whole_words = lanes % 4 == 0 and lanes <= 16
    for start in range(0, size, _WORDS):
        count = min(size - start, _WORDS)
        target = address_of(part(out, start * lanes, count * lanes))
        for group in range((lanes + 3) // 4):
            lane, room = min(4 * group, lanes - 4), rooms[group & 3]  # The last four may overlap.
            _interleave_few(blocks, part(handles, lane, 4), size, start, bytes_at(room, 4 * count))
            for j in range(0 if is_whole_words else count):
                int32s_at(target + j * lanes + lane, 1)[0] = int32s_at(room, count)[j]
        if is_whole_words:
            a, b = int32s_at(rooms[0], count), int32s_at(rooms[1], count)
            c, d = int32s_at(rooms[2], count), int32s_at(rooms[3], count)
            _weave(a, b, c, d, lanes // 4, int32s_at(target, count * lanes // 4))


@entry
def take_cells(
    blocks: Ints, handles: Int32s, target: Bytes, count: int, size: int, lanes: int
) -> None:
    """Copy out `count` cells. The bytes of each `lanes` cells in turn are interleaved."""
    thread = release_gil(count, size)
    for i in range(0, count, lanes):
        out = part(target, i * size, size * lanes)
        if lanes == 1:
            copy_bytes(out, bytes_at(_cell(blocks, handles[i], size), size))
        elif lanes <= 4:
            _interleave_few(blocks, part(handles, i, lanes), size, 0, out)
        else:
            _interleave_many(blocks, part(handles, i, lanes), size, out)
    take_gil(thread)


@kernel
def _pick(mixed: Span, lane: int, lanes: int, out: Span) -> None:
    """Undo `_weave` for one of its spans."""
    if lanes == 2:
        for j in range(len(out)):
            out[j] = mixed[2 * j + lane]
    elif lanes == 3:
        for j in range(len(out)):
            out[j] = mixed[3 * j + lane]
    else:
        for j in range(len(out)):
            out[j] = mixed[4 * j + lane]


@kernel
def _separate_many(mixed: Bytes, lanes: int, out: Bytes, size: int) -> None:
    """Undo `_interleave_many`."""
    room = address_of(scratch_ints())
    is_whole_words = lanes % 4 == 0 and lanes <= 16
    for start in range(0, size, _WORDS):
        count = min(size - start, _WORDS)
        source, words = (
            address_of(part(mixed, start * lanes, count * lanes)),
            int32s_at(room, count),
        )
        for group in range((lanes + 3) // 4):
            first = min(4 * group, lanes - 4)
            if is_whole_words:
                _pick(int32s_at(source, count * lanes // 4), group, lanes // 4, words)
            for j in range(0 if is_whole_words else count):
                words[j] = int32s_at(source + j * lanes + first, 1)[0]
            for lane in range(4):
                cell = part(out, (first + lane) * size + start, count)
                _pick(bytes_at(room, 4 * count), lane, 4, cell)


@entry
def separate(source: Bytes, target: Bytes, count: int, size: int, lanes: int) -> None:
    """Undo the interleaving of `take_cells`."""
    for i in range(0, count, lanes):
        mixed = part(source, i * size, size * lanes)
        out = part(target, i * size, size * lanes)
        if lanes > 4:
            _separate_many(mixed, lanes, out, size)
        else:
            for lane in range(lanes):
                _pick(mixed, lane, lanes, part(out, lane * size, size))
