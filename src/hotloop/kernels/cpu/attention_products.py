"""Emits attention's two products, of queries with keys and of weights with values, in tiles of vector registers.

They run on float32 if the pages hold float16. Else they run on integers, and are exact.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import TypeAlias

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.kernels.cpu.attention_task import SCORE_STRIDE, AttentionTask
from hotloop.kernels.cpu.dots import in_register_order
from hotloop.lang.primitives import add_byte_quads, add_word_pairs, fma, from_half, pin, prefetch
from hotloop.lang.tracer import CACHE_LINE
from hotloop.lang.values import Index, Pointer, Value, Variable, f32, i8, i16, u8
from hotloop.lang.vectors import LANES, maximum, minimum

_Sums: TypeAlias = list[list[Variable]]  # a register tile, as [row][vector]


class VectorProducts:
    """The products for a task's rows from `first` to `stop`, in tiles of those heights."""

    def __init__(self, task: AttentionTask, heights: Sequence[int], first: Value, stop: Value) -> None:
        self._task, self._k, self._heights, self._first, self._stop = task, task.k, heights, first, stop
        self._integers, self._per_step = task.heads.integers, task.cache.per_step
        # So many keys' values are read from one page before the next page has its turn.
        self._turn_keys = max(16, 8 * self._per_step)

    def _rereads(self, rows: int, vectors: int) -> bool:
        """Tells if a tile leaves its vectors in memory. A flat tile of int16 can, as int16 needs no widening."""
        return self._task.heads.storage == "int16" and rows < vectors

    def _tiles(self, widths: list[int]) -> Iterator[tuple[Value, int, int]]:
        """Emits loops over tiles of the rows. Yields the first row, the rows, and the widest `widths` that fits."""

        def fits(rows: int, vectors: int) -> bool:
            """Counts registers for the sums, the shorter operand, one of the longer, and a product of int16."""
            others = int(self._per_step == 2) + int(not self._rereads(rows, vectors))
            return rows * vectors + min(rows, vectors) + others <= self._k.target.registers

        for rows, row in self._k.tiles(self._stop - self._first, self._heights):
            yield self._first + row, rows, max((n for n in widths if fits(rows, n)), default=widths[0])

    def _multiply(self, sums: _Sums, factors: list[Pointer], stored: list[Pointer], is_key: bool) -> None:
        """Emits one step of a product: sums[r][v] += factors[r] * stored[v]."""
        k, lanes = self._k, self._k.target.lanes

        def load(v: int) -> Value:
            loaded = stored[v].load(lanes * self._per_step)
            return loaded.to(self._task.cache.factor) if self._integers else from_half(k, loaded)

        def added(sums: Value, factor: Value, vector: Value) -> Value:
            if not self._integers:
                return fma(k, vector, factor, sums)
            if self._per_step == 2:
                return add_word_pairs(k, sums, factor.view(i16), vector)
            unsigned, signed = (vector, factor) if is_key else (factor, vector)
            return add_byte_quads(k, sums, unsigned.view(u8 if self._task.cache.key_bias else i8), signed.view(i8))

        vector = load if self._rereads(len(factors), len(stored)) else cache(load)
        factor = cache(lambda r: factors[r][0].splat(lanes))
        for r, v in in_register_order(len(factors), len(stored)):
            sums[r][v].set(pin(k, added(sums[r][v].get(), factor(r), vector(v))))

    def score(self) -> None:
        """Scores whole pages, a strip to a vector. What unused slots hold stays in its own lane, and is masked."""
        task, k, order, lanes = self._task, self._k, self._task.order, self._k.target.lanes
        step_size = lanes * self._per_step
        unrolled = min(4, max(1, CACHE_LINE // (step_size * task.cache.element.size)))
        with order.bundles() as (_, pages, start):
            for row, rows, vectors in self._tiles([n for n in (1, 2, 4, 8) if n <= order.strips]):
                queries, scores = task.queries + row * task.query_words, task.scores_of(row)
                with k.range(start, start + pages * order.strips, vectors) as turn:
                    starts = [task.corrections[(row + r) * LANES] if task.cache.key_bias else 0 for r in range(rows)]
                    sums = [[k.variable(task.word[lanes], first) for _ in range(vectors)] for first in starts]
                    strips = [order.keys(turn + v) for v in range(vectors)]
                    with k.range(0, task.query_words, unrolled) as step:
                        for _, upcoming in strips:
                            prefetch(k, upcoming + step * step_size)
                        for n in range(unrolled):
                            factors = [queries + step + (r * task.query_words + n) for r in range(rows)]
                            self._multiply(sums, factors, [keys + (step + n) * step_size for keys, _ in strips], True)
                    keys = [order.first_key(turn + v) for v in range(vectors)]
                    for r, v in in_register_order(rows, vectors):
                        score = sums[r][v].get()
                        if self._integers and not task.heads.is_rotated:
                            key_scales = (order.key_scales + keys[v]).load(lanes)
                            score = score.to(f32) * key_scales * task.query_scales[row + r]
                        (scores + keys[v] + r * SCORE_STRIDE).store(score.view(f32))

    def weigh_values(self) -> None:
        """Adds up the values by their weights, taking a bundle's pages in turn. A hidden key adds an exact zero."""
        task, k, order, lanes = self._task, self._k, self._task.order, self._k.target.lanes
        size, stride = task.heads.padded_value_dim, task.heads.partial_floats
        widths = [n for n in (1, 2, 4, 8) if size % (n * lanes) == 0 and n * lanes <= 64]
        with order.bundles() as (first_page, pages, first_turn):
            for row, rows, vectors in self._tiles(widths):
                with k.range(0, size, vectors * lanes) as column:
                    corner = (task.partial_of(row) + column).view(task.word)
                    cells = [[corner + (r * stride + v * lanes) for v in range(vectors)] for r in range(rows)]
                    sums = [[k.variable(task.word[lanes], cell.load(lanes)) for cell in own] for own in cells]
                    with k.range(0, PAGE_TOKENS, self._turn_keys) as slot, k.range(pages) as page:
                        done = column * PAGE_TOKENS + slot * (vectors * lanes)
                        values, upcoming = order.values(first_turn + page, pages, done)
                        key = (first_page + page) * PAGE_TOKENS
                        self._weigh_turn(sums, row, key, slot, values + task.cache.value_at(column), upcoming)
                    for r, v in in_register_order(rows, vectors):
                        cells[r][v].store(sums[r][v])

    def _weigh_turn(self, sums: _Sums, row: Value, key: Value, slot: Value, values: Pointer, upcoming: Pointer) -> None:
        task, k, lanes, rows, vectors = self._task, self._k, self._k.target.lanes, len(sums), len(sums[0])
        weights = (task.scores_of(row) + key).view(task.word)
        first, step_size = slot // self._per_step, vectors * lanes * self._per_step

        steps: tuple[Index, Index] = 0, self._turn_keys // self._per_step
        if not self._integers:  # an unused slot may hold NaN
            here = task.start + key + slot
            oldest = maximum(task.oldest_key(row) - here, 0)
            steps = oldest, minimum(task.newest_key(row + rows - 1) + 1 - here, self._turn_keys)
        with k.range(*steps) as n:
            for line in range(0, step_size, CACHE_LINE // task.cache.element.size):
                prefetch(k, upcoming + (n * step_size + line))
            stored = [values + task.cache.value_at(v * lanes, first + n) for v in range(vectors)]
            self._multiply(sums, [weights + (first + n) + r * SCORE_STRIDE for r in range(rows)], stored, False)
