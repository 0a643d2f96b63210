"""Joins the partial results of attention, as in flash decoding.

Each KV split gives a row its largest score, its sum of exponentials, and its weighted sum of values. These are folded
together in ascending order by one formula, whether in the task that computed them or later in `MergeAttention`. So
spreading a history over tasks changes no bit. Scores count powers of two, not of e.
"""

from dataclasses import dataclass

from hotloop.kernels.attention_metadata import Span, record
from hotloop.kernels.attention_spec import LOG2_E, NO_SCORE, AttentionSpec
from hotloop.kernels.formats import GROUP
from hotloop.kernels.rows import RowFormat, RowWriter
from hotloop.kernels.rowwise import task_rows
from hotloop.lang.maths import exp2
from hotloop.lang.primitives import fma
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, f32, i32
from hotloop.lang.vectors import LANES, maximum


def clear(k: Tracer, partial: Pointer, size: int) -> None:
    """Writes the partial result of no keys."""
    with k.range(0, size, LANES) as offset:
        (partial + offset).store(k.constant(f32[LANES], 0))
    partial[size], partial[size + 1] = NO_SCORE, 0.0


def fold(k: Tracer, state: Pointer, partial: Pointer, size: int) -> None:
    """Folds a partial result into a state. If either is cleared, the outcome is exactly the other."""
    tops = state[size].shuffle([0, 1], partial[size])
    top = maximum(tops[0], tops[1])
    weights = exp2(k, tops - top)
    state[size], state[size + 1] = top, fma(k, partial[size + 1], weights[1], state[size + 1] * weights[0])
    with k.range(0, size, LANES) as offset:
        kept = (state + offset).load(LANES) * weights[0]
        (state + offset).store(fma(k, (partial + offset).load(LANES), weights[1], kept))


def merge_parts(heads: AttentionSpec, threads: int) -> int:
    """Returns among how many tasks to divide a token's heads. Each must write whole groups, and be worth a barrier."""
    counts = range(1, max(1, min(threads // 4, heads.num_heads)) + 1)
    whole = (n for n in counts if heads.num_heads % n == 0 and heads.num_heads // n * heads.value_dim % GROUP == 0)
    return max(whole, default=1)


@dataclass(frozen=True)
class MergeAttention:
    """Folds each token's partial results and divides by the sum. A sink is a score with no value.

    A task takes a few rows, and one of so many `parts` of their heads.
    """

    heads: AttentionSpec
    sinks: bool
    outputs: tuple[RowFormat, ...]
    parts: int = 1

    def trace(self, k: Tracer) -> None:
        heads, size, stride = self.heads, self.heads.padded_value_dim, self.heads.partial_floats
        spans, partials = k.input("spans", i32, per_row=len(Span)), k.input("partials", f32)
        sinks = k.input("sinks", f32, heads.num_heads) if self.sinks else None
        count, part = heads.num_heads // self.parts, k.program_id % self.parts
        writer, width = RowWriter(k, self.outputs, heads.num_heads * heads.value_dim), count * heads.value_dim
        state, sink, merged = k.workspace(f32, stride), k.workspace(f32, stride), k.workspace(f32, width + GROUP)
        with task_rows(k, self.parts) as row, k.when(spans[row * len(Span) + Span.SLOTS] > 0):
            first, slots = record(spans, row, Span)
            with k.range(count) as index:
                head = part * count + index
                with k.range(0, stride, LANES) as offset:
                    (state + offset).store((partials + (first * heads.num_heads + head) * stride + offset).load(LANES))
                with k.range(first + 1, first + slots) as slot:
                    fold(k, state, partials + (slot * heads.num_heads + head) * stride, size)
                if sinks:
                    clear(k, sink, size)
                    sink[size], sink[size + 1] = sinks[head] * LOG2_E, 1.0
                    fold(k, state, sink, size)
                inverse = 1.0 / state[size + 1]
                with k.range(0, size, LANES) as offset:  # a head's padding is overwritten by what follows it
                    (merged + index * heads.value_dim + offset).store((state + offset).load(LANES) * inverse)
            (merged + width).store(k.constant(f32[GROUP], 0))
            with k.range(groups := writer.groups // self.parts) as group:
                writer.store(row, part * groups + group, (merged + group * GROUP).load(GROUP))
