"""Ragged attention over paged KV, for prefill and decode alike.

Each part of the keys gives a row a partial result: its largest score, its sum of exponentials, and its weighted sum of
values. Partial results are folded together in ascending order by one formula, whether in the task that computed them
or later in `MergeAttention`. So splitting a history, like any other cut of the work, changes no bit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from hotloop.core.batch import PAGE_TOKENS, PART_PAGES
from hotloop.kernels.cpu.pages import element_type, scales_of, widened
from hotloop.kernels.cpu.rope import rotated
from hotloop.kernels.cpu.rows import FloatInput, RowFormat, RowWriter
from hotloop.kernels.cpu.rowwise import task_rows
from hotloop.kernels.cpu.schedule import PART_KEYS, Item, Span, fields
from hotloop.kernels.formats import GROUP
from hotloop.kernels.heads import Heads
from hotloop.lang.maths import exp, tanh
from hotloop.lang.primitives import fma, pin, prefetch
from hotloop.lang.target import Target
from hotloop.lang.tracer import CACHE_LINE, Tracer
from hotloop.lang.types import f32, i32, i64, u8
from hotloop.lang.values import Index, Pointer, Value
from hotloop.lang.vectors import LANES, maximum, minimum, reduce, total, where

NO_SCORE = -1e30  # the largest score of no keys; finite, so that the difference of two is not NaN
_SCORE_STRIDE = PART_KEYS + LANES  # keeps the rows of a tile in different cache sets


def partial_floats(heads: Heads) -> int:
    """A partial result is the weighted values, then the largest score and the sum, padded to a vector."""
    return heads.padded_size + LANES


@dataclass(frozen=True)
class AttentionTiling:
    item_tokens: int
    tile_rows: tuple[int, ...]  # descending, and ending in 1


def choose_attention_tiling(heads: Heads, target: Target) -> AttentionTiling:
    tallest = max(1, _sum_vectors(target) // (2 if target.lanes == LANES else 1))
    decode = heads.group % tallest  # what the tallest tile leaves of one token's rows
    return AttentionTiling(max(1, 48 // heads.group), tuple(sorted({tallest, decode or 1, 1}, reverse=True)))


def _sum_vectors(target: Target) -> int:
    return target.registers * 3 // 4 * target.lanes // LANES


def _clear(k: Tracer, partial: Pointer, size: int) -> None:
    with k.loop(0, size, LANES) as offset:
        (partial + offset).store(k.constant(f32[LANES], 0))
    partial[size], partial[size + 1] = NO_SCORE, 0.0


def _fold(k: Tracer, state: Pointer, partial: Pointer, size: int) -> None:
    """Folding a result into a cleared state, or a cleared result into any state, is exact."""
    tops = state[size].shuffle([0, 1], partial[size])
    top = maximum(tops[0], tops[1])
    weights = exp(k, tops - top)
    state[size], state[size + 1] = top, fma(k, partial[size + 1], weights[1], state[size + 1] * weights[0])
    with k.loop(0, size, LANES) as offset:
        kept = (state + offset).load(LANES) * weights[0]
        (state + offset).store(fma(k, (partial + offset).load(LANES), weights[1], kept))


@dataclass(frozen=True)
class Attention:
    """Its rows are items. A task is one item and one KV head, whose query heads are the rows of both products."""

    heads: Heads
    tiling: AttentionTiling

    def trace(self, k: Tracer) -> None:
        task = _Task(k, self.heads, self.tiling)
        size = self.heads.padded_size
        with k.loop(task.rows) as row:
            task.load_query(row)
            _clear(k, task.state(row), size)
        with k.loop(task.first_part, task.first_part + task.parts) as part:
            first = maximum(part * PART_KEYS, task.oldest_key(0))
            stop = minimum((part + 1) * PART_KEYS, task.position + task.tokens)
            task.score(first, stop)
            with k.loop(task.rows) as row:
                task.exponentiate(row, first, stop)
            task.weigh_values(part, first, stop)
            with k.loop(task.rows) as row:
                _fold(k, task.state(row), task.partials + row * task.partial_floats, size)


class _Task:
    def __init__(self, k: Tracer, heads: Heads, tiling: AttentionTiling) -> None:
        self.k, self.heads, self.tiling, self.partial_floats = k, heads, tiling, partial_floats(heads)
        self.qkv = FloatInput(k, "qkv", heads.qkv_width, indexed_by_row=False)
        self.rotation = FloatInput(k, "rotation", heads.size, indexed_by_row=False)
        self.items = k.input("items", i32, per_row=len(Item))
        self.head, item = self._work(k.task)
        self.row, self.tokens, self.position, self.table = item[:4]
        self.first_part, self.parts, self.slot, self.slot_stride = item[4:]
        self.rows = self.tokens * heads.group
        self.pages = k.input("pages", i32)
        self.cache, self.page_bytes = k.input("cache", u8), k.scalar("page_bytes")
        self.element = element_type(heads)
        self.results = k.output("partials", f32)

        most_rows = tiling.item_tokens * heads.group
        self.queries = k.workspace(f32, most_rows * heads.size)
        self.scores = k.workspace(f32, most_rows * _SCORE_STRIDE)
        self.partials = k.workspace(f32, most_rows * self.partial_floats)
        self.key_scales, self.value_scales = (k.workspace(f32, PART_KEYS * heads.int8) for _ in range(2))

    def _work(self, task: Value) -> tuple[Value, list[Value]]:
        """Heads vary fastest, so a thread reads on through the pages that it has just touched."""
        return task % self.heads.kv, fields(self.items + task // self.heads.kv * len(Item), Item)

    def newest_key(self, row: Index) -> Value:
        return self.position + row // self.heads.group

    def oldest_key(self, row: Index) -> Value:
        window = self.heads.window
        return maximum(self.newest_key(row) + 1 - window, 0) if window else self.k.constant(i64, 0)

    def _query_head(self, row: Value) -> Value:
        return self.head * self.heads.group + row % self.heads.group

    def state(self, row: Value) -> Pointer:
        slot = self.slot + row // self.heads.group * self.slot_stride
        return self.results + (slot * self.heads.queries + self._query_head(row)) * self.partial_floats

    def load_query(self, row: Value) -> None:
        size, token = self.heads.size, self.row + row // self.heads.group
        for start, vector in rotated(self.qkv[token] + self._query_head(row) * size, self.rotation[token], size):
            (self.queries + (row * size + start)).store(vector * self.heads.scale)

    def _keys_at(self, entry: Value, head: Value) -> Pointer:
        offset = self.pages[entry].to(i64) * self.page_bytes + head * (2 * self.heads.side_bytes)
        return (self.cache + offset).view(self.element)

    def _keys(self, page: Value) -> Pointer:
        return self._keys_at(self.table + page, self.head)

    def _keys_after(self, part: Value) -> Pointer:
        """The first that this thread will most likely read next."""
        k, more = self.k, part + 1 < self.first_part + self.parts
        head, item = self._work(where(more, k.task, minimum(k.task + 1, k.rows * self.heads.kv - 1)))
        return self._keys_at(item[Item.TABLE] + where(more, part + 1, item[Item.FIRST_PART]) * PART_PAGES, head)

    def _values(self, page: Value) -> Pointer:
        return self._keys(page) + self.heads.side_bytes // self.element.size

    @contextmanager
    def _pages(self, first: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Loops over the pages that hold those keys. Yields each, and the one after it if there is one."""
        last = (stop - 1) // PAGE_TOKENS
        with self.k.loop(first // PAGE_TOKENS, last + 1) as page:
            yield page, minimum(page + 1, last)

    def _tiles(self, width: int) -> Iterator[tuple[Value, int, Value, int]]:
        """Emits loops over tiles of the rows by `width` columns. Yields first row, rows, first column and vectors."""
        k = self.k
        for rows, row in k.tiles(self.rows, self.tiling.tile_rows):
            fitting = max(1, min(4, _sum_vectors(k.target) // rows))
            vectors = max(n for n in range(1, fitting + 1) if width // LANES % n == 0)
            with k.loop(0, width, vectors * LANES) as column:
                yield row, rows, column, vectors

    def _multiply(
        self,
        cells: list[list[Pointer]],
        left: list[Pointer],
        right: Pointer,
        stride: int,
        steps: tuple[Index, Index],
        upcoming: Pointer,
        fresh: bool,
    ) -> None:
        """cells[r] (+)= sum over i of left[r][i] * right[i], in ascending i. `right` lies in a page."""
        k, lanes = self.k, self.k.target.lanes
        registers = [[cell + lane for cell in row for lane in range(0, LANES, lanes)] for row in cells]
        sums = [[k.variable(f32[lanes], 0 if fresh else cell.load(lanes)) for cell in row] for row in registers]
        width = len(sums[0])
        with k.loop(*steps) as step:
            for offset in range(0, width * lanes, CACHE_LINE // self.element.size):
                prefetch(k, upcoming + (step * stride + offset), level=2)
            # Whichever operand is shorter waits in registers. Loaded once, in this order, the tile does not spill.
            column = cache(lambda v: widened(k, (right + (step * stride + v * lanes)).load(lanes)))
            factor = cache(lambda r: left[r][step].splat(lanes))
            tile = [(r, v) for r in range(len(sums)) for v in range(width)]
            for r, v in tile if width < len(sums) else sorted(tile, key=lambda cell: cell[1]):
                sums[r][v].set(pin(k, fma(k, column(v), factor(r), sums[r][v])))
        for row, targets in zip(sums, registers, strict=True):
            for value, cell in zip(row, targets, strict=True):
                cell.store(value)

    def score(self, first: Value, stop: Value) -> None:
        """Scores whole pages. What unused slots hold stays in its own lane, which `exponentiate` masks."""
        size = self.heads.size
        with self._pages(first, stop) as (page, following):
            keys, scores = self._keys(page), self.scores + page * PAGE_TOKENS % PART_KEYS
            upcoming = where(
                following > page, self._keys(following).address, self._values(first // PAGE_TOKENS).address
            )
            for row, rows, column, vectors in self._tiles(PAGE_TOKENS):
                queries, corner = self.queries + row * size, scores + (row * _SCORE_STRIDE + column)
                self._multiply(
                    [[corner + (r * _SCORE_STRIDE + v * LANES) for v in range(vectors)] for r in range(rows)],
                    [queries + r * size for r in range(rows)],
                    keys + column,
                    PAGE_TOKENS,
                    (0, size),
                    self.k.pointer(upcoming, self.element) + column,
                    fresh=True,
                )
            if self.heads.int8:
                for staged, side in (self.key_scales, self._keys), (self.value_scales, self._values):
                    for offset in range(0, PAGE_TOKENS, LANES):
                        prefetch(self.k, scales_of(side(following), self.heads) + offset)
                        scales = (scales_of(side(page), self.heads) + offset).load(LANES)
                        (staged + page * PAGE_TOKENS % PART_KEYS + offset).store(scales)

    def exponentiate(self, row: Value, first: Value, stop: Value) -> None:
        k, size, cap = self.k, self.heads.padded_size, self.heads.soft_cap
        start = first // PART_KEYS * PART_KEYS
        scores, partial = self.scores + row * _SCORE_STRIDE, self.partials + row * self.partial_floats
        oldest, newest = (self.oldest_key(row) - start).to(i32), (self.newest_key(row) - start).to(i32)
        bounds = (first - start) // LANES * LANES, stop - start
        tops, sums = k.variable(f32[LANES], NO_SCORE), k.variable(f32[LANES], 0)
        with k.loop(*bounds, LANES) as offset:
            score, keys = (scores + offset).load(LANES), k.lane_numbers(LANES) + offset
            if self.heads.int8:
                score = score * (self.key_scales + offset).load(LANES)
            seen = (keys <= newest) & (keys >= oldest) if self.heads.window else keys <= newest
            score = where(seen, tanh(k, score * (1 / cap)) * cap if cap else score, float("-inf"))
            (scores + offset).store(score)
            tops.set(maximum(tops, score))
        top = reduce(maximum, tops.get())
        with k.loop(*bounds, LANES) as offset:
            weight = exp(k, (scores + offset).load(LANES) - top)
            (scores + offset).store(weight * (self.value_scales + offset).load(LANES) if self.heads.int8 else weight)
            sums.set(sums + weight)
        _clear(k, partial, size)
        partial[size], partial[size + 1] = top, total(sums.get())

    def weigh_values(self, part: Value, first: Value, stop: Value) -> None:
        """Reads only slots that are in use. A key that one row of a tile cannot see adds an exact zero to it."""
        size, stride = self.heads.padded_size, self.partial_floats
        afterwards = self._keys_after(part).address
        with self._pages(first, stop) as (page, following):
            start, values = page * PAGE_TOKENS, self._values(page)
            upcoming = self.k.pointer(
                where(following > page, self._values(following).address, afterwards), self.element
            )
            for row, rows, column, vectors in self._tiles(size):
                weights = self.scores + (row * _SCORE_STRIDE + start % PART_KEYS)
                corner = self.partials + (row * stride + column)
                seen = self.oldest_key(row) - start, self.newest_key(row + rows - 1) + 1 - start
                self._multiply(
                    [[corner + (r * stride + v * LANES) for v in range(vectors)] for r in range(rows)],
                    [weights + r * _SCORE_STRIDE for r in range(rows)],
                    values + column,
                    size,
                    (maximum(seen[0], 0), minimum(seen[1], PAGE_TOKENS)),
                    upcoming + column,
                    fresh=False,
                )


@dataclass(frozen=True)
class MergeAttention:
    """Folds each token's partial results and divides by the sum. A sink is a score with no value."""

    heads: Heads
    sinks: bool
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        heads, size, stride = self.heads, self.heads.padded_size, partial_floats(self.heads)
        spans, partials = k.input("spans", i32, per_row=len(Span)), k.input("partials", f32)
        sinks = k.input("sinks", f32, heads.queries) if self.sinks else None
        width = heads.queries * heads.size
        writer = RowWriter(k, self.outputs, width)
        state, sink, merged = k.workspace(f32, stride), k.workspace(f32, stride), k.workspace(f32, width + GROUP)
        with task_rows(k) as row:
            first, slots = fields(spans + row * len(Span), Span)
            with k.loop(heads.queries) as head:
                with k.loop(0, stride, LANES) as offset:
                    (state + offset).store((partials + (first * heads.queries + head) * stride + offset).load(LANES))
                with k.loop(first + 1, first + slots) as slot:
                    _fold(k, state, partials + (slot * heads.queries + head) * stride, size)
                if sinks:
                    _clear(k, sink, size)
                    sink[size], sink[size + 1] = sinks[head], 1.0
                    _fold(k, state, sink, size)
                inverse = 1.0 / state[size + 1]
                with k.loop(0, size, LANES) as offset:  # a head's padding is overwritten by what follows it
                    (merged + head * heads.size + offset).store((state + offset).load(LANES) * inverse)
            (merged + width).store(k.constant(f32[GROUP], 0))
            writer.copy(row, merged)
