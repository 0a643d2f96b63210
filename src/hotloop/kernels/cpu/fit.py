"""Quantises a panel to 4 bits so that its products change little, by what `Correlate` found of the matrix's inputs."""

from dataclasses import dataclass
from functools import reduce
from operator import add

from hotloop.abi.dtypes import DType
from hotloop.kernels.blocks import find_block
from hotloop.kernels.cpu.correlate import MAX_SPAN, STRIDE
from hotloop.kernels.cpu.pack import SourcePanel, column_at, extreme_of, nearest_quants, reciprocal, write_quants
from hotloop.kernels.formats import GROUP, PANEL, ROTATED_Q4, RUN, Matrix, Quantized, Rotated, rotation_size
from hotloop.kernels.hadamard import SIGNS
from hotloop.lang.maths import nearest_integer, rounded
from hotloop.lang.primitives import fma, from_half, to_half
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, f32, i8, i32, i64, u8, u16
from hotloop.lang.vectors import absolute, clamp, maximum, minimum, where

_CHAINS = 4  # independent sums, to hide the latency of FMA
# The search maps a group's extreme weight to each of these quants in turn. Past -8 it is clipped, for finer steps.
_FIRST_TRIAL, _TRIAL_STEP, _TRIALS = -9.0, 0.2, 11
_WHOLE_TRIALS = 6  # of whole-number scales: four that put a group's extreme near -8, and two that put it near 7


