"""The columns that a scheme's own methods read during an update, made in one call."""

from pertools.kernels.compile import INT, OBJECT, entry
from pertools.kernels.cpython import (
    WRITEABLE,
    as_object,
    new_array,
    object_at,
    release,
    tuple_new,
    tuple_set,
    vector_length,
)
from pertools.kernels.ledger import slot_of
from pertools.kernels.memory import address_of, floats_at, ints_at, singles_at
from pertools.kernels.state import state_at


@entry(OBJECT, INT, OBJECT, OBJECT, INT)
def for_update(address: int, id_array: object, error_array: object, old_priority: int) -> object:
    """Read-only (error, priority, replays), or () unless both arrays are plain and of one length.

    The priority is the one that the error gives, or the stored one. Any id is safe: one that is
    not stored reads as a new item of priority 1.
    """
    state = state_at(address)
    numpy, source = state.numpy, address_of(error_array)
    n = vector_length(numpy, address_of(id_array), numpy.int64)
    narrow = vector_length(numpy, source, numpy.float32) == n
    if n <= 0 or not (narrow or vector_length(numpy, source, numpy.float64) == n):
        return as_object(tuple_new(0))
    columns, starts = tuple_new(3), state.changed
    for place in range(3 if columns else 0):
        made = new_array(numpy, numpy.float64, 1, object_at(source).shape, 0, 0)
        if made == 0:
            release(columns)
            return as_object(0)
        object_at(made).flags &= ~WRITEABLE
        starts[place] = object_at(made).data
        tuple_set(columns, place, made)
    errors, priorities = floats_at(starts[0], n), floats_at(starts[1], n)
    replays, ids = floats_at(starts[2], n), ints_at(object_at(address_of(id_array)).data, n)
    records, given = state.records, object_at(source).data
    for i in range(n if columns else 0):
        slot = slot_of(records, state.slot_bits, ids[i])
        errors[i] = singles_at(given, n)[i] if narrow else floats_at(given, n)[i]
        replays[i] = records[slot].replays if slot >= 0 else 0
        if old_priority:
            priorities[i] = records[slot].priority if slot >= 0 else 1.0
        else:
            priority = abs(errors[i]) + state.eps
            priorities[i] = priority if priority < state.clip else state.clip
    return as_object(columns)
