"""Rotary positions, and the write of a step's keys and values to their pages."""

from collections.abc import Iterator
from dataclasses import dataclass

from hotloop.core.batch import PAGE_TOKENS
from hotloop.core.sizes import round_up
from hotloop.kernels.cpu.rows import FloatInput
from hotloop.kernels.cpu.rowwise import task_rows
from hotloop.kernels.cpu.schedule import Place, fields
from hotloop.kernels.formats import GROUP
from hotloop.kernels.heads import Heads
from hotloop.lang.maths import cos_sin
from hotloop.lang.primitives import to_half
from hotloop.lang.tracer import Tracer
from hotloop.lang.types import f32, f64, i32, u16
from hotloop.lang.values import Pointer, Value
from hotloop.lang.vectors import minimum, spans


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


def rotated(head: Pointer, rotation: Pointer, size: int) -> Iterator[tuple[int, Value]]:
    """A head's vectors after rotation, each with its offset. Element i pairs with element i + size / 2."""
    pairs = size // 2
    for start, lanes in spans(pairs):
        low, high = (head + start).load(lanes), (head + (pairs + start)).load(lanes)
        cosine, sine = (rotation + start).load(lanes), (rotation + (pairs + start)).load(lanes)
        yield start, low * cosine - high * sine
        yield pairs + start, high * cosine + low * sine


@dataclass(frozen=True)
class WriteKv:
    """A task writes one KV head of a page's worth of rows."""

    heads: Heads

    def trace(self, k: Tracer) -> None:
        heads, size = self.heads, self.heads.size
        qkv, rotation = FloatInput(k, "qkv", heads.qkv_width), FloatInput(k, "rotation", size)
        places = k.input("places", i32, per_row=len(Place))
        cache, page_halves = k.output("cache", u16), k.scalar("page_bytes") // 2
        key = k.workspace(u16, size)
        head, first = k.task % heads.kv, k.task // heads.kv * PAGE_TOKENS
        with k.loop(first, minimum(first + PAGE_TOKENS, k.rows)) as row:
            position, page = fields(places + row * len(Place), Place)
            keys, slot = cache + page * page_halves + head * heads.head_halves, position % PAGE_TOKENS
            for start, vector in rotated(qkv[row] + (heads.queries + head) * size, rotation[row], size):
                (key + start).store(to_half(k, vector))
            with k.loop(0, size, 2) as index:
                for n in range(2):
                    keys[(index + n) * PAGE_TOKENS + slot] = key[index + n]

            value = qkv[row] + (heads.queries + heads.kv + head) * size
            values = keys + heads.head_halves // 2 + slot * heads.padded_size
            if size < heads.padded_size:
                (values + size).store(k.constant(u16[heads.padded_size - size], 0))
            for start, lanes in spans(size):
                (values + start).store(to_half(k, (value + start).load(lanes)))
