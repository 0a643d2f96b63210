"""Joins the partial results of attention on a GPU."""

from dataclasses import dataclass

from hotloop.core.sizes import ceil_div, round_up
from hotloop.kernels.attention_metadata import Span, record
from hotloop.kernels.attention_spec import LOG2_E, NO_SCORE, AttentionSpec
from hotloop.kernels.formats import GROUP
from hotloop.kernels.rows import RowFormat, RowWriter
from hotloop.lang.gpu import gpu
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, f32, i32
from hotloop.lang.vectors import maximum, minimum, where
from hotloop.lang.warps import quick_exp2

_THREADS, _UNROLLED = 256, 4


@dataclass(frozen=True)
class MergeAttention:
    """Folds each token's partial results and divides by the sum.

    A thread has one column. With few rows and long histories, `slices` threads divide a column's results.
    """

    heads: AttentionSpec
    sinks: bool
    outputs: tuple[RowFormat, ...]
    slices: int

    @property
    def tasks(self) -> int:
        """The number of tasks for each row."""
        return ceil_div(self.heads.num_heads * self.heads.value_dim, _THREADS // self.slices)

    def trace(self, k: Tracer) -> None:
        k.use_threads(_THREADS)
        heads, thread, columns = self.heads, gpu(k).thread, _THREADS // self.slices
        width, row, own = heads.num_heads * heads.value_dim, k.program_id // self.tasks, thread // columns
        column = k.program_id % self.tasks * columns + thread % columns
        head, partials = minimum(column // heads.value_dim, heads.num_heads - 1), k.input("partials", f32)
        first, slots = record(k.input("spans", i32, per_row=len(Span)), row, Span)
        k.exit_if(slots == 0)
        top, total, value = k.variable(f32, NO_SCORE), k.variable(f32, 0), k.variable(f32, 0)

        def fold(other_top: Value, other_total: Value | float, other_value: Value | float) -> None:
            highest = maximum(top, other_top)
            kept, added = (quick_exp2(gpu(k), each - highest) for each in (top, other_top))
            total.set(total * kept + added * other_total)
            value.set(value * kept + added * other_value)
            top.set(highest)

        for count, start in k.tiles((slots - own + (self.slices - 1)) // self.slices, [_UNROLLED, 1]):
            for n in range(count):
                slot, size = first + own + (start + n) * self.slices, heads.padded_value_dim
                partial = partials + (slot * heads.num_heads + head) * heads.partial_floats
                fold(partial[size], partial[size + 1], partial[column % heads.value_dim])
        if self.slices > 1:
            states = gpu(k).shared(f32, 3 * _THREADS) + thread
            states[0], states[_THREADS], states[2 * _THREADS] = top, total, value
            k.barrier()
        with k.when((own == 0) & (column < round_up(width, GROUP))):
            for other in range(columns, _THREADS, columns):
                fold(*(states[other + n * _THREADS] for n in range(3)))
            if self.sinks:
                fold(k.input("sinks", f32, heads.num_heads)[head] * LOG2_E, 1.0, 0.0)
            RowWriter(k, self.outputs, width).store_at(row, column, where(column < width, value / total, 0.0))
