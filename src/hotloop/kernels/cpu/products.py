"""Emits the innermost loop of the matmul, a tile of weight vectors times tokens, for each kind of arithmetic.

Every kind adds to its sums in ascending order of input, so a tile's shape never changes a bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import TypeAlias

from hotloop.kernels.blocks import WeightBlock, read_factors, read_quants, table_values
from hotloop.kernels.formats import GROUP, LINE, PANEL, Floats, Quantized, WeightFormat
from hotloop.kernels.rows import FLOAT_ROWS, QuantizedRows, RowFormat
from hotloop.lang import primitives as p
from hotloop.lang.target import Target
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Type, Value, f32, i8, i16, i32, u8, u16

Weights: TypeAlias = Callable[[int, int], Value]  # (vector of the tile, operand of the block) -> a register
Blocks: TypeAlias = AbstractContextManager[tuple[Weights, Sequence[Pointer]]]  # a loop: weights and each token's block
Cells: TypeAlias = Sequence[Sequence[Pointer]]  # [token][vector]: where the float32 sums live


class Product(ABC):
    """One kind of arithmetic: how a packed block becomes operands of one register each, and how they are multiplied."""

    rows: RowFormat
    row_block_bytes: int  # of activations, per block of weights
    operands: Sequence[Type]  # the element type of each

    @abstractmethod
    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        """Loads one operand of a block."""

    @abstractmethod
    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        """Emits the loop over blocks, and adds its products to the cells."""


def product_for(format: WeightFormat, target: Target) -> Product:
    if isinstance(format, Floats):
        return FloatProduct(format)
    if target.byte_dot == "quads":
        return IntegerProduct(format, quant=i8, sums=i32)
    if target.byte_dot == "signed quads":
        return IntegerProduct(format, quant=i8, sums=i32, signed=True)
    if target.byte_dot == "pairs" and GROUP // format.parts // 2 * format.zero * 127 < 2**15:  # half a part's products
        return IntegerProduct(format, quant=i8, sums=i16)
    return IntegerProduct(format, quant=i16, sums=i32)


def in_register_order(rows: int, vectors: int) -> list[tuple[int, int]]:
    """Orders a tile's cells so that, if operands load at first use, only the shorter side waits in registers."""
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    return cells if vectors <= rows else sorted(cells, key=lambda cell: cell[1])


class FloatProduct(Product):
    """Multiplies unquantised weights with one FMA per input, and keeps the sums in registers."""

    def __init__(self, format: Floats) -> None:
        self._format = format
        self.rows, self.row_block_bytes = FLOAT_ROWS, 4 * format.block_inputs
        self.operands = [f32] * format.block_inputs

    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        stored = block.data.view(p.storage_type(self._format.dtype)) + (operand * PANEL + first_lane)
        return p.widen(k, stored.load(k.target.lanes), self._format.dtype)

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        lanes = k.target.lanes
        sums = [[k.variable(f32[lanes], cell.load(lanes)) for cell in row] for row in cells]
        with blocks as (weights, activations):
            for step in range(len(self.operands)):
                column = [weights(v, step) for v in range(len(cells[0]))]
                for t, activation in enumerate(activations):
                    x = activation.view(f32)[step].splat(lanes)
                    for v, weight in enumerate(column):
                        sums[t][v].set(p.pin(k, p.fma(k, weight, x, sums[t][v])))
        for cell, total in zip(chain(*cells), chain(*sums), strict=True):
            cell.store(total)


@dataclass
class IntegerProduct(Product):
    """Takes an exact integer dot product per part of a group, then one FMA. The float sums stay in the cache."""

    format: Quantized
    quant: Type
    sums: Type
    signed: bool = False  # whether the instruction takes weights as i8

    def __post_init__(self) -> None:
        self._centred = self.signed and self.format.bits == 8  # narrower quants fit i8 as they are
        zero, parts, offset = 0 if self._centred else self.format.zero, self.format.parts, self.format.offset
        self.rows = self._rows = QuantizedRows(self.quant, self.sums, zero, parts, offset)
        self.row_block_bytes = self._rows.group_bytes
        self._steps = GROUP * self.quant.size // 4  # each takes 32 bits of activations
        weights = u8 if self.quant == i8 and not self.signed else self.quant
        self.operands = [weights] * self._steps + [f32] * (parts + offset)

    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        format, lanes = self.format, k.target.lanes

        def factors(index: int) -> Value:
            return read_factors(k, format, block, index, first_lane, lanes)

        def line(index: int) -> Value:
            return (block.data + (index * LINE + 4 * first_lane)).view(u16).load(2 * lanes)

        if operand == self._steps + format.parts:  # the offset gives back the zero point that the products take off
            return p.fma(k, factors(0), float(format.zero), factors(format.parts))
        if operand >= self._steps:
            return factors(operand - self._steps)
        quad, odd = divmod(operand, self.quant.size)
        if format.table:  # as bytes, so that the even and the odd ones share the work
            values = table_values(k, format, read_quants(format, line, quad, u8))
            return (values.view(u16) >> 8 * odd & 0xFF if self.quant == i16 else values).view(self.operands[0])
        quants = read_quants(format, line, quad, self.operands[0], odd)
        return quants - format.zero if self._centred else quants

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        lanes, rows, parts = k.target.lanes, self._rows, self.format.parts

        def broadcast(activation: Pointer, offset: int, element: Type) -> Value:
            return (activation + offset).view(i32)[0].splat(lanes).view(element)

        @cache
        def sixteen_quants(token: int, offset: int) -> Value:
            return (activations[token] + offset).view(i32).load(4)

        @cache
        def quants(token: int, step: int) -> Value:
            if self.signed:  # Arm's instruction picks its four from a register
                return sixteen_quants(token, step // 4 * 16).shuffle([step % 4] * lanes).view(i8)
            return broadcast(activations[token], 4 * step, self.quant)

        def add_part(part: int, weight: Weights) -> None:
            starts = [broadcast(x, rows.correction_offset + 4 * part, self.sums) for x in activations]
            dots = {(t, v): starts[t] for t, v in tile}
            for step in range(part * self._steps // parts, (part + 1) * self._steps // parts):
                for t, v in tile:
                    dots[t, v] = self._dot(k, dots[t, v], weight(v, step), quants(t, step))
            word = cache(lambda t, offset: broadcast(activations[t], offset, f32))
            for (t, v), dot in dots.items():
                exact = p.dot_word_pairs(k, dot, k.constant(dot.type, 1)) if self.sums == i16 else dot
                scale = weight(v, self._steps + part) * word(t, rows.scale_offset)
                cell = p.fma(k, exact.to(f32), scale, cells[t][v].load(lanes))
                if self.format.offset:
                    cell = p.fma(k, weight(v, self._steps + parts), word(t, rows.total_offset), cell)
                cells[t][v].store(cell)

        tile = in_register_order(len(cells), len(cells[0]))
        with blocks as (weights, activations):
            for part in range(parts):
                add_part(part, cache(weights))

    def _dot(self, k: Tracer, sums: Value, weights: Value, x: Value) -> Value:
        if self.quant == i16:
            return p.pin(k, p.add_word_pairs(k, sums, weights, x))
        if self.sums == i16:
            return p.pin(k, sums + p.dot_byte_pairs(k, weights, x))
        return p.pin(k, p.add_byte_quads(k, sums, weights, x))
