"""Chooses how a matmul is cut into blocks and warps: a pure function of shape, format and device."""

from dataclasses import dataclass, replace

from hotloop.core.sizes import ceil_div, round_up
from hotloop.device.device import Properties
from hotloop.kernels.cuda.fragments import group_bytes
from hotloop.kernels.formats import GROUP, PANEL, Matrix, Quantized
from hotloop.kernels.operations import RowRange

TOKENS = 8  # in a product
STAGE_GROUPS = 2
STAGE_ROW_BYTES = STAGE_GROUPS * GROUP * 2
FEW_ROWS, EXPERT_TILE_ROWS = 16, 64
_MANY = 2**31 - 1
ROW_RANGES = (
    RowRange("up to 8 rows", 1, TOKENS, 1),
    RowRange("few rows", TOKENS + 1, FEW_ROWS, FEW_ROWS),
    RowRange("some rows", FEW_ROWS + 1, 128, 64),
    RowRange("many rows", 129, _MANY, 512),
)
# Only the GPU knows which of these a step needs, so each costs a launch.
EXPERT_RANGES = (
    RowRange("few rows", 1, FEW_ROWS, FEW_ROWS),
    RowRange("many rows", FEW_ROWS + 1, _MANY, EXPERT_TILE_ROWS),
)


@dataclass(frozen=True)
class Tiling:
    """A way to cut a matmul into blocks and warps.

    A block computes `rows` tokens by `columns` outputs of each matrix, and a warp `warp_rows` by `warp_columns`. With
    `stages`, both operands pass through a pipeline that deep in shared memory. Without, warps read them straight from
    global memory, and `splits` warps divide the inputs.
    """

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    stages: int = 0
    splits: int = 1

    @property
    def warps(self) -> int:
        return self.rows // self.warp_rows * (self.columns // self.warp_columns) * self.splits

    def tasks(self, matrix: Matrix) -> int:
        """Returns the number of tasks for each `rows` tokens."""
        return ceil_div(round_up(matrix.out_features, GROUP), self.columns)

    def __str__(self) -> str:
        reading = f"{self.stages} stages" if self.stages else f"split {self.splits} ways"
        return f"{self.rows}x{self.columns} in {self.warp_rows}x{self.warp_columns}, {reading}"


def staged_panel_bytes(matrix: Matrix) -> int:
    return STAGE_GROUPS * group_bytes(matrix.format) + matrix.format.head_bytes


def stage_bytes(matrix: Matrix, matrices: int, tiling: Tiling) -> int:
    return tiling.rows * STAGE_ROW_BYTES + matrices * tiling.columns // PANEL * staged_panel_bytes(matrix)


def _direct(matrix: Matrix, rows: int, blocks: int, device: Properties) -> Tiling:
    """Returns the tiling for few rows. The fewer the blocks, the more warps each gets.

    That number sets the order of the sum, so it must not depend on the rows or on tuning.
    """
    wanted = 16 if blocks < 2 * device.cores else 8 if blocks < 8 * device.cores else 4
    rows = round_up(rows, TOKENS)
    return Tiling(rows, PANEL, rows, PANEL, splits=min(wanted, ceil_div(matrix.in_features, 2 * GROUP)))


def _staged(matrix: Matrix, matrices: int, device: Properties) -> list[Tiling]:
    """Lists the pipelined tilings, largest first.

    A gated pair halves the columns, which keeps the registers the same.
    """
    shapes = (128, 128, 64, 64), (64, 128, 64, 32), (64, 64, 32, 32), (32, 64, 16, 32), (32, 32, 16, 16)
    tilings, format = [], matrix.format
    # Unpacking these does not fit the registers beside the largest tile's sums.
    is_intricate = isinstance(format, Quantized) and (format.bits in (3, 6) or format.table == "iq4" or format.codebook)
    for rows, columns, warp_rows, warp_columns in shapes[1:] if is_intricate else shapes:
        if warp_columns >= matrices * PANEL:
            tiling = Tiling(rows, columns // matrices, warp_rows, warp_columns // matrices)
            # Two blocks should fit a multiprocessor, to hide each other's barriers.
            size = stage_bytes(matrix, matrices, tiling)
            stages = min(max(3, min(5, device.fast_memory // 2 // size)), device.fast_memory // size)
            tilings.append(replace(tiling, stages=stages))
    return tilings


def matmul_tilings(matrix: Matrix, matrices: int, rows: int, device: Properties, top_k: int = 0) -> list[Tiling]:
    """Returns the cost rule's tiling, and then others that are worth timing. At least `top_k` experts run at once."""
    copies = max(1, top_k)
    if rows <= FEW_ROWS:
        return [_direct(matrix, rows, copies * ceil_div(matrix.out_features, PANEL), device)]
    offered = [tiling for tiling in _staged(matrix, matrices, device) if tiling.rows <= rows]
    if top_k:  # a task takes a whole `ExpertTile`
        offered = [tiling for tiling in offered if tiling.rows == EXPERT_TILE_ROWS]

    def fills_the_gpu(tiling: Tiling) -> bool:
        blocks = copies * ceil_div(rows, tiling.rows) * tiling.tasks(matrix)
        return blocks >= 0.9 * device.cores and tiling.columns < 2 * matrix.out_features

    return list(dict.fromkeys([next(filter(fills_the_gpu, offered), offered[-1]), *offered]))
