"""Prefetches the panels of a matmul's next task at the pace of the present task's work, to keep memory busy."""

from hotloop.core.sizes import ceil_div
from hotloop.kernels.formats import PANEL, Matrix
from hotloop.lang.primitives import prefetch
from hotloop.lang.tracer import CACHE_LINE, Tracer
from hotloop.lang.values import Index, Pointer, Value, i64


class NextPanels:
    """Walks through so many columns' panels from `start`. Each weight takes `work`, counted in tokens' products."""

    def __init__(self, k: Tracer, matrix: Matrix, columns: int, start: Pointer, work: Value) -> None:
        self._k, self._matrix, self._columns, self._start, self._work = k, matrix, columns, start, work
        self._done = k.variable(i64, 0)  # bytes of each panel
        self._due = k.variable(i64, 0)  # bytes that `catch_up` still owes, times the work

    def _share(self, vectors: int) -> int:
        """Returns the bytes of each panel that one block of so many vectors stands for."""
        return self._matrix.block_stride * vectors * self._k.target.lanes // self._columns

    def pace(self, tokens: int, vectors: int, min_work: int) -> tuple[Value, int]:
        """Returns the bytes that are due for one block of such a tile, and the most that this can be."""
        share = tokens * self._share(vectors)
        return (self._work + share - 1) // self._work, ceil_div(share, min_work)

    def lines(self, pace: tuple[Index, int]) -> list[Pointer]:
        """Moves on by one block, and returns lines that cover it. It needs no branch, but may repeat some."""
        here, planes = self._start + self._done, range(self._columns // PANEL)
        self._done.set(self._done + pace[0])
        return [here + (p * self._matrix.plane_bytes + n) for n in range(0, pace[1], CACHE_LINE) for p in planes]

    def catch_up(self, tokens: Index, vectors: int) -> None:
        """Prefetches just the lines that are due for one block of such a tile."""
        self._due.set(self._due + tokens * self._share(vectors))
        with self._k.forever() as leave_if:
            leave_if(self._due <= 0)
            for line in self.lines((CACHE_LINE, CACHE_LINE)):
                prefetch(self._k, line)
            self._due.set(self._due - self._work * CACHE_LINE)
