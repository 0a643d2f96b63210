"""Runs the delta rule on a GPU. A thread keeps one column of a matrix in its registers."""

from functools import reduce
from operator import add

from hotloop.kernels import gated_delta
from hotloop.lang.primitives import fma
from hotloop.lang.values import Pointer, Value, f32

_CHAINS = 4


class DeltaRule(gated_delta.DeltaOperation):
    """The layer's kernel for GPUs. Its matrices lie as [key element, column], so a warp's accesses are neighbours."""

    def recur(self, task: gated_delta.Task, count: Value) -> None:
        k, heads, width = task.k, self.heads, self.heads.group * self.heads.value_room

        def elements(vector: Pointer, row: int) -> Value:
            return (vector + row // 4 * 4).load(4)[row % 4]

        with k.spread(width) as column:
            cells = [k.variable(f32, task.current[row * width + column]) for row in range(heads.key_size)]

            def product(vector: Pointer) -> Value:
                sums = [k.constant(f32, 0)] * _CHAINS
                for row, cell in enumerate(cells):
                    sums[row % _CHAINS] = fma(k, cell, elements(vector, row), sums[row % _CHAINS])
                return reduce(add, sums)

            with k.range(count) as token:
                decay, strength = (task.factors(token, column // heads.value_room)[n] for n in (0, 1))
                change = (task.values(token)[column] - product(task.key(token)) * decay) * strength
                # This could overwrite the key, for all LLVM knows, which then loads it again rather than spill it.
                task.values(token)[column] = change
                for row, cell in enumerate(cells):
                    cell.set(fma(k, change, elements(task.key(token), row), cell * decay))
                task.results(token)[column] = product(task.query(token))
                with k.when(task.is_saved(token) | (token == count - 1)):
                    after = task.after(token) + column
                    for row, cell in enumerate(cells):
                        after[row * width] = cell
