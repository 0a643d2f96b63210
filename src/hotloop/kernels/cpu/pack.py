"""Turns a checkpoint's rows into panels, quantising them on the way. A task packs one panel, a row per lane.

Widths are arguments here, so that one kernel packs every matrix of a model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from hotloop.abi.dtypes import DType
from hotloop.kernels.formats import GROUP, LINE, PANEL, WORD_LENGTH, Floats, Quantized, Rotated, Words
from hotloop.kernels.scale_rows import scaling
from hotloop.lang.maths import nearest_integer, rounded
from hotloop.lang.primitives import HALF_MAX, fma, from_half, sqrt, storage_type, to_half, widen
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32, i32, u8, u16
from hotloop.lang.vectors import absolute, any_lane, clamp, is_finite, minimum, where

UNUSABLE_WEIGHT = 1  # the status for NaN, infinity, or a value whose scale exceeds float16


@dataclass(frozen=True)
class Pack:
    """Keeps floats as they are, and rounds a quantised weight to its nearest step."""

    dtype: DType
    format: Quantized | Words | Floats

    def trace(self, k: Tracer) -> None:
        panel, format = SourcePanel(k, self.dtype), self.format
        values = k.workspace(f32, GROUP * PANEL)
        if isinstance(format, Words):
            _pack_words(k, panel, values)
            return
        with k.range(panel.groups) as group:
            panel.read(group, values)
            block = panel.block(group, GROUP // format.block_inputs * format.block_bytes)
            if isinstance(format, Floats):
                with k.range(0, GROUP * PANEL, PANEL) as offset:
                    (block.view(panel.stored.element) + offset).store((panel.stored + offset).load(PANEL))
            else:
                largest = absolute(extreme_of(k, values, format))
                half = to_half(k, largest / (format.zero - 1.0))
                # A subnormal scale can round far down, and would then clip the largest weights.
                half = half + (from_half(k, half) * (format.zero - 0.5) < largest).to(u16)
                (block + format.scales_offset).view(u16).store(half)
                inverse = reciprocal(from_half(k, half))
                write_quants(k, block, format, lambda column: column_at(values, column) * inverse)


def _pack_words(k: Tracer, panel: "SourcePanel", values: Pointer) -> None:
    """Reads the panel twice: once for the lengths of its rows, and once to round them."""
    group_bytes, squares = GROUP // 2 * LINE, k.variable(f32[PANEL], 0)
    with k.range(panel.groups) as group:
        panel.read(group, values)
        with k.range(GROUP) as column:
            squares.set(fma(k, column_at(values, column), column_at(values, column), squares))
    k.exit_if(any_lane(~is_finite(squares.get())), UNUSABLE_WEIGHT)
    out = panel.out + k.program_id * (panel.groups * group_bytes + 2 * LINE)
    units, inverse = scaling(sqrt(k, squares.get()), WORD_LENGTH)
    corrections = k.variable(i32[PANEL], 0)
    with k.range(panel.groups) as group:
        panel.read(group, values)
        with k.range(0, GROUP, 4) as column:
            quants = [nearest_integer(column_at(values, column + n) * inverse) for n in range(4)]
            lines = (out + group * group_bytes).view(i32) + column * (PANEL // 2)
            for n in 0, 1:
                (lines + n * PANEL).store(quants[2 * n] & 0xFFFF | quants[2 * n + 1] << 16)
            corrections.set(corrections + quants[0] * quants[2] + quants[1] * quants[3])
    end = out + panel.groups * group_bytes
    end.view(f32).store(units)
    (end + LINE).view(i32).store(corrections.get())


class SourcePanel:
    """Declares the arguments of a kernel that packs, and reads its task's rows."""

    def __init__(self, k: Tracer, dtype: DType) -> None:
        self._k, self._dtype = k, dtype
        self._source, self.out = k.input("source", storage_type(dtype)), k.output("out", u8)
        self._inputs = k.scalar("inputs")
        self.groups = (self._inputs + GROUP - 1) // GROUP
        self.stored = k.workspace(storage_type(dtype), GROUP * PANEL)

    def block(self, group: Value, group_bytes: int) -> Pointer:
        """Returns where a group goes, in a format that has nothing but blocks."""
        return self.out + (self._k.program_id * self.groups + group) * group_bytes

    def read(self, group: Value, values: Pointer) -> None:
        """Transposes a group into `stored`, and as float32 into `values`. Past the row's end it reads zeros."""
        k, stored = self._k, self.stored
        with k.range(GROUP) as column:
            (stored + column * PANEL).store(k.constant(stored.element[PANEL], 0))
        with k.range(PANEL) as lane:
            row = self._source + (k.program_id * PANEL + lane) * self._inputs + group * GROUP
            with k.range(minimum(self._inputs - group * GROUP, GROUP)) as column:
                stored[column * PANEL + lane] = row[column]
        with k.range(GROUP) as column:
            weights = widen(k, column_at(stored, column), self._dtype)
            k.exit_if(any_lane(~is_finite(weights)), UNUSABLE_WEIGHT)
            (values + column * PANEL).store(weights)


def column_at(columns: Pointer, index: Index) -> Value:
    return (columns + index * PANEL).load(PANEL)


def extreme_of(k: Tracer, values: Pointer, format: Quantized | Rotated) -> Value:
    """Returns each row's weight of the largest magnitude in a group."""
    extreme = k.variable(f32[PANEL], 0)
    with k.range(GROUP) as column:
        weights = column_at(values, column)
        extreme.set(where(absolute(weights) > absolute(extreme), weights, extreme))
    k.exit_if(any_lane(~(absolute(extreme) <= HALF_MAX * (format.zero - 1))), UNUSABLE_WEIGHT)
    return extreme.get()


def nearest_quants(steps: Value, format: Quantized | Rotated) -> Value:
    return rounded(clamp(steps, -format.zero, format.zero - 1))


def write_quants(k: Tracer, block: Pointer, format: Quantized | Rotated, steps: Callable[[Index], Value]) -> None:
    """Rounds each column of a group, and writes the block's lines."""
    per_line = 32 // format.bits
    with k.range(GROUP // per_line) as line:
        fields = []
        for n in range(per_line):
            quants = nearest_integer(clamp(steps(line * per_line + n), -format.zero, format.zero - 1)) + format.zero
            fields.append(quants << 8 * (n % 4) + format.bits * (n // 4))
        (block + line * LINE).view(i32).store(reduce(or_, fields))


def reciprocal(value: Value) -> Value:
    return where(absolute(value) > 1e-30, 1.0 / value, 0.0)
