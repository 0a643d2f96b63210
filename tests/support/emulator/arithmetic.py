"""What a GPU computes in one instruction, and the host only with a library or with a second rounding."""

import math

from hotloop.lang.values import f32, f64, i64
from hotloop.lang.vectors import clamp, where

from support.emulator.routines import routine

_BELOW_FLOAT = (1 << 29) - 1  # the bits of a double's fraction that a float lacks


@routine(f32, i64, f32)
def exp2(k, site, x):
    exponent = clamp(x, -200.0, 200.0).to(f64)
    shifted = exponent + 1.5 * 2.0**52  # rounds it, and leaves the whole part in the low bits
    fraction, series = (exponent - (shifted - 1.5 * 2.0**52)) * math.log(2), 1.0
    for term in range(10, 0, -1):
        series = series * fraction * (1 / term) + 1.0
    result = (series * (shifted.view(i64) + 1023 << 52).view(f64)).to(f32)
    return where(result < 2.0**-126, 0.0, result)


def _types(lanes):
    return [f"<{lanes} x {scalar}>" if lanes else scalar for scalar in ("half", "float", "double", "i64")]


def double_to_half(lanes):
    """The IR of a function. Rounding to an odd float first makes the two roundings as good as one."""
    half, single, double, word = _types(lanes)
    below, above = (f"splat (i64 {mask})" if lanes else mask for mask in (_BELOW_FLOAT, ~_BELOW_FLOAT))
    return f"""
define internal {half} @double_to_half{lanes}({double} %x) nounwind {{
  %bits = bitcast {double} %x to {word}
  %lost = and {word} %bits, {below}
  %carried = add {word} %lost, {below}
  %sticky = or {word} %bits, %carried
  %kept = and {word} %sticky, {above}
  %odd = bitcast {word} %kept to {double}
  %single = fptrunc {double} %odd to {single}
  %result = fptrunc {single} %single to {half}
  ret {half} %result
}}"""


def half_fma(lanes):
    """The IR of a function, which needs `double_to_half`. Doubles hold every sum that could be near a tie."""
    half, single, double, _ = _types(lanes)
    widened = "".join(
        f"  %{x}32 = fpext {half} %{x} to {single}\n  %{x}64 = fpext {single} %{x}32 to {double}\n" for x in "abc"
    )
    return f"""
define internal {half} @half_fma{lanes}({half} %a, {half} %b, {half} %c) nounwind {{
{widened}
  %product = fmul {double} %a64, %b64
  %sum = fadd {double} %product, %c64
  %result = call {half} @double_to_half{lanes}({double} %sum)
  ret {half} %result
}}"""
