"""Teaches Numba to use ctypes structures in place, so that all of a state is one argument.

An array argument costs a call 50 ns, and a sampler has some thirty arrays. Here a `Span` (an
address and a length) stands for each, and Python reads the same fields through ctypes.
`NUMBA_BOUNDSCHECK=1` checks every access to a span.
"""

import ctypes
import operator
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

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
from numpy.typing import NDArray

I8, I32, I64, F64 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
POINTER = I8.as_pointer()
_SPAN = ir.LiteralStructType([POINTER, I64])


class Span(ctypes.Structure):
    """A run of elements. Kernels take its `len` and index it; Python points it at an array."""

    _fields_ = (("address", ctypes.c_int64), ("length", ctypes.c_int64))
    element: ClassVar[Any]

    def point_at(self, array: NDArray[Any]) -> None:
        """The caller keeps `array` alive for as long as kernels may use the span."""
        self.address, self.length = array.ctypes.data, len(array)

    if TYPE_CHECKING:

        def __len__(self) -> int: ...
        def __getitem__(self, index: int) -> Any: ...
        def __setitem__(self, index: int, value: Any) -> None: ...


class Ints(Span):
    element = ctypes.c_int64


class Int32s(Span):
    element = ctypes.c_int32


class Floats(Span):
    element = ctypes.c_double


class Float32s(Span):
    element = ctypes.c_float


class Bytes(Span):
    element = ctypes.c_uint8


@cache
def span_of(struct: type[ctypes.Structure]) -> Any:
    return type(f"{struct.__name__}Span", (Span,), {"element": struct})


def int_fields(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int64) for name in names.split()]


def float_fields(names: str) -> list[tuple[str, type]]:
    return [(name, ctypes.c_double) for name in names.split()]


class HookTable(ctypes.Structure):
    """Addresses of `@hook` functions, in integer fields that bear their names.

    A kernel calls a field like a function, with its types checked. One left at 0 is false.
    """

    signatures: ClassVar[dict[str, Any]] = {}

    def enable(self, *hooks: Any) -> None:
        for hook in hooks:
            setattr(self, hook.name, hook.address())


class StructType(types.Type):
    def __init__(self, layout: Any) -> None:
        self.layout = layout
        super().__init__(f"Struct_{layout.__name__}")


class SpanType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Span_{element.__name__}")


class HookType(types.ExternalFunctionPointer):
    def __init__(self, name: str) -> None:
        super().__init__(HookTable.signatures[name], get_pointer=id)  # It is never a constant.


class ObjectType(types.Opaque):
    """Any Python object, passed in and out as it is. A result hands over its reference."""


register_model(StructType)(models.OpaqueModel)
register_model(ObjectType)(models.OpaqueModel)


@register_model(HookType)
class _HookModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: HookType) -> None:
        result, *arguments = (
            manager.lookup(part).get_value_type() for part in (kind.sig.return_type, *kind.sig.args)
        )
        super().__init__(manager, kind, ir.FunctionType(result, arguments).as_pointer())


@register_model(SpanType)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: SpanType) -> None:
        super().__init__(manager, kind, _SPAN)


_PYTHON_TYPES = {
    None: types.none,
    int: types.int64,
    float: types.float64,
    bool: types.boolean,
    object: ObjectType("python_object"),
}


def numba_type(annotation: Any) -> Any:
    """The type that compiled code gives to a Python or ctypes class."""
    if annotation in _PYTHON_TYPES:
        return _PYTHON_TYPES[annotation]
    if issubclass(annotation, Span):
        return SpanType(annotation.element)
    if issubclass(annotation, ctypes.Array):
        return SpanType(annotation._type_)
    if issubclass(annotation, ctypes.Structure):
        return StructType(annotation)
    return from_dtype(np.dtype(annotation))


