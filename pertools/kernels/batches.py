"""The arrays of a batch, for the bridge.

Making and freeing them is a sixth of a cycle of 32. So those of the last small batches are filled
again once their caller has dropped them, as `zip` does with its tuple. An array that anyone can
still reach, by a view or even a weak reference, is never touched.
"""

from pertools.kernels.rows import RECENT_BATCHES, Rows
from pertools.native.compile import kernel
from pertools.native.cpython import (
    dict_copy,
    dict_set,
    interpreter,
    is_idle,
    list_get,
    list_new,
    list_set,
    new_array,
    object_at,
    reference_count,
    release,
    retain,
)
from pertools.native.memory import LINE, scratch_ints
from pertools.native.structs import part

_REUSED_BYTES = 2**18  # Beside the copying of more, new arrays cost nothing.


@kernel
def vector_for(rows: Rows, place: int, dtype: int, count: int) -> int:
    """An array for this place of a batch's tuple, or 0 with MemoryError set.

    Its memory is its own, so that whoever keeps the ids does not keep the items too.
    """
    shape = part(scratch_ints(), 0, 1)
    shape[0] = count
    for age in range(RECENT_BATCHES if rows.recent else 0):
        array = list_get(rows.recent, place * RECENT_BATCHES + age)
        if array != interpreter().none and is_idle(object_at(array), dtype, shape):
            retain(array)
            return array
    return _remember(rows, place, new_array(dtype, shape, 0, 0), 8 * count)


@kernel
def bind_data(rows: Rows, count: int) -> int:
    """A dict or list of the arrays that `gather` will fill, or 0 with MemoryError set."""
    fields = rows.fields
    if len(fields) == 0:
        return list_new(0)
    columns = _idle_columns(rows, count)
    if columns == 0:
        columns = _remember(rows, 0, _new_columns(rows, count), count * rows.width)
    if columns == 0:
        return 0
    data = dict_copy(rows.template) if rows.template else list_new(len(fields))
    for i in range(len(fields) if data else 0):  # Last, since all before may run a finalizer.
        array = list_get(columns, i)
        fields[i].array = object_at(array).data
        if rows.template:
            dict_set(data, fields[i].key, array)
        else:
            retain(array)
            list_set(data, i, array)
    release(columns)
    return data


@kernel
def _new_columns(rows: Rows, count: int) -> int:
    """A list of an empty array for each field, and last the block that they share. Or else 0."""
    fields, size = rows.fields, part(scratch_ints(), 0, 1)
    columns, size[0] = list_new(len(fields) + 1), count * rows.width + LINE * len(fields)
    block = new_array(interpreter().uint8, size, 0, 0) if columns else 0
    if block == 0:
        release(columns)
        return 0
    list_set(columns, len(fields), block)
    address = object_at(block).data
    for i in range(len(fields)):
        field = fields[i]
        address += -address & (LINE - 1)
        field.shape[0] = count
        array = new_array(field.dtype, field.shape, block, address)
        if array == 0:
            release(columns)
            return 0
        list_set(columns, i, array)
        address += count * field.size
    return columns


@kernel
def _idle_columns(rows: Rows, count: int) -> int:
    """A recent list from `_new_columns` that may be filled with so many rows, or 0."""
    fields = rows.fields
    for age in range(RECENT_BATCHES if rows.recent else 0):
        columns = list_get(rows.recent, age)
        if columns == interpreter().none:
            break
        block = list_get(columns, len(fields))
        idle = reference_count(block) == len(fields) + 1  # A view of a field holds the block.
        for i in range(len(fields) if idle else 0):
            field, array = fields[i], object_at(list_get(columns, i))
            field.shape[0] = count
            idle &= is_idle(array, field.dtype, field.shape) & (array.base == block)
        if idle and reference_count(columns) == 1 and object_at(block).weak_references == 0:
            retain(columns)
            return columns
    return 0


@kernel
def _remember(rows: Rows, place: int, value: int, size: int) -> int:
    """Keep what was just made for this place, if its `size` in bytes is small. Returns it."""
    if value != 0 and rows.recent != 0 and size <= _REUSED_BYTES:
        newest = place * RECENT_BATCHES
        before = list_get(rows.recent, newest)
        retain(value)
        retain(before)
        list_set(rows.recent, newest, value)
        list_set(rows.recent, newest + 1, before)
    return value
