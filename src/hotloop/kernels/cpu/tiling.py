"""Chooses how a matmul is cut into tasks and register tiles: a pure function of shape, format and device."""

from dataclasses import dataclass, replace

from hotloop.core.sizes import ceil_div
from hotloop.device.device import Properties
from hotloop.kernels.cpu.products import product_for
from hotloop.kernels.formats import GROUP, ROW_MULTIPLE, Matrix
from hotloop.kernels.operations import RowRange
from hotloop.lang.target import Target

FEW_ROWS = 16  # Up to here, unpacking weights for each tile costs less than staging them.
EXPERT_TILE_ROWS = 256  # the most of an expert's rows that one task takes
ROW_RANGES = (
    RowRange("one row", 1, 1, 1),
    RowRange("few rows", 2, FEW_ROWS, 8),
    RowRange("many rows", FEW_ROWS + 1, 2**31 - 1, 512),
)


@dataclass(frozen=True)
class Tiling:
    """A way to cut a matmul, in which a task computes `rows` tokens by `columns` outputs.

    `tiles` are register tiles, as (tokens, vectors): the first takes as many tokens as it can, and the others the
    rest. With `staged_blocks`, weights are unpacked that many blocks at a time into the first-level cache, for all of
    the task's tokens to use. Without, tiles read them from memory as they go. With `lead`, weights are prefetched that
    many bytes ahead; without, a whole task ahead.
    """

    rows: int
    columns: int
    tiles: tuple[tuple[int, int], ...]
    staged_blocks: int = 0
    lead: int = 0

    def tasks(self, matrix: Matrix) -> int:
        """Returns the number of tasks for each `rows` tokens."""
        return ceil_div(matrix.out_features, self.columns)

    def __str__(self) -> str:
        tiles = " ".join(f"{tokens}x{vectors}" for tokens, vectors in self.tiles)
        reading = f"staged by {self.staged_blocks}" if self.staged_blocks else "streamed"
        lead = f" {self.lead} B ahead" if self.lead else ""
        return f"{self.rows}x{self.columns} in {tiles}, {reading}{lead}"


def staged_block_bytes(matrix: Matrix, vectors: int, target: Target) -> int:
    """Returns the size of one block of a tile's weights, once unpacked."""
    return len(product_for(matrix.format, target).operands) * vectors * 4 * target.lanes


def _streamed(rows: int, columns: int, heights: tuple[int, ...], target: Target, lead: int = 0) -> Tiling:
    """Returns a tiling in which half of the registers hold sums, and the rest operands and what unpacks them."""
    widths = [vectors for vectors in (8, 4, 2, 1) if vectors * target.lanes <= columns]
    tiles = [(tokens, next(v for v in widths if v * tokens <= target.registers // 2)) for tokens in heights]
    return Tiling(rows, columns, tuple(tiles), lead=lead)


def _staged(
    matrix: Matrix, rows: int, columns: int, tile: tuple[int, int], device: Properties, fraction: float = 5 / 8
) -> Tiling:
    """Returns a tiling whose stage takes at most that fraction of the first-level cache."""
    tokens, vectors = tile[0], min(tile[1], columns // device.target.lanes)
    unpacked = matrix.blocks * staged_block_bytes(matrix, vectors, device.target)
    passes = ceil_div(unpacked, int(device.fast_memory * fraction))
    heights = dict.fromkeys([tokens, 2, 1] if tokens > 4 else [tokens, 1])
    return Tiling(rows, columns, tuple((height, vectors) for height in heights), ceil_div(matrix.blocks, passes))


def _staged_tile(target: Target) -> tuple[int, int]:
    """Returns the register tile. An instruction that adds its own products frees a register, but needs more sums."""
    if target.registers == 32:
        return 4, 4
    return (6, 2) if target.byte_dot == "quads" else (4, 2)


def choose_tiling(matrix: Matrix, rows: int, device: Properties) -> Tiling:
    """Applies the cost rule, for the range of rows that holds that count."""
    # Wide tasks stream more panels at once, but the last thread to finish keeps the others waiting.
    turns = ceil_div(matrix.out_features, ROW_MULTIPLE) / device.threads
    if rows == 1:
        return _streamed(1, ROW_MULTIPLE if turns >= 4 else GROUP, (1,), device.target, lead=1024)
    if rows <= FEW_ROWS:
        return _streamed(FEW_ROWS, ROW_MULTIPLE if turns >= 16 else GROUP, (4, 2, 1), device.target)
    task_rows = 256
    while task_rows > 32 and ceil_div(rows, task_rows) * turns < 4:
        task_rows //= 2
    return _staged(matrix, task_rows, ROW_MULTIPLE if turns >= 1 else GROUP, _staged_tile(device.target), device)


def matmul_tilings(matrix: Matrix, rows: int, device: Properties) -> list[Tiling]:
    """Returns the cost rule's tiling, and then others that are worth timing."""
    rule, target = choose_tiling(matrix, rows, device), device.target
    columns, other = rule.columns, ROW_MULTIPLE + GROUP - rule.columns
    tile = tokens, vectors = _staged_tile(target)
    if rows == 1:
        others = [replace(rule, lead=lead) for lead in (512, 2048, 4096, 0)]
        others.append(_streamed(1, other, (1,), target, rule.lead))
    elif rows <= FEW_ROWS:
        others = [_streamed(FEW_ROWS, other, (4, 2, 1), target), _staged(matrix, FEW_ROWS, columns, tile, device)]
        others += [_streamed(FEW_ROWS, columns, heights, target) for heights in ((2, 1), (8, 4, 2, 1))]
    else:
        sizes = (rule.rows // 2, columns), (rule.rows, other)
        others = [_staged(matrix, *size, tile, device) for size in sizes]
        others.append(_staged(matrix, rule.rows, columns, tile, device, fraction=3 / 8))
        shapes = (10 - tokens, vectors), (2, 4) if vectors == 2 else (8, 2)
        others += [_staged(matrix, rule.rows, columns, shape, device) for shape in shapes]
    return list(dict.fromkeys([rule, *others]))


def expert_tilings(matrix: Matrix, top_k: int, rows: int, device: Properties) -> list[Tiling]:
    """Returns tilings whose tasks take a whole `ExpertTile`. At least `top_k` experts run in one call."""
    tilings = matmul_tilings(replace(matrix, out_features=top_k * matrix.out_features), rows, device)
    return list(dict.fromkeys(replace(t, rows=EXPERT_TILE_ROWS) if rows > FEW_ROWS else t for t in tilings))
