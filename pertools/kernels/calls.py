"""`add`, `sample` and `update`, each as one compiled call.

Each checks all of its input before its first write. Python cannot interrupt it, so it has
either happened or not.
"""

import math

from pertools.kernels.compile import FLOAT, INT, OBJECT, entry, kernel
from pertools.kernels.cpython import (
    as_object,
    int_object,
    list_get,
    new_array,
    object_at,
    release,
    release_gil,
    take_gil,
    tuple_new,
    tuple_set,
    vector_length,
)
from pertools.kernels.gather import SHARED_BYTES
from pertools.kernels.ledger import (
    admit,
    all_issued,
    initial_priority,
    next_slot,
    refresh,
    refresh_members,
    slot_of,
)
from pertools.kernels.memory import (
    Span,
    address_of,
    call_hook,
    floats_at,
    ints_at,
    part,
    singles_at,
)
from pertools.kernels.rows import new_batch_data, stage, write_row
from pertools.kernels.state import (
    BAD_VALUE,
    CHUNK,
    DRAWABLE,
    HAS_ERROR,
    MAX_MASS,
    NO_CREW,
    TOO_FEW,
    UNREADABLE,
    NumPy,
    State,
    rows_at,
    state_at,
)


@kernel
def _optional(numpy: NumPy, address: int, count: int) -> Span:
    """A float64 array that Python has checked to have this length, or None as an empty span."""
    given = address != numpy.none
    return floats_at(object_at(address).data if given else 0, count if given else 0)


@kernel
def _within(values: Span, low: float, high: float) -> bool:
    within = True
    for i in range(len(values)):
        within &= (values[i] >= low) & (values[i] <= high)
    return within


@kernel
def _acceptable(state: State, errors: Span, priorities: Span, masses: Span) -> bool:
    return (
        _within(errors, -state.max_error, state.max_error)
        & _within(priorities, 0.0, state.max_priority)
        & _within(masses, 0.0, MAX_MASS)
    )


@entry(INT, INT, INT, OBJECT, FLOAT, OBJECT)
def add(state_address: int, rows_address: int, item: object, error: float, many: object) -> int:
    """Store one item, with `error` or NaN for none, and return its id.

    For anything more, `many` is the list [ids to fill, errors, priorities, masses, ends,
    follows, drawable, whether `item` has a leading axis]. The five in the middle may be None.
    """
    state, rows = state_at(state_address), rows_at(rows_address)
    numpy, counters, extras = state.numpy, state.count, address_of(many)
    errors = priorities = masses = ends = floats_at(0, 0)
    ids = follows = ints_at(0, 0)
    n, flags, axis = 1, DRAWABLE, -1
    if extras != numpy.none:
        n = vector_length(numpy, list_get(extras, 0), numpy.int64)
        ids = ints_at(object_at(list_get(extras, 0)).data, n)
        errors = _optional(numpy, list_get(extras, 1), n)
        priorities = _optional(numpy, list_get(extras, 2), n)
        masses = _optional(numpy, list_get(extras, 3), n)
        ends = _optional(numpy, list_get(extras, 4), n)
        if list_get(extras, 5) != numpy.none:
            follows = ints_at(object_at(list_get(extras, 5)).data, n)
        flags = DRAWABLE if list_get(extras, 6) == numpy.true else 0
        axis = n if list_get(extras, 7) == numpy.true else -1
    if not stage(numpy, rows, address_of(item), axis):
        return UNREADABLE
    if abs(error) > state.max_error or not _acceptable(state, errors, priorities, masses):
        return BAD_VALUE
    # Only arrays that Python holds in a list of its own outlive another thread's turn for sure.
    thread = release_gil(n, rows.stride) if object_at(address_of(item)).type == numpy.list else 0
    first_kept, first_victim, new_id = n - state.capacity if n > state.capacity else 0, n, 0
    for i in range(n):
        if i == first_kept and state.evict_lowest and n > 1:
            # Chosen beforehand, so that items of one call never evict each other.
            first_victim = i + state.capacity - state.size
            if first_victim < n:
                victims = part(ids, first_victim, n - first_victim)
                call_hook(
                    state.hooks.choose_victims, state_address, address_of(victims), len(victims)
                )
        if len(errors):
            error = errors[i]
        if len(priorities):
            priority = priorities[i]
        elif math.isnan(error):
            priority = initial_priority(state)
        else:
            priority = abs(error) + state.eps
            priority = priority if priority < state.clip else state.clip
        slot = ids[i] if i >= first_victim else next_slot(state)
        write_row(rows, slot, i)
        new_id = admit(state, slot, error, priority, flags)
        if len(state.follows):
            state.follows[slot] = follows[i] if len(follows) else counters.last_id
        counters.last_id = -1 if len(ends) and ends[i] else new_id
        state.changed[0], state.values[0] = slot, masses[i] if len(masses) else 0.0
        refresh_members(state, 1)
        if len(ids):
            ids[i] = new_id
    take_gil(thread)
    return new_id


