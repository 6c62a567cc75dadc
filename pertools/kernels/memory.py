"""Teaches Numba to use ctypes structures in place, so that all state is one argument.

An array argument costs a call 50 ns, and a sampler has some thirty arrays. Here a `Span` (an
address and a length) stands for each. Python reads the same fields through ctypes.
`NUMBA_BOUNDSCHECK=1` checks every access to a span.
"""

import ctypes
import mmap
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
)
from numpy.typing import DTypeLike, NDArray

I8, I32, I64, F64 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
BYTES = I8.as_pointer()
LINE = 64
# Lines to have on their way from memory. Some processors drop the prefetches of a longer burst.
AHEAD = 24
_HUGE_PAGE = 2 << 20

Span = Any  # In annotations: a span as kernels see it, with len() and [index].


class _Span(ctypes.Structure):
    _fields_ = (("address", ctypes.c_int64), ("length", ctypes.c_int64))

    def point_at(self, array: NDArray[Any]) -> None:
        """The caller keeps `array` alive for as long as kernels may use the span."""
        self.address, self.length = array.ctypes.data, len(array)


@cache
def span_of(element: Any) -> Any:
    return type(f"Span_{element.__name__}", (_Span,), {"element": element})


def zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """A zeroed array that starts on a cache line and takes memory only where it is written."""
    size = count * np.dtype(dtype).itemsize
    boundary = _HUGE_PAGE if size >= _HUGE_PAGE else LINE
    block: NDArray[np.uint8]
    if boundary == LINE or not hasattr(mmap, "MADV_HUGEPAGE"):
        block = np.zeros(size + boundary, np.uint8)
    else:
        pages = mmap.mmap(-1, size + boundary, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        block = np.frombuffer(pages, np.uint8)
        with suppress(OSError):  # Huge pages spare each random read a walk of the page table.
            pages.madvise(mmap.MADV_HUGEPAGE, -block.ctypes.data % boundary, size)
    start = -block.ctypes.data % boundary
    return block[start : start + size].view(dtype)


class StructType(types.Type):
    def __init__(self, layout: Any) -> None:
        self.layout = layout
        self.members = dict(layout._fields_)
        super().__init__(f"Struct_{layout.__name__}")


class SpanType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Span_{element.__name__}")


@register_model(StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: StructType) -> None:
        super().__init__(manager, kind, BYTES)


_SPAN = ir.LiteralStructType([BYTES, I64])


@register_model(SpanType)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: SpanType) -> None:
        super().__init__(manager, kind, _SPAN)


def _numba_type(ctype: Any) -> Any:
    if issubclass(ctype, _Span):
        return SpanType(ctype.element)
    if issubclass(ctype, ctypes.Array):
        return SpanType(ctype._type_)
    if issubclass(ctype, ctypes.Structure):
        return StructType(ctype)
    return from_dtype(np.dtype(ctype))


def _make_span(builder: Any, pointer: Any, length: Any) -> Any:
    return builder.insert_value(builder.insert_value(_SPAN(None), pointer, 0), length, 1)


def _load(context: Any, builder: Any, pointer: Any, ctype: Any) -> Any:
    kind = _numba_type(ctype)
    if issubclass(ctype, ctypes.Array):
        return _make_span(builder, pointer, I64(ctype._length_))
    if isinstance(kind, StructType):
        return pointer
    return builder.load(builder.bitcast(pointer, context.get_value_type(kind).as_pointer()))


def _store(context: Any, builder: Any, pointer: Any, ctype: Any, value: Any, kind: Any) -> None:
    value = context.cast(builder, value, kind, _numba_type(ctype))
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()))


