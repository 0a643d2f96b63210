"""Collectives over float32 rows. Each rank leaves its rows in its own window, and after a barrier reads the others'.

A kernel can also gather as it goes, by writing `SharedRows`.
"""

from dataclasses import dataclass

from hotloop.core.errors import DeviceError
from hotloop.device.buffer import Buffer
from hotloop.device.plan import Call, Rows
from hotloop.distributed.symmetric_memory import SymmetricMemory
from hotloop.kernels.formats import GROUP
from hotloop.kernels.rows import FLOAT_ROWS, FloatInput, RowFormat, RowWriter, row_bytes
from hotloop.kernels.rowwise import rows_per_task, task_rows
from hotloop.lang.tracer import Kernel, Tracer
from hotloop.lang.types import i64


@dataclass(frozen=True)
class Sum:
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


@dataclass(frozen=True)
class Collect:
    """Puts `width` columns of each rank's rows side by side, from column `first` of `whole`."""

    width: int
    ranks: int
    first: int
    whole: int

    def trace(self, k: Tracer) -> None:
        x, writer = FloatInput(k, "x", self.whole), RowWriter(k, [FLOAT_ROWS], self.ranks * self.width)
        peers, groups = k.input("sources", i64, self.ranks), self.width // GROUP
        with task_rows(k) as row, k.range(self.ranks) as rank, k.spread(groups) as group:
            values = (x[row] + (self.first + group * GROUP)).moved(peers[rank]).load(GROUP)
            writer.store(row, rank * groups + group, values)


class Collectives:
    """Makes the calls, for the rows at an offset of every window. Those must then stay until the next barrier."""

    def __init__(self, windows: SymmetricMemory, count: Buffer, capacity: int) -> None:
        self._windows, self._rows = windows, Rows(count, capacity, rows_per_task(windows.device.properties.target))

    def all_reduce(self, offset: int, width: int, out: Buffer) -> list[Call]:
        return self._calls(Sum(width, tuple(range(self._windows.ranks))), offset, width, out)

    def all_gather(self, offset: int, width: int, out: Buffer) -> list[Call]:
        return self._collect(Collect(width, self._windows.ranks, 0, width), offset, out)

    def all_to_all(self, offset: int, width: int, out: Buffer) -> list[Call]:
        """A row has `width` columns for each rank."""
        rank, ranks = self._windows.rank, self._windows.ranks
        return self._collect(Collect(width, ranks, rank * width, ranks * width), offset, out)

    def _collect(self, kernel: Collect, offset: int, out: Buffer) -> list[Call]:
        if kernel.width % GROUP:
            raise DeviceError(f"ranks exchange whole groups of {GROUP} columns, not {kernel.width}")
        return self._calls(kernel, offset, kernel.whole, out)

    def _calls(self, kernel: Kernel, offset: int, width: int, out: Buffer) -> list[Call]:
        windows = self._windows
        x = windows.own(offset, self._rows.capacity * row_bytes(FLOAT_ROWS, width))
        return [windows.barrier(), Call(kernel, {"x": x, "sources": windows.peers, "out0": out}, 1, self._rows)]
