"""Adds up float32 rows across ranks. Each leaves its rows in symmetric memory, and reads the others' after a barrier.

An all-gather needs no kernel of its own, since any kernel can write `SharedRows`.
"""

from dataclasses import dataclass

from hotloop.kernels.formats import GROUP
from hotloop.kernels.rows import FLOAT_ROWS, FloatInput, RowFormat, RowWriter
from hotloop.kernels.rowwise import task_rows
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import i64


@dataclass(frozen=True)
class AllReduce:
    """Adds those ranks' rows in that order, so every rank gets the same bits."""

    width: int
    ranks: tuple[int, ...]
    outputs: tuple[RowFormat, ...] = (FLOAT_ROWS,)

    def trace(self, k: Tracer) -> None:
        x, writer = FloatInput(k, "x", self.width), RowWriter(k, self.outputs, self.width)
        peers = k.input("sources", i64, max(self.ranks) + 1)
        with task_rows(k) as row, k.spread(writer.groups) as group:
            first, *others = ((x[row] + group * GROUP).moved(peers[rank]).load(GROUP) for rank in self.ranks)
            writer.store(row, group, sum(others, first))
