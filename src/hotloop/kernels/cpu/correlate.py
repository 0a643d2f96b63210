"""Finds, from sample activations, what a rounding error in each column costs, and which columns can undo it.

A row's error e costs e' H e, where H holds the inputs' second moments. With H = L D L', that is the sum over i of
D[i] * (e[i] + sum over j > i of L[j, i] * e[j]) ** 2. So columns are rounded last to first, each aiming to cancel its
bracket. This is GPTQ (Frantar et al.), in the form that Chee et al. call LDLQ. Only inputs of one span are taken to
be correlated, which keeps the work linear in the model's size.
"""

from dataclasses import dataclass

from hotloop.core.sizes import ceil_div, round_up
from hotloop.kernels.formats import GROUP, Matrix, Rotated, rotation_size
from hotloop.kernels.hadamard import hadamard
from hotloop.kernels.rows import QuantizedRows, RotatedRows, row_bytes
from hotloop.lang.primitives import fma
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, f32, i32, i64, u8
from hotloop.lang.vectors import LANES, absolute, minimum, total, where

MAX_TOKENS = 1024
MAX_SPAN = 512
STRIDE = MAX_SPAN + LANES  # keeps rows in different cache sets
_SHRINK = 0.3  # a small sample overstates correlations
_DAMPING = 0.2  # of the mean; an input that was quiet in the sample may not be so elsewhere
_TILE_ROWS = 4


def span_length(matrix: Matrix) -> int:
    """Returns the length of a matrix's spans. Inputs that are rotated together share one."""
    inputs = matrix.in_features
    multiple = rotation_size(inputs) if isinstance(matrix.format, Rotated) else GROUP
    return round_up(ceil_div(inputs, ceil_div(inputs, MAX_SPAN)), multiple)


@dataclass(frozen=True)
class Correlate:
    """Factors the inputs' second moments, with a task for each span.

    It writes the span's columns in ascending `order` of strength, D as `costs`, and L' as `feedback`.
    """

    format: QuantizedRows | RotatedRows
    width: int  # in whole blocks

    def trace(self, k: Tracer) -> None:
        x, span = k.input("x", u8), k.scalar("span")
        first, tokens = k.program_id * span, minimum(k.scalar("tokens"), MAX_TOKENS)
        count = minimum(self.width - first, span)
        order, costs = k.output("order", i32) + first, k.output("costs", f32) + first
        feedback = k.output("feedback", f32) + first * STRIDE
        samples = k.workspace(f32, MAX_TOKENS * STRIDE)
        squares, spare = k.workspace(f32, STRIDE), k.workspace(f32, STRIDE)

        mean = k.variable(f32, 0)
        with k.range(0, count, GROUP) as column:
            sums = k.variable(f32[GROUP], 0)
            with k.range(tokens) as token:
                values = self.format.load(x + token * row_bytes(self.format, self.width), (first + column) // GROUP)
                values = where(absolute(values) < 1e14, values, 0.0)  # so that no sum is NaN or infinite
                (samples + (token * STRIDE + column)).store(values)
                sums.set(fma(k, values, values, sums))
            (squares + column).store(sums)
            mean.set(mean + total(sums.get()) / count.to(f32))

        _sort(k, squares, count, order)
        size = rotation_size(self.width) if isinstance(self.format, RotatedRows) else 1
        if size > 1:
            _rotated_squares(k, samples, tokens, count, size, squares)
        with k.range(tokens) as token:
            with k.range(count) as column:
                spare[column] = samples[token * STRIDE + order[column].to(i64)]
            with k.range(0, count, GROUP) as column:
                (samples + (token * STRIDE + column)).store((spare + column).load(GROUP))
        unit = 1.0 / (mean + 1e-20)
        self._moments(k, samples, tokens, count, feedback, unit * (1 - _SHRINK))
        # What shrinking took goes back as if the inputs were uncorrelated, in the basis that they had before rotation.
        with k.range(count) as row:
            own, one = feedback + row * STRIDE, order[row]
            with k.range(row, count if size > 1 else row + 1) as column:
                apart = one ^ order[column]
                share = squares[(one & -size) + (apart & size - 1)] * (unit * _SHRINK)
                own[column] += where(apart < size, share, 0.0)
            own[row] += _DAMPING
        _factor(k, feedback, count, costs)

    def _moments(self, k: Tracer, samples: Pointer, tokens: Value, count: Value, moments: Pointer, unit: Value) -> None:
        """Computes the upper triangle of H, in whole groups."""
        with k.range(0, count, _TILE_ROWS) as row, k.range(row // GROUP * GROUP, count, LANES) as column:
            sums = [k.variable(f32[LANES], 0) for _ in range(_TILE_ROWS)]
            with k.range(tokens) as token:
                sample = samples + token * STRIDE
                for n, own in enumerate(sums):
                    own.set(fma(k, (sample + column).load(LANES), sample[row + n], own))
            for n, own in enumerate(sums):
                (moments + ((row + n) * STRIDE + column)).store(own * unit)


def _rotated_squares(k: Tracer, samples: Pointer, tokens: Value, count: Value, size: int, moments: Pointer) -> None:
    """Finds the moments that rotated inputs would have if they had been uncorrelated before.

    That of inputs i and j of one rotation depends only on i xor j, which is where it is written.
    """
    with k.range(0, count, size) as column:
        starts = [column + start for start in range(0, size, LANES)]
        sums = [k.variable(f32[LANES], 0) for _ in starts]
        with k.range(tokens) as token:
            vectors = hadamard(k, [(samples + (token * STRIDE + start)).load(LANES) * (1 / size) for start in starts])
            for own, vector in zip(sums, vectors, strict=True):
                own.set(fma(k, vector, vector, own))
        for start, vector in zip(starts, hadamard(k, [own.get() for own in sums]), strict=True):
            (moments + start).store(vector)


def _sort(k: Tracer, values: Pointer, count: Value, order: Pointer) -> None:
    """Sorts by counting the values that come before each. None is NaN, so every place is written once."""
    with k.range(count) as index:
        before = k.variable(i32[LANES], 0)
        with k.range(0, count, LANES) as start:
            others, earlier = (values + start).load(LANES), k.arange(LANES) + start < index
            before.set(before + ((others < values[index]) | ((others == values[index]) & earlier)).to(i32))
        order[total(before.get())] = index


def _factor(k: Tracer, rows: Pointer, count: Value, diagonal: Pointer) -> None:
    """Replaces H by L' without its ones, row by row."""
    factors = k.workspace(f32, STRIDE)
    with k.range(count) as row:
        own, start = rows + row * STRIDE, row // GROUP * GROUP
        with k.range(row) as above:
            factors[above] = -rows[above * STRIDE + row] * diagonal[above]
        with k.range(start, count, GROUP) as column:
            rest = k.variable(f32[GROUP], (own + column).load(GROUP))
            with k.range(row) as above:
                rest.set(fma(k, (rows + (above * STRIDE + column)).load(GROUP), factors[above], rest))
            (own + column).store(rest)
        diagonal[row] = pivot = own[row]
        with k.range(start, count, GROUP) as column:
            (own + column).store(where(k.arange(GROUP) + column > row, (own + column).load(GROUP) / pivot, 0.0))
