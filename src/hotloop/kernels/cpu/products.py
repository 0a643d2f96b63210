"""Emits the innermost loop of the matmul, a tile of weight vectors times tokens, for each kind of arithmetic.

Every kind adds floats in ascending order of input, or else adds exact integers. So a tile's shape never changes a bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import chain
from typing import TypeAlias

from hotloop.kernels.blocks import WeightBlock, read_factors, read_quants, read_scales, table_values
from hotloop.kernels.cpu.dots import Dot, Tile, Weights, WinogradDot, broadcast, dot_for, in_register_order
from hotloop.kernels.formats import GROUP, LINE, PANEL, Floats, Matrix, Quantized, Rotated, Words
from hotloop.kernels.rows import FLOAT_ROWS, QuantizedRows, RotatedRows, RowFormat, WordRows
from hotloop.lang import primitives as p
from hotloop.lang.target import Target
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Type, Value, f32, i8, i16, i32, u8, u16

# A loop over blocks. It gives the weights, each token's row of activations, and the block's number.
Blocks: TypeAlias = AbstractContextManager[tuple[Weights, Sequence[Pointer], Value]]
Cells: TypeAlias = Sequence[Sequence[Pointer]]  # [token][vector]: where the sums live
_Loader: TypeAlias = Callable[[int], Value]


class Product(ABC):
    """One kind of arithmetic: how a packed block becomes operands of one register each, and how they are multiplied."""

    rows: RowFormat
    operands: Sequence[Type]  # the element type of each
    cell: Type = f32  # the type of the sums

    @abstractmethod
    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        """Loads one operand of a block."""

    @abstractmethod
    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        """Emits the loop over blocks, and adds its products to the cells."""

    def result(self, sums: Value, row: Pointer, end: _Loader) -> Value:
        """Turns finished sums into products, given the token's row and the lines at the end of the weights' panels."""
        return sums


def product_for(matrix: Matrix, target: Target, staged: bool = False) -> Product:
    """Returns the arithmetic for weights that are `staged`, or else streamed. Both read the same format of rows."""
    format = matrix.format
    if isinstance(format, Floats):
        return FloatProduct(format)
    if isinstance(format, Words):
        return WordProduct(matrix, target)
    if isinstance(format, Quantized) and format.table == "iq4" and target.byte_dot == "pairs":
        return IntegerProduct(format, Dot(i8, i16), bounded=True)  # Products of int16 would take half as long again.
    parts = format.parts if isinstance(format, Quantized) else 1
    dot = dot_for(target, GROUP // parts // 2 * format.largest * 127, staged)
    if isinstance(format, Quantized):
        return IntegerProduct(format, dot)
    folds = staged and (dot.quant, dot.sums) == (i8, i32)
    return (FoldedProduct if folds else RotatedProduct)(format, dot, matrix.blocks * GROUP)


def _quants(
    k: Tracer, format: Quantized | Rotated, block: WeightBlock, first_lane: Index, dot: Dot, step: int
) -> Value:
    """Reads the weights of one step as unsigned numbers, a row in each lane."""
    quad, odd = divmod(step, dot.quant.size)
    quants = table_values(k, format, read_quants(k, format, block, first_lane, k.target.lanes, *divmod(quad, 2)))
    return (quants.view(u16) >> 8 * odd & 0xFF if dot.quant == i16 else quants).view(dot.weight)


class FloatProduct(Product):
    """Multiplies unquantised weights with one FMA per input, and keeps the sums in registers."""

    def __init__(self, format: Floats) -> None:
        self._format = format
        self.rows, self.operands = FLOAT_ROWS, [f32] * format.block_inputs

    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        stored = block.data.view(p.storage_type(self._format.dtype)) + (operand * PANEL + first_lane)
        return p.widen(k, stored.load(k.target.lanes), self._format.dtype)

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        lanes, steps = k.target.lanes, len(self.operands)
        sums = [[k.variable(f32[lanes], cell.load(lanes)) for cell in row] for row in cells]
        with blocks as (weights, rows, block):
            for step in range(steps):
                column = [weights(v, step) for v in range(len(cells[0]))]
                for t, row in enumerate(rows):
                    x = (row.view(f32) + block * steps)[step].splat(lanes)
                    for v, weight in enumerate(column):
                        sums[t][v].set(p.pin(k, p.fma(k, weight, x, sums[t][v])))
        for cell, total in zip(chain(*cells), chain(*sums), strict=True):
            cell.store(total)


class WordProduct(Product):
    """Multiplies pairs of int16, and keeps the sums in registers. A row's sum is one exact integer."""

    rows: WordRows
    cell = i32

    def __init__(self, matrix: Matrix, target: Target) -> None:
        inputs = matrix.format.block_inputs
        self._dot = (WinogradDot if target.byte_dot == "pairs" else Dot)(i16, i32)
        self.rows, self.operands = WordRows(matrix.blocks * inputs), [i16] * (inputs // 2)

    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        return (block.data + (operand * LINE + 4 * first_lane)).view(i16).load(2 * k.target.lanes)

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        _add_in_registers(k, self._dot, len(self.operands), blocks, cells)

    def result(self, sums: Value, row: Pointer, end: _Loader) -> Value:
        if isinstance(self._dot, WinogradDot):
            sums = sums - end(1).view(i32) - (row + self.rows.correction_offset).view(i32)[0]
        return sums.to(f32) * (end(0) * (row + self.rows.scale_offset).view(f32)[0])


class IntegerProduct(Product):
    """Takes an exact integer dot product per part of a group, then one FMA. The float sums stay in the cache."""

    rows: QuantizedRows

    def __init__(self, format: Quantized, dot: Dot, bounded: bool = False) -> None:
        """With `bounded` rows, a group is summed in two parts even if they have one scale."""
        self.format, self.dot = format, dot
        self._centred = dot.signed and format.largest > 63  # narrower quants fit i8 as they are
        zero, parts = 0 if self._centred else format.zero, 2 if bounded else format.parts
        self.rows = QuantizedRows(dot.quant, dot.sums, zero, parts, format.offset, bounded)
        self.operands = [dot.weight] * dot.steps + [f32] * (format.parts * (1 + format.offset))

    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        format = self.format
        if operand < self.dot.steps:
            quants = self.dot.operand(lambda step: _quants(k, format, block, first_lane, self.dot, step), operand)
            return quants - format.zero if self._centred else quants
        is_offset, part = divmod(operand - self.dot.steps, format.parts)
        factors = partial(read_factors, k, format, block, part, first_lane, k.target.lanes)
        if not is_offset:
            return factors()
        # The offset gives back the zero point that the products take off.
        if format.zero_point:
            return factors() * (float(format.zero) - factors(offsets=True))
        return p.fma(k, factors(), float(format.zero), factors(offsets=True)) if format.zero else factors(offsets=True)

    def _dots(self, k: Tracer, weight: Weights, groups: Sequence[Pointer], vectors: int, part: int) -> Tile:
        """Returns one part's dot products, as the instruction leaves them."""
        dot, parts, layout = self.dot, self.rows.parts, self.rows
        starts = [[broadcast(k, x + layout.correction_offset + 4 * part, dot.sums)] * vectors for x in groups]
        if dot.sums == i16 and not layout.zero:  # There is nothing to correct, which saves an addition.
            starts = [[k.constant(i16[2 * k.target.lanes], 0)] * vectors for _ in groups]
        steps = range(part * dot.steps // parts, (part + 1) * dot.steps // parts)
        return dot.reordered(dot.add(k, dot.reordered(starts), weight, groups, steps))

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        def add_part(part: int, weight: Weights) -> None:
            dots = self._dots(k, weight, groups, len(cells[0]), part)
            words = [cache(partial(word_at, k, group)) for group in groups]

            def factor(v: int, n: int) -> Value:
                return weight(v, self.dot.steps + n)

            for t, v in in_register_order(len(cells), len(cells[0])):
                own, factors = dots[t][v], partial(factor, v)
                exact = p.dot_word_pairs(k, own, k.constant(own.type, 1)) if self.dot.sums == i16 else own
                cell = cells[t][v]
                cell.store(
                    self.scaled(k, cell.load(k.target.lanes), exact, factors, part % self.format.parts, words[t])
                )

        with blocks as (weights, rows, block):
            groups = [row + block * self.rows.group_bytes for row in rows]
            for part in range(self.rows.parts):
                add_part(part, cache(weights))

    def scaled(self, k: Tracer, sums: Value, dots: Value, factors: _Loader, part: int, words: _Loader) -> Value:
        """Adds one part's dot products to the sums.

        `factors` gives the weights' scales and then their offsets, and `words` a float of the token's group.
        """
        sums = p.fma(k, dots.to(f32), factors(part) * words(self.rows.scale_offset), sums)
        if self.format.offset:
            sums = p.fma(k, factors(self.format.parts + part), words(self.rows.total_offset + 4 * part), sums)
        # VNNI's larger tile leaves no register to spare if LLVM puts these off.
        return p.pin(k, sums) if self.format.offset and self.dot.sums == i32 else sums


class RotatedProduct(Product):
    """Multiplies each group's dot product by its whole-number scale, so that a row's sum is one exact integer."""

    rows: RotatedRows
    cell = i32
    bias = 0  # what is added to each weight, and so must be taken off the sums at the end

    def __init__(self, format: Rotated, dot: Dot, width: int) -> None:
        self.format, self.dot = format, dot
        self.rows = RotatedRows(dot.quant, dot.sums, format.zero, width)
        self.operands = [dot.weight] * dot.steps + [i32]

    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        if operand < self.dot.steps:
            return _quants(k, self.format, block, first_lane, self.dot, operand)
        scales = read_scales(block, first_lane, k.target.lanes)
        # On x86, they multiply pairs of int16. A whole group's sum fits the lower half of its lane.
        return scales if self.dot.signed else _in_both_halves(scales) if self.dot.sums == i16 else scales & 0xFFFF

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        dot, layout = self.dot, self.rows
        with blocks as (weights, rows, block):
            weight, groups = cache(weights), [row + block * layout.group_bytes for row in rows]
            corrections = [row + (layout.corrections_offset + 4 * block) for row in rows]
            starts = [[broadcast(k, correction, dot.sums)] * len(cells[0]) for correction in corrections]
            dots = dot.add(k, starts, weight, groups, range(dot.steps))
            for t, v in in_register_order(len(cells), len(cells[0])):
                sums, scales = cells[t][v].load(k.target.lanes), weight(v, dot.steps)
                if dot.signed:
                    cells[t][v].store(sums + dots[t][v] * scales)
                else:
                    cells[t][v].store(p.add_word_pairs(k, sums, dots[t][v].view(i16), scales.view(i16)))

    def result(self, sums: Value, row: Pointer, end: _Loader) -> Value:
        exact = sums - (row + self.rows.total_offset).view(i32)[0] * self.bias if self.bias else sums
        return exact.to(f32) * (end(0) * (row + self.rows.scale_offset).view(f32)[0])


class FoldedProduct(RotatedProduct):
    """Multiplies the scales into the weights as it unpacks them. The loop is then nothing but dot products."""

    def __init__(self, format: Rotated, dot: Dot, width: int) -> None:
        super().__init__(format, dot, width)
        self.operands, self.bias = [dot.weight] * dot.steps, 0 if dot.signed else 128

    def unpack(self, k: Tracer, block: WeightBlock, first_lane: Index, operand: int) -> Value:
        scales, zero = read_scales(block, first_lane, k.target.lanes), self.format.zero

        def folded(step: int) -> Value:
            quants = _quants(k, self.format, block, first_lane, self.dot, step)
            if self.dot.signed:
                return (quants - zero) * scales.to(i8).shuffle(lane // 4 for lane in range(quants.type.lanes))
            # x86 cannot multiply bytes. Two go in each int16, and as both results are bytes, nothing carries over.
            words = _in_both_halves(scales).view(i16)
            return (quants.view(i16) * words + (self.bias - words * zero) * 0x101).view(u8)

        return self.dot.operand(folded, operand)

    def accumulate(self, k: Tracer, blocks: Blocks, cells: Cells) -> None:
        _add_in_registers(k, self.dot, self.dot.steps, blocks, cells)


def _add_in_registers(k: Tracer, dot: Dot, steps: int, blocks: Blocks, cells: Cells) -> None:
    """Emits a loop of nothing but dot products, over blocks of so many steps."""
    lanes = k.target.lanes
    starts = dot.reordered([[cell.load(lanes) for cell in row] for row in cells])
    sums = [[k.variable(i32[lanes], start) for start in row] for row in starts]
    with blocks as (weights, rows, block):
        groups, tile = [row + block * (4 * steps) for row in rows], [[own.get() for own in row] for row in sums]
        added = dot.add(k, tile, cache(weights), groups, range(steps))
        for own, value in zip(chain(*sums), chain(*added), strict=True):
            own.set(value)
    totals = dot.reordered([[own.get() for own in row] for row in sums])
    for cell, total in zip(chain(*cells), chain(*totals), strict=False):
        cell.store(total)


def word_at(k: Tracer, group: Pointer, offset: int) -> Value:
    return broadcast(k, group + offset, f32)


def _in_both_halves(numbers: Value) -> Value:
    return numbers & 0xFFFF | numbers << 16
