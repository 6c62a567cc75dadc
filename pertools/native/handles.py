"""Lets a user's compiled function take one of our Python objects, as the structure inside it."""

from typing import Any, ClassVar

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, box, intrinsic, models, register_model, unbox

from pertools.native.structs import (
    I64,
    Emitter,
    Ints,
    SpanType,
    StructType,
    instruction,
    numba_type,
)


class HandleType(types.Type):
    """The type of an object whose `_numba_handle_()` gives (itself, address, what to keep).

    Numba's cache compares types by name, so a name that covers our sources is what keeps a user's
    cached function from running old kernels. That cache also pickles types, so they hold no more.
    """

    layout: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        register_model(cls)(_HandleModel)


class _HandleModel(models.StructModel):
    def __init__(self, manager: Any, kind: HandleType) -> None:
        members = [
            ("meminfo", types.MemInfoPointer(types.voidptr)),  # It owns `parts`.
            ("parts", types.voidptr),
            ("struct", types.voidptr),
        ]
        super().__init__(manager, kind, members)


@unbox(HandleType)
def _unbox_handle(kind: HandleType, owner: Any, call: Any) -> NativeValue:
    handle, python = cgutils.create_struct_proxy(kind)(call.context, call.builder), call.pyapi
    parts = python.call_method(owner, "_numba_handle_")
    refused = cgutils.is_null(call.builder, parts)
    with call.builder.if_then(call.builder.not_(refused)):
        handle.parts, handle.struct = parts, python.long_as_voidptr(python.tuple_getitem(parts, 1))
        handle.meminfo = python.nrt_meminfo_new_from_pyobject(handle.struct, parts)
        python.decref(parts)
    return NativeValue(handle._getvalue(), is_error=refused)


@box(HandleType)
def _box_handle(kind: HandleType, value: Any, call: Any) -> Any:
    handle = cgutils.create_struct_proxy(kind)(call.context, call.builder, value=value)
    owner = call.pyapi.tuple_getitem(handle.parts, 0)
    call.pyapi.incref(owner)
    call.context.nrt.decref(call.builder, kind, value)
    return owner


@lower_constant(HandleType)
def _refuse_constant(context: Any, builder: Any, kind: HandleType, value: Any) -> None:
    raise TypingError(f"pass a {type(value).__name__} to a compiled function as an argument")


@intrinsic
def struct_of(_: Any, kind: Any) -> Any:
    """The structure inside a handle. It lasts while the caller's own caller holds the handle."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.create_struct_proxy(kind)(context, builder, value=values[0]).struct

    return (StructType(kind.layout)(kind), generate) if isinstance(kind, HandleType) else None


@instruction(None, Ints)
def take_lock(emit: Emitter, lock: Any) -> None:
    """Spin until `lock[0]` is this thread's, so that the threads of a `prange` take turns."""
    builder = emit.builder
    flag = builder.bitcast(emit.pointer(lock, I64(0), 8), I64.as_pointer())
    trying, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(trying)
    builder.position_at_end(trying)
    was_held = builder.icmp_signed(
        "!=", builder.atomic_rmw("xchg", flag, I64(1), "acquire"), I64(0)
    )
    builder.cbranch(was_held, trying, done)
    builder.position_at_end(done)


@instruction(None, Ints)
def release_lock(emit: Emitter, lock: Any) -> None:
    flag = emit.builder.bitcast(emit.pointer(lock, I64(0), 8), I64.as_pointer())
    emit.builder.store_atomic(I64(0), flag, "release", 8)


def span_over(span: Any) -> Any:
    """An instruction that reads a contiguous array as this kind of span, of the same dtype.

    Numba frees an array after its last use, so the array must be an argument of the caller.
    """
    wanted = SpanType(span.element)

    @intrinsic
    def convert(_: Any, kind: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            array = context.make_array(kind)(context, builder, values[0])
            data = builder.bitcast(array.data, cgutils.voidptr_t)
            return Emitter(context, builder).span(data, array.nitems)

        fits = isinstance(kind, types.Array) and kind.layout == "C"
        return (wanted(kind), generate) if fits and kind.dtype == numba_type(span.element) else None

    return convert
