"""Runs the delta rule on a CPU. Columns of a matrix never meet, so a strip of them stays in the first-level cache."""

from hotloop.kernels import gated_delta
from hotloop.lang.primitives import fma, prefetch
from hotloop.lang.tracer import CACHE_LINE
from hotloop.lang.values import Value, f32, i64
from hotloop.lang.vectors import minimum


class DeltaRule(gated_delta.DeltaOperation):
    """The layer's kernel for CPUs, whose matrices lie as [strip, key element, column].

    One pass over a strip serves a token's update, its output, and the next token's product with its key.
    """

    def recur(self, task: gated_delta.Task, count: Value) -> None:
        k, heads = task.k, self.heads
        width = 2 * k.target.lanes  # which gives four chains of sums
        size, unrolled = heads.key_size * width, 4 if heads.key_size % 4 == 0 else 1
        with k.range(0, heads.group * heads.value_room, width) as column:
            start, head = column * heads.key_size, column // heads.value_room
            source, recalled = k.variable(i64, (task.current + start).address), k.variable(f32[width], 0)
            with k.range(heads.key_size) as row:
                cells = task.current + (start + row * width)
                recalled.set(fma(k, cells.load(width), task.key(0)[row], recalled))
                for line in range(0, width, CACHE_LINE // f32.size):
                    prefetch(k, cells + (size + line))
            with k.range(count) as token:
                before, after = k.pointer(source.get(), f32), task.after(token) + start
                query, key, next_key = task.query(token), task.key(token), task.key(minimum(token + 1, count - 1))
                decay, strength = (task.factors(token, head)[n] for n in (0, 1))
                change = ((task.values(token) + column).load(width) - recalled * decay) * strength
                result = k.variable(f32[width], 0)
                recalled.set(0)
                task.prefetch(token, column // width, heads.group * heads.value_room // width)
                with k.range(0, heads.key_size, unrolled) as first:
                    for row in (first + n for n in range(unrolled)):
                        updated = fma(k, change, key[row], (before + row * width).load(width) * decay)
                        (after + row * width).store(updated)
                        result.set(fma(k, updated, query[row], result))
                        recalled.set(fma(k, updated, next_key[row], recalled))
                (task.results(token) + column).store(result.get())
                source.set(after.address)
