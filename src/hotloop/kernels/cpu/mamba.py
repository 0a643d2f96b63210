"""Runs Mamba-2's scan on a CPU. A strip of the state stays in the first-level cache, and one pass serves a token."""

import math
from functools import reduce
from operator import add

from hotloop.kernels import mamba
from hotloop.kernels.formats import GROUP
from hotloop.kernels.recurrent import BLOCK
from hotloop.lang.primitives import fma, prefetch
from hotloop.lang.values import Pointer, Value, f32, i64
from hotloop.lang.vectors import LANES

_SUMS = 4  # registers of sums, which hide the latency of a multiply-add
_TOKENS_AHEAD, _FLOATS_AHEAD = 2, 1024  # how far the inputs and a state that comes from memory are prefetched


class Scan(mamba.ScanOperation):
    """The scan's kernel for CPUs, whose state lies as [slice of the strip, element, column]."""

    def recur(self, task: mamba.Task, count: Value) -> None:
        k, size = task.k, self.heads.state_size
        width = min(GROUP, _SUMS * k.target.lanes)
        with k.range(0, GROUP, width) as column:
            source = k.variable(i64, (task.current + column * size).address)
            with k.range(count) as token:
                before, after = k.pointer(source.get(), f32), task.after(token) + column * size
                ahead = token + _TOKENS_AHEAD
                for vector in task.b(ahead), task.c(ahead):
                    for line in range(0, size, LANES):
                        prefetch(k, vector + line)
                for line in range(0, width, LANES):
                    prefetch(k, task.x(token + BLOCK) + (column + line))
                for is_cold in True, False:
                    with k.when(token == 0 if is_cold else token != 0):
                        self._pass(task, token, column, width, (before, after), is_cold)
                source.set(after.address)

    def _pass(
        self, task: mamba.Task, token: Value, column: Value, width: int, states: tuple[Pointer, Pointer], is_cold: bool
    ) -> None:
        """Takes so many columns through one token, from the first of the `states` to the second."""
        k, heads, (before, after) = task.k, self.heads, states
        decays = (task.decays(token) + column).load(width if heads.size % width else 1)
        changes, b, c = (task.changes(token) + column).load(width), task.b(token), task.c(token)
        sums = [k.variable(f32[width], 0) for _ in range(_SUMS * k.target.lanes // width)]
        unrolled = math.gcd(heads.state_size, 4)
        with k.range(0, heads.state_size, unrolled) as first:
            for n in range(unrolled):
                row, chain = first + n, sums[n % len(sums)]
                for line in range(0, width if is_cold else 0, LANES):
                    prefetch(k, before + (row * width + (_FLOATS_AHEAD + line)))
                updated = fma(k, changes, b[row], (before + row * width).load(width) * decays)
                (after + row * width).store(updated)
                chain.set(fma(k, updated, c[row], chain))
        results = task.results(token) + column
        results.store(reduce(add, [chain.get() for chain in sums]) + results.load(width))
