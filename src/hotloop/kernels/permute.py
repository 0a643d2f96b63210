"""Reorders the columns of rows, for a matrix that was quantised with its inputs in another order (act-order)."""

from dataclasses import dataclass

from hotloop.core.sizes import round_up
from hotloop.kernels.formats import GROUP
from hotloop.kernels.rows import FloatInput, RowWriter
from hotloop.kernels.rowwise import RowKernel, task_rows
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, f32, i32, i64
from hotloop.lang.vectors import clamp, concatenate, minimum, where


@dataclass(frozen=True)
class Permute(RowKernel):
    """Gives column n the value of column `order[n]`. With `experts`, rows are slots, and each expert has an order."""

    experts: int = 0

    def trace(self, k: Tracer) -> None:
        x, writer = FloatInput(k, "x", self.width), RowWriter(k, self.outputs, self.width)
        size = round_up(self.width, GROUP)
        orders = k.input("order", f32, size * max(1, self.experts))
        with task_rows(k) as row:
            order = orders + self._expert_of(k, row) * size if self.experts else orders
            with k.spread(writer.groups) as group:
                sources = clamp((order + group * GROUP).load(GROUP).to(i32), 0, self.width - 1)
                values = concatenate([x[row][sources[n].to(i64)] for n in range(GROUP)])
                writer.store(row, group, where(k.arange(GROUP) + group * GROUP < self.width, values, 0.0))

    def _expert_of(self, k: Tracer, slot: Value) -> Value:
        """Finds the last expert whose slots start at or before this one, by bisection."""
        starts, expert = k.input("starts", i32, self.experts + 1), k.constant(i64, 0)
        for bit in reversed(range((self.experts - 1).bit_length())):
            later = minimum(expert + (1 << bit), self.experts - 1)
            expert = where(starts[later].to(i64) <= slot, later, expert)
        return expert
