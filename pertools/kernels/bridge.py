"""Joins the kernels to Python objects, so that `add`, `sample` and `update` are one call each.

At a batch of 32, building eight arrays and a dict in Python costs more than drawing and copying
the items. Each call checks all of its input before its first write, and Python cannot interrupt
it, so it has either happened or not.
"""

from pertools.kernels.batches import bind_data, new_vector
from pertools.kernels.draws import FLOAT32_MAX
from pertools.kernels.rows import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    RowField,
    Rows,
    gather,
    write_row,
    zero_missing,
)
from pertools.kernels.slots import add_item, add_items
from pertools.kernels.state import BAD_VALUE, NO_MEMORY, UNREADABLE, State, Streams
from pertools.kernels.updates import are_valid, update_items
from pertools.native.compile import entry, kernel
from pertools.native.cpython import (
    C_CONTIGUOUS,
    HEADER,
    as_object,
    dict_get,
    dict_size,
    float_value,
    int_object,
    int_value,
    interpreter,
    list_get,
    list_new,
    list_set,
    list_size,
    object_at,
    release,
    release_gil,
    retain,
    take_gil,
    tuple_new,
    tuple_set,
    vector_length,
)
from pertools.native.memory import LINE, allocate, free, prefetch, scratch_ints
from pertools.native.structs import (
    Bytes,
    Floats,
    Ints,
    address_of,
    bytes_at,
    float32s_at,
    floats_at,
    ints_at,
)

_NO_ADDRESS = 2**32  # A smaller word is rather a length or a counter.


@entry
def add(state: State, rows: Rows, item: object, error: float) -> int:
    """Store one item with a checked `error`, or NaN for none. Returns its id, or a failure."""
    if not bind_item(rows, address_of(item), -1):
        return UNREADABLE
    if state.hooks.is_uneventful and not state.hooks.is_uneventful(state, rows):
        return UNREADABLE
    thread = release_gil_for(address_of(item), 1, rows.stride)
    new_id = add_item(state, error)
    if new_id >= 0:
        write_row(rows, new_id & ((1 << state.slot_bits) - 1), 0)
    take_gil(thread)
    return new_id


@entry
def extend(
    state: State,
    rows: Rows,
    items: object,
    has_axis: int,
    ids: Ints,
    errors: Floats,
    priorities: Floats,
    masses: Floats,
    signals: Floats,
    flags: int,
    marks: Bytes,
    streams: Streams,
    stream_of: Ints,
    follows: Ints,
) -> int:
    """Store an item for each entry of `ids`. Returns 0, UNREADABLE or BAD_VALUE."""
    if not bind_item(rows, address_of(items), len(ids) if has_axis else -1):
        return UNREADABLE
    if not are_valid(state.settings, errors, priorities, masses, signals):
        return BAD_VALUE
    thread = release_gil_for(address_of(items), len(ids), rows.stride)
    add_items(
        state, rows, ids, errors, priorities, masses, flags, marks, streams, stream_of, follows
    )
    if len(signals):
        state.hooks.write_signals(state, ids, signals)
    take_gil(thread)
    return 0


@entry
def sample(state: State, rows: Rows, n: int, beta: float, kind: object) -> object:
    """A tuple of this `kind`: (data, ids, weights, probabilities). Or else a failure."""
    python, arrays = interpreter(), scratch_ints()
    batch = tuple_new(address_of(kind), 4)
    for i in range(3, -1, -1):  # The data comes last: a finalizer could rebind its fields.
        dtype = python.int64 if i == 1 else python.float32 if i == 2 else python.float64
        value = 0
        if batch:
            value = new_vector(dtype, n) if i else bind_data(rows, n)
        if value == 0:
            release(batch)
            return as_object(0)
        tuple_set(batch, i, value)
        arrays[i] = object_at(value).data if i else 0
    slots, probabilities = ints_at(arrays[1], n), floats_at(arrays[3], n)
    thread = release_gil(n, rows.stride)
    status = state.hooks.choose_slots(state, slots, probabilities, beta)
    if status == 0:
        gather(rows, slots)
        state.hooks.finish_draw(state, slots, float32s_at(arrays[2], n), probabilities, 1.0)
    take_gil(thread)
    if status:
        release(batch)
    return as_object(int_object(status) if status else batch)


@entry
def take_rows(rows: Rows, slots: Ints) -> object:
    """The data of a batch for these slots, with zeros for -1. BAD_VALUE if one is outside."""
    capacity = len(rows.bytes) // rows.stride if rows.stride else 0
    for i in range(len(slots) if rows.stride else 0):
        if not -1 <= slots[i] < capacity:
            return as_object(int_object(BAD_VALUE))
    data = bind_data(rows, len(slots))
    if data != 0 and rows.stride != 0:
        thread = release_gil(len(slots), rows.width)
        gather(rows, slots)
        zero_missing(rows, slots)
        take_gil(thread)
    return as_object(data)