@dataclass(frozen=True)
class Fit:
    """The kernel. It chooses a span's scales, and then rounds its columns so that each undoes the errors before it."""

    dtype: DType
    format: Quantized | Rotated

    def trace(self, k: Tracer) -> None:
        source, format, span = SourcePanel(k, self.dtype), self.format, k.scalar("span")
        orders, costs, feedback = k.input("order", i32), k.input("costs", f32), k.input("feedback", f32)
        values, errors = (k.workspace(f32, MAX_SPAN * PANEL) for _ in range(2))
        scales, inverses = (k.workspace(f32, MAX_SPAN // GROUP * PANEL) for _ in range(2))
        importance = k.workspace(f32, MAX_SPAN)
        panel = _RotatedPanel(k, source, values) if isinstance(format, Rotated) else _Panel(k, source, format)
        with k.range((panel.groups * GROUP + span - 1) // span) as index:
            first, start = index * span, index * span // GROUP
            count = minimum(panel.groups * GROUP - first, span)
            with k.range(count) as position:
                importance[orders[first + position]] = costs[first + position]
                (errors + position * PANEL).store(k.constant(f32[PANEL], 0))
            panel.read(start, count // GROUP, values)
            with k.range(count // GROUP) as group:
                scale = panel.choose_scale(start + group, values + group * (GROUP * PANEL), importance + group * GROUP)
                (scales + group * PANEL).store(scale)
                (inverses + group * PANEL).store(reciprocal(scale))

            with k.range(count) as step:
                position = count - 1 - step
                column, factors = orders[first + position].to(i64), feedback + (first + position) * STRIDE
                sums = [k.variable(f32[PANEL], 0) for _ in range(_CHAINS)]
                with k.range(position // _CHAINS * _CHAINS, count, _CHAINS) as done:
                    for n, own_sum in enumerate(sums):
                        own_sum.set(fma(k, column_at(errors, done + n), factors[done + n], own_sum))
                weights = column_at(values, column)
                quants = nearest_quants((weights + reduce(add, sums)) * column_at(inverses, column // GROUP), format)
                (errors + position * PANEL).store(weights - quants * column_at(scales, column // GROUP))
                (values + column * PANEL).store(quants)

            with k.range(count // GROUP) as group:
                write_quants(k, panel.block(start + group), format, lambda n: column_at(values, group * GROUP + n))


def shape_arguments(matrix: Matrix) -> dict[str, int]:
    """Returns the arguments that tell a packing kernel the matrix's shape."""
    arguments = {"inputs": matrix.in_features}
    if isinstance(matrix.format, Rotated):
        arguments |= {"rotation": rotation_size(matrix.in_features), "panel_bytes": matrix.panel_bytes}
    return arguments


class _Panel:
    """A panel whose groups each have a float16 scale."""

    def __init__(self, k: Tracer, source: SourcePanel, format: Quantized) -> None:
        self._k, self._source, self._format, self.groups = k, source, format, source.groups

    def block(self, group: Value) -> Pointer:
        return self._source.block(group, self._format.block_bytes)

    def read(self, first: Value, groups: Value, values: Pointer) -> None:
        with self._k.range(groups) as group:
            self._source.read(first + group, values + group * (GROUP * PANEL))

    def choose_scale(self, group: Value, values: Pointer, importance: Pointer) -> Value:
        half = to_half(self._k, _search_scale(self._k, values, importance, self._format))
        (self.block(group) + self._format.scales_offset).view(u16).store(half)
        return from_half(self._k, half)


class _RotatedPanel:
    """A panel in the `Rotated` format. A first pass finds each row's unit, which its largest group just fills."""

    def __init__(self, k: Tracer, source: SourcePanel, scratch: Pointer) -> None:
        self._k, self._source, self._size = k, source, k.scalar("rotation")
        self.groups = (source.groups + 1) & -2
        self._out = source.out + k.program_id * (panel_bytes := k.scalar("panel_bytes"))
        largest = k.variable(f32[PANEL], 0)
        with k.range(0, self.groups, 2) as pair, k.when(pair * GROUP % self._size == 0):
            self.read(pair, self._size // GROUP, scratch)
            with k.range(self._size // GROUP) as group:
                largest.set(maximum(largest, absolute(extreme_of(k, scratch + group * (GROUP * PANEL), ROTATED_Q4))))
        self._unit = largest * (1 / (ROTATED_Q4.zero * ROTATED_Q4.max_scale))
        (self._out + (panel_bytes - 4 * PANEL)).view(f32).store(self._unit)
        # The last head may have room for more scales than there are blocks.
        find_block(ROTATED_Q4, self._out, self.groups - 1).head.store(k.constant(u8[RUN * PANEL], 0))

    def block(self, group: Value) -> Pointer:
        return find_block(ROTATED_Q4, self._out, group).data

    def read(self, first: Value, groups: Value, values: Pointer) -> None:
        """Reads whole rotations of columns and rotates them as `hadamard.rotate` does, but divides by their size."""
        k, signs = self._k, sum(1 << bit for bit, sign in enumerate(SIGNS) if sign < 0)
        with k.range(groups) as group:
            self._source.read(first + group, values + group * (GROUP * PANEL))
        with k.range(groups * GROUP) as column:
            sign = 1 - 2 * (k.constant(i64, signs) >> column % len(SIGNS) & 1)
            (values + column * PANEL).store(column_at(values, column) * (sign.to(f32) / self._size.to(f32)))
        step = k.variable(i64, 1)
        with k.forever() as leave_if:
            leave_if(step == self._size)
            with k.range(groups * (GROUP // 2)) as pair:
                low = values + (pair + (pair & -step)) * PANEL
                one, other = low.load(PANEL), column_at(low, step)
                low.store(one + other)
                (low + step * PANEL).store(one - other)
            step.set(2 * step)

    def choose_scale(self, group: Value, values: Pointer, importance: Pointer) -> Value:
        k, format = self._k, ROTATED_Q4
        extreme = extreme_of(k, values, format)
        usual = rounded(absolute(extreme) * reciprocal(self._unit * format.zero))
        best, least_error = k.variable(f32[PANEL], 0), k.variable(f32[PANEL], float("inf"))
        with k.range(_WHOLE_TRIALS) as trial:
            size = clamp(usual + where(trial < 4, trial - 1, trial - 3).to(f32), 1.0, format.max_scale)
            scale = where((extreme > 0.0) ^ (trial >= 4).splat(PANEL), -size, size)
            inverse, error = reciprocal(scale * self._unit), k.variable(f32[PANEL], 0)
            with k.range(GROUP) as column:
                steps = column_at(values, column) * inverse
                miss = steps - nearest_quants(steps, format)
                error.set(fma(k, miss * importance[column], miss, error))
            better = error * (size * size) < least_error
            least_error.set(where(better, error * (size * size), least_error))
            best.set(where(better, scale, best))
        block = find_block(format, self._out, group)
        (block.head.view(i8) + block.number * PANEL).store(nearest_integer(best.get()).to(i8))
        return best * self._unit


def _search_scale(k: Tracer, values: Pointer, importance: Pointer, format: Quantized) -> Value:
    """Finds a group's best scale. Each trial rounds the group, then fits a scale by weighted least squares."""
    extreme = extreme_of(k, values, format)
    best, best_fit = k.variable(f32[PANEL], extreme / -format.zero), k.variable(f32[PANEL], 0)
    with k.range(_TRIALS) as trial:
        inverse = reciprocal(extreme) * (trial.to(f32) * _TRIAL_STEP + _FIRST_TRIAL)
        cross, norm = k.variable(f32[PANEL], 0), k.variable(f32[PANEL], 0)
        with k.range(GROUP) as column:
            quants = nearest_quants(column_at(values, column) * inverse, format)
            weighted = quants * importance[column]
            cross.set(fma(k, weighted, column_at(values, column), cross))
            norm.set(fma(k, weighted, quants, norm))
        scale = cross * reciprocal(norm.get())
        better = scale * cross > best_fit  # the error is a constant less this product
        best_fit.set(where(better, scale * cross, best_fit))
        best.set(where(better, scale, best))
    return best.get()
