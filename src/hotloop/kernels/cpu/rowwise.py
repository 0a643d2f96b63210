"""Kernels that treat each row alone: embedding, normalisation, elementwise arithmetic and selection."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from hotloop.core.batch import SampleField
from hotloop.core.sizes import round_up
from hotloop.kernels.cpu.rows import FloatInput, RowFormat, RowWriter
from hotloop.kernels.epilogue import Expression, Leaf, count, evaluate
from hotloop.kernels.formats import GROUP, LINE, PANEL, Floats, Matrix
from hotloop.lang.primitives import fma, from_half, sqrt, storage_type, widen
from hotloop.lang.tracer import Tracer
from hotloop.lang.types import f32, i32, i64, u8, u16, u32
from hotloop.lang.values import Pointer, Value
from hotloop.lang.vectors import concatenate, minimum, total

TASK_ROWS = 8


def task_rows(k: Tracer) -> AbstractContextManager[Value]:
    return k.loop(k.task * TASK_ROWS, minimum(k.rows, (k.task + 1) * TASK_ROWS))


class Terms:
    """Declares and reads the operands and vectors of an expression."""

    def __init__(self, k: Tracer, expression: Expression, width: int) -> None:
        self._operands = [FloatInput(k, f"operand{n}", width) for n in range(count(expression, "operand"))]
        self._vectors = [k.input(f"vector{n}", f32, round_up(width, GROUP)) for n in range(count(expression, "vector"))]

    def load(self, leaf: Leaf, row: Value, column: Value) -> Value:
        source = self._operands[leaf.index][row] if leaf.kind == "operand" else self._vectors[leaf.index]
        return (source + column).load(GROUP)


@dataclass(frozen=True)
class Elementwise:
    expression: Expression
    width: int
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        terms, writer = Terms(k, self.expression, self.width), RowWriter(k, self.outputs, self.width)
        with task_rows(k) as row, k.loop(writer.groups) as group:
            writer.store(row, group, evaluate(k, self.expression, lambda leaf: terms.load(leaf, row, group * GROUP)))


@dataclass(frozen=True)
class RmsNorm:
    width: int
    epsilon: float
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        x, writer = FloatInput(k, "x", self.width), RowWriter(k, self.outputs, self.width)
        weight = k.input("weight", f32, writer.groups * GROUP)
        with task_rows(k) as row:
            squares = k.variable(f32[GROUP], 0)
            with k.loop(writer.groups) as group:
                values = (x[row] + group * GROUP).load(GROUP)
                squares.set(fma(k, values, values, squares))
            factor = 1.0 / sqrt(k, total(squares.get()) / self.width + self.epsilon)
            with k.loop(writer.groups) as group:
                values = (x[row] + group * GROUP).load(GROUP)
                writer.store(row, group, values * factor * (weight + group * GROUP).load(GROUP))


@dataclass(frozen=True)
class Select:
    """Copies the row of each sample."""

    width: int
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        x, writer = FloatInput(k, "x", self.width, indexed_by_row=False), RowWriter(k, self.outputs, self.width)
        samples = k.input("samples", i32, per_row=len(SampleField))
        with task_rows(k) as row:
            writer.copy(row, x[samples[row * len(SampleField) + SampleField.ROW]])


@dataclass(frozen=True)
class Embed:
    """Reads rows of a packed matrix, so that a tied model keeps one copy of its vocabulary."""

    matrix: Matrix
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        matrix = self.matrix
        weight, tokens = k.input("weight", u8, matrix.size), k.input("tokens", i32, per_row=1)
        writer = RowWriter(k, self.outputs, matrix.inputs)
        group_bytes = matrix.panel_bytes // writer.groups
        with task_rows(k) as row:
            token = tokens[row].to(i64)
            with k.loop(writer.groups) as group:
                blocks = weight + matrix.panel_offset(token) + group * group_bytes
                writer.store(row, group, self._gather(k, blocks, token % PANEL))

    def _gather(self, k: Tracer, blocks: Pointer, lane: Value) -> Value:
        format = self.matrix.format
        if isinstance(format, Floats):
            stored = blocks.view(storage_type(format.dtype)) + lane
            return widen(k, concatenate([stored[n * PANEL] for n in range(GROUP)]), format.dtype)
        lines = [(blocks + offset).view(u32)[lane] for offset in range(0, format.scales_offset, LINE)]
        quads = [line >> shift for line in lines for shift in range(0, 8, format.bits)]
        quants = concatenate(quads).view(u8).to(i32) & (1 << format.bits) - 1
        return (quants - format.zero).to(f32) * from_half(k, (blocks + format.scales_offset).view(u16)[lane])
