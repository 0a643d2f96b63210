"""Writes out elementary functions, so that they vectorise and give the same bits under any C library."""

import math
from collections.abc import Sequence

from hotloop.lang.primitives import fma
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, f32, i32
from hotloop.lang.vectors import absolute, clamp, maximum, where

_ROUNDER = 1.5 * 2**23  # Adding this leaves a float32's nearest integer in its low bits.
_LN2_HIGH = 0.693359375  # Few enough bits that a multiple of it is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP2 = 1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274  # minimax, from -0.5 to 0.5
_ROUGH_EXP2 = 1.0, 0.69328293, 0.24221096, 0.05500893
# This is a minimax fit to the logarithm of the normal distribution's tail. It keeps falling, so it needs no bound.
_LOG2_TAIL = -1.00003768, -1.15078756, -0.459992913, -0.0518270635, 0.00708446866, -0.000473301537


def rounded(x: Value) -> Value:
    """Returns the nearest whole float32, with ties to even, for |x| < 2^22."""
    return x + _ROUNDER - _ROUNDER


def nearest_integer(x: Value) -> Value:
    """Returns `rounded` as i32. Unlike a conversion, it is defined for NaN too."""
    return (x + _ROUNDER).view(i32) - 0x4B400000


def word_pairs(k: Tracer, low: Value, high: Value, factor: Value | float) -> Value:
    """Rounds `low` and `high` times `factor` to integers, as the halves of i32 lanes. They must fit 16 bits."""
    low, high = (fma(k, half, factor, _ROUNDER).view(i32) for half in (low, high))
    return low & 0xFFFF | high << 16


def polynomial(k: Tracer, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial whose coefficients run from the constant term up."""
    result = k.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(k, result, x, coefficient)
    return result


def exp(k: Tracer, x: Value) -> Value:
    """Returns e^x to a relative error of 3e-7. It gives 0 below -87, and exp(88) above 88."""
    bounded = clamp(x, -87.0, 88.0)
    shifted = fma(k, bounded, math.log2(math.e), _ROUNDER)
    octave = shifted - _ROUNDER
    rest = fma(k, octave, -_LN2_LOW, fma(k, octave, -_LN2_HIGH, bounded))
    power = ((shifted.view(i32) + 127) << 23).view(f32)
    return where(x < -87.0, 0.0, polynomial(k, rest, [1 / math.factorial(n) for n in range(7)]) * power)


def exp2(k: Tracer, x: Value, series: Sequence[float] = _EXP2) -> Value:
    """Returns 2^x for x <= 0, as closely as `exp` in two thirds of its time. It gives 1 at 0, and 0 from -127 down."""
    bounded = maximum(x, -127.0)
    shifted = bounded + (_ROUNDER + 127)
    return polynomial(k, bounded - (shifted - (_ROUNDER + 127)), series) * (shifted.view(i32) << 23).view(f32)


def rough_exp2(k: Tracer, x: Value, factor: float) -> Value:
    """Returns `factor` times 2^x as `exp2` does, but only to a relative error of 1e-4."""
    return exp2(k, x, [factor * term for term in _ROUGH_EXP2])


def log(k: Tracer, x: Value) -> Value:
    """Returns the natural logarithm of a positive, normal x."""
    octave = (x.view(i32) - 0x3F3504F3) >> 23  # centres the mantissa on 1: from sqrt(1/2) to sqrt(2)
    mantissa = (x.view(i32) - (octave << 23)).view(f32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * polynomial(k, ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    return fma(k, octave.to(f32), math.log(2), series)


def tanh(k: Tracer, x: Value) -> Value:
    return 1.0 - 2.0 / (exp(k, x + x) + 1.0)


def sigmoid(k: Tracer, x: Value) -> Value:
    return 1.0 / (exp(k, -x) + 1.0)


def silu(k: Tracer, x: Value) -> Value:
    return x / (exp(k, -x) + 1.0)


def gelu_tanh(k: Tracer, x: Value) -> Value:
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (exp(k, x * fma(k, x * x, 0.044715 * scale, scale)) + 1.0)


def gelu(k: Tracer, x: Value) -> Value:
    """Returns x times the normal distribution function, to within 5e-7."""
    return fma(k, -absolute(x), exp2(k, polynomial(k, absolute(x), _LOG2_TAIL)), maximum(x, 0.0))


def cos_sin(k: Tracer, angle: Value) -> tuple[Value, Value]:
    """Returns the cosine and sine of a float64 angle. A long context turns through too many radians for float32."""
    turns = angle * (1 / math.tau)
    rest = (turns - (turns + 1.5 * 2**52 - 1.5 * 2**52)) * math.tau
    square = rest * rest
    cosine = polynomial(k, square, [(-1) ** n / math.factorial(2 * n) for n in range(12)])
    return cosine, rest * polynomial(k, square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(12)])
