"""Provides selection and reduction over lanes, which give the same results on every target."""

from collections.abc import Callable, Iterator, Sequence
from operator import add

from hotloop.lang.values import Operand, Type, Value, constant, i32, u32, unify

LANES = 16  # Kernels reduce over this many lanes whatever the registers hold, which fixes the order of their sums.


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    first, second = unify(chosen, otherwise)
    if first.type.lanes == 1:
        first, second = first.splat(condition.type.lanes), second.splat(condition.type.lanes)
    return Value(first.builder, first.builder.select(condition.ir, first.ir, second.ir), first.type)


def maximum(value: Operand, floor: Operand) -> Value:
    """Returns the larger, or `value` if either is NaN."""
    first, second = unify(value, floor)
    return where(second > first, second, first)


def minimum(value: Operand, ceiling: Operand) -> Value:
    """Returns the smaller, or `value` if either is NaN."""
    first, second = unify(value, ceiling)
    return where(second < first, second, first)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def absolute(value: Value) -> Value:
    return (value.view(i32) & 0x7FFFFFFF).view(value.type[1])


def is_finite(value: Value) -> Value:
    return absolute(value).view(i32) < 0x7F800000


def halves(vector: Value) -> tuple[Value, Value]:
    half = vector.type.lanes // 2
    return vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))


def reduce(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Folds the upper half onto the lower until one lane is left. The length is a power of two."""
    while vector.type.lanes > 1:
        vector = combine(*halves(vector))
    return vector


def total(vector: Value) -> Value:
    return reduce(add, vector)


def any_lane(mask: Value) -> Value:
    return mask.view(Type("uint", mask.type.lanes)) != 0


def bit_lanes(bits: Value, lanes: int) -> Value:
    """Returns a mask whose lane i is true if bit i of the scalar is set."""
    return (constant(bits.builder, u32[lanes], [1 << lane for lane in range(lanes)]) & bits) != 0


def concatenate(parts: Sequence[Value]) -> Value:
    """Joins values of one type, whose number is a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(range(2 * low.type.lanes), high) for low, high in pairs]
    return parts[0]


def spans(width: int, lanes: int = LANES) -> Iterator[tuple[int, int]]:
    """Yields the start and length of each vector that covers `width` elements. The last may be short."""
    for start in range(0, width, lanes):
        yield start, min(lanes, width - start)
