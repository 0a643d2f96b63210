"""Keys and values in their pages: how they are rounded and written, and how they are read back."""

from dataclasses import dataclass

from hotloop.core.batch import PAGE_TOKENS
from hotloop.kernels.cpu.rope import rotated
from hotloop.kernels.cpu.rows import FloatInput
from hotloop.kernels.cpu.schedule import Place, fields
from hotloop.kernels.heads import Heads
from hotloop.lang.maths import nearest_integer
from hotloop.lang.primitives import HALF_MAX, from_half, to_half
from hotloop.lang.tracer import Tracer
from hotloop.lang.types import Type, f32, i8, i32, u8, u16
from hotloop.lang.values import Pointer, Value
from hotloop.lang.vectors import LANES, absolute, any_lane, clamp, maximum, minimum, reduce, spans, where


def element_type(heads: Heads) -> Type:
    return i8 if heads.int8 else u16


def widened(k: Tracer, stored: Value) -> Value:
    """As float32, before any scale."""
    return stored.to(i32).to(f32) if stored.type.bits == 8 else from_half(k, stored)


def scales_of(side: Pointer, heads: Heads) -> Pointer:
    return (side.view(u8) + heads.scales_offset).view(f32)


@dataclass(frozen=True)
class WriteKv:
    """A task writes one KV head of a page's worth of rows."""

    heads: Heads

    def trace(self, k: Tracer) -> None:
        heads, size, padded = self.heads, self.heads.size, self.heads.padded_size
        qkv, rotation = FloatInput(k, "qkv", heads.qkv_width), FloatInput(k, "rotation", size)
        places = k.input("places", i32, per_row=len(Place))
        cache, page_bytes, element = k.output("cache", u8), k.scalar("page_bytes"), element_type(heads)
        key, value, rounded = k.workspace(f32, padded), k.workspace(f32, padded), k.workspace(element, padded)
        for staged in key, value:
            (staged + (padded - LANES)).store(k.constant(f32[LANES], 0))
        head, first = k.task % heads.kv, k.task // heads.kv * PAGE_TOKENS
        with k.loop(first, minimum(first + PAGE_TOKENS, k.rows)) as row:
            position, page = fields(places + row * len(Place), Place)
            start, slot = cache + page * page_bytes + head * (2 * heads.side_bytes), position % PAGE_TOKENS
            keys, values = start.view(element), (start + heads.side_bytes).view(element)
            for offset, vector in rotated(qkv[row] + (heads.queries + head) * size, rotation[row], size):
                (key + offset).store(vector)
            # A row gives a weight of zero to later values, but NaN would still reach it, and so the cached blocks of an
            # innocent prefix. In the key, NaN reaches only the rows that see it.
            for offset, lanes in spans(size):
                vector = (qkv[row] + ((heads.queries + heads.kv + head) * size + offset)).load(lanes)
                (value + offset).store(where(vector != vector, 0.0, vector))
                with k.when(any_lane(vector != vector)):
                    key[0] = float("nan")

            self._round(k, value, values + slot * padded, scales_of(values, heads) + slot)
            self._round(k, key, rounded, scales_of(keys, heads) + slot)
            with k.loop(0, size, 2) as index:
                for n in range(2):
                    keys[(index + n) * PAGE_TOKENS + slot] = rounded[index + n]

    def _round(self, k: Tracer, source: Pointer, destination: Pointer, scale: Pointer) -> None:
        """Both formats saturate where float16 does."""
        offsets = range(0, self.heads.padded_size, LANES)
        if not self.heads.int8:
            for offset in offsets:
                (destination + offset).store(to_half(k, (source + offset).load(LANES)))
            return
        vectors = [clamp((source + offset).load(LANES), -HALF_MAX, HALF_MAX) for offset in offsets]
        tops = absolute(vectors[0]).view(i32)  # as integers, NaN is the largest, and so reaches the scale
        for vector in vectors[1:]:
            tops = maximum(tops, absolute(vector).view(i32))
        largest = reduce(maximum, tops).view(f32)
        scale[0], inverse = largest * (1 / 127), where(largest > 1e-30, 127.0 / largest, 0.0)
        for offset, vector in zip(offsets, vectors, strict=True):
            (destination + offset).store(nearest_integer(vector * inverse).to(i8))