@entry
def take_objects(column: object, slots: Ints) -> object:
    """The entries of the list `column` at these indices, as a list. Their cache misses overlap."""
    taken = list_new(len(slots))
    for i in range(len(slots) if taken else 0):
        value = list_get(address_of(column), slots[i])
        if value == 0:  # It has raised IndexError.
            release(taken)
            return as_object(0)
        prefetch(value)
        prefetch(value + HEADER + 16)
    for i in range(len(slots) if taken else 0):
        value = list_get(address_of(column), slots[i])
        retain(value)
        list_set(taken, i, value)
        _prefetch_contents(value)
    return as_object(taken)


@kernel
def _prefetch_contents(value: int) -> None:
    """An array, list or dict keeps its contents apart, and points there just behind its header."""
    python, kind = interpreter(), object_at(value).type
    if kind == python.ndarray or kind == python.list or kind == python.dict:
        words = ints_at(value + HEADER, 3)
        for i in range(len(words)):
            for line in range(3 if words[i] > _NO_ADDRESS else 0):
                prefetch(words[i] + line * LINE)


@entry
def update(
    state: State, ids: object, errors: object, priorities: Floats, masses: Floats, signals: Floats
) -> int:
    """Take new errors, float32 or float64. Returns 0, UNREADABLE, BAD_VALUE or NO_MEMORY."""
    python, id_array = interpreter(), object_at(address_of(ids))
    error_array, n = object_at(address_of(errors)), vector_length(id_array, python.int64)
    narrow = vector_length(error_array, python.float32) == n
    if n < 0 or not (narrow or vector_length(error_array, python.float64) == n):
        return UNREADABLE
    wide = floats_at(allocate(8 * n) if narrow else error_array.data, n)
    if address_of(wide) == 0:
        return NO_MEMORY
    source = float32s_at(error_array.data, n if narrow else 0)
    for i in range(len(source)):
        wide[i] = source[i]
    thread = release_gil(n, 0)
    status = update_items(state, ints_at(id_array.data, n), wide, priorities, masses, signals)
    take_gil(thread)
    if narrow:
        free(address_of(wide))
    return status


@entry
def put_rows(rows: Rows, items: object, count: int, slot: int) -> int:
    """Copy `count` items, or for -1 one without an axis, to the slots from `slot` on.

    Returns 0, UNREADABLE, or BAD_VALUE if they do not fit.
    """
    if slot < 0 or (slot + abs(count)) * rows.stride > len(rows.bytes):
        return BAD_VALUE
    if not bind_item(rows, address_of(items), count):
        return UNREADABLE
    for i in range(abs(count)):
        write_row(rows, slot + i, i)
    return 0


@kernel
def release_gil_for(item: int, count: int, row_bytes: int) -> int:
    """Only arrays in a list of pertools' own are sure to outlive another thread's turn."""
    return release_gil(count, row_bytes) if object_at(item).type == interpreter().list else 0


@kernel
def bind_item(rows: Rows, item: int, count: int) -> bool:
    """Point each field at its bytes in `item`: a dict, or a list of the fields in order.

    `count` is the length of the leading axis, or -1 for none. The answer is False if anything
    is not plainly of the right dtype and shape; Python then converts it or says what is wrong.
    """
    python, fields, kind = interpreter(), rows.fields, object_at(item).type
    keyed = kind == python.dict and rows.template != 0
    if not (keyed or kind == python.list):
        return False
    if (dict_size(item) if keyed else list_size(item)) != len(fields):
        return False
    skipped = 1 if count < 0 else 0
    for i in range(len(fields)):
        field = fields[i]
        value = dict_get(item, field.key) if keyed else list_get(item, i)
        if value == 0:
            return False
        array, shape = object_at(value), field.shape
        ndim = len(shape) - skipped
        if array.type != python.ndarray:
            if ndim != 0 or not _bind_scalar(field, value):
                return False
            continue
        if array.dtype != field.dtype or array.ndim != ndim or not array.flags & C_CONTIGUOUS:
            return False
        shape[0] = count
        given = ints_at(array.shape, ndim)
        for axis in range(ndim):
            if given[axis] != shape[axis + skipped]:
                return False
        field.array = array.data
    return True


@kernel
def _bind_scalar(field: RowField, value: int) -> bool:
    python, kind, cell = interpreter(), object_at(value).type, address_of(field.scalar)
    if kind == field.scalar_type:
        field.array = value + HEADER
        return True
    field.array = cell
    if kind == python.float or kind == python.numpy_float:
        number = float_value(value)
        if field.kind != FLOAT64 and (field.kind != FLOAT32 or abs(number) > FLOAT32_MAX):
            return False
    elif kind == python.int or kind == python.bool:
        field.scalar[0] = 0
        whole = int_value(value, cell)
        if field.scalar[0]:  # It overflowed.
            return False
        if field.kind == INT64:
            field.scalar[0] = whole
            return True
        if field.kind == BOOL:
            bytes_at(cell, 1)[0] = whole
            return kind == python.bool
        if not -(2**24) <= whole <= 2**24:
            return False
        number = whole * 1.0
    else:
        return False
    if field.kind == FLOAT32:
        float32s_at(cell, 1)[0] = number
        return True
    floats_at(cell, 1)[0] = number
    return field.kind == FLOAT64
