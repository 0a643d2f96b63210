"""Implements expert parallelism: the exchange through which rows reach experts on other ranks.

A step's rows are partitioned into runs. A row's source rank routes it, and leaves the row and its choices in symmetric
memory. Each rank claims the choices that name its own experts, sorts them, and pulls their rows. Its last matmul stores
each result on the source rank, in a place that belongs to that choice alone. So there is no capacity to overrun, and
nothing that a step reads is left from an earlier one.
"""

from dataclasses import dataclass
from enum import IntEnum

from hotloop.core.sizes import ceil_div
from hotloop.kernels.moe import ELSEWHERE, copy_row
from hotloop.kernels.rows import FLOAT_ROWS, FloatInput, RowFormat, RowWriter, row_bytes
from hotloop.kernels.rowwise import RowKernel, task_rows
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, i32, i64, u8
from hotloop.lang.vectors import clamp, maximum, where


class LocalRows(IntEnum):
    """The words that tell which rows a rank routes."""

    FIRST = 0
    ROWS = 1
    RUN = 2  # the rows of each rank but the last


@dataclass(frozen=True)
class PartitionRows:
    """Finds the rank's `LocalRows`, in one task. It reads the number of rows itself, as it must run with none too."""

    rank: int
    ranks: int
    min_rows: int  # in any run but the last

    def max_rows(self, rows: int) -> int:
        """Returns the most rows that a rank can get out of that many."""
        return min(rows, max(ceil_div(rows, self.ranks), self.min_rows))

    def trace(self, k: Tracer) -> None:
        rows, local = k.input("row_counts", i32)[k.scalar("word")], k.output("local_rows", i32, len(LocalRows))
        run = maximum((rows + self.ranks - 1) // self.ranks, self.min_rows)
        with k.alone():
            local[LocalRows.FIRST], local[LocalRows.ROWS] = run * self.rank, clamp(rows - run * self.rank, 0, run)
            local[LocalRows.RUN] = run


class TakeRows(RowKernel):
    """Copies the rank's own rows."""

    def trace(self, k: Tracer) -> None:
        x, writer = FloatInput(k, "x", self.width), RowWriter(k, self.outputs, self.width)
        first = k.input("local_rows", i32, len(LocalRows))[LocalRows.FIRST]
        with task_rows(k) as row:
            writer.copy(row, x[row + first])


class _Sources:
    def __init__(self, k: Tracer) -> None:
        self._run, self._peers = k.input("local_rows", i32, len(LocalRows))[LocalRows.RUN], k.input("peers", i64)

    def of(self, row: Value) -> tuple[Value, Value]:
        """Returns the distance to the symmetric buffer of the row's source rank, and the row's number there."""
        return self._peers[row // self._run], row % self._run


@dataclass(frozen=True)
class Claim:
    """Keeps the choices that name this rank's experts: those of other ranks' rows if `remote`, and else of its own."""

    experts: range
    top_k: int
    remote: bool

    def trace(self, k: Tracer) -> None:
        sources, choices = _Sources(k), k.input("choices", i32)
        claimed = k.output("claimed", i32, per_row=self.top_k)
        with task_rows(k) as row, k.spread(self.top_k) as choice:
            (distance, number), expert = sources.of(row), k.variable(i32, ELSEWHERE)
            with k.when(distance != 0 if self.remote else distance == 0):
                expert.set(choices.moved(distance)[number * self.top_k + choice] - self.experts.start)
            claimed[row * self.top_k + choice] = where((expert >= 0) & (expert < len(self.experts)), expert, ELSEWHERE)


@dataclass(frozen=True)
class PullRows:
    """Copies each claimed row to its slots, reading it from its source rank only once.

    It notes where results must go.
    """

    width: int
    result_width: int
    top_k: int
    outputs: tuple[RowFormat, ...]

    def trace(self, k: Tracer) -> None:
        sources, returns = _Sources(k), k.output("returns", i64, per_row=self.top_k)
        claimed, slots = (k.input(name, i32, per_row=self.top_k) for name in ("claimed", "slots"))
        for n, format in enumerate(self.outputs):
            size = row_bytes(format, self.width)
            x, out = k.input(f"x{n}", u8), k.output(f"out{n}", u8, per_row=self.top_k * size)
            with task_rows(k) as row:
                distance, number = sources.of(row)
                source = k.variable(i64, (x + (distance + number * size)).address)
                with k.range(self.top_k) as choice, k.when(claimed[row * self.top_k + choice] != ELSEWHERE):
                    slot = slots[row * self.top_k + choice].to(i64)
                    copy_row(k, out + slot * size, k.pointer(source.get(), u8), size)
                    source.set((out + slot * size).address)  # each thread rereads only what it wrote itself
                    with k.alone():
                        place = (number * self.top_k + choice) * row_bytes(FLOAT_ROWS, self.result_width)
                        returns[slot] = distance + place
