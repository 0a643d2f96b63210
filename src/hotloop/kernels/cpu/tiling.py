"""Chooses how a matmul is cut into tasks and register tiles: a pure function of shape, format and device."""

from dataclasses import dataclass, replace

from hotloop.core.sizes import ceil_div, round_up
from hotloop.device.device import Properties
from hotloop.kernels.cpu import amx
from hotloop.kernels.cpu.products import FoldedProduct, product_for
from hotloop.kernels.formats import GROUP, ROW_MULTIPLE, Matrix, Quantized, Rotated, Words
from hotloop.kernels.operations import RowRange
from hotloop.lang.target import Target

FEW_ROWS = 16  # Up to here, unpacking weights for each tile costs less than staging them, unless staging folds them.
_VERY_FEW_ROWS = 4  # One tile takes them all.
# These are parts of the first-level cache. With few rows, a small stage keeps the reading of memory even.
_LARGE_STAGE, _SMALL_STAGE = 5 / 8, 3 / 16
_AMX_ACTIVATION_BYTES = 1 << 20  # A task's rows must stay in the second-level cache, or AMX waits for them.
EXPERT_TILE_ROWS = 256  # the most of an expert's rows that one task takes
ROW_RANGES = (
    RowRange("one row", 1, 1, 1),
    RowRange("very few rows", 2, _VERY_FEW_ROWS, 3),
    RowRange("few rows", _VERY_FEW_ROWS + 1, FEW_ROWS, 8),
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
    amx: bool = False  # whether AMX multiplies the staged weights, and leaves the tiles only the last few tokens

    def tasks(self, matrix: Matrix) -> int:
        """Returns the number of tasks for each `rows` tokens."""
        return ceil_div(matrix.out_features, self.columns)

    def __str__(self) -> str:
        tiles = "AMX and " * self.amx + " ".join(f"{tokens}x{vectors}" for tokens, vectors in self.tiles)
        reading = f"staged by {self.staged_blocks}" if self.staged_blocks else "streamed"
        lead = f" {self.lead} B ahead" if self.lead else ""
        return f"{self.rows}x{self.columns} in {tiles}, {reading}{lead}"


def staged_block_bytes(matrix: Matrix, vectors: int, target: Target) -> int:
    """Returns the size of one block of a tile's weights, once unpacked."""
    return len(product_for(matrix, target, staged=True).operands) * vectors * 4 * target.lanes


def _streamed(rows: int, columns: int, heights: tuple[int, ...], target: Target, lead: int = 0) -> Tiling:
    """Returns a tiling in which half of the registers hold sums, and the rest operands and what unpacks them."""
    widths = [vectors for vectors in (8, 4, 2, 1) if vectors * target.lanes <= columns]
    tiles = [(tokens, next(v for v in widths if v * tokens <= target.registers // 2)) for tokens in heights]
    return Tiling(rows, columns, tuple(tiles), lead=lead)


def _staged(matrix: Matrix, rows: int, columns: int, tile: tuple[int, int], device: Properties, part: float) -> Tiling:
    """Returns a tiling whose stage takes at most that part of the first-level cache."""
    tokens, vectors = tile[0], min(tile[1], columns // device.target.lanes)
    unpacked = matrix.blocks * staged_block_bytes(matrix, vectors, device.target)
    passes = ceil_div(unpacked, int(device.fast_memory * part))
    heights = dict.fromkeys([tokens, 4 if _folds(matrix, device.target) else 2, 1] if tokens > 4 else [tokens, 1])
    return Tiling(rows, columns, tuple((height, vectors) for height in heights), ceil_div(matrix.blocks, passes))


def _on_amx(matrix: Matrix, rows: int, columns: int, device: Properties, part: float) -> Tiling:
    tiling = _staged(matrix, rows, columns, (4, amx.VECTORS), device, part)
    return replace(tiling, staged_blocks=round_up(tiling.staged_blocks, 2), amx=True)


def _folds(matrix: Matrix, target: Target) -> bool:
    return isinstance(product_for(matrix, target, staged=True), FoldedProduct)


def _has_amx(matrix: Matrix, target: Target) -> bool:
    """Tells if AMX pays. With two scales in a group, it spends too long on moving its sums."""
    format = matrix.format
    is_coarse = isinstance(format, Rotated) or (isinstance(format, Quantized) and format.parts == 1)
    return target.matrix_unit == "amx" and is_coarse


def staged_tile(matrix: Matrix, target: Target) -> tuple[int, int]:
    """Returns the register tile. An instruction that adds its own products frees a register, but needs more sums."""
    if target.registers == 32:
        has_no_scales = _folds(matrix, target) or isinstance(matrix.format, Words)
        return (6, 4) if has_no_scales and target.byte_dot == "quads" else (4, 4)
    return (6, 2) if target.byte_dot == "quads" else (4, 2)


def choose_tiling(matrix: Matrix, rows: int, device: Properties) -> Tiling:
    """Applies the cost rule, for the range of rows that holds that count."""
    # Wide tasks stream more panels at once, but the last thread to finish keeps the others waiting.
    target, turns = device.target, ceil_div(matrix.out_features, ROW_MULTIPLE) / device.threads
    if rows == 1:
        return _streamed(1, ROW_MULTIPLE if turns >= 4 else GROUP, (1,), target, lead=1024)
    if rows <= FEW_ROWS:
        task_rows, columns = FEW_ROWS, ROW_MULTIPLE if turns >= 16 else GROUP
        is_slow_to_unpack = isinstance(matrix.format, Quantized) and matrix.format.codebook
        if not is_slow_to_unpack and (rows <= _VERY_FEW_ROWS or not _folds(matrix, target)):
            return _streamed(FEW_ROWS, columns, (4, 2, 1), target)
        columns = ROW_MULTIPLE if turns >= 4 else GROUP
        part = _SMALL_STAGE
    else:
        task_rows, columns, part = 256, ROW_MULTIPLE if turns >= 1 else GROUP, _LARGE_STAGE
        while task_rows > 32 and ceil_div(rows, task_rows) * turns < 4:
            task_rows //= 2
    if not _has_amx(matrix, target):
        return _staged(matrix, task_rows, columns, staged_tile(matrix, target), device, part)
    while task_rows > 64 and task_rows * matrix.in_features > _AMX_ACTIVATION_BYTES:
        task_rows //= 2
    return _on_amx(matrix, task_rows, columns, device, part + 1 / 24)


def matmul_tilings(matrix: Matrix, rows: int, device: Properties) -> list[Tiling]:
    """Returns the cost rule's tiling, and then others that are worth timing."""
    rule, target = choose_tiling(matrix, rows, device), device.target
    columns, other = rule.columns, ROW_MULTIPLE + GROUP - rule.columns
    tile = tokens, vectors = staged_tile(matrix, target)
    if rows == 1:
        others = [replace(rule, lead=lead) for lead in (512, 2048, 4096, 0)]
        others.append(_streamed(1, other, (1,), target, rule.lead))
    elif rows <= FEW_ROWS:
        others = [_streamed(FEW_ROWS, own, (4, 2, 1), target) for own in (other, columns)]
        others.append(_staged(matrix, FEW_ROWS, columns, tile, device, _LARGE_STAGE))
        others += [_streamed(FEW_ROWS, columns, heights, target) for heights in ((2, 1), (8, 4, 2, 1))]
    elif rule.amx:
        others = [replace(rule, rows=rule.rows // 2), replace(rule, columns=other)]
        others.append(_staged(matrix, rule.rows, columns, tile, device, _LARGE_STAGE))
    else:
        sizes = (rule.rows // 2, columns), (rule.rows, other)
        others = [_staged(matrix, *size, tile, device, _LARGE_STAGE) for size in sizes]
        others.append(_staged(matrix, rule.rows, columns, tile, device, 3 / 8))
        shapes = (10 - tokens, vectors), (2, 4) if vectors == 2 else (8, 2)
        others += [_staged(matrix, rule.rows, columns, shape, device, _LARGE_STAGE) for shape in shapes]
    return list(dict.fromkeys([rule, *others]))


def expert_tilings(matrix: Matrix, top_k: int, rows: int, device: Properties) -> list[Tiling]:
    """Returns tilings whose tasks take a whole `ExpertTile`. At least `top_k` experts run in one call."""
    tilings = matmul_tilings(replace(matrix, out_features=top_k * matrix.out_features), rows, device)
    return list(dict.fromkeys(replace(t, rows=EXPERT_TILE_ROWS) if rows > FEW_ROWS else t for t in tilings))
