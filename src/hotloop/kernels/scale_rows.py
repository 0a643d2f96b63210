"""Rounds rows of activations to int16, for a matmul whose weights are `Words`."""

from dataclasses import dataclass

from hotloop.kernels.formats import GROUP, WORD_LENGTH
from hotloop.kernels.rows import FloatInput, WordRows
from hotloop.kernels.rowwise import task_rows
from hotloop.lang.maths import nearest_integer
from hotloop.lang.primitives import dot_word_pairs, fma, sqrt
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Value, f32, i16, i32, u8
from hotloop.lang.vectors import total, where


def scaling(size: Value, to: float) -> tuple[Value, Value]:
    """Returns what one step of the integers is worth, and its inverse. A NaN shows in the first."""
    return size * (1 / to), where(size > 1e-15, to / size, 0.0)


@dataclass(frozen=True)
class ScaleRows:
    """Turns float32 rows of that width into `WordRows`. It is a call of its own, since a scale needs a whole row."""

    width: int
    format: WordRows

    def trace(self, k: Tracer) -> None:
        format = self.format
        x, out = FloatInput(k, "x", self.width), k.output("out", u8, per_row=format.row_bytes)
        with task_rows(k) as row:
            source, own, squares = x[row], out + row * format.row_bytes, k.variable(f32[GROUP], 0)
            with k.range(0, format.width, GROUP) as column:
                values = (source + column).load(GROUP)
                squares.set(fma(k, values, values, squares))
            scale, inverse = scaling(sqrt(k, total(squares.get())), WORD_LENGTH)
            (own + format.scale_offset).view(f32).store(scale)
            crossed = k.variable(i32[GROUP // 2], 0)  # This counts each product of the correction twice.
            with k.range(0, format.width, GROUP) as column:
                words = nearest_integer((source + column).load(GROUP) * inverse).to(i16)
                (own.view(i16) + column).store(words)
                crossed.set(crossed + dot_word_pairs(k, words, words.shuffle(lane ^ 2 for lane in range(GROUP))))
            (own + format.correction_offset).view(i32).store(total(crossed.get()) >> 1)
