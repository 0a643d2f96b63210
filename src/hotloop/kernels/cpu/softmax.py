"""Turns one row's scores for a KV split into the weights of its values, in place, and starts its partial result."""

import math

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.kernels.attention_spec import LOG2_E, NO_SCORE
from hotloop.kernels.cpu.attention_task import AttentionTask
from hotloop.kernels.cpu.pages import HALF_PAGE, LENGTH
from hotloop.kernels.cpu.partials import clear
from hotloop.kernels.scale_rows import scaling
from hotloop.lang.maths import exp2, nearest_integer, rough_exp2, tanh, word_pairs
from hotloop.lang.primitives import fma, sqrt
from hotloop.lang.values import Value, f32, i8, i32
from hotloop.lang.vectors import LANES, halves, maximum, minimum, reduce, total, where

# Byte weights are rounded after adding these, which cover -1/2 to 1/2 evenly in any run of keys. Otherwise a long tail
# of small weights would all round to zero, though together they may outweigh the top one.
_DITHER = [(int(f"{key:05b}"[::-1], 2) + 0.5) / PAGE_TOKENS - 0.5 for key in range(PAGE_TOKENS)]


class Softmax:
    """One row's softmax over the whole pages that hold the task's keys."""

    def __init__(self, task: AttentionTask, row: Value) -> None:
        self._task, self._k, self._row, self._scores = task, task.k, row, task.scores_of(row)
        self._bounds = task.keys[0] & -PAGE_TOKENS, (task.keys[1] + PAGE_TOKENS - 1) & -PAGE_TOKENS
        self._oldest, self._newest = task.oldest_key(row) - task.start, task.newest_key(row) - task.start

    def run(self) -> None:
        task, size = self._task, self._task.heads.padded_value_dim
        top, sums = self._in_bytes() if task.heads.is_rotated else self._in_full()
        clear(self._k, partial := task.partial_of(self._row), size)
        partial[size], partial[size + 1] = top, total(sums)

    def _capped(self, scores: Value) -> Value:
        cap = (self._task.heads.soft_cap or 0) * LOG2_E
        return tanh(self._k, scores * (1 / cap)) * cap

    def _mask(self) -> None:
        """Hides the keys that the row cannot see. It visits only the edges, which most splits do not have."""
        k, (first, stop) = self._k, self._bounds
        edges = [(maximum((self._newest + 1) & -LANES, first), stop)]
        edges += [(first, minimum(self._oldest, stop))] if self._task.heads.window else []
        for edge in edges:
            with k.range(*edge, LANES) as offset:
                keys = k.arange(LANES) + offset
                seen = (keys <= self._newest) & (keys >= self._oldest)
                (self._scores + offset).store(where(seen, (self._scores + offset).load(LANES), float("-inf")))

    def _tops(self) -> Value:
        tops = self._k.variable(f32[PAGE_TOKENS], NO_SCORE)
        with self._k.range(*self._bounds, PAGE_TOKENS) as offset:
            tops.set(maximum(tops, (self._scores + offset).load(PAGE_TOKENS)))
        return tops.get()

    def _in_full(self) -> tuple[Value, Value]:
        """Writes weights as float32, or as int16 of a fixed length. Returns the top score and the weights' sums."""
        task, k, scores, integers = self._task, self._k, self._scores, self._task.heads.integers
        if task.heads.soft_cap:
            with k.range(*self._bounds, LANES) as offset:
                (scores + offset).store(self._capped((scores + offset).load(LANES)))
        if task.heads.bias_reach:
            with k.range(*self._bounds, LANES) as offset:
                (scores + offset).store((scores + offset).load(LANES) + task.biases(self._row, offset, LANES))
        self._mask()
        top = reduce(maximum, self._tops())
        sums, squares = k.variable(f32[LANES], 0), k.variable(f32[LANES], 0)
        with k.range(*self._bounds, LANES) as offset:
            weights = exp2(k, (scores + offset).load(LANES) - top)
            sums.set(sums + weights)
            if integers:
                weights = weights * (task.order.value_scales + offset).load(LANES)
                squares.set(fma(k, weights, weights, squares))
            (scores + offset).store(weights)
        if integers:
            task.weight_scales[self._row - task.first_row], inverse = scaling(sqrt(k, total(squares.get())), LENGTH)
            with k.range(*self._bounds, PAGE_TOKENS) as offset:
                low, high = ((scores + (offset + half)).load(HALF_PAGE) for half in (0, HALF_PAGE))
                (scores + offset).view(i32).store(word_pairs(k, low, high, inverse))
        return top, sums.get()

    def _in_bytes(self) -> tuple[Value, Value]:
        """Takes raw integer scores, and writes weights of 8 bits.

        Each value's scale goes into its score as a logarithm. The top score thus gets the largest weight that a byte
        holds, so one pass can both find the weights and round them. The sums take the scales out again.
        """
        task, k, scores, order = self._task, self._k, self._scores, self._task.order
        query_scale, tops = task.query_scales[self._row], k.variable(f32[PAGE_TOKENS], NO_SCORE)
        with k.range(*self._bounds, PAGE_TOKENS) as offset:
            own = (scores + offset).view(i32).load(PAGE_TOKENS).to(f32) * (order.key_scales + offset).load(PAGE_TOKENS)
            logs = (order.value_scales + offset).load(PAGE_TOKENS)
            if task.heads.bias_reach:
                logs = logs + task.biases(self._row, offset, PAGE_TOKENS)
            own = self._capped(own * query_scale) + logs if task.heads.soft_cap else fma(k, own, query_scale, logs)
            (scores + offset).store(own)
            tops.set(maximum(tops, own))
        with k.when((self._newest + 1 < self._bounds[1]) | (self._oldest > self._bounds[0])):
            self._mask()
            tops.set(self._tops())
        top, sums = reduce(maximum, tops.get()), k.variable(f32[PAGE_TOKENS], 0)
        with k.range(*self._bounds, PAGE_TOKENS) as offset:
            weights = rough_exp2(k, (scores + offset).load(PAGE_TOKENS) - top, task.cache.largest_weight)
            sums.set(fma(k, weights, (order.value_inverses + offset).load(PAGE_TOKENS), sums))
            weights = weights + k.constant(weights.type, _DITHER)
            if task.cache.factor == i8:
                (scores + offset).view(i8).store(nearest_integer(weights).to(i8))
            else:
                (scores + offset).view(i32).store(word_pairs(k, *halves(weights), 1.0))
        return top - math.log2(task.cache.largest_weight), sums.get()
