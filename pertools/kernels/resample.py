"""Independent draws from a short list of sizes that is used once, so that no tree pays."""

from pertools.kernels.compile import INT, OBJECT, entry
from pertools.kernels.draws import uniform
from pertools.kernels.memory import address_of
from pertools.kernels.state import BAD_VALUE, MAX_MASS
from pertools.kernels.upkeep import floats_in, ints_in


@entry(INT, OBJECT, INT, OBJECT, OBJECT, OBJECT)
def resample(
    value_array: object, position: int, sum_array: object, place_array: object, out_array: object
) -> int:
    """Draw places by the values' sizes, and give their probabilities. All 0 means all alike.

    `sum_array` is scratch of the values' length. The draws start at this position of the stream.
    """
    values, running = floats_in(address_of(value_array)), floats_in(address_of(sum_array))
    places, probabilities = ints_in(address_of(place_array)), floats_in(address_of(out_array))
    largest, total = 0.0, 0.0
    for i in range(len(values)):
        if not abs(values[i]) <= MAX_MASS:
            return BAD_VALUE
        largest = abs(values[i]) if abs(values[i]) > largest else largest
    for i in range(len(values)):  # Scaled, so that a uniform below 1 gives a target below total.
        total += abs(values[i]) / largest if largest else 1.0
        running[i] = total
    targets, width = probabilities, len(values)
    for i in range(len(places)):
        targets[i], places[i] = uniform(position + i) * total, 0
    while width > 1:  # A step of every search at a time, so that none waits for its own loads.
        half = width >> 1
        for i in range(len(places)):
            places[i] += half * (running[places[i] + half - 1] <= targets[i])
        width -= half
    for i in range(len(places)):
        probabilities[i] = (abs(values[places[i]]) / largest if largest else 1.0) / total
    return 0
