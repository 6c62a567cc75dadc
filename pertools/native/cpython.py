"""Reads and makes Python objects from compiled code, through the C APIs of CPython and NumPy.

Objects are passed around as their addresses. Nothing here may run without the GIL.
"""

import ctypes
import sysconfig
from ctypes import Structure, c_int32, c_int64, c_uint8
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import NativeValue, box, unbox

from pertools.native.compile import kernel
from pertools.native.structs import (
    F64,
    I8,
    I32,
    I64,
    POINTER,
    Emitter,
    Ints,
    ObjectType,
    SpanType,
    StructType,
    address_of,
    instruction,
    int_fields,
    ints_at,
    pointer_at,
)

HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
HEADER = object.__basicsize__
C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
PLAIN = C_CONTIGUOUS | ALIGNED
_SWAPPED = np.dtype(np.int64).newbyteorder().byteorder
_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282  # indices in NumPy's table, which its ABI fixes


class ArrayObject(Structure):
    """The start of NumPy's PyArrayObject. Only `type` may be read of any other object."""

    _fields_ = (
        ("counts", c_uint8 * (HEADER - 8)),
        *int_fields("type data"),
        ("ndim", c_int32),
        *int_fields("shape strides base dtype"),
        ("flags", c_int32),
    )


class _DtypeObject(Structure):
    _fields_ = (
        ("header", c_uint8 * (HEADER + 8)),
        *((name, c_uint8) for name in ("kind", "code", "byte_order")),
        *int_fields("flags size"),
    )


class _CtypesObject(Structure):
    _fields_ = (("header", c_uint8 * HEADER), *int_fields("data owns_data base size"))


class Interpreter(Structure):
    """Addresses in the running interpreter. Compiled code holds none, so it can be cached."""

    _fields_ = int_fields(
        "new_array set_base ndarray int64 float64 float32 uint8 "
        "none dict list float int bool numpy_float"
    )


def _find_addresses() -> Interpreter:
    probe, struct = np.empty((2, 3), np.float32), _DtypeObject()
    array, dtype = ArrayObject.from_address(id(probe)), _DtypeObject.from_address(id(probe.dtype))
    seen = array.type, array.data, array.ndim, array.dtype, array.flags, dtype.kind, dtype.size
    known = id(np.ndarray), probe.ctypes.data, 2, id(probe.dtype), probe.flags.num, ord("f"), 4
    held = _CtypesObject.from_address(id(struct))
    if (*seen, held.data, held.size) != (*known, ctypes.addressof(struct), ctypes.sizeof(struct)):
        raise RuntimeError("pertools needs a 64-bit CPython with NumPy 2's array layout")
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = ctypes.cast(open_capsule(capsule, None), ctypes.POINTER(c_int64))
    dtypes = {name: np.dtype(name) for name in ("int64", "float64", "float32", "uint8")}
    kinds = {kind.__name__: kind for kind in (np.ndarray, dict, list, float, int, bool)}
    objects = {**dtypes, **kinds, "none": None, "numpy_float": np.float64}
    return Interpreter(
        new_array=table[_NEW_FROM_DESCR],
        set_base=table[_SET_BASE_OBJECT],
        **{name: id(value) for name, value in objects.items()},
    )


_ADDRESSES = _find_addresses()
binding.add_symbol("pertools_interpreter", ctypes.addressof(_ADDRESSES))


def leak(value: object) -> None:
    """Keep an object from ever being finalized, even when the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def raise_in_thread(thread: int, exception: type[BaseException]) -> None:
    """The thread of this identifier raises it at its next Python instruction."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(exception))


def _interpreter(emit: Emitter) -> Any:
    module, name = emit.builder.module, "pertools_interpreter"
    return module.globals.get(name) or ir.GlobalVariable(module, I8, name)


def _field(emit: Emitter, pointer: Any, layout: Any, name: str, kind: Any = I64) -> Any:
    return emit.load(emit.member(pointer, layout, name), kind)


interpreter = instruction(Interpreter)(_interpreter)
object_at, as_object = pointer_at(ArrayObject), pointer_at(object)
unbox(ObjectType)(lambda kind, pointer, call: NativeValue(pointer))
box(ObjectType)(lambda kind, pointer, call: pointer)


def _argument(call: Any, value: Any, fits: Any, wanted: str) -> NativeValue:
    refused = call.builder.not_(fits)
    with call.builder.if_then(refused, likely=False):
        call.pyapi.err_set_string("PyExc_TypeError", f"a kernel's argument must be {wanted}")
    return NativeValue(value, is_error=refused)


@unbox(StructType)
def _unbox_struct(kind: StructType, pointer: Any, call: Any) -> NativeValue:
    emit, size = Emitter(call.context, call.builder), I64(ctypes.sizeof(kind.layout))
    fits = call.builder.icmp_signed("==", _field(emit, pointer, _CtypesObject, "size"), size)
    data = _field(emit, pointer, _CtypesObject, "data", POINTER)
    return _argument(call, data, fits, f"a {kind.layout.__name__}")


