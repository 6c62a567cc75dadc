"""Items to rows of bytes, and the empty arrays of a batch."""

from pertools.kernels.compile import kernel
from pertools.kernels.cpython import (
    C_CONTIGUOUS,
    HEADER,
    dict_copy,
    dict_get,
    dict_set,
    dict_size,
    float_value,
    int_value,
    list_get,
    list_new,
    list_set,
    list_size,
    new_array,
    object_at,
    release,
)
from pertools.kernels.memory import (
    LINE,
    Span,
    address_of,
    bytes_at,
    copy_bytes,
    floats_at,
    ints_at,
    singles_at,
)
from pertools.kernels.state import BOOL, FLOAT32, FLOAT64, INT64, Field, NumPy, Rows

_FLOAT32_MAX = 3.4028234663852886e38


@kernel
def _stage_scalar(numpy: NumPy, field: Field, value: int) -> bool:
    kind, cell = object_at(value).type, address_of(field.scalar)
    if kind == field.scalar_type:
        field.source = value + HEADER
        return True
    field.source = cell
    if kind == numpy.float or kind == numpy.numpy_float:
        number = float_value(value)
        if field.kind != FLOAT64 and (field.kind != FLOAT32 or abs(number) > _FLOAT32_MAX):
            return False
    elif kind == numpy.int or kind == numpy.bool:
        field.scalar[0] = 0
        whole = int_value(value, cell)
        if field.scalar[0]:  # It overflowed.
            return False
        if field.kind == INT64:
            field.scalar[0] = whole
            return True
        if field.kind == BOOL:
            bytes_at(cell, 1)[0] = whole
            return kind == numpy.bool
        if not -(2**24) <= whole <= 2**24:
            return False
        number = whole * 1.0
    else:
        return False
    if field.kind == FLOAT32:
        singles_at(cell, 1)[0] = number
        return True
    floats_at(cell, 1)[0] = number
    return field.kind == FLOAT64


@kernel
def stage(numpy: NumPy, rows: Rows, item: int, count: int) -> bool:
    """Point each field at its bytes in `item`: a dict, or a list of the fields in order.

    `count` is the length of the leading axis, or -1 for none. The answer is False if anything
    is not plainly of the right dtype and shape; Python then converts it or says what is wrong.
    """
    fields, kind = rows.fields, object_at(item).type
    keyed = kind == numpy.dict and rows.template != 0
    if not (keyed or kind == numpy.list):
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
        if array.type != numpy.ndarray:
            if ndim != 0 or not _stage_scalar(numpy, field, value):
                return False
            continue
        if array.dtype != field.dtype or array.ndim != ndim or not array.flags & C_CONTIGUOUS:
            return False
        shape[0] = count
        given = ints_at(array.shape, ndim)
        for axis in range(ndim):
            if given[axis] != shape[axis + skipped]:
                return False
        field.source = array.data
    return True


@kernel
def write_row(rows: Rows, slot: int, index: int) -> None:
    """Copy the staged item number `index` into its slot."""
    for i in range(len(rows.fields)):
        field = rows.fields[i]
        source = bytes_at(field.source + index * field.size, field.size)
        copy_bytes(rows.bytes, slot * rows.stride + field.offset, source, 0, field.size)


@kernel
def new_batch_data(numpy: NumPy, rows: Rows, count: int, size: Span) -> int:
    """A dict or list of empty arrays that share one fresh block, or 0 with MemoryError set."""
    fields = rows.fields
    if len(fields) == 0:
        return list_new(0)
    size[0] = count * rows.stride + LINE * len(fields)
    block = new_array(numpy, numpy.uint8, 1, address_of(size), 0, 0)
    if block == 0:
        return 0
    data = dict_copy(rows.template) if rows.template else list_new(len(fields))
    start, offset = object_at(block).data, 0
    for i in range(len(fields) if data else 0):
        field = fields[i]
        offset += -(start + offset) & (LINE - 1)
        field.shape[0], field.target = count, start + offset
        shape = field.shape
        array = new_array(numpy, field.dtype, len(shape), address_of(shape), block, offset)
        if array == 0:
            release(data)
            data = 0
            break
        if rows.template:
            dict_set(data, field.key, array)
            release(array)
        else:
            list_set(data, i, array)
        offset += count * field.size
    release(block)
    return data
