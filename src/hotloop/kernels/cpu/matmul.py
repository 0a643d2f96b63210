"""Rows of activations times one or two packed matrices, with an epilogue. Threads divide outputs, never a sum."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from hotloop.core.sizes import round_up
from hotloop.kernels.cpu.products import Cells, Weights, product_for
from hotloop.kernels.cpu.rows import FLOAT_ROWS, RowFormat, RowWriter, row_bytes
from hotloop.kernels.cpu.rowwise import Terms
from hotloop.kernels.cpu.tiling import Tiling
from hotloop.kernels.epilogue import PRODUCT, Expression, Leaf, count, evaluate
from hotloop.kernels.formats import GROUP, PANEL, PLANES, ROW_MULTIPLE, Matrix
from hotloop.lang.primitives import prefetch
from hotloop.lang.tracer import CACHE_LINE, Tracer
from hotloop.lang.types import f32, i64, u8
from hotloop.lang.values import Index, Pointer, Value
from hotloop.lang.vectors import minimum, where

PREFETCH_BYTES = 512  # how far ahead of each streamed panel


@dataclass(frozen=True)
class Matmul:
    matrix: Matrix
    tiling: Tiling
    epilogue: Expression = PRODUCT
    outputs: tuple[RowFormat, ...] = (FLOAT_ROWS,)

    def trace(self, k: Tracer) -> None:
        task = _Task(k, self)
        weights = [k.input(f"weight{n}", u8, self.matrix.size) for n in range(task.matrices)]
        with k.loop(task.matrices) as index:
            weight = k.pointer(where(index == 0, weights[0].address, weights[-1].address), u8)
            sums = task.sums + index * task.sums_per_matrix
            with k.loop(0, task.rows * self.tiling.columns, GROUP) as offset:
                (sums + offset).store(k.constant(f32[GROUP], 0))
            multiply = task.staged if self.tiling.staged_blocks else task.streamed
            multiply(weight + self.matrix.panel_offset(task.column), sums)
        task.finish()


class _Task:
    def __init__(self, k: Tracer, kernel: Matmul) -> None:
        self.k, self.kernel, self.matrix, self.tiling = k, kernel, kernel.matrix, kernel.tiling
        matrix, tiling = self.matrix, self.tiling
        self.matrices = count(kernel.epilogue, "product")
        widths = {vectors * k.target.lanes for _, vectors in tiling.tiles}
        if ROW_MULTIPLE % tiling.columns or tiling.columns % GROUP or any(tiling.columns % width for width in widths):
            raise ValueError(f"{tiling!r} does not divide the columns")
        if tiling.tiles[-1][0] != 1 or (tiling.staged_blocks and len(widths) > 1) or self.matrices not in (1, 2):
            raise ValueError(f"{tiling!r} cannot compute {kernel.epilogue}")

        self.product = product_for(matrix.format, k.target)
        self.row_bytes = row_bytes(self.product.rows, matrix.inputs)
        self.first_row = k.task // tiling.tasks(matrix) * tiling.rows
        self.column = k.task % tiling.tasks(matrix) * tiling.columns
        self.rows = minimum(k.rows - self.first_row, tiling.rows)
        self.x = k.input("x", u8, per_row=self.row_bytes) + self.first_row * self.row_bytes
        self.sums_per_matrix = tiling.rows * tiling.columns
        self.sums = k.workspace(f32, self.matrices * self.sums_per_matrix)

    def streamed(self, panels: Pointer, sums: Pointer) -> None:
        k = self.k
        for tokens, vectors, row in self._tiles():
            with k.loop(0, self.tiling.columns, vectors * k.target.lanes) as column:
                blocks = self._packed_blocks(panels, column, row, tokens, vectors)
                self.product.accumulate(k, blocks, self._cells(sums, row, column, tokens, vectors))

    @contextmanager
    def _packed_blocks(
        self, panels: Pointer, column: Value, row: Value, tokens: int, vectors: int
    ) -> Iterator[tuple[Weights, list[Pointer]]]:
        k, matrix, size = self.k, self.matrix, self.matrix.format.block_bytes
        with k.loop(matrix.blocks) as block:
            unpack = self._unpacker(panels + block * size, column, vectors)
            ahead = panels + column // PANEL * matrix.plane_bytes + block * size + PREFETCH_BYTES

            def weights(vector: int, operand: int) -> Value:
                # Each operand prefetches its share of a block. In one burst, prefetches are slower than none.
                plane, lane = divmod(vector * k.target.lanes, PANEL)
                for line in range(0, size, CACHE_LINE):
                    if lane == 0 and line * len(self.product.operands) // size == operand:
                        prefetch(k, ahead + (plane * matrix.plane_bytes + line))
                return unpack(vector, operand)

            yield weights, self._activations(row, block, tokens)

    def staged(self, panels: Pointer, sums: Pointer) -> None:
        k, tiling, size = self.k, self.tiling, self.matrix.format.block_bytes
        vectors, register = tiling.tiles[0][1], 4 * k.target.lanes
        operands = self.product.operands
        stage = k.workspace(u8, tiling.staged_blocks * len(operands) * vectors * register)
        fetched = k.variable(i64, 0)  # lines of the next task's panels

        def slot(block: Value, vector: int, operand: int) -> Pointer:
            start = stage + block * (len(operands) * vectors * register)
            return (start + (operand * vectors + vector) * register).view(operands[operand])

        @contextmanager
        def staged_blocks(
            first: Value, count: Value, row: Value, tokens: int
        ) -> Iterator[tuple[Weights, list[Pointer]]]:
            with k.loop(count) as block:
                # One line a block: the next weights arrive while these are multiplied.
                offset = (
                    minimum((fetched & -PLANES) * (CACHE_LINE // PLANES), self.matrix.panel_bytes)
                    + self.matrix.panel_bytes
                )
                prefetch(k, panels + (fetched & PLANES - 1) * self.matrix.plane_bytes + offset, level=2)
                fetched.set(fetched + 1)
                yield (
                    lambda vector, n: slot(block, vector, n).load(register // operands[n].size),
                    self._activations(row, first + block, tokens),
                )

        with k.loop(0, self.matrix.blocks, tiling.staged_blocks) as first:
            count = minimum(self.matrix.blocks - first, tiling.staged_blocks)
            with k.loop(0, tiling.columns, vectors * k.target.lanes) as column:
                with k.loop(count) as block:
                    unpack = self._unpacker(panels + (first + block) * size, column, vectors)
                    for operand in range(len(operands)):
                        for vector in range(vectors):
                            slot(block, vector, operand).store(unpack(vector, operand))
                for tokens, _, row in self._tiles():
                    cells = self._cells(sums, row, column, tokens, vectors)
                    self.product.accumulate(k, staged_blocks(first, count, row, tokens), cells)

    def _tiles(self) -> Iterator[tuple[int, int, Value]]:
        """Emits a loop for each tile shape. Yields its tokens, its vectors and a tile's first row."""
        vectors = dict(self.tiling.tiles)
        for tokens, row in self.k.tiles(self.rows, list(vectors)):
            yield tokens, vectors[tokens], row

    def _unpacker(self, blocks: Pointer, column: Value, vectors: int) -> Weights:
        lanes, plane_bytes = self.k.target.lanes, self.matrix.plane_bytes
        first = blocks + column // PANEL * plane_bytes
        inside: Index = column % PANEL if vectors * lanes < PANEL else 0

        def unpack(vector: int, operand: int) -> Value:
            panel, lane = divmod(vector * lanes, PANEL)
            return self.product.unpack(self.k, first + panel * plane_bytes, inside + lane, operand)

        return unpack

    def _activations(self, row: Value, block: Value, tokens: int) -> list[Pointer]:
        first = self.x + row * self.row_bytes + block * self.product.row_block_bytes
        return [first + token * self.row_bytes for token in range(tokens)]

    def _cells(self, sums: Pointer, row: Value, column: Value, tokens: int, vectors: int) -> Cells:
        columns, lanes = self.tiling.columns, self.k.target.lanes
        first = sums + (row * columns + column)
        return [[first + (token * columns + vector * lanes) for vector in range(vectors)] for token in range(tokens)]

    def finish(self) -> None:
        k, kernel, width = self.k, self.kernel, self.matrix.outputs
        terms, writer = Terms(k, kernel.epilogue, width), RowWriter(k, kernel.outputs, width)
        columns = minimum(round_up(width, GROUP) - self.column, self.tiling.columns)
        with k.loop(self.rows) as row:
            with k.loop(0, columns, GROUP) as offset:

                def load(leaf: Leaf) -> Value:
                    if leaf.kind != "product":
                        return terms.load(leaf, self.first_row + row, self.column + offset)
                    cell = leaf.index * self.sums_per_matrix + row * self.tiling.columns + offset
                    return (self.sums + cell).load(GROUP)

                writer.store(self.first_row + row, (self.column + offset) // GROUP, evaluate(k, kernel.epilogue, load))
