"""x ** y for eight values at once, to within a few units in the last place of a float64.

The C library's pow takes one value a call, and would cost more than the rest of an update.
"""

import math
import struct
from typing import Any

from pertools.native.compile import kernel
from pertools.native.structs import F64, I64, Emitter, Floats, instruction
from pertools.native.vectors import FAN, Vector, lane_numbers

TINY = 2.0**-1022  # the smallest normal float64
_ROUNDER = 1.5 * 2.0**52  # Adding it rounds to a whole number, which lands in the low bits.
# log2 m = s · Σ c_k s^2k with s = (m - 1) / (m + 1), and 2^r = Σ c_k r^k. On the ranges used
# below, the first term left out of either is under 1e-17.
_LOG2_SERIES = [2 / math.log(2) / (2 * k + 1) for k in range(11)]
_EXP2_SERIES = [math.log(2) ** k / math.factorial(k) for k in range(14)]


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _multiply_add(a: Vector, b: Any, c: Any) -> Vector:
    operands = a.value, a.like(b).value, a.like(c).value
    return a.new(a.emit.call(f"llvm.fmuladd.v{FAN}f64", a.value.type, *operands))


def _series(x: Vector, coefficients: list[float]) -> Vector:
    # Pairs of terms are joined side by side (Estrin), and the largest term is added last.
    terms, step = [x.like(c) for c in coefficients[1:]], x
    while len(terms) > 1:
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [_multiply_add(p[1], step, p[0]) if len(p) == 2 else p[0] for p in pairs]
        step = step * step
    return _multiply_add(terms[0], x, coefficients[0])


def _split(x: Vector) -> tuple[Vector, Vector]:
    """e and m with x = 2^e · m and m within a factor of √2 of 1."""
    subnormal = x.compare("<", TINY)
    moved = (x * x.like(2.0**64).where(subnormal, 1.0)).view(I64) + (
        _bits(1.0) - _bits(math.sqrt(0.5))
    )
    biased = (moved.apply("lshr", 52) | _bits(2.0**52)).view(F64)
    exponent = biased - x.like(2.0**52 + 1023 + 64).where(subnormal, 2.0**52 + 1023)
    return exponent, ((moved & (2**52 - 1)) + _bits(math.sqrt(0.5))).view(F64)


def _two_to(whole: Vector) -> Vector:
    return (whole + (_ROUNDER + 1023)).view(I64).apply("shl", 52).view(F64)


@instruction(None, Floats, int, int, float)
def _raise_line(emit: Emitter, values: Any, start: Any, stop: Any, exponent: Any) -> None:
    x = Vector.load(emit, values, start, F64, FAN)
    # What lies past the end may be subnormal, which some processors are very slow at.
    x = x.where((lane_numbers(emit, I64, FAN) + start).compare("<", stop), 1.0)
    y = x.like(exponent)
    e, m = _split(x)
    s = (m - 1.0).apply("fdiv", m + 1.0)
    # y's leading 40 bits times e is exact, so no digits are lost on a huge or tiny x.
    y_high = (y.view(I64) & -(2**13)).view(F64)
    large = y_high * e
    small = _multiply_add(y * s, _series(s * s, _LOG2_SERIES), (y - y_high) * e)
    whole = (large + small + _ROUNDER) - _ROUNDER
    fraction = _series((large - whole) + small, _EXP2_SERIES)
    # Two factors, so that overflow gives infinity and underflow is gradual.
    whole = whole.larger(-2000.0).smaller(2000.0)
    half = (whole * 0.5 + _ROUNDER) - _ROUNDER
    result = fraction * _two_to(half) * _two_to(whole - half)
    result.where(x.compare(">", 0.0), 0.0).store(values, start)


@instruction(float, int)
def power_of_two(emit: Emitter, exponent: Any) -> Any:
    """For an exponent from -1022 to 1023."""
    builder = emit.builder
    return builder.bitcast(builder.shl(builder.add(exponent, I64(1023)), I64(52)), F64)


@kernel
def raise_to(values: Floats, count: int, exponent: float) -> None:
    """values[:count] **= exponent, but 0 stays 0. The span is padded to a multiple of eight."""
    if exponent == 0.5:
        for i in range(count):
            values[i] = math.sqrt(values[i])
    elif exponent != 1.0:
        for line in range((count + FAN - 1) >> 3):
            _raise_line(values, line * FAN, count, exponent)
