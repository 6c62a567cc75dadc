"""Operations on the bits of a word, and on a whole cache line at once as portable LLVM vectors.

LLVM maps them to whatever the machine has: AVX-512, AVX2, SSE or NEON.
"""

from typing import Any

from llvmlite import ir

from pertools.native.structs import F64, I32, I64, Emitter, Floats, Int32s, Ints, instruction

FAN = 8  # float64 children of a tree node
WIDE = 16  # entries of a rank node


class Vector:
    """An LLVM vector with Python's operators. A scalar operand is put in every lane."""

    def __init__(self, emit: Emitter, value: Any) -> None:
        self.emit, self.builder, self.value = emit, emit.builder, value
        self.lanes, self.element = value.type.count, value.type.element

    @staticmethod
    def pointer(emit: Emitter, span: Any, start: Any, element: Any, lanes: int) -> Any:
        address = emit.pointer(span, start, 4 if element == I32 else 8, lanes)
        return emit.builder.bitcast(address, ir.VectorType(element, lanes).as_pointer())

    @classmethod
    def load(cls, emit: Emitter, span: Any, start: Any, element: Any, lanes: int) -> "Vector":
        return cls(emit, emit.builder.load(cls.pointer(emit, span, start, element, lanes), align=4))

    def store(self, span: Any, start: Any) -> None:
        pointer = self.pointer(self.emit, span, start, self.element, self.lanes)
        self.builder.store(self.value, pointer, align=4)

    def new(self, value: Any) -> "Vector":
        return Vector(self.emit, value)

    def like(self, other: Any) -> "Vector":
        if isinstance(other, Vector):
            return other
        if isinstance(other, int | float):
            return self.new(self.value.type([other] * self.lanes))
        if other.type != self.element:
            other = self.builder.trunc(other, self.element)
        first = self.new(self.builder.insert_element(self.value, other, I32(0)))
        return first.shuffle([0] * self.lanes)

    def shuffle(self, order: list[int], other: "Vector | None" = None) -> "Vector":
        """Lanes in a new order. Those of `other` are numbered after this vector's."""
        mask = ir.VectorType(I32, len(order))(order)
        return self.new(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def apply(self, name: str, other: Any) -> "Vector":
        return self.new(getattr(self.builder, name)(self.value, self.like(other).value))

    def __add__(self, other: Any) -> "Vector":
        return self.apply("fadd" if self.element == F64 else "add", other)

    def __sub__(self, other: Any) -> "Vector":
        return self.apply("fsub" if self.element == F64 else "sub", other)

    def __mul__(self, other: Any) -> "Vector":
        return self.apply("fmul", other)

    def __and__(self, other: Any) -> "Vector":
        return self.apply("and_", other)

    def __or__(self, other: Any) -> "Vector":
        return self.apply("or_", other)

    def compare(self, relation: str, other: Any) -> "Vector":
        test = self.builder.fcmp_ordered if self.element == F64 else self.builder.icmp_signed
        return self.new(test(relation, self.value, self.like(other).value))

    def where(self, condition: "Vector", otherwise: Any) -> "Vector":
        return self.new(
            self.builder.select(condition.value, self.value, self.like(otherwise).value)
        )

    def smaller(self, other: Any) -> "Vector":
        return self.where(self.compare("<", other), other)

    def larger(self, other: Any) -> "Vector":
        return self.where(self.compare(">", other), other)

    def view(self, element: Any) -> "Vector":
        return self.new(self.builder.bitcast(self.value, ir.VectorType(element, self.lanes)))

    def bits(self) -> Any:
        """A comparison's lanes as the low bits of an int64."""
        return self.builder.zext(self.builder.bitcast(self.value, ir.IntType(self.lanes)), I64)

    def lane(self, index: Any) -> Any:
        return self.builder.extract_element(self.value, index)

    def fold(self, combine: Any) -> Any:
        """Combine halves until one lane is left. The order is fixed, so a sum is reproducible."""
        rest = self
        while rest.lanes > 1:
            half = rest.lanes // 2
            low, high = rest.shuffle([*range(half)]), rest.shuffle([*range(half, 2 * half)])
            rest = combine(low, high)
        return rest.lane(I32(0))


def _lowest(emit: Emitter, bits: Any) -> Any:
    return emit.builder.cttz(bits, ir.IntType(1)(0))


def _highest(emit: Emitter, bits: Any) -> Any:
    return emit.builder.sub(I64(63), emit.builder.ctlz(bits, ir.IntType(1)(0)))


lowest_bit = instruction(int, int)(_lowest)
highest_bit = instruction(int, int)(_highest)  # -1 for no bit
count_bits = instruction(int, int)(lambda emit, bits: emit.builder.ctpop(bits))


@instruction(int, int, int)
def nth_bit(emit: Emitter, bits: Any, nth: Any) -> Any:
    """The position of the set bit that has `nth` set bits below it."""
    builder, position = emit.builder, I64(0)
    for width in (32, 16, 8, 4, 2, 1):
        below = builder.ctpop(builder.and_(builder.lshr(bits, position), I64((1 << width) - 1)))
        above = builder.sext(builder.icmp_signed(">=", nth, below), I64)
        nth = builder.sub(nth, builder.and_(above, below))
        position = builder.add(position, builder.and_(above, I64(width)))
    return position


@instruction(float, int)
def uniform(emit: Emitter, position: Any) -> Any:
    """The number in [0, 1) at this position of the SplitMix64 stream (Steele et al. 2014)."""
    builder = emit.builder
    bits = builder.mul(position, I64(0x9E3779B97F4A7C15))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, I64(shift))), I64(factor))
    whole = builder.sitofp(builder.lshr(bits, I64(11)), F64)
    return builder.fmul(whole, F64(2.0**-53))


