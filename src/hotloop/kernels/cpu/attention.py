"""Computes paged attention on a CPU, for prefill and decode alike. It writes the partial results of `partials.py`."""

from dataclasses import dataclass

from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cpu import attention_amx
from hotloop.kernels.cpu.attention_products import VectorProducts
from hotloop.kernels.cpu.attention_task import AttentionTask
from hotloop.kernels.cpu.partials import fold
from hotloop.kernels.cpu.softmax import Softmax
from hotloop.kernels.operations import AttentionOperation
from hotloop.lang import amx
from hotloop.lang.target import Target
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, f32, i32
from hotloop.lang.vectors import LANES, minimum, where

_MIN_AMX_ROWS = 5  # AMX takes a whole tile of rows, however few there are.
_MIN_PART_HEADS = 5


@dataclass(frozen=True)
class AttentionTiling:
    """How many tokens a work item has, and the heights of the register tiles that cover its rows."""

    item_tokens: int
    tile_rows: tuple[int, ...]  # descending, and ending in 1
    amx: bool = False  # whether AMX takes all but the last few rows
    parts: int = 1  # how many tasks divide the query heads of a latent

    def __str__(self) -> str:
        heights = ", ".join(map(str, self.tile_rows))
        parts = f", heads in {self.parts} parts" if self.parts > 1 else ""
        return f"{self.item_tokens} tokens in {'AMX tiles, and ' if self.amx else ''}tiles of {heights} rows{parts}"


def attention_tilings(heads: AttentionSpec, target: Target, threads: int = 1) -> list[AttentionTiling]:
    """Returns the cost rule's tiling, and then others that are worth timing."""

    def tiling(rows: int, tallest: int, amx: bool = False, parts: int = 1) -> AttentionTiling:
        group = heads.group // parts
        decode = group % tallest  # what the tallest tile leaves of one token's rows
        heights = tuple(sorted({tallest, decode or 1, 1}, reverse=True))
        return AttentionTiling(max(1, rows // group), heights, amx, parts)

    tallest = target.registers * 3 // 4 // max(2, LANES // target.lanes)
    if heads.is_latent:  # Each task transposes the latents, so it takes more rows, and a part has several heads.
        counts = [n for n in range(1, max(1, heads.group // _MIN_PART_HEADS) + 1) if heads.group % n == 0]
        parts = max(n for n in counts if n <= max(1, threads // 2))
        shapes = [(192, parts), (96, parts), *((192, n) for n in counts if parts // 2 <= n <= 2 * parts)]
        return list(dict.fromkeys(tiling(rows, tallest, parts=n) for rows, n in shapes))
    options = (48, tallest), (24, tallest), (96, tallest), (48, tallest * 2 // 3), (48, tallest // 2)
    tilings = [tiling(*option) for option in options]
    if attention_amx.can_use_amx(heads, target):
        tilings = [tiling(rows, min(heads.group, _MIN_AMX_ROWS - 1), True) for rows in (96, 48, 192)] + tilings[:1]
    return list(dict.fromkeys(tilings))


class PagedAttention(AttentionOperation[AttentionTiling]):
    """The attention kernel.

    A task is one work item and one KV head, whose query heads are the rows of both products. Several tasks may
    divide a latent's query heads.
    """

    def trace(self, k: Tracer) -> None:
        heads, tiling = self.heads.in_parts(self.tiling.parts), self.tiling
        band = amx.TILE_ROWS if tiling.amx else min(tiling.item_tokens * heads.group, 2 * tiling.tile_rows[0])
        task = AttentionTask(k, heads, tiling.item_tokens, band)
        task.load_rows()
        if tiling.amx:
            with k.when(task.rows >= _MIN_AMX_ROWS):
                attention_amx.configure(task)
        with k.range(task.first_split, task.first_split + task.splits) as split:
            task.enter(split)
            with k.range(0, task.rows, band) as first:
                task.first_row.set(first)
                self._attend(task, first, minimum(first + band, task.rows))
        if tiling.amx:
            with k.when(task.rows >= _MIN_AMX_ROWS):
                amx.release(k)

    def _attend(self, task: AttentionTask, first: Value, stop: Value) -> None:
        """Takes one band of rows through the present split."""
        k, on_amx = task.k, stop - first >= _MIN_AMX_ROWS
        rest = where(on_amx, stop, first) if self.tiling.amx else first
        vectors = VectorProducts(task, self.tiling.tile_rows, rest, stop)
        if self.tiling.amx:
            with k.when(on_amx):
                attention_amx.score(task, first)
        with k.when(rest < stop):
            vectors.score()
        if self.heads.is_latent:  # Scoring has just brought the pages into the cache.
            with k.when(first == 0):
                task.order.transpose_latents()
        with k.range(first, stop) as row:
            if self.tiling.amx:  # Its loads are too quick for the usual prefetches to be in time.
                with k.when(task.rows >= _MIN_AMX_ROWS):
                    task.order.prefetch_later(row, task.rows)
            Softmax(task, row).run()
        if self.tiling.amx:
            with k.when(on_amx):
                attention_amx.weigh_values(task, first)
        with k.when(rest < stop):
            vectors.weigh_values()
        with k.range(first, stop) as row:
            fold(k, task.state(row), _in_floats(task, row), self.heads.padded_value_dim)


def _in_floats(task: AttentionTask, row: Value) -> Pointer:
    """Returns a row's partial result, after converting any integer sums."""
    partial, heads = task.partial_of(row), task.heads
    if heads.integers:
        with task.k.range(0, heads.padded_value_dim, LANES) as offset:
            sums = (partial + offset).view(i32).load(LANES).to(f32)
            (partial + offset).store(sums if heads.is_rotated else sums * task.weight_scales[row - task.first_row])
    return partial
