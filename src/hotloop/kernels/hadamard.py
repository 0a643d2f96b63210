"""Rotates vectors by a Hadamard matrix, which spreads a few large values over all the others, as in QuaRot.

If both sides of a dot product are rotated, it only grows by the matrix's size. Each side then rounds with far less
error, since no outlier sets its scale. The rotation takes only sums and differences, in a fixed order.
"""

from collections.abc import Sequence

from hotloop.lang.primitives import fma
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value

# Values first change sign by this arbitrary pattern. Otherwise a vector with a mean would become one large value.
SIGNS = tuple(1 - 2 * (0x9E3779B97F4A7C15 >> bit & 1) for bit in range(64))


def hadamard(k: Tracer, vectors: Sequence[Value]) -> list[Value]:
    """Multiplies the values of these vectors, whose number is a power of two, by Sylvester's Hadamard matrix."""
    result, lanes = list(vectors), vectors[0].type.lanes
    for step in _powers_below(lanes):
        signs = k.constant(vectors[0].type, [-1 if lane & step else 1 for lane in range(lanes)])
        result = [fma(k, v, signs, v.shuffle(lane ^ step for lane in range(lanes))) for v in result]
    for step in _powers_below(len(result)):
        result = [result[n ^ step] - v if n & step else v + result[n ^ step] for n, v in enumerate(result)]
    return result


def rotate(k: Tracer, vectors: Sequence[Value]) -> list[Value]:
    """Applies `SIGNS`, and then `hadamard`."""
    return hadamard(k, _signed(k, vectors))


def rotate_back(k: Tracer, vectors: Sequence[Value]) -> list[Value]:
    """Undoes `rotate`, but for a factor: both in turn multiply the values by their number."""
    return _signed(k, hadamard(k, vectors))


def _signed(k: Tracer, vectors: Sequence[Value]) -> list[Value]:
    type = vectors[0].type
    signs = [[SIGNS[(n * type.lanes + lane) % len(SIGNS)] for lane in range(type.lanes)] for n in range(len(vectors))]
    return [vector * k.constant(type, own) for vector, own in zip(vectors, signs, strict=True)]


def _powers_below(limit: int) -> list[int]:
    return [1 << bit for bit in range(limit.bit_length() - 1)]