@instruction(float, Floats, int)
def node_sum(emit: Emitter, level: Any, start: Any) -> Any:
    return Vector.load(emit, level, start, F64, FAN).fold(Vector.__add__)


@instruction(float, Floats, int)
def node_max(emit: Emitter, level: Any, start: Any) -> Any:
    return Vector.load(emit, level, start, F64, FAN).fold(Vector.larger)


@instruction(float, Floats, int)
def node_min(emit: Emitter, level: Any, start: Any) -> Any:
    """The smallest positive child, or 0: so untouched memory is an empty tree here too."""
    children, builder = Vector.load(emit, level, start, F64, FAN), emit.builder
    least = children.where(children.compare(">", 0.0), float("inf")).fold(Vector.smaller)
    return builder.select(builder.fcmp_ordered("<", least, F64(float("inf"))), least, F64(0))


@instruction(int, Floats, int, float)
def first_equal(emit: Emitter, level: Any, start: Any, value: Any) -> Any:
    return _lowest(emit, Vector.load(emit, level, start, F64, FAN).compare("==", value).bits())


def _transposed(rows: list[Vector]) -> list[Vector]:
    """Each square of as many lanes as there are rows, transposed."""
    lanes = rows[0].lanes
    for step in (step for step in (4, 2, 1) if step < len(rows)):
        low = [lane + lanes - step if lane & step else lane for lane in range(lanes)]
        high = [lane + lanes if lane & step else lane + step for lane in range(lanes)]
        rows = [
            rows[i & ~step].shuffle(high if i & step else low, rows[i | step])
            for i in range(len(rows))
        ]
    return rows


def _children(emit: Emitter, level: Any, firsts: list[Any]) -> list[Vector]:
    """A vector for each of the eight children, with a lane for each of these nodes."""
    children = []
    for child in range(0, FAN, len(firsts)):
        starts = (emit.builder.add(first, I64(child)) for first in firsts)
        children += _transposed([Vector.load(emit, level, at, F64, len(firsts)) for at in starts])
    return children


