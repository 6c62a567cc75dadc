"""A small batch from a large one, in proportion to its errors, as `LaBER` draws it."""

from pertools.kernels.state import BAD_VALUE
from pertools.kernels.trees import MAX_MASS
from pertools.kernels.updates import all_within
from pertools.native.compile import entry
from pertools.native.structs import Floats, Ints
from pertools.native.vectors import uniform


@entry
def resample(errors: Floats, random: int, sums: Floats, rows: Ints, probabilities: Floats) -> int:
    """Fill the last two spans with independent draws. Returns 0 or BAD_VALUE.

    `sums` is scratch, as long as `errors`. If all errors are 0, all rows are alike.
    """
    if not all_within(errors, -MAX_MASS, MAX_MASS):
        return BAD_VALUE
    largest = total = 0.0
    for i in range(len(errors)):
        largest = max(largest, abs(errors[i]))
    for i in range(len(errors)):
        total += abs(errors[i]) / largest if largest else 1.0
        sums[i] = total
    for i in range(len(rows)):
        target, row, span = uniform(random + i) * total, 0, len(sums)
        while span > 1:  # the first sum above the target, by a search without branches
            half = span >> 1
            row += half * (sums[row + half - 1] <= target)
            span -= half
        rows[i] = row
        probabilities[i] = (abs(errors[row]) / largest if largest else 1.0) / total
    return 0