@unbox(SpanType)
def _unbox_span(kind: SpanType, pointer: Any, call: Any) -> NativeValue:
    """An array of any shape. A span of bytes takes any dtype."""
    emit, builder, wanted = (
        Emitter(call.context, call.builder),
        call.builder,
        np.dtype(kind.element),
    )

    def equal(first: Any, second: Any) -> Any:
        return builder.icmp_signed("==", first, second)

    def is_known(address: Any, name: str) -> Any:
        return equal(address, _field(emit, _interpreter(emit), Interpreter, name, POINTER))

    data, length = (cgutils.alloca_once_value(builder, zero) for zero in (POINTER(None), I64(0)))
    fits = cgutils.alloca_once_value(builder, is_known(pointer, "none"))
    with builder.if_then(is_known(_field(emit, pointer, ArrayObject, "type", POINTER), "ndarray")):
        dtype = _field(emit, pointer, ArrayObject, "dtype", POINTER)
        size, flags = _field(emit, dtype, _DtypeObject, "size"), I32(PLAIN)
        plain = equal(builder.and_(_field(emit, pointer, ArrayObject, "flags", I32), flags), flags)
        if wanted.itemsize > 1:
            alike = equal(_field(emit, dtype, _DtypeObject, "kind", I8), I8(ord(wanted.kind)))
            order = _field(emit, dtype, _DtypeObject, "byte_order", I8)
            alike = builder.and_(alike, builder.not_(equal(order, I8(ord(_SWAPPED)))))
            plain = builder.and_(builder.and_(plain, alike), equal(size, I64(wanted.itemsize)))
        builder.store(plain, fits)
        builder.store(_field(emit, pointer, ArrayObject, "data", POINTER), data)
        builder.store(I64(1) if wanted.itemsize > 1 else size, length)
        shape = _field(emit, pointer, ArrayObject, "shape", I64.as_pointer())
        with cgutils.for_range(builder, _field(emit, pointer, ArrayObject, "ndim", I32)) as axis:
            extent = builder.load(builder.gep(shape, [axis.index]))
            builder.store(builder.mul(builder.load(length), extent), length)
    span = emit.span(builder.load(data), builder.load(length))
    return _argument(call, span, builder.load(fits), f"None or a contiguous array of {wanted}")


def _c_function(name: str, arguments: int, result: Any = int) -> Any:
    """A function of the C API whose arguments are all objects or sizes."""
    returned = {int: I64, float: F64, None: ir.VoidType()}[result]
    return instruction(result, *[int] * arguments)(
        lambda emit, *values: emit.call(name, returned, *values)
    )


retain, release = _c_function("Py_IncRef", 1, None), _c_function("Py_DecRef", 1, None)
dict_size, dict_get = _c_function("PyDict_Size", 1), _c_function("PyDict_GetItem", 2)
dict_copy, dict_set = _c_function("PyDict_Copy", 1), _c_function("PyDict_SetItem", 3, None)
list_size, list_get = _c_function("PyList_Size", 1), _c_function("PyList_GetItem", 2)
list_new, list_set = _c_function("PyList_New", 1), _c_function("PyList_SetItem", 3, None)
tuple_new = _c_function("PyType_GenericAlloc", 2)  # of any subclass of tuple
tuple_set = _c_function("PyTuple_SetItem", 3, None)
float_value = _c_function("PyFloat_AsDouble", 1, float)
int_value = _c_function("PyLong_AsLongLongAndOverflow", 2)
int_object = _c_function("PyLong_FromLongLong", 1)
_save_thread = _c_function("PyEval_SaveThread", 0)
_restore_thread = _c_function("PyEval_RestoreThread", 1, None)
_checks_bounds = instruction(int)(lambda emit: I64(1 if emit.context.enable_boundscheck else 0))


def _call_numpy(emit: Emitter, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments]).as_pointer()
    return emit.builder.call(_field(emit, _interpreter(emit), Interpreter, name, kind), arguments)


@instruction(int, int, int, int, int, int)
def _new_array(emit: Emitter, dtype: Any, ndim: Any, shape: Any, data: Any, flags: Any) -> Any:
    ndim, flags = (emit.builder.trunc(value, I32) for value in (ndim, flags))
    kind, none = _field(emit, _interpreter(emit), Interpreter, "ndarray"), I64(0)
    return _call_numpy(emit, "new_array", I64, kind, dtype, ndim, shape, none, data, flags, none)


@instruction(None, int, int)
def _set_base(emit: Emitter, array: Any, base: Any) -> None:
    _call_numpy(emit, "set_base", I32, array, base)


@kernel
def new_array(dtype: int, shape: Ints, base: int, data: int) -> int:
    """A new C-contiguous array, or 0 with MemoryError set. With a `base`, it views `data`."""
    retain(dtype)  # NumPy takes over one reference to the dtype, and one to the base.
    flags = PLAIN | WRITEABLE if base else 0
    array = _new_array(dtype, len(shape), address_of(shape), data, flags)
    if array != 0 and base != 0:
        retain(base)
        _set_base(array, base)
    return array


@kernel
def vector_length(array: ArrayObject, dtype: int) -> int:
    """The length of a plain 1-D array of this dtype; -1 for any other object."""
    if array.type != interpreter().ndarray or array.dtype != dtype or array.ndim != 1:
        return -1
    return ints_at(array.shape, 1)[0] if array.flags & PLAIN == PLAIN else -1


@kernel
def release_gil(count: int, row_bytes: int) -> int:
    """Let other threads run, if the work outlasts the microseconds that a handover costs."""
    if count * (row_bytes + 512) < 65536 or _checks_bounds():  # A failed check needs the GIL.
        return 0
    return _save_thread()


@kernel
def take_gil(thread: int) -> None:
    if thread:
        _restore_thread(thread)
