"""Computes paged attention on a CPU, for prefill and decode alike. It writes the partial results of `partials.py`.

Both products run on float32 if the pages hold float16. Else they run on pairs of 16-bit integers, and are exact.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from hotloop.abi.batch import PAGE_TOKENS, SPLIT_PAGES
from hotloop.kernels.attention_metadata import SPLIT_KEYS, WorkItem, record
from hotloop.kernels.attention_spec import LOG2_E, NO_SCORE, AttentionSpec
from hotloop.kernels.cpu.heads import HeadReader
from hotloop.kernels.cpu.pages import HALF_PAGE, LENGTH, Cache, HeadPage, length, scaling, widened
from hotloop.kernels.cpu.partials import clear, fold
from hotloop.kernels.cpu.products import in_register_order
from hotloop.kernels.cpu.read_order import ReadOrder
from hotloop.kernels.operations import AttentionOperation
from hotloop.lang.maths import exp2, nearest_integer, tanh, word_pairs
from hotloop.lang.primitives import add_word_pairs, fma, pin, prefetch, sqrt
from hotloop.lang.target import Target
from hotloop.lang.tracer import CACHE_LINE, Tracer
from hotloop.lang.values import Index, Pointer, Value, Variable, f32, i16, i32, i64
from hotloop.lang.vectors import LANES, maximum, minimum, reduce, total, where

_Sums: TypeAlias = list[list[Variable]]  # a register tile, as [row][vector]
_SCORE_STRIDE = SPLIT_KEYS + LANES  # keeps the rows of a tile in different cache sets
_TURN_KEYS = 16  # whose values are read from one page before the next page has its turn


@dataclass(frozen=True)
class AttentionTiling:
    """How many tokens a work item has, and the heights of the register tiles that cover its rows."""

    item_tokens: int
    tile_rows: tuple[int, ...]  # descending, and ending in 1

    def __str__(self) -> str:
        return f"{self.item_tokens} tokens in tiles of {', '.join(map(str, self.tile_rows))} rows"


def attention_tilings(heads: AttentionSpec, target: Target) -> list[AttentionTiling]:
    """Returns the cost rule's tiling, and then others that are worth timing."""

    def tiling(rows: int, tallest: int) -> AttentionTiling:
        decode = heads.group % tallest  # what the tallest tile leaves of one token's rows
        return AttentionTiling(max(1, rows // heads.group), tuple(sorted({tallest, decode or 1, 1}, reverse=True)))

    tallest = target.registers * 3 // 4 // max(2, LANES // target.lanes)
    options = (48, tallest), (24, tallest), (96, tallest), (48, tallest * 2 // 3), (48, tallest // 2)
    return list(dict.fromkeys(tiling(*option) for option in options))


class PagedAttention(AttentionOperation[AttentionTiling]):
    """The attention kernel.

    A task is one work item and one KV head, whose query heads are the rows of both products.
    """

    def trace(self, k: Tracer) -> None:
        task = _Task(k, self.heads, self.tiling)
        size = self.heads.padded_head_dim
        with k.range(task.rows) as row:
            task.load_query(row)
            clear(k, task.state(row), size)
        with k.range(task.first_split, task.first_split + task.splits) as split:
            first = maximum(split * SPLIT_KEYS, task.oldest_key(0))
            stop = minimum((split + 1) * SPLIT_KEYS, task.position + task.tokens)
            task.plan_reads(split, first - split * SPLIT_KEYS, stop - split * SPLIT_KEYS)
            task.score()
            with k.range(task.rows) as row:
                task.exponentiate(row, first, stop)
            task.weigh_values(split * SPLIT_KEYS)
            with k.range(task.rows) as row:
                fold(k, task.state(row), task.partial(row), size)


class _Task:
    def __init__(self, k: Tracer, heads: AttentionSpec, tiling: AttentionTiling) -> None:
        self.k, self.heads, self.tiling, self.partial_floats = k, heads, tiling, heads.partial_floats
        self.reader = HeadReader(k, heads, indexed_by_row=False)
        self.items = k.input("items", i32, per_row=len(WorkItem))
        self.head, item = self._work(k.program_id)
        self.row, self.tokens, self.position, self.table = item[:4]
        self.first_split, self.splits, self.slot, self.slot_stride = item[4:]
        self.rows = self.tokens * heads.group
        self.pages = k.input("pages", i32)
        self.cache = Cache(k, heads, written=False)
        self.order = ReadOrder(k, self.cache)
        self.word, self.per_word = (i32, 2) if heads.integers else (f32, 1)  # of sums, and of each step's factor
        self.results = k.output("partials", f32)

        max_rows = tiling.item_tokens * heads.group
        self.query_words = heads.padded_head_dim // self.per_word
        self.queries = k.workspace(self.word, max_rows * self.query_words)
        self.scores = k.workspace(f32, max_rows * _SCORE_STRIDE)
        self.partials = k.workspace(f32, max_rows * self.partial_floats)
        self.query = k.workspace(f32, heads.padded_head_dim)
        (self.query + (heads.padded_head_dim - LANES)).store(k.constant(f32[LANES], 0))
        if heads.integers:
            self.query_scales, self.weight_scales = k.workspace(f32, max_rows), k.workspace(f32, max_rows)

    def _work(self, task: Value) -> tuple[Value, list[Value]]:
        """Returns a task's head and item.

        Heads vary fastest, so a thread stays in the pages that it has just touched.
        """
        heads = self.heads.num_kv_heads
        return task % heads, record(self.items, task // heads, WorkItem)

    def newest_key(self, row: Index) -> Value:
        return self.position + row // self.heads.group

    def oldest_key(self, row: Index) -> Value:
        window = self.heads.window
        return maximum(self.newest_key(row) + 1 - window, 0) if window else self.k.constant(i64, 0)

    def _query_head(self, row: Value) -> Value:
        return self.head * self.heads.group + row % self.heads.group

    def state(self, row: Value) -> Pointer:
        slot = self.slot + row // self.heads.group * self.slot_stride
        return self.results + (slot * self.heads.num_heads + self._query_head(row)) * self.partial_floats

    def load_query(self, row: Value) -> None:
        heads, token, words = self.heads, self.row + row // self.heads.group, self.queries + row * self.query_words
        for start, vector in self.reader.vectors(token, self._query_head(row)):
            (self.query + start).store(vector * (heads.scale * LOG2_E))
        vectors = [(self.query + start).load(LANES) for start in range(0, heads.padded_head_dim, LANES)]
        if heads.integers:
            self.query_scales[row], inverse = scaling(length(self.k, vectors), LENGTH)
            vectors = [nearest_integer(vector * inverse).to(i16).view(i32) for vector in vectors]
        for n, vector in enumerate(vectors):
            (words + n * vector.type.lanes).store(vector)

    def _next_split(self, split: Value) -> Callable[[Index], HeadPage]:
        """Returns a function that gives the pages that this thread will most likely read after that split."""
        k, more = self.k, split + 1 < self.first_split + self.splits
        following = minimum(k.program_id + 1, k.rows * self.heads.num_kv_heads - 1)
        head, item = self._work(where(more, k.program_id, following))
        first = where(more, split + 1, item[WorkItem.FIRST_SPLIT]) * SPLIT_PAGES
        last = (item[WorkItem.POSITION] + item[WorkItem.TOKENS] - 1) // PAGE_TOKENS
        return lambda n: self.cache.head_page(self.pages[item[WorkItem.TABLE] + minimum(first + n, last)], head)

    def plan_reads(self, split: Value, first: Value, stop: Value) -> None:
        def page(number: Value) -> HeadPage:
            return self.cache.head_page(self.pages[self.table + split * SPLIT_PAGES + number], self.head)

        self.order.plan(first, stop, page, self._next_split(split))

    def _rereads(self, rows: int, vectors: int) -> bool:
        """Tells if a tile leaves its vectors in memory. A flat tile of int16 can, as int16 needs no widening."""
        return self.heads.storage == "int16" and rows < vectors

    def _tiles(self, widths: list[int]) -> Iterator[tuple[Value, int, int]]:
        """Emits loops over tiles of the rows. Yields the first row, the rows, and the widest `widths` that fits."""

        def fits(rows: int, vectors: int) -> bool:
            """Counts registers for the sums, the shorter operand, one of the longer, and a product of integers."""
            others = int(self.heads.integers) + int(not self._rereads(rows, vectors))
            return rows * vectors + min(rows, vectors) + others <= self.k.target.registers

        for rows, row in self.k.tiles(self.rows, self.tiling.tile_rows):
            yield row, rows, max((vectors for vectors in widths if fits(rows, vectors)), default=widths[0])

    def _multiply(self, sums: _Sums, factors: list[Pointer], stored: list[Pointer]) -> None:
        """Emits one step of a product: sums[r][v] += factors[r] * stored[v]."""
        k, lanes = self.k, self.k.target.lanes

        def load(v: int) -> Value:
            return widened(k, stored[v].load(lanes * self.per_word))

        vector = load if self._rereads(len(factors), len(stored)) else cache(load)
        factor = cache(lambda r: factors[r][0].splat(lanes))
        for r, v in in_register_order(len(factors), len(stored)):
            if self.heads.integers:
                sums[r][v].set(pin(k, add_word_pairs(k, sums[r][v].get(), factor(r).view(i16), vector(v))))
            else:
                sums[r][v].set(pin(k, fma(k, vector(v), factor(r), sums[r][v])))

    def score(self) -> None:
        """Scores whole pages, a strip to a vector. What unused slots hold stays in its own lane, and is masked."""
        k, order, lanes = self.k, self.order, self.k.target.lanes
        step_size = lanes * self.per_word
        unrolled = min(4, max(1, CACHE_LINE // (step_size * self.cache.element.size)))
        with order.bundles() as (_, pages, start):
            for row, rows, vectors in self._tiles([n for n in (1, 2, 4, 8) if n <= order.strips]):
                with k.range(start, start + pages * order.strips, vectors) as turn:
                    sums = [[k.variable(self.word[lanes], 0) for _ in range(vectors)] for _ in range(rows)]
                    strips = [order.keys(turn + v) for v in range(vectors)]
                    with k.range(0, self.query_words, unrolled) as step:
                        for _, upcoming in strips:
                            prefetch(k, upcoming + step * step_size)
                        for n in range(unrolled):
                            queries = [self.queries + ((row + r) * self.query_words + step + n) for r in range(rows)]
                            self._multiply(sums, queries, [keys + (step + n) * step_size for keys, _ in strips])
                    for r, v in in_register_order(rows, vectors):
                        score, key = sums[r][v].get(), order.first_key(turn + v)
                        if self.heads.integers:
                            score = score.to(f32) * (order.key_scales + key).load(lanes) * self.query_scales[row + r]
                        (self.scores + ((row + r) * _SCORE_STRIDE + key)).store(score)

    def exponentiate(self, row: Value, first: Value, stop: Value) -> None:
        """Turns a row's scores into its weights, in place."""
        k, heads, size = self.k, self.heads, self.heads.padded_head_dim
        start = first // SPLIT_KEYS * SPLIT_KEYS
        scores, partial = self.scores + row * _SCORE_STRIDE, self.partials + row * self.partial_floats
        bounds = (first - start) & -PAGE_TOKENS, (stop - start + PAGE_TOKENS - 1) & -PAGE_TOKENS
        if heads.soft_cap:
            cap = heads.soft_cap * LOG2_E
            with k.range(*bounds, LANES) as offset:
                (scores + offset).store(tanh(k, (scores + offset).load(LANES) * (1 / cap)) * cap)
        self._mask(scores, bounds, self.oldest_key(row) - start, self.newest_key(row) - start)

        tops = k.variable(f32[PAGE_TOKENS], NO_SCORE)
        with k.range(*bounds, PAGE_TOKENS) as offset:
            tops.set(maximum(tops, (scores + offset).load(PAGE_TOKENS)))
        top = reduce(maximum, tops.get())
        sums, squares = k.variable(f32[LANES], 0), k.variable(f32[LANES], 0)
        with k.range(*bounds, LANES) as offset:
            weights = exp2(k, (scores + offset).load(LANES) - top)
            sums.set(sums + weights)
            if heads.integers:
                weights = weights * (self.order.value_scales + offset).load(LANES)
                squares.set(fma(k, weights, weights, squares))
            (scores + offset).store(weights)
        if heads.integers:
            self.weight_scales[row], inverse = scaling(sqrt(k, total(squares.get())), LENGTH)
            with k.range(*bounds, PAGE_TOKENS) as offset:
                low, high = ((scores + (offset + half)).load(HALF_PAGE) for half in (0, HALF_PAGE))
                (scores + offset).view(i32).store(word_pairs(k, low, high, inverse))
        clear(k, partial, size)
        partial[size], partial[size + 1] = top, total(sums.get())

    def _mask(self, scores: Pointer, bounds: tuple[Value, Value], oldest: Value, newest: Value) -> None:
        """Hides the keys that the row cannot see. It visits only the edges, which most splits do not have."""
        k = self.k
        edges = [(maximum((newest + 1) & -LANES, bounds[0]), bounds[1])]
        edges += [(bounds[0], minimum(oldest, bounds[1]))] if self.heads.window else []
        for edge in edges:
            with k.range(*edge, LANES) as offset:
                keys = k.arange(LANES) + offset
                seen = (keys <= newest) & (keys >= oldest)
                (scores + offset).store(where(seen, (scores + offset).load(LANES), float("-inf")))

    def weigh_values(self, start: Value) -> None:
        """Adds up the values by their weights, taking a bundle's pages in turn. A hidden key adds an exact zero."""
        k, order, lanes, size = self.k, self.order, self.k.target.lanes, self.heads.padded_head_dim
        widths = [n for n in (1, 2, 4, 8) if size % (n * lanes) == 0 and n * lanes <= 64]
        with order.bundles() as (first_page, pages, first_turn):
            for row, rows, vectors in self._tiles(widths):
                with k.range(0, size, vectors * lanes) as column:
                    corner = (self.partials + (row * self.partial_floats + column)).view(self.word)
                    stride = self.partial_floats
                    cells = [[corner + (r * stride + v * lanes) for v in range(vectors)] for r in range(rows)]
                    sums = [[k.variable(self.word[lanes], cell.load(lanes)) for cell in own] for own in cells]
                    with k.range(0, PAGE_TOKENS, _TURN_KEYS) as slot, k.range(pages) as page:
                        done = column * PAGE_TOKENS + slot * (vectors * lanes)
                        values, upcoming = order.values(first_turn + page, pages, done)
                        key = (first_page + page) * PAGE_TOKENS
                        self._weigh_turn(sums, row, start, key, slot, values + self.cache.value_at(column), upcoming)
                    for r, v in in_register_order(rows, vectors):
                        cells[r][v].store(sums[r][v])

    def _weigh_turn(
        self, sums: _Sums, row: Value, start: Value, key: Value, slot: Value, values: Pointer, upcoming: Pointer
    ) -> None:
        k, lanes, rows, vectors = self.k, self.k.target.lanes, len(sums), len(sums[0])
        weights = (self.scores + (row * _SCORE_STRIDE + key)).view(self.word)
        first, step_size = slot // self.per_word, vectors * lanes * self.per_word

        steps: tuple[Index, Index] = 0, _TURN_KEYS // 2
        if not self.heads.integers:  # an unused slot may hold NaN
            here = start + key + slot
            oldest = maximum(self.oldest_key(row) - here, 0)
            steps = oldest, minimum(self.newest_key(row + rows - 1) + 1 - here, _TURN_KEYS)
        with k.range(*steps) as n:
            for line in range(0, step_size, CACHE_LINE // self.cache.element.size):
                prefetch(k, upcoming + (n * step_size + line))
            stored = [values + self.cache.value_at(v * lanes, first + n) for v in range(vectors)]
            self._multiply(sums, [weights + (r * _SCORE_STRIDE + first + n) for r in range(rows)], stored)

    def partial(self, row: Value) -> Pointer:
        partial = self.partials + row * self.partial_floats
        if self.heads.integers:
            with self.k.range(0, self.heads.padded_head_dim, LANES) as offset:
                (partial + offset).store((partial + offset).view(i32).load(LANES).to(f32) * self.weight_scales[row])
        return partial