class Emitter:
    """What the body of an `instruction` writes LLVM code with."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call an LLVM intrinsic or a C function, whatever types it was declared with before."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        module = self.builder.module
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.builder.call(self.builder.bitcast(function, kind.as_pointer()), arguments)

    def span(self, pointer: Any, length: Any) -> Any:
        builder = self.builder
        return builder.insert_value(builder.insert_value(_SPAN(None), pointer, 0), length, 1)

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

    def load(self, pointer: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()))

    def ints(self, span: Any, start: Any, count: int) -> list[Any]:
        """So many values of a span of int64, from `start` on."""
        first = self.pointer(span, start, 8, count)
        return [self.load(self.builder.gep(first, [I64(8 * i)]), I64) for i in range(count)]

    def member(self, pointer: Any, layout: Any, name: str) -> Any:
        """The address of a structure's field."""
        return self.builder.gep(pointer, [I64(getattr(layout, name).offset)])

    def read(self, pointer: Any, ctype: Any) -> Any:
        if issubclass(ctype, ctypes.Array):
            return self.span(pointer, I64(ctype._length_))
        kind = numba_type(ctype)
        if isinstance(kind, StructType):
            return pointer
        return self.load(pointer, self.context.get_value_type(kind))

    def write(self, pointer: Any, ctype: Any, value: Any, kind: Any) -> None:
        value = self.context.cast(self.builder, value, kind, numba_type(ctype))
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()))


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `body(emitter, *llvm values)` into a function of these types that kernels can call."""
    wanted = [numba_type(parameter) for parameter in parameters]

    def decorate(body: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
            cast = [context.cast(builder, *one, to) for one, to in zip(given, wanted, strict=True)]
            made = body(Emitter(context, builder), *cast)
            return context.get_dummy_value() if result is None else made

        def typer(typing: Any, *kinds: Any) -> Any:
            if len(kinds) != len(wanted) or None in map(typing.can_convert, kinds, wanted):
                return None
            return numba_type(result)(types.StarArgTuple.from_types(kinds)), generate

        typer.__name__ = body.__name__
        return intrinsic(typer)

    return decorate


def pointer_at(kind: Any) -> Any:
    """An instruction that reads an address as this structure, or as an `object`."""
    return instruction(kind, int)(lambda emit, address: emit.builder.inttoptr(address, POINTER))


def _span_at(kind: type[Span]) -> Any:
    return instruction(kind, int, int)(
        lambda emit, address, length: emit.span(emit.builder.inttoptr(address, POINTER), length)
    )


# Each reads an address and a length as a span.
ints_at, int32s_at, floats_at, float32s_at, bytes_at = map(
    _span_at, (Ints, Int32s, Floats, Float32s, Bytes)
)
# An int32 as an int64. Numba compiles a kernel once more for each mix of the two in its arguments.
widen = instruction(int, int)(lambda emit, number: number)
# Like `int`, which Numba would have to compile first.
truncate = instruction(int, float)(lambda emit, number: emit.builder.fptosi(number, I64))


@intrinsic
def part(_: Any, span: Any, start: Any, count: Any) -> Any:
    """span[start : start + count]"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit, size = Emitter(context, builder), ctypes.sizeof(span.element)
        return emit.span(emit.pointer(values[0], values[1], size, values[2]), values[2])

    return (span(span, types.int64, types.int64), generate) if isinstance(span, SpanType) else None


@intrinsic
def address_of(_: Any, kind: Any) -> Any:
    """The address of a span, a structure, a hook or a Python object."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.extract_value(values[0], 0) if isinstance(kind, SpanType) else values[0]
        return builder.ptrtoint(pointer, I64)

    has_one = isinstance(kind, SpanType | StructType | HookType | ObjectType)
    return (types.int64(kind), generate) if has_one else None


@infer_getattr
class _Members(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        ctype = dict(struct.layout._fields_).get(name)
        if ctype is not None and issubclass(struct.layout, HookTable):
            return HookType(name)
        return None if ctype is None else numba_type(ctype)


@lower_getattr_generic(StructType)
def _get_member(context: Any, builder: Any, struct: StructType, value: Any, name: str) -> Any:
    emit = Emitter(context, builder)
    pointer = emit.member(value, struct.layout, name)
    if issubclass(struct.layout, HookTable):
        return emit.load(pointer, context.get_value_type(HookType(name)))
    return emit.read(pointer, dict(struct.layout._fields_)[name])


@lower_setattr_generic(StructType)
def _set_member(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    emit, layout = Emitter(context, builder), signature.args[0].layout
    pointer = emit.member(values[0], layout, name)
    emit.write(pointer, dict(layout._fields_)[name], values[1], signature.args[1])


def _element(emit: Emitter, signature: Any, values: Any) -> tuple[Any, Any]:
    """The address and the ctypes class of `span[index]`."""
    span, index_kind = signature.args[:2]
    index = emit.context.cast(emit.builder, values[1], index_kind, types.int64)
    return emit.pointer(values[0], index, ctypes.sizeof(span.element)), span.element


@type_callable(operator.getitem)
def _type_getitem(_: Any) -> Any:
    return lambda span, index: numba_type(span.element) if isinstance(span, SpanType) else None


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    emit = Emitter(context, builder)
    return emit.read(*_element(emit, signature, values))


@type_callable(operator.setitem)
def _type_setitem(_: Any) -> Any:
    return lambda span, index, value: types.none if isinstance(span, SpanType) else None


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    emit = Emitter(context, builder)
    emit.write(*_element(emit, signature, values), values[2], signature.args[2])
    return context.get_dummy_value()


@type_callable(len)
def _type_len(_: Any) -> Any:
    return lambda span: types.int64 if isinstance(span, SpanType) else None


@lower_builtin(len, SpanType)
def _len(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.extract_value(values[0], 1)


@type_callable(bool)
def _type_bool(_: Any) -> Any:
    return lambda hook: types.boolean if isinstance(hook, HookType) else None


@lower_builtin(bool, HookType)
def _is_enabled(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])
