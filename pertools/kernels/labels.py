"""Counts draws by a label of up to 8 bytes, read where it lies in the items' rows."""

from pertools.native.compile import entry
from pertools.native.structs import Bytes, Float32s, Floats, Ints

CELLS = 1024  # of the hash table, which its owner keeps under half full
DONE, OUTSIDE = -1, -2


@entry
def count_labels(
    table: Ints, rows: Bytes, stride: int, size: int, ids: Ints, mask: int,
    weights: Float32s, counts: Ints, sums: Floats,
) -> int:  # fmt: skip
    """Add each id to its label's count, and its weight, if there are weights, to that one's sum.

    `table` has the labels' bytes, and after them their codes + 1. At a label that has no code yet
    this stops, and returns the id's position × CELLS + the cell that the code belongs in.
    """
    for i in range(len(ids)):
        start, key = (ids[i] & mask) * stride, 0
        if start < 0 or start + size > len(rows):
            return OUTSIDE
        for byte in range(size):
            key = key << 8 | rows[start + byte]
        cell = (key * 0x2545F4914F6CDD1D >> 54) & (CELLS - 1)
        while table[CELLS + cell] and table[cell] != key:
            cell = (cell + 1) & (CELLS - 1)
        code = table[CELLS + cell] - 1
        if code < 0:
            table[cell] = key
            return i * CELLS + cell
        counts[code] += 1
        if len(weights):
            sums[code] += weights[i]
    return DONE