@infer_getattr
class _Members(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        return _numba_type(struct.members[name]) if name in struct.members else None


def _member(builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    return builder.gep(pointer, [I64(getattr(struct.layout, name).offset)])


@lower_getattr_generic(StructType)
def _get_member(context: Any, builder: Any, struct: StructType, value: Any, name: str) -> Any:
    return _load(context, builder, _member(builder, struct, value, name), struct.members[name])


@lower_setattr_generic(StructType)
def _set_member(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    struct, kind = signature.args
    pointer = _member(builder, struct, values[0], name)
    _store(context, builder, pointer, struct.members[name], values[1], kind)


class Emitter:
    """What the body of an `instruction` writes LLVM code with."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def pointer(self, span: Any, index: Any, size: int, count: Any = 1) -> Any:
        """The address of `count` elements of `size` bytes, from `index` on."""
        builder = self.builder
        if self.context.enable_boundscheck:
            end = builder.add(index, I64(count) if isinstance(count, int) else count)
            outside = builder.or_(
                builder.icmp_signed("<", index, I64(0)),
                builder.icmp_signed(">", end, builder.extract_value(span, 1)),
            )
            with builder.if_then(outside, likely=False):
                self.context.call_conv.return_user_exc(builder, IndexError, ("outside a span",))
        return builder.gep(builder.extract_value(span, 0), [builder.mul(index, I64(size))])


def instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `body(emitter, *llvm values)` into a function that kernels can call.

    Integer arguments arrive as int64. `result` is a Numba type.
    """

    def decorate(body: Callable[..., Any]) -> Any:
        def typer(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                given = cgutils.unpack_tuple(builder, values[0], len(kinds))
                widened = [
                    context.cast(builder, value, kind, types.int64)
                    if isinstance(kind, types.Integer | types.Boolean)
                    else value
                    for value, kind in zip(given, kinds, strict=True)
                ]
                made = body(Emitter(context, builder), *widened)
                if isinstance(made, tuple):
                    return context.make_tuple(builder, result, made)
                return context.get_dummy_value() if made is None else made

            return result(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = body.__name__
        return intrinsic(typer)

    return decorate


def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span, index_kind = signature.args[:2]
    index = context.cast(builder, values[1], index_kind, types.int64)
    return Emitter(context, builder).pointer(values[0], index, ctypes.sizeof(span.element))


@type_callable(operator.getitem)
def _type_getitem(_: Any) -> Any:
    return lambda span, index: _numba_type(span.element) if isinstance(span, SpanType) else None


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = _element(context, builder, signature, values)
    return _load(context, builder, pointer, signature.args[0].element)


@type_callable(operator.setitem)
def _type_setitem(_: Any) -> Any:
    return lambda span, index, value: types.none if isinstance(span, SpanType) else None


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = _element(context, builder, signature, values)
    _store(context, builder, pointer, signature.args[0].element, values[2], signature.args[2])
    return context.get_dummy_value()


@type_callable(len)
def _type_len(_: Any) -> Any:
    return lambda span: types.int64 if isinstance(span, SpanType) else None


@lower_builtin(len, SpanType)
def _len(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.extract_value(values[0], 1)


def struct_at(layout: Any) -> Any:
    """An instruction that reads an address as a structure of this layout."""
    return instruction(StructType(layout))(lambda emit, at: emit.builder.inttoptr(at, BYTES))


def span_at(element: Any) -> Any:
    """An instruction that reads an address and a length as a span of this element."""
    return instruction(SpanType(element))(
        lambda emit, at, length: _make_span(emit.builder, emit.builder.inttoptr(at, BYTES), length)
    )


ints_at, floats_at = span_at(ctypes.c_int64), span_at(ctypes.c_double)
singles_at, bytes_at = span_at(ctypes.c_float), span_at(ctypes.c_uint8)


@intrinsic
def part(_: Any, span: Any, start: Any, count: Any) -> Any:
    """span[start : start + count]"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = ctypes.sizeof(span.element)
        pointer = Emitter(context, builder).pointer(values[0], values[1], size, values[2])
        return _make_span(builder, pointer, values[2])

    return span(span, types.int64, types.int64), generate


@instruction(types.int64)
def address_of(emit: Emitter, value: Any) -> Any:
    """Of a span, a structure or a Python object."""
    pointer = emit.builder.extract_value(value, 0) if value.type == _SPAN else value
    return emit.builder.ptrtoint(pointer, I64)


@instruction(types.none)
def prefetch(emit: Emitter, address: Any) -> None:
    """Start to load a cache line. Any address is safe."""
    pointer = emit.builder.inttoptr(address, BYTES)
    emit.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@instruction(types.int64)
def call_hook(emit: Emitter, address: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    function = emit.builder.inttoptr(address, kind.as_pointer())
    return emit.builder.call(function, arguments)


@instruction(types.none)
def copy_bytes(emit: Emitter, target: Any, to: Any, source: Any, start: Any, size: Any) -> None:
    """target[to : to + size] = source[start : start + size]

    A short field is two overlapping moves of a fixed width, which beats a call of memcpy.
    """
    builder = emit.builder
    ends = emit.pointer(target, to, 1, size), emit.pointer(source, start, 1, size)
    done = builder.append_basic_block()
    for width in (4, 8, 1, 2):
        with builder.if_then(builder.icmp_unsigned("==", size, I64(width))):
            cgutils.raw_memcpy(builder, *ends, I64(width), 1)
            builder.branch(done)
    for width in (64, 32, 16, 8, 4):
        beyond = builder.sub(size, I64(width))
        with builder.if_then(builder.icmp_unsigned("<=", beyond, I64(width))):
            cgutils.raw_memcpy(builder, *ends, I64(width), 1)
            cgutils.raw_memcpy(builder, *(builder.gep(e, [beyond]) for e in ends), I64(width), 1)
            builder.branch(done)
    cgutils.raw_memcpy(builder, *ends, size, 1)
    builder.branch(done)
    builder.position_at_end(done)
