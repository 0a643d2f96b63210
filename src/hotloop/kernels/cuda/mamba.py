"""Runs Mamba-2's scan on a GPU. Four neighbouring threads keep one column's state in their registers."""

from functools import reduce
from operator import add

from hotloop.core.sizes import ceil_div
from hotloop.kernels import mamba
from hotloop.kernels.formats import GROUP
from hotloop.lang.gpu import gpu
from hotloop.lang.primitives import fma
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, f32, i64
from hotloop.lang.vectors import minimum, where

_SHARERS, _CHAINS = mamba.STATE_MULTIPLE, 4


class Scan(mamba.ScanOperation):
    """The scan's kernel for GPUs. Its state lies as [a thread's cell, thread], so a warp's accesses are neighbours."""

    def trace(self, k: Tracer) -> None:
        k.use_threads(GROUP * _SHARERS)
        gpu(k).resident_blocks = 2  # or the assembler spills, to fit more
        super().trace(k)

    def recur(self, task: mamba.Task, count: Value) -> None:
        k, size, thread = gpu(task.k), self.heads.state_size, gpu(task.k).thread.to(i64)
        column, own = thread // _SHARERS, ceil_div(size, _SHARERS)
        first, is_aligned = thread % _SHARERS * own, size % (4 * _SHARERS) == 0 and self.heads.width % 4 == 0

        def element(vector: Pointer, n: int) -> Value:
            if is_aligned:
                return (vector + (first + n // 4 * 4)).load(4)[n % 4]
            return where(first + n < size, vector[minimum(first + n, size - 1)], 0.0)

        cells = [k.variable(f32, task.current[n * k.threads + thread]) for n in range(own)]
        with k.range(count) as token:
            decay, change, b, c = task.decays(token)[column], task.changes(token)[column], task.b(token), task.c(token)
            sums = [k.constant(f32, 0)] * _CHAINS
            for n, cell in enumerate(cells):
                cell.set(fma(k, change, element(b, n), cell * decay))
                sums[n % _CHAINS] = fma(k, cell, element(c, n), sums[n % _CHAINS])
            product = k.across_lanes(add, reduce(add, sums), _SHARERS)
            with k.when(first == 0):
                task.results(token)[column] += product
            with k.when(task.is_saved(token) | (token == count - 1)):
                after = task.after(token) + thread
                for n, cell in enumerate(cells):
                    after[n * k.threads] = cell
