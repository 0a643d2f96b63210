"""Multiplies staged weights by a task's rows with AMX. The sums are exactly those of the vector instructions."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from hotloop.kernels.cpu.products import IntegerProduct, word_at
from hotloop.kernels.formats import GROUP, PANEL
from hotloop.lang import amx
from hotloop.lang.amx import ROW_BYTES, TILE_ROWS
from hotloop.lang.primitives import pin
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, Variable, f32, i32, i64
from hotloop.lang.vectors import maximum, minimum

VECTORS = 2  # of weights in the stage
_SUMS, _X, _WEIGHTS = 4, 4, 6  # how many registers hold sums, and the first of the two for each operand
_STAGE_STRIDE = VECTORS * ROW_BYTES


class TaskRows(NamedTuple):
    """A task's activations, and the shape of its sums."""

    x: Pointer
    row_bytes: int
    rows: Value
    columns: int


class Pass(NamedTuple):
    """The blocks of weights that are staged, and where their products go."""

    stage: Pointer
    first: Value
    blocks: Value
    sums: Pointer
    prefetch: Callable[[Value | int], None]  # takes the tokens that have used one more block


class FoldedTiles:
    """Does the work of `FoldedProduct` for all of a task's rows."""

    staging_tokens = 32  # Staging a weight takes about as long as this many tokens' products with it.

    def __init__(self, k: Tracer, task: TaskRows) -> None:
        self._k, self._task, self._configured = k, task, k.variable(i64, 0)
        self.rows = task.rows  # that it takes

    def _configure(self, tokens: Value) -> None:
        with self._k.when(tokens != self._configured):
            upper, lower = minimum(tokens, TILE_ROWS), maximum(tokens - TILE_ROWS, 0)
            heights = upper, upper, lower, lower, upper, lower, TILE_ROWS, TILE_ROWS
            amx.configure(self._k, [(height, ROW_BYTES) for height in heights])
            self._configured.set(tokens)

    def multiply(self, staged: Pass) -> None:
        """Takes two tiles of tokens by two vectors of weights, and two blocks at a time."""
        k, (x, row_bytes, _, columns) = self._k, self._task
        with k.range(0, self.rows, 2 * TILE_ROWS) as row:
            self._configure(tokens := minimum(self.rows - row, 2 * TILE_ROWS))

            def each_sum(emit: Callable[[int, Pointer], None]) -> None:
                for half in 0, 1:
                    with k.when(tokens > half * TILE_ROWS):
                        for v in range(VECTORS):
                            emit(2 * half + v, staged.sums + ((row + half * TILE_ROWS) * columns + v * PANEL))

            with k.when(staged.first == 0):
                each_sum(lambda tile, _: amx.zero(k, tile))
            with k.when(staged.first > 0):
                each_sum(lambda tile, cells: amx.load(k, tile, cells, 4 * columns, reused=False))
            with k.range(0, staged.blocks, 2) as block:
                weights = staged.stage + block * (GROUP * PANEL * VECTORS)
                upper = x + (row * row_bytes + (staged.first + block) * GROUP)
                amx.load(k, _X, upper, row_bytes, reused=False)
                for v in range(VECTORS):
                    amx.load(k, _WEIGHTS + v, weights + v * ROW_BYTES, _STAGE_STRIDE)
                    amx.add_byte_products(k, v, _X, _WEIGHTS + v, "su")
                with k.when(tokens > TILE_ROWS):
                    amx.load(k, _X + 1, upper + TILE_ROWS * row_bytes, row_bytes, reused=False)
                    for v in range(VECTORS):
                        amx.add_byte_products(k, 2 + v, _X + 1, _WEIGHTS + v, "su")
                staged.prefetch(2 * tokens)
            each_sum(lambda tile, cells: amx.store(k, tile, cells, 4 * columns))


class GroupTiles:
    """Does the work of `IntegerProduct` for whole tiles of a task's rows. The weights are staged without their zero.

    AMX takes each part's dot products, and vector instructions scale them. They run a few parts behind, as the sums
    must pass through memory.
    """

    staging_tokens = 8

    def __init__(self, k: Tracer, task: TaskRows, product: IntegerProduct) -> None:
        self._k, self._task, self._product, self.rows = k, task, product, task.rows & -TILE_ROWS
        self._dots, self._depth = k.workspace(i32, _SUMS * TILE_ROWS * PANEL), GROUP // product.format.parts
        with k.when(self.rows > 0):
            sums, x, weights = (TILE_ROWS, ROW_BYTES), (TILE_ROWS, self._depth), (self._depth // 4, ROW_BYTES)
            amx.configure(k, [sums] * _SUMS + [x] * 2 + [weights] * 2)

    def multiply(self, staged: Pass) -> None:
        k, task, product, parts = self._k, self._task, self._product, self._product.format.parts
        count = staged.blocks * parts
        with k.range(0, self.rows, TILE_ROWS) as row, k.range(VECTORS) as v:
            x = task.x + (row * task.row_bytes + staged.first * product.rows.group_bytes)
            cells = [staged.sums + (row * task.columns + v * PANEL) + t * task.columns for t in range(TILE_ROWS)]
            sums = [k.variable(f32[PANEL], cell.load(PANEL)) for cell in cells]

            def operands(start: Value, n: int) -> tuple[Pointer, Pointer]:
                """Returns the activations and the weights of the block that holds the nth part after `start`."""
                block = start // parts + n // parts
                weights = staged.stage + (block * (len(product.operands) * _STAGE_STRIDE) + v * ROW_BYTES)
                return x + block * product.rows.group_bytes, weights

            with k.range(0, count + (_SUMS - 1), _SUMS) as start:
                for n in range(_SUMS):
                    with k.when(start + n < count):
                        self._take_dots(n, *operands(start, n))
                    with k.when((start + n > 0) & (start + n <= count)):
                        amx.store(k, (n - 1) % _SUMS, self._dots_of(n - 1), ROW_BYTES)
                    late = n - (_SUMS - 1)
                    with k.when((start + late >= 0) & (start + late < count)):
                        self._scale_dots(late, *operands(start, late), sums)
                staged.prefetch(_SUMS * TILE_ROWS // (parts * VECTORS))
            for cell, own in zip(cells, sums, strict=True):
                cell.store(own)

    def _dots_of(self, n: int) -> Pointer:
        return self._dots + n % _SUMS * (TILE_ROWS * PANEL)

    def _take_dots(self, n: int, group: Pointer, weights: Pointer) -> None:
        k, skipped = self._k, n % self._product.format.parts * self._depth
        amx.zero(k, n)
        amx.load(k, _X + n % 2, group + skipped, self._task.row_bytes)
        amx.load(k, _WEIGHTS + n % 2, weights + skipped // 4 * _STAGE_STRIDE, _STAGE_STRIDE)
        amx.add_byte_products(k, n, _X + n % 2, _WEIGHTS + n % 2, "ss")

    def _scale_dots(self, n: int, group: Pointer, weights: Pointer, sums: list[Variable]) -> None:
        k, product = self._k, self._product
        factors = cache(lambda index: (weights + (product.dot.steps + index) * _STAGE_STRIDE).view(f32).load(PANEL))
        for t, own in enumerate(sums):
            dots = (self._dots_of(n) + t * PANEL).load(PANEL)
            words = partial(word_at, k, group + t * self._task.row_bytes)
            own.set(pin(k, product.scaled(k, own.get(), dots, factors, n % product.format.parts, words)))
