"""Makes the arrays of a batch, for the bridge."""

from pertools.kernels.rows import Rows
from pertools.native.compile import kernel
from pertools.native.cpython import (
    dict_copy,
    dict_set,
    interpreter,
    list_new,
    list_set,
    new_array,
    object_at,
    release,
)
from pertools.native.memory import LINE, scratch_ints
from pertools.native.structs import part


@kernel
def new_vector(dtype: int, count: int) -> int:
    """A 1-D array that owns its memory, or 0 with MemoryError set."""
    shape = part(scratch_ints(), 0, 1)
    shape[0] = count
    return new_array(dtype, shape, 0, 0)


@kernel
def bind_data(rows: Rows, count: int) -> int:
    """A dict or list of the arrays that `gather` will fill, or 0 with MemoryError set.

    They share one allocation, apart from the ids: keeping the ids must not keep the items.
    """
    fields = rows.fields
    data = dict_copy(rows.template) if rows.template else list_new(len(fields))
    if data == 0 or len(fields) == 0:
        return data
    block = new_vector(interpreter().uint8, count * rows.width + LINE * len(fields))
    address = object_at(block).data if block else 0
    for i in range(len(fields)):
        field = fields[i]
        address += -address & (LINE - 1)
        field.shape[0] = count
        array = new_array(field.dtype, field.shape, block, address) if block else 0
        if array == 0:
            release(block)
            release(data)
            return 0
        if rows.template:
            dict_set(data, field.key, array)
            release(array)
        else:
            list_set(data, i, array)
        field.array = address
        address += count * field.size
    release(block)
    return data
