"""Emits attention's two products on bytes with AMX. The sums are exactly those of `VectorProducts`."""

from math import gcd

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cpu.attention_task import SCORE_STRIDE, AttentionTask
from hotloop.lang import amx
from hotloop.lang.amx import ROW_BYTES, TILE_ROWS
from hotloop.lang.target import Target
from hotloop.lang.values import Value, u8
from hotloop.lang.vectors import LANES

_DEPTH = PAGE_TOKENS  # Each instruction sums over a page of keys, or as much of a head, so one configuration serves.
_SUMS, _FACTORS, _STORED = 4, 4, 6  # how many registers hold sums, and the first of the two for each operand


def can_use_amx(heads: AttentionSpec, target: Target) -> bool:
    return target.matrix_unit == "amx" and heads.is_rotated and heads.padded_head_dim % _DEPTH == 0


def configure(task: AttentionTask) -> None:
    sums, factors, stored = (TILE_ROWS, ROW_BYTES), (TILE_ROWS, _DEPTH), (_DEPTH // 4, ROW_BYTES)
    amx.configure(task.k, [sums] * _SUMS + [factors] * 2 + [stored] * 2)


def score(task: AttentionTask, row: Value) -> None:
    """Scores a whole tile of rows, of which those past the task's last hold nothing of use."""
    k, order, size = task.k, task.order, task.heads.padded_head_dim
    queries = (task.queries + row * task.query_words).view(u8)
    with k.range(0, order.turns, _SUMS) as turn:
        for first in range(0, _SUMS, order.strips):
            with k.when(turn + first < order.turns):
                tiles = range(first, first + order.strips)
                for tile in tiles:
                    amx.load(k, tile, task.corrections + row * LANES, ROW_BYTES)
                for n, start in enumerate(range(0, size, _DEPTH)):
                    amx.load(k, _FACTORS + n % 2, queries + start, size)
                    for tile in tiles:
                        amx.load(k, _STORED + tile % 2, order.keys(turn + tile)[0] + start * LANES, ROW_BYTES)
                        amx.add_byte_products(k, tile, _FACTORS + n % 2, _STORED + tile % 2, "su")
        for tile in range(_SUMS):
            with k.when(turn + tile < order.turns):
                amx.store(k, tile, task.scores_of(row) + order.first_key(turn + tile), 4 * SCORE_STRIDE)


def weigh_values(task: AttentionTask, row: Value) -> None:
    k, order, cache, size = task.k, task.order, task.cache, task.heads.padded_head_dim
    tiles = range(gcd(size // LANES, _SUMS))
    with k.range(0, size, len(tiles) * LANES) as column:
        for tile in tiles:
            amx.zero(k, tile)
        with order.bundles() as (first_page, pages, first_turn), k.range(pages) as page:
            values, _ = order.values(first_turn + page, pages, column)
            amx.load(k, _FACTORS, task.scores_of(row) + (first_page + page) * PAGE_TOKENS, 4 * SCORE_STRIDE)
            for tile in tiles:
                stored = values + cache.value_at(column) + cache.value_at(tile * LANES)
                amx.load(k, _STORED + tile % 2, stored, 4 * cache.block)
                amx.add_byte_products(k, tile, _FACTORS, _STORED + tile % 2, "us")
        for tile in tiles:
            amx.store(k, tile, task.partial_of(row) + (column + tile * LANES), 4 * task.heads.partial_floats)
