"""Memory for kernels: aligned arrays, scratch, prefetches and copies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numpy.typing import DTypeLike, NDArray

from pertools.native.structs import (
    I8,
    I32,
    I64,
    POINTER,
    Bytes,
    Emitter,
    Floats,
    Ints,
    Span,
    instruction,
)

LINE = 64  # bytes of a cache line
# Lines to have on their way from memory. Zen 5 is twice as fast with many, and Zen 3 drops the
# prefetches of so long a burst.
AHEAD = 120 if binding.get_host_cpu_name() == "znver5" else 48
CHUNK = 256  # Long inputs pass through scratch of this length, which stays in the cache.


def zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """A zeroed array that starts on a cache line and takes memory only where it is written."""
    size = count * np.dtype(dtype).itemsize
    block = np.zeros(size + LINE, np.uint8)  # On Linux, NumPy asks for huge pages.
    start = -block.ctypes.data % LINE
    return block[start : start + size].view(dtype)


class Arena:
    """Gives spans their arrays, and keeps those arrays alive."""

    def __init__(self) -> None:
        self._arrays: list[NDArray[Any]] = []

    def allocate(self, span: Span, count: int) -> NDArray[Any]:
        """Point `span` at a new array of zeros, which is returned."""
        self._arrays.append(zeros(count, span.element))
        span.point_at(self._arrays[-1])
        return self._arrays[-1]


def _scratch(emit: Emitter) -> Any:
    with emit.builder.goto_entry_block():
        block = emit.builder.alloca(ir.ArrayType(I64, CHUNK))
        block.align = LINE
    return emit.span(emit.builder.bitcast(block, POINTER), I64(CHUNK))


# Each gives CHUNK values of no fixed content, which last until the calling kernel returns.
scratch_ints, scratch_floats = instruction(Ints)(_scratch), instruction(Floats)(_scratch)

# Longer scratch, from the heap. `allocate` gives the address of so many bytes, or 0.
allocate = instruction(int, int)(lambda emit, size: emit.call("PyMem_RawMalloc", I64, size))
free = instruction(None, int)(lambda emit, at: emit.call("PyMem_RawFree", ir.VoidType(), at))


@instruction(None, int)
def prefetch(emit: Emitter, address: Any) -> None:
    """Start to load a cache line. Any address is safe."""
    pointer = emit.builder.inttoptr(address, POINTER)
    emit.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@instruction(None, Bytes)
def zero_bytes(emit: Emitter, target: Any) -> None:
    builder = emit.builder
    cgutils.memset(
        builder, builder.extract_value(target, 0), builder.extract_value(target, 1), I8(0)
    )


@instruction(bool, int, int, int)
def equal_bytes(emit: Emitter, first: Any, second: Any, size: Any) -> Any:
    """Whether so many bytes at two addresses are the same."""
    return emit.builder.icmp_signed("==", emit.call("memcmp", I32, first, second, size), I32(0))


def _by_size(emit: Emitter, size: Any, repeat: Callable[[Callable[..., None]], None]) -> None:
    """Branch on `size`, and in each branch call `repeat(copy)` with a way to copy so many bytes.

    A short field is two overlapping moves of a fixed width, which beats a call of memcpy.
    """
    builder = emit.builder

    def copy(head: Any, tail: int, *ends: Any) -> None:
        cgutils.raw_memcpy(builder, *ends, head, 1)
        if tail:
            last = [builder.gep(end, [builder.sub(size, I64(tail))]) for end in ends]
            cgutils.raw_memcpy(builder, *last, I64(tail), 1)

    done = builder.append_basic_block()
    for head, tail in ((4, 0), (8, 0), (1, 0), (64, 16), (16, 16), (32, 32), (64, 64), (8, 8)):
        with builder.if_then(builder.icmp_unsigned("<=", builder.sub(size, I64(head)), I64(tail))):
            repeat(partial(copy, I64(head), tail))
            builder.branch(done)
    repeat(partial(copy, size, 0))
    builder.branch(done)
    builder.position_at_end(done)


@instruction(None, Bytes, Bytes)
def copy_bytes(emit: Emitter, target: Any, source: Any) -> None:
    """Fill `target` from the start of `source`."""
    size = emit.builder.extract_value(target, 1)
    ends = emit.builder.extract_value(target, 0), emit.pointer(source, I64(0), 1, size)
    _by_size(emit, size, lambda copy: copy(*ends))


@instruction(None, Bytes, Bytes, Ints, int, int)
def copy_pieces(
    emit: Emitter, target: Any, source: Any, starts: Any, offset: Any, size: Any
) -> None:
    """Fill `target` with the `size` bytes of `source` that lie `offset` past each of `starts`."""
    builder = emit.builder

    def repeat(copy: Callable[..., None]) -> None:
        with cgutils.for_range(builder, builder.extract_value(starts, 1)) as loop:
            start = builder.add(emit.load(emit.pointer(starts, loop.index, 8), I64), offset)
            position = builder.mul(loop.index, size)
            copy(emit.pointer(target, position, 1, size), emit.pointer(source, start, 1, size))

    _by_size(emit, size, repeat)
