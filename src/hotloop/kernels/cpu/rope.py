"""Rotary positions, and the norm that may come before them."""

from collections.abc import Iterator
from dataclasses import dataclass

from hotloop.core.sizes import round_up
from hotloop.kernels.cpu.rows import FloatInput
from hotloop.kernels.cpu.rowwise import task_rows
from hotloop.kernels.cpu.schedule import Place
from hotloop.kernels.formats import GROUP
from hotloop.kernels.heads import Heads
from hotloop.lang.maths import cos_sin
from hotloop.lang.primitives import fma, sqrt
from hotloop.lang.tracer import Tracer
from hotloop.lang.types import f32, f64, i32
from hotloop.lang.values import Pointer, Value
from hotloop.lang.vectors import LANES, spans, total


@dataclass(frozen=True)
class Rotation:
    """Each token's cosines, then its sines. Computed per step, since a table for a long context takes tens of MB."""

    pairs: int
    factor: float

    def trace(self, k: Tracer) -> None:
        places, frequencies = k.input("places", i32, per_row=len(Place)), k.input("frequencies", f32, self.pairs)
        stride = round_up(2 * self.pairs, GROUP)
        out = k.output("out0", f32, per_row=stride)
        lanes = next(lanes for lanes in (8, 4, 2, 1) if self.pairs % lanes == 0)
        with task_rows(k) as row, k.loop(0, self.pairs, lanes) as pair:
            # The angle is rounded to float32, as it was when the model was trained.
            angle = (frequencies + pair).load(lanes) * places[row * len(Place) + Place.POSITION].to(f32)
            for half, value in enumerate(cos_sin(k, angle.to(f64))):
                (out + (row * stride + half * self.pairs + pair)).store((value * self.factor).to(f32))


class HeadReader:
    """Declares what it takes to turn projected queries, or keys, into those that are multiplied."""

    def __init__(self, k: Tracer, heads: Heads, indexed_by_row: bool) -> None:
        self._k, self._heads = k, heads
        self.qkv = FloatInput(k, "qkv", heads.qkv_width, indexed_by_row=indexed_by_row)
        if heads.rotated:
            self._rotation = FloatInput(k, "rotation", heads.rotated, indexed_by_row=indexed_by_row)
        if heads.norm_epsilon:
            self._weight, self._normed = k.input("norm", f32, heads.size), k.workspace(f32, heads.size)

    def vectors(self, row: Value, head: Value) -> Iterator[tuple[int, Value]]:
        """Each with its offset. Element i turns with element i + rotated / 2."""
        heads, pairs = self._heads, self._heads.rotated // 2
        source = self.qkv[row] + head * heads.size
        if heads.norm_epsilon:
            source = self._norm(source, heads.norm_epsilon)
        for start, lanes in spans(pairs):
            low, high = (source + start).load(lanes), (source + (pairs + start)).load(lanes)
            cosine, sine = ((self._rotation[row] + (half + start)).load(lanes) for half in (0, pairs))
            yield start, low * cosine - high * sine
            yield pairs + start, high * cosine + low * sine
        for start, lanes in spans(heads.unrotated):
            yield heads.rotated + start, (source + (heads.rotated + start)).load(lanes)

    def _norm(self, source: Pointer, epsilon: float) -> Pointer:
        k, size = self._k, self._heads.size
        squares = k.constant(f32[LANES], 0)
        for start, lanes in spans(size):
            zeros = k.constant(f32[lanes], 0)
            values = (source + start).load(lanes).shuffle([min(lane, lanes) for lane in range(LANES)], zeros)
            squares = fma(k, values, values, squares)
        factor = 1.0 / sqrt(k, total(squares) / size + epsilon)
        for start, lanes in spans(size):
            (self._normed + start).store((source + start).load(lanes) * factor * (self._weight + start).load(lanes))
        return self._normed
