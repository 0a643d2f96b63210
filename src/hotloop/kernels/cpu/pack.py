"""Turns a checkpoint's rows into panels, quantising them on the way. A task packs one panel, a row per lane."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

from hotloop.core.dtypes import DType
from hotloop.kernels.formats import GROUP, LINE, PANEL, Floats, Quantized, WeightFormat
from hotloop.lang.maths import nearest_integer, rounded
from hotloop.lang.primitives import HALF_MAX, fma, from_half, storage_type, to_half, widen
from hotloop.lang.tracer import Tracer
from hotloop.lang.types import f32, i32, u8, u16
from hotloop.lang.values import Pointer, Value
from hotloop.lang.vectors import absolute, any_lane, clamp, is_finite, minimum, where

UNUSABLE_WEIGHT = 1  # the status for NaN, infinity, or a value whose scale exceeds float16

# The search maps a group's extreme weight to each of these quants in turn. Past -8 it is clipped, for finer steps.
_FIRST_TRIAL, _TRIAL_STEP, _TRIALS = -9.0, 0.1, 21


@dataclass(frozen=True)
class Pack:
    """Widths are arguments here, so that one kernel packs every matrix of a model."""

    dtype: DType
    format: WeightFormat

    def trace(self, k: Tracer) -> None:
        stored = storage_type(self.dtype)
        source, out = k.input("source", stored), k.output("out", u8)
        inputs = k.scalar("inputs")
        groups = (inputs + GROUP - 1) // GROUP
        group_bytes = GROUP // self.format.block_inputs * self.format.block_bytes
        tile, values = k.workspace(stored, GROUP * PANEL), k.workspace(f32, GROUP * PANEL)
        with k.loop(groups) as group:
            with k.loop(GROUP) as column:
                (tile + column * PANEL).store(k.constant(stored[PANEL], 0))
            with k.loop(PANEL) as lane:
                row = source + (k.task * PANEL + lane) * inputs + group * GROUP
                with k.loop(minimum(inputs - group * GROUP, GROUP)) as column:
                    tile[column * PANEL + lane] = row[column]

            block = out + (k.task * groups + group) * group_bytes
            with k.loop(GROUP) as column:
                bits = (tile + column * PANEL).load(PANEL)
                weights = widen(k, bits, self.dtype)
                k.exit_if(any_lane(~is_finite(weights)), UNUSABLE_WEIGHT)
                if isinstance(self.format, Floats):
                    (block.view(stored) + column * PANEL).store(bits)
                else:
                    (values + column * PANEL).store(weights)
            if isinstance(self.format, Quantized):
                _quantize(k, values, self.format, block)


def _quantize(k: Tracer, values: Pointer, format: Quantized, block: Pointer) -> None:
    extreme = k.variable(f32[PANEL], 0)
    with k.loop(GROUP) as column:
        weights = (values + column * PANEL).load(PANEL)
        extreme.set(where(absolute(weights) > absolute(extreme), weights, extreme))
    k.exit_if(any_lane(absolute(extreme) > HALF_MAX * (format.zero - 1)), UNUSABLE_WEIGHT)

    if format.bits == 8:
        half = to_half(k, absolute(extreme) / 127.0)
        # A subnormal scale can round far down, and would then clip the largest weights.
        half = half + (from_half(k, half) * 127.5 < absolute(extreme)).to(u16)
    else:
        half = to_half(k, _search_scale(k, values, extreme.get(), format))
    (block + format.scales_offset).view(u16).store(half)

    inverse = _reciprocal(from_half(k, half))
    per_line = 32 // format.bits
    with k.loop(GROUP // per_line) as line:
        fields = []
        for n in range(per_line):
            scaled = (values + (line * per_line + n) * PANEL).load(PANEL) * inverse
            quants = nearest_integer(clamp(scaled, -format.zero, format.zero - 1)) + format.zero
            fields.append(quants << 8 * (n % 4) + format.bits * (n // 4))
        (block + line * LINE).view(i32).store(reduce(or_, fields))


def _reciprocal(value: Value) -> Value:
    return where(absolute(value) > 1e-30, 1.0 / value, 0.0)


def _search_scale(k: Tracer, values: Pointer, extreme: Value, format: Quantized) -> Value:
    """Each trial rounds the group, then fits a scale to those quants by least squares. The least error wins.

    Errors count for more on large weights: plain least squares shrinks them, which costs the model more.
    """
    importance = k.workspace(f32, GROUP * PANEL)
    squares = k.variable(f32[PANEL], 0)
    with k.loop(GROUP) as column:
        weights = (values + column * PANEL).load(PANEL)
        squares.set(fma(k, weights, weights, squares))
    with k.loop(GROUP) as column:
        weights = (values + column * PANEL).load(PANEL)
        (importance + column * PANEL).store(fma(k, weights, weights, squares * (1 / GROUP)))

    best, best_fit = k.variable(f32[PANEL], extreme / -format.zero), k.variable(f32[PANEL], 0)
    with k.loop(_TRIALS) as trial:
        inverse = _reciprocal(extreme) * (trial.to(f32) * _TRIAL_STEP + _FIRST_TRIAL)
        cross, norm = k.variable(f32[PANEL], 0), k.variable(f32[PANEL], 0)
        with k.loop(GROUP) as column:
            weights = (values + column * PANEL).load(PANEL)
            quants = rounded(clamp(weights * inverse, -format.zero, format.zero - 1))
            weighted = quants * (importance + column * PANEL).load(PANEL)
            cross.set(fma(k, weighted, weights, cross))
            norm.set(fma(k, weighted, quants, norm))
        scale = cross * _reciprocal(norm.get())
        better = scale * cross > best_fit  # the error is a constant less this product
        best_fit.set(where(better, scale * cross, best_fit))
        best.set(where(better, scale, best))
    return best.get()
