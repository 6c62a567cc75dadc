"""Reads and makes Python objects from compiled code, through the C APIs of CPython and NumPy.

At a batch of 32, building eight arrays and a dict in Python costs more than drawing and copying
the items. Objects are passed around as their addresses. Nothing here may run without the GIL.
"""

import ctypes
from ctypes import Structure, c_int32, c_int64, c_uint8
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from pertools.kernels.compile import OBJECT, kernel
from pertools.kernels.memory import BYTES, F64, I32, I64, Emitter, instruction, ints_at, struct_at
from pertools.kernels.state import NumPy, ints

HEADER = object.__basicsize__
C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
_NEW_FROM_DESCR, _SET_BASE_OBJECT = 94, 282  # places in NumPy's table, which its ABI fixes


class Array(Structure):
    """The start of NumPy's PyArrayObject. Only `type` may be read of any other object."""

    _fields_ = (
        ("counts", c_uint8 * (HEADER - 8)),
        *ints("type data"),
        ("ndim", c_int32),
        *ints("shape strides base dtype"),
        ("flags", c_int32),
    )


object_at = struct_at(Array)


@cache
def addresses() -> NumPy:
    probe = np.empty((2, 3), np.float32)
    seen = Array.from_address(id(probe))
    expected = id(np.ndarray), probe.ctypes.data, 2, id(probe.dtype), probe.flags.num
    if (seen.type, seen.data, seen.ndim, seen.dtype, seen.flags) != expected:
        raise RuntimeError("pertools needs a 64-bit CPython with NumPy 2's array layout")
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    table = ctypes.cast(open_capsule(capsule, None), ctypes.POINTER(c_int64))
    dtypes = {name: np.dtype(name) for name in ("int64", "float64", "float32", "uint8")}
    kinds = {kind.__name__: kind for kind in (np.ndarray, dict, list, float, int, bool)}
    objects = {**dtypes, **kinds, "none": None, "true": True, "numpy_float": np.float64}
    return NumPy(
        new_array=table[_NEW_FROM_DESCR],
        set_base=table[_SET_BASE_OBJECT],
        **{name: id(value) for name, value in objects.items()},
    )


def _c_function(name: str, result: Any) -> Any:
    """A function of the C API whose arguments are all objects or sizes."""

    def body(emit: Emitter, *arguments: Any) -> Any:
        # Numba's own wrapper may declare the same function with pointer types.
        kind = ir.FunctionType(result, [I64] * len(arguments))
        module = emit.builder.module
        function = module.globals.get(name) or ir.Function(module, kind, name)
        value = emit.builder.call(emit.builder.bitcast(function, kind.as_pointer()), arguments)
        return value if result in (I64, F64) else None

    return instruction({I64: types.int64, F64: types.float64}.get(result, types.none))(body)


retain, release = _c_function("Py_IncRef", ir.VoidType()), _c_function("Py_DecRef", ir.VoidType())
dict_size, dict_get = _c_function("PyDict_Size", I64), _c_function("PyDict_GetItem", I64)
dict_copy, dict_set = _c_function("PyDict_Copy", I64), _c_function("PyDict_SetItem", I32)
list_size, list_get = _c_function("PyList_Size", I64), _c_function("PyList_GetItem", I64)
list_new, list_set = _c_function("PyList_New", I64), _c_function("PyList_SetItem", I32)
tuple_new, tuple_set = _c_function("PyTuple_New", I64), _c_function("PyTuple_SetItem", I32)
float_value = _c_function("PyFloat_AsDouble", F64)
int_value = _c_function("PyLong_AsLongLongAndOverflow", I64)
int_object = _c_function("PyLong_FromLongLong", I64)
_save_thread = _c_function("PyEval_SaveThread", I64)
_restore_thread = _c_function("PyEval_RestoreThread", ir.VoidType())

as_object = instruction(OBJECT)(lambda emit, at: emit.builder.inttoptr(at, BYTES))
_checks_bounds = instruction(types.int64)(
    lambda emit, _: I64(1 if emit.context.enable_boundscheck else 0)
)


@instruction(types.int64)
def _call_new_array(emit: Emitter, function: Any, *arguments: Any) -> Any:
    builder = emit.builder
    kind, dtype, ndim, shape, data, flags = arguments
    narrow = [builder.trunc(value, I32) for value in (ndim, flags)]
    values = [kind, dtype, narrow[0], shape, I64(0), data, narrow[1], I64(0)]
    signature = ir.FunctionType(I64, [value.type for value in values])
    return builder.call(builder.inttoptr(function, signature.as_pointer()), values)


@instruction(types.none)
def _call_set_base(emit: Emitter, function: Any, array: Any, base: Any) -> None:
    signature = ir.FunctionType(I32, [I64, I64])
    emit.builder.call(emit.builder.inttoptr(function, signature.as_pointer()), [array, base])


@kernel
def new_array(numpy: NumPy, dtype: int, ndim: int, shape: int, base: int, offset: int) -> int:
    """A new C-contiguous array, or 0 with MemoryError set. It views `base` if there is one."""
    retain(dtype)  # NumPy takes over one reference to the dtype, and one to the base.
    data = object_at(base).data + offset if base else 0
    flags = C_CONTIGUOUS | ALIGNED | WRITEABLE if base else 0
    array = _call_new_array(numpy.new_array, numpy.ndarray, dtype, ndim, shape, data, flags)
    if array != 0 and base != 0:
        retain(base)
        _call_set_base(numpy.set_base, array, base)
    return array


@kernel
def vector_length(numpy: NumPy, address: int, dtype: int) -> int:
    """The length of a plain 1-D array of this dtype; -1 for any other object."""
    array = object_at(address)
    if array.type != numpy.ndarray or array.dtype != dtype or array.ndim != 1:
        return -1
    plain = array.flags & (C_CONTIGUOUS | ALIGNED) == C_CONTIGUOUS | ALIGNED
    return ints_at(array.shape, 1)[0] if plain else -1


@kernel
def release_gil(count: int, row_bytes: int) -> int:
    """Let other threads run, if the work outlasts the microseconds that a handover costs."""
    if count * (row_bytes + 512) < 65536 or _checks_bounds(0):  # A failed check needs the GIL.
        return 0
    return _save_thread()


@kernel
def take_gil(thread: int) -> None:
    if thread:
        _restore_thread(thread)
