"""Turns a checkpoint's rows into panels, quantising them on the way. A task packs one panel, a row per lane.

Widths are arguments here, so that one kernel packs every matrix of a model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add, or_

from hotloop.abi.dtypes import DType
from hotloop.kernels.cpu.correlate import MAX_SPAN, STRIDE
from hotloop.kernels.formats import GROUP, LINE, PANEL, Floats, Quantized, WeightFormat
from hotloop.lang.maths import nearest_integer, rounded
from hotloop.lang.primitives import HALF_MAX, fma, from_half, storage_type, to_half, widen
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32, i32, i64, u8, u16
from hotloop.lang.vectors import absolute, any_lane, clamp, is_finite, minimum, where

UNUSABLE_WEIGHT = 1  # the status for NaN, infinity, or a value whose scale exceeds float16

# The search maps a group's extreme weight to each of these quants in turn. Past -8 it is clipped, for finer steps.
_FIRST_TRIAL, _TRIAL_STEP, _TRIALS = -9.0, 0.2, 11
_CHAINS = 4  # independent sums, to hide the latency of FMA


@dataclass(frozen=True)
class Pack:
    """Keeps floats as they are, and rounds a quantised weight to its nearest step."""

    dtype: DType
    format: WeightFormat

    def trace(self, k: Tracer) -> None:
        panel, format = _Panel(k, self.dtype, self.format), self.format
        values = k.workspace(f32, GROUP * PANEL)
        with k.range(panel.groups) as group:
            panel.read(group, values)
            if isinstance(format, Floats):
                with k.range(0, GROUP * PANEL, PANEL) as offset:
                    (panel.block(group).view(panel.stored.element) + offset).store((panel.stored + offset).load(PANEL))
            else:
                largest = absolute(_extreme(k, values, format))
                half = to_half(k, largest / (format.zero - 1.0))
                # A subnormal scale can round far down, and would then clip the largest weights.
                half = half + (from_half(k, half) * (format.zero - 0.5) < largest).to(u16)
                (panel.block(group) + format.scales_offset).view(u16).store(half)
                inverse = _reciprocal(from_half(k, half))
                _write_quants(k, panel.block(group), format, lambda column: _column(values, column) * inverse)


@dataclass(frozen=True)
class Fit:
    """Quantises so that the matrix's products change little, by what `Correlate` found of its inputs."""

    dtype: DType
    format: Quantized

    def trace(self, k: Tracer) -> None:
        panel, format, span = _Panel(k, self.dtype, self.format), self.format, k.scalar("span")
        orders, costs, feedback = k.input("order", i32), k.input("costs", f32), k.input("feedback", f32)
        values, errors = (k.workspace(f32, MAX_SPAN * PANEL) for _ in range(2))
        scales, inverses = (k.workspace(f32, MAX_SPAN // GROUP * PANEL) for _ in range(2))
        importance = k.workspace(f32, MAX_SPAN)
        with k.range((panel.groups * GROUP + span - 1) // span) as index:
            first, start = index * span, index * span // GROUP
            count = minimum(panel.groups * GROUP - first, span)
            with k.range(count) as position:
                importance[orders[first + position]] = costs[first + position]
                (errors + position * PANEL).store(k.constant(f32[PANEL], 0))
            with k.range(count // GROUP) as group:
                own = values + group * (GROUP * PANEL)
                panel.read(start + group, own)
                half = to_half(k, _search_scale(k, own, importance + group * GROUP, format))
                (panel.block(start + group) + format.scales_offset).view(u16).store(half)
                (scales + group * PANEL).store(from_half(k, half))
                (inverses + group * PANEL).store(_reciprocal(from_half(k, half)))

            with k.range(count) as step:
                position = count - 1 - step
                column, factors = orders[first + position].to(i64), feedback + (first + position) * STRIDE
                sums = [k.variable(f32[PANEL], 0) for _ in range(_CHAINS)]
                with k.range(position // _CHAINS * _CHAINS, count, _CHAINS) as done:
                    for n, own_sum in enumerate(sums):
                        own_sum.set(fma(k, _column(errors, done + n), factors[done + n], own_sum))
                weights = _column(values, column)
                aim = (weights + reduce(add, sums)) * _column(inverses, column // GROUP)
                quants = _nearest_quants(aim, format)
                (errors + position * PANEL).store(weights - quants * _column(scales, column // GROUP))
                (values + column * PANEL).store(quants)

            with k.range(count // GROUP) as group:
                _write_quants(k, panel.block(start + group), format, lambda n: _column(values, group * GROUP + n))


class _Panel:
    def __init__(self, k: Tracer, dtype: DType, format: WeightFormat) -> None:
        self._k, self._dtype = k, dtype
        self._source, self._out = k.input("source", storage_type(dtype)), k.output("out", u8)
        self._inputs = k.scalar("inputs")
        self._group_bytes = GROUP // format.block_inputs * format.block_bytes
        self.groups = (self._inputs + GROUP - 1) // GROUP
        self.stored = k.workspace(storage_type(dtype), GROUP * PANEL)

    def block(self, group: Value) -> Pointer:
        return self._out + (self._k.program_id * self.groups + group) * self._group_bytes

    def read(self, group: Value, values: Pointer) -> None:
        """Transposes a group into `stored`, and as float32 into `values`."""
        k, stored = self._k, self.stored
        with k.range(GROUP) as column:
            (stored + column * PANEL).store(k.constant(stored.element[PANEL], 0))
        with k.range(PANEL) as lane:
            row = self._source + (k.program_id * PANEL + lane) * self._inputs + group * GROUP
            with k.range(minimum(self._inputs - group * GROUP, GROUP)) as column:
                stored[column * PANEL + lane] = row[column]
        with k.range(GROUP) as column:
            weights = widen(k, _column(stored, column), self._dtype)
            k.exit_if(any_lane(~is_finite(weights)), UNUSABLE_WEIGHT)
            (values + column * PANEL).store(weights)


def _column(columns: Pointer, index: Index) -> Value:
    return (columns + index * PANEL).load(PANEL)


def _extreme(k: Tracer, values: Pointer, format: Quantized) -> Value:
    extreme = k.variable(f32[PANEL], 0)
    with k.range(GROUP) as column:
        extreme.set(where(absolute(_column(values, column)) > absolute(extreme), _column(values, column), extreme))
    k.exit_if(any_lane(absolute(extreme) > HALF_MAX * (format.zero - 1)), UNUSABLE_WEIGHT)
    return extreme.get()


def _nearest_quants(steps: Value, format: Quantized) -> Value:
    return rounded(clamp(steps, -format.zero, format.zero - 1))


def _write_quants(k: Tracer, block: Pointer, format: Quantized, steps: Callable[[Value], Value]) -> None:
    per_line = 32 // format.bits
    with k.range(GROUP // per_line) as line:
        fields = []
        for n in range(per_line):
            quants = nearest_integer(clamp(steps(line * per_line + n), -format.zero, format.zero - 1)) + format.zero
            fields.append(quants << 8 * (n % 4) + format.bits * (n // 4))
        (block + line * LINE).view(i32).store(reduce(or_, fields))


def _reciprocal(value: Value) -> Value:
    return where(absolute(value) > 1e-30, 1.0 / value, 0.0)


def _search_scale(k: Tracer, values: Pointer, importance: Pointer, format: Quantized) -> Value:
    """Finds a group's best scale. Each trial rounds the group, then fits a scale by weighted least squares."""
    extreme = _extreme(k, values, format)
    best, best_fit = k.variable(f32[PANEL], extreme / -format.zero), k.variable(f32[PANEL], 0)
    with k.range(_TRIALS) as trial:
        inverse = _reciprocal(extreme) * (trial.to(f32) * _TRIAL_STEP + _FIRST_TRIAL)
        cross, norm = k.variable(f32[PANEL], 0), k.variable(f32[PANEL], 0)
        with k.range(GROUP) as column:
            quants = _nearest_quants(_column(values, column) * inverse, format)
            weighted = quants * importance[column]
            cross.set(fma(k, weighted, _column(values, column), cross))
            norm.set(fma(k, weighted, quants, norm))
        scale = cross * _reciprocal(norm.get())
        better = scale * cross > best_fit  # the error is a constant less this product
        best_fit.set(where(better, scale * cross, best_fit))
        best.set(where(better, scale, best))
    return best.get()
