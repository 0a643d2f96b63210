"""Chooses how a matmul is cut into tasks and register tiles: a pure function of shape, format and device."""

from dataclasses import dataclass

from hotloop.core.sizes import ceil_div, round_up
from hotloop.device.device import Properties
from hotloop.kernels.cpu.products import product_for
from hotloop.kernels.formats import GROUP, ROW_MULTIPLE, Matrix
from hotloop.lang.tracer import CACHE_LINE

FEW_ROWS = 7  # Up to here, reading the weights takes longer than multiplying them.


@dataclass(frozen=True)
class Tiling:
    """A task computes `rows` tokens by `columns` outputs.

    `tiles` are register tiles, as (tokens, vectors): the first takes as many tokens as it can, and the others the
    rest. With `staged_blocks`, weights are unpacked that many blocks at a time into the first-level cache, for all of
    the task's tokens to use. Without, tiles read them from memory as they go.
    """

    rows: int
    columns: int
    tiles: tuple[tuple[int, int], ...]
    staged_blocks: int = 0

    def tasks(self, matrix: Matrix) -> int:
        """For each `rows` tokens."""
        return ceil_div(matrix.outputs, self.columns)

    def workspace_bytes(self, matrix: Matrix, matrices: int, device: Properties) -> int:
        operands = len(product_for(matrix.format, device.target).operands)
        staged = self.staged_blocks * operands * self.tiles[0][1] * device.target.lanes
        return 4 * matrices * self.rows * self.columns + round_up(4 * staged, CACHE_LINE)

    def __str__(self) -> str:
        tokens, vectors = self.tiles[0]
        reading = f"staged by {self.staged_blocks}" if self.staged_blocks else "streamed"
        return f"{self.rows}x{self.columns} in {tokens}x{vectors}, {reading}"


def choose_tiling(matrix: Matrix, rows: int, device: Properties) -> Tiling:
    """The tiling for steps of up to `rows` tokens."""
    target = device.target
    sums = target.registers * 3 // 4  # the rest hold operands
    if rows <= FEW_ROWS:
        # Wide tasks stream more panels at once, but the last thread to finish keeps the others waiting.
        columns = ROW_MULTIPLE if matrix.outputs >= 4 * ROW_MULTIPLE * device.threads else GROUP
        widths = [vectors for vectors in (8, 4, 2, 1) if vectors * target.lanes <= columns]
        tiles = [(tokens, next(v for v in widths if v * tokens <= sums * 2 // 3)) for tokens in (4, 2, 1)]
        return Tiling(FEW_ROWS, columns, tuple(tiles))

    vectors = 2 if target.registers == 16 else 4
    columns = ROW_MULTIPLE
    block_bytes = len(product_for(matrix.format, target).operands) * vectors * 4 * target.lanes
    passes = ceil_div(matrix.blocks * block_bytes, device.fast_memory * 5 // 8)
    task_rows = 256
    while task_rows > 32 and ceil_div(rows, task_rows) * ceil_div(matrix.outputs, columns) < 4 * device.threads:
        task_rows //= 2
    return Tiling(task_rows, columns, ((4, vectors), (1, vectors)), ceil_div(matrix.blocks, passes))