def _descend(emit: Emitter, level: Any, nodes: Any, targets: Any, start: Any, lanes: int) -> None:
    children = _children(emit, level, emit.ints(nodes, start, lanes))
    sums = [children]  # of single children, of pairs and of fours
    while len(sums[-1]) > 2:
        sums.append([a + b for a, b in zip(sums[-1][::2], sums[-1][1::2], strict=True)])
    node = Vector.load(emit, nodes, start, I64, lanes).apply("mul", FAN)
    target = Vector.load(emit, targets, start, F64, lanes)
    while sums:
        left, right = sums.pop()
        turn = target.compare(">=", left) & right.compare(">", 0.0)
        target = target - left.where(turn, 0.0)
        node = (node + (FAN << len(sums))).where(turn, node)
        halves = [(part[: len(part) // 2], part[len(part) // 2 :]) for part in sums]
        sums = [[b.where(turn, a) for a, b in zip(*pair, strict=True)] for pair in halves]
    node.store(nodes, start)
    target.store(targets, start)


@instruction(None, Floats, Ints, Floats, int)
def descend_eight(emit: Emitter, level: Any, nodes: Any, targets: Any, start: Any) -> None:
    """Move eight searches from their `nodes` to the children that hold their `targets`.

    A node is named by the index of its first child. Each lane is one search. It halves its node
    three times, and turns right only where there is mass, so no rounding can lead it into a child
    of zero mass.
    """
    # Eight lanes at once would not fit in narrower registers. The result is the same.
    lanes = FAN if "+avx512f" in emit.context.codegen().magic_tuple()[2] else FAN // 2
    for first in range(0, FAN, lanes):
        _descend(emit, level, nodes, targets, emit.builder.add(start, I64(first)), lanes)


def lane_numbers(emit: Emitter, element: Any, lanes: int) -> Vector:
    return Vector(emit, ir.VectorType(element, lanes)([*range(lanes)]))


@instruction(None, Int32s, int, int)
def add_from(emit: Emitter, counts: Any, cell: Any, change: Any) -> None:
    """Add to one running count of a rank node, and to those after it."""
    start, lane = emit.builder.and_(cell, I64(-WIDE)), emit.builder.and_(cell, I64(WIDE - 1))
    old = Vector.load(emit, counts, start, I32, WIDE)
    (old + change).where(lane_numbers(emit, I32, WIDE).compare(">=", lane), old).store(
        counts, start
    )


@instruction(None, Int32s, int)
def clear_lanes(emit: Emitter, lanes: Any, bits: Any) -> None:
    """Set to 0 those of a rank node's 16 lanes that `bits` names."""
    old = Vector.load(emit, lanes, I64(0), I32, WIDE)
    named = (old.like(bits).apply("lshr", lane_numbers(emit, I32, WIDE)) & 1).compare("==", 1)
    old.like(0).where(named, old).store(lanes, I64(0))


def _insert(emit: Emitter, lanes: Any, lane: Any, gap: Any, value: Any) -> None:
    old = Vector.load(emit, lanes, I64(0), F64 if value.type == F64 else I32, WIDE)
    index = lane_numbers(emit, I32, WIDE)
    up, down = old.shuffle([0, *range(WIDE - 1)]), old.shuffle([*range(1, WIDE), 0])
    new = up.where(index.compare(">", lane) & index.compare("<=", gap), old)
    new = down.where(index.compare("<", lane) & index.compare(">=", gap), new)
    old.like(value).where(index.compare("==", lane), new).store(lanes, I64(0))


# Each puts a value in one of a rank node's 16 lanes, whose neighbours move toward the lane `gap`.
insert_float = instruction(None, Floats, int, int, float)(_insert)
insert_int = instruction(None, Int32s, int, int, int)(_insert)


def _lanes_that_are(relation: str, span: Any, scalar: Any) -> Any:
    def body(emit: Emitter, lanes: Any, value: Any) -> Any:
        element = F64 if value.type == F64 else I32
        return Vector.load(emit, lanes, I64(0), element, WIDE).compare(relation, value).bits()

    return instruction(int, span, scalar)(body)


# Each compares the 16 lanes of a rank node with one value, and gives the answers as bits.
floats_above, floats_at_least = (
    _lanes_that_are(relation, Floats, float) for relation in (">", ">=")
)
ints_equal, ints_above = (_lanes_that_are(relation, Int32s, int) for relation in ("==", ">"))
