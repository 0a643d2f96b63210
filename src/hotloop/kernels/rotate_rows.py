"""Rotates and quantises rows of activations, for a matmul whose weights are `Rotated`."""

from dataclasses import dataclass

from hotloop.core.sizes import round_up
from hotloop.kernels.formats import GROUP, rotation_size
from hotloop.kernels.hadamard import rotate
from hotloop.kernels.rows import FloatInput, RotatedRows
from hotloop.kernels.rowwise import task_rows
from hotloop.lang.maths import nearest_integer
from hotloop.lang.primitives import prefetch
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import f32, i32, u8
from hotloop.lang.vectors import LANES, absolute, maximum, reduce, total, where


@dataclass(frozen=True)
class RotateRows:
    """Turns float32 rows of that width into `RotatedRows`. It is a call of its own, since a scale needs a whole row."""

    width: int
    format: RotatedRows

    def trace(self, k: Tracer) -> None:
        format, size, stored = self.format, rotation_size(self.width), round_up(self.width, GROUP)
        x, out = FloatInput(k, "x", self.width), k.output("out", u8, per_row=format.row_bytes)
        rotated = k.workspace(f32, format.width)
        with task_rows(k) as row:
            source, own = x[row], out + row * format.row_bytes
            if stored < format.width:
                with k.range(0, stored, GROUP) as column:
                    (rotated + column).store((source + column).load(GROUP))
                (rotated + stored).store(k.constant(f32[GROUP], 0))
                source = rotated
            # Compared as integers, NaN is the largest magnitude, so it reaches the scale instead of vanishing.
            magnitudes = k.variable(i32[LANES], 0)
            with k.range(0, format.width, size) as column:
                starts = [column + start for start in range(0, size, LANES)]
                for start in starts:  # A long prompt's rows have left the second-level cache.
                    prefetch(k, x[row + 1] + start)
                vectors = rotate(k, [(source + start).load(LANES) for start in starts])
                for start, vector in zip(starts, vectors, strict=True):
                    (rotated + start).store(vector)
                    magnitudes.set(maximum(magnitudes, absolute(vector).view(i32)))
            largest = reduce(maximum, magnitudes.get()).view(f32)
            inverse, sums = where(largest > 1e-30, 127.0 / largest, 0.0), k.variable(i32[GROUP], 0)
            with k.range(format.width // GROUP) as group:
                quants = nearest_integer((rotated + group * GROUP).load(GROUP) * inverse)
                format.store_quants(own, group, quants)
                prefetch(k, own + (format.row_bytes + group * format.group_bytes))
                sums.set(sums + quants)
            (own + format.scale_offset).view(f32).store(largest * (1 / 127))
            (own + format.total_offset).view(i32).store(total(sums.get()))
