"""The innermost loop of the matmul: a tile of weight vectors times tokens, for each kind of arithmetic.

Every kind adds to its sums in ascending order of input, so a tile's shape never changes a bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

from hotloop.kernels.cpu.rows import FLOAT_ROWS, QuantizedRows, RowFormat
from hotloop.kernels.formats import GROUP, LINE, PANEL, Floats, Quantized, WeightFormat
from hotloop.lang import primitives as p
from hotloop.lang.target import Target
from hotloop.lang.tracer import Tracer
from hotloop.lang.types import Type, f32, i8, i16, i32, u8, u16
from hotloop.lang.values import Index, Pointer, Value

Weights: TypeAlias = Callable[[int, int], Value]  # (vector of the tile, operand of the block) -> a register
Blocks: TypeAlias = AbstractContextManager[tuple[Weights, Sequence[Pointer]]]  # a loop: weights and each token's block
Cells: TypeAlias = Sequence[Sequence[Pointer]]  # [token][vector]: where the float32 sums live


class Product(ABC):
    """Knows how to turn a packed block into operands, each one register, and how to multiply them."""

    rows: RowFormat
    row_block_bytes: int  # of activations, per block of weights
    operands: Sequence[Type]  # the element type of each

    @abstractmethod
    def unpack(self, k: Tracer, block: Pointer, first_lane: Index, operand: int) -> Value: ...

    @abstractmethod
    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None: ...


def product_for(format: WeightFormat, target: Target) -> Product:
    if isinstance(format, Floats):
        return FloatProduct(format)
    if target.byte_dot == "quads":
        return IntegerProduct(format, quant=i8, sums=i32)
    if target.byte_dot == "pairs" and format.bits == 4:  # a group's 16 products of 8 x 127 fit i16
        return IntegerProduct(format, quant=i8, sums=i16)
    return IntegerProduct(format, quant=i16, sums=i32)


def _tile(cells: Cells) -> Iterator[tuple[int, int]]:
    return ((token, vector) for token, row in enumerate(cells) for vector in range(len(row)))


class FloatProduct(Product):
    """One FMA per input, with the sums in registers."""

    def __init__(self, format: Floats) -> None:
        self._format = format
        self.rows, self.row_block_bytes = FLOAT_ROWS, 4 * format.block_inputs
        self.operands = [f32] * format.block_inputs

    def unpack(self, k: Tracer, block: Pointer, first_lane: Index, operand: int) -> Value:
        stored = block.view(p.storage_type(self._format.dtype)) + (operand * PANEL + first_lane)
        return p.widen(k, stored.load(k.target.lanes), self._format.dtype)

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        lanes = k.target.lanes
        sums = {(t, v): k.variable(f32[lanes], cells[t][v].load(lanes)) for t, v in _tile(cells)}
        with blocks as (weights, activations):
            for step in range(len(self.operands)):
                column = [weights(v, step) for v in range(len(cells[0]))]
                for t, activation in enumerate(activations):
                    x = activation.view(f32)[step].splat(lanes)
                    for v, weight in enumerate(column):
                        sums[t, v].set(p.pin(k, p.fma(k, weight, x, sums[t, v])))
        for (t, v), cell in sums.items():
            cells[t][v].store(cell)


@dataclass
class IntegerProduct(Product):
    """An exact integer dot product per group, then one FMA. Integers fill the registers; the floats stay in cache."""

    format: Quantized
    quant: Type
    sums: Type

    def __post_init__(self) -> None:
        self.rows = self._rows = QuantizedRows(self.quant, self.sums, self.format.zero)
        self.row_block_bytes = self._rows.group_bytes
        self._steps = GROUP * self.quant.size // 4  # each takes 32 bits of activations
        self.operands = [*[u8 if self.quant == i8 else i16] * self._steps, f32]

    def unpack(self, k: Tracer, block: Pointer, first_lane: Index, operand: int) -> Value:
        lanes, bits = k.target.lanes, self.format.bits
        if operand == self._steps:
            return p.from_half(k, ((block + self.format.scales_offset).view(u16) + first_lane).load(lanes))
        quad, odd = divmod(operand, self.quant.size)
        line, nibble = divmod(quad, 8 // bits)
        words = (block + (line * LINE + 4 * first_lane)).view(u16).load(2 * lanes) >> 4 * nibble + 8 * odd
        return words.view(self.operands[0]) & (1 << bits) - 1

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        lanes, vectors = k.target.lanes, range(len(cells[0]))

        def broadcast(activation: Pointer, offset: int, element: Type) -> Value:
            return (activation + offset).view(i32)[0].splat(lanes).view(element)

        with blocks as (weights, activations):
            dots = [[broadcast(a, self._rows.correction_offset, self.sums)] * len(vectors) for a in activations]
            for step in range(self._steps):
                if len(activations) == 1:  # no weight is used twice, so none needs to wait in a register
                    x = broadcast(activations[0], 4 * step, self.quant)
                    dots[0] = [self._dot(k, dots[0][v], weights(v, step), x) for v in vectors]
                    continue
                column = [weights(v, step) for v in vectors]
                for t, activation in enumerate(activations):
                    x = broadcast(activation, 4 * step, self.quant)
                    dots[t] = [self._dot(k, dots[t][v], column[v], x) for v in vectors]
            scales = [weights(v, self._steps) for v in vectors]
            for t, activation in enumerate(activations):
                scale = broadcast(activation, self._rows.scale_offset, f32)
                for v, dot in enumerate(dots[t]):
                    exact = p.dot_word_pairs(k, dot, k.constant(dot.type, 1)) if self.sums == i16 else dot
                    cells[t][v].store(p.fma(k, exact.to(f32), scales[v] * scale, cells[t][v].load(lanes)))

    def _dot(self, k: Tracer, sums: Value, weights: Value, x: Value) -> Value:
        if self.quant == i16:
            return p.pin(k, sums + p.dot_word_pairs(k, weights, x))
        if self.sums == i16:
            return p.pin(k, sums + p.dot_byte_pairs(k, weights, x))
        return p.pin(k, p.dot_byte_quads(k, sums, weights, x))