@entry(OBJECT, INT, INT, INT, FLOAT)
def sample(state_address: int, rows_address: int, n: int, beta: float) -> object:
    """(data, ids, weights, probabilities), or else TOO_FEW or NO_CREW."""
    state, rows = state_at(state_address), rows_at(rows_address)
    numpy, shape = state.numpy, state.work
    if state.drawable < state.min_size:
        return as_object(int_object(TOO_FEW))
    if rows.crew.size == 0 and n * rows.stride >= SHARED_BYTES:
        return as_object(int_object(NO_CREW))
    batch = tuple_new(4)
    for place in range(4 if batch else 0):
        if place == 0:
            made = new_batch_data(numpy, rows, n, shape)
        else:
            # Arrays of their own, so that whoever keeps the ids does not keep the items too.
            shape[0] = n
            dtype = numpy.int64 if place == 1 else numpy.float32 if place == 2 else numpy.float64
            made = new_array(numpy, dtype, 1, address_of(shape), 0, 0)
        if made == 0:
            release(batch)
            return as_object(0)
        tuple_set(batch, place, made)
        if place == 1:
            state.ids = ints_at(object_at(made).data, n)
        elif place == 2:
            state.weights = singles_at(object_at(made).data, n)
        elif place == 3:
            state.probabilities = floats_at(object_at(made).data, n)
    if batch:
        state.beta = beta
        thread = release_gil(n, rows.stride)
        status = call_hook(state.hooks.draw_batch, state_address, rows_address, 0)
        take_gil(thread)
        if status:
            release(batch)
            batch = int_object(status)
    return as_object(batch)


@kernel
def _write_errors(
    state: State, ids: Span, errors: Span, singles: Span, priorities: Span, masses: Span
) -> None:
    records, shift, counters = state.records, state.slot_bits, state.count
    changed, values, eps, clip = state.changed, state.values, state.eps, state.clip
    largest, steps, count, stale = counters.max_seen, counters.steps, 0, 0
    for i in range(len(ids)):
        slot = slot_of(records, shift, ids[i])
        if slot < 0:
            stale += 1
        else:
            error = singles[i] if len(singles) else errors[i]
            priority = abs(error) + eps
            priority = priorities[i] if len(priorities) else priority if priority < clip else clip
            largest = priority if priority > largest else largest
            record = records[slot]
            record.tag |= HAS_ERROR
            record.error, record.priority, record.updated = error, priority, steps
            changed[count], values[count] = slot, masses[i] if len(masses) else 0.0
            count += 1
        if count == CHUNK or i + 1 == len(ids):
            refresh(state, count)
            count = 0
    counters.max_seen = largest
    counters.stale_updates += stale


@entry(INT, INT, OBJECT, OBJECT, OBJECT, OBJECT)
def update(address: int, ids: object, errors: object, priorities: object, masses: object) -> int:
    """Take new errors, float32 or float64. `priorities` and `masses` may be None."""
    state = state_at(address)
    numpy, errors_address = state.numpy, address_of(errors)
    n = vector_length(numpy, address_of(ids), numpy.int64)
    narrow = vector_length(numpy, errors_address, numpy.float32) == n
    if n < 0 or not (narrow or vector_length(numpy, errors_address, numpy.float64) == n):
        return UNREADABLE
    state.ids = ints_at(object_at(address_of(ids)).data, n)
    singles = singles_at(object_at(errors_address).data, n if narrow else 0)
    state.errors = floats_at(object_at(errors_address).data, 0 if narrow else n)
    state.priorities = _optional(numpy, address_of(priorities), n)
    given_masses = _optional(numpy, address_of(masses), n)
    thread = release_gil(n, 0)
    fine = all_issued(state, state.ids) & _acceptable(
        state, state.errors, state.priorities, given_masses
    )
    limit = state.max_error
    for i in range(len(singles)):
        fine &= abs(singles[i]) <= limit
    if fine:
        _write_errors(state, state.ids, state.errors, singles, state.priorities, given_masses)
        if len(state.spread):
            call_hook(state.hooks.spread, address, 0, 0)
    take_gil(thread)
    return 0 if fine else BAD_VALUE
