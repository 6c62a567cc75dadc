"""Counts a batch's draws by label, for a recorder's groups."""

from pertools.native.compile import entry
from pertools.native.structs import Float32s, Floats, Ints


@entry
def count_labels(
    known: Ints, groups: Ints, labels: Ints, weights: Float32s, counts: Ints, sums: Floats
) -> int:
    """Add each label to its group's count, and its weight, if there are weights, to its sum.

    `known` holds labels in rising order, at least one, and `groups` the group of each. This stops
    at the first other label, and returns how many it has counted.
    """
    for i in range(len(labels)):
        at, span = 0, len(known)
        while span > 1:
            half = span >> 1
            at += half if known[at + half] <= labels[i] else 0
            span -= half
        if known[at] != labels[i]:
            return i
        counts[groups[at]] += 1
        if len(weights):
            sums[groups[at]] += weights[i]
    return len(labels)
