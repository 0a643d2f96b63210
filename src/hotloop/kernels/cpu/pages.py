"""Rounds keys and values and writes them to their pages on a CPU, and says where attention finds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce as fold
from typing import NamedTuple

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.kernels.attention_metadata import SlotMapping, record
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cpu.heads import HeadReader, LatentReader
from hotloop.kernels.hadamard import rotate
from hotloop.kernels.scale_rows import scaling
from hotloop.lang.maths import nearest_integer
from hotloop.lang.primitives import HALF_MAX, fma, sqrt, to_half
from hotloop.lang.target import Target
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Type, Value, f32, i8, i16, i32, i64, u8, u16
from hotloop.lang.vectors import LANES, absolute, any_lane, clamp, maximum, minimum, reduce, spans, total, where

# In 16 bits, a query, a key, and a row's weights for one split are each scaled to this Euclidean length. Then every
# element fits 16 bits, and every sum fits 32: a score by the Cauchy-Schwarz inequality, and a weighted value because
# 256 weights add up to at most 16 lengths.
LENGTH, LARGEST_VALUE = 32000.0, 4095.0
HALF_PAGE = PAGE_TOKENS // 2


def factor_type(heads: AttentionSpec, target: Target) -> Type:
    """Returns the type in which attention multiplies."""
    if heads.is_rotated and target.byte_dot in ("quads", "signed quads"):
        return i8
    return i16 if heads.integers else f32


class HeadPage(NamedTuple):
    """The addresses of one KV head's keys, values and scales in a page."""

    keys: Pointer
    values: Pointer
    key_scales: Pointer
    value_scales: Pointer


class Cache:
    """Declares the arguments that locate one layer's part of every page.

    A product goes in steps, each of which takes one float, two int16 or four bytes. Keys lie in strips of as many
    tokens as a register has lanes, as [strip, step, token, element]. Values lie in blocks of columns, as [block, step,
    column, token]; a step has two tokens 16 apart, or four neighbours. So both are read in the order in which they lie.
    A latent's page has keys alone.
    """

    def __init__(self, k: Tracer, heads: AttentionSpec, written: bool) -> None:
        declare = k.output if written else k.input
        self.heads, self._page_bytes = heads, k.scalar("page_bytes")
        self._data, self._scales = declare("cache", u8), declare("scales", u8)
        self.element = {"float16": u16, "int16": i16}.get(heads.storage, i8)
        self.factor = factor_type(heads, k.target)
        self.per_step, in_bytes = 4 // self.factor.size, self.factor == i8
        # One side of x86's byte product is unsigned, and both of Arm's are signed.
        self.key_bias = 128 if in_bytes and k.target.byte_dot == "quads" else 0
        self.largest_weight = 127 if in_bytes and not self.key_bias else 255
        self.block = 2 * LANES if heads.padded_value_dim % (2 * LANES) == 0 else LANES

    def head_page(self, page: Value, head: Value) -> HeadPage:
        start, side = page.to(i64) * self._page_bytes, self.heads.side_bytes
        keys = self._data + (start if self.heads.is_latent else start + head * (2 * side))
        scales = (self._scales + start).view(f32) + head * (2 * PAGE_TOKENS)
        return HeadPage(keys.view(self.element), (keys + side).view(self.element), scales, scales + PAGE_TOKENS)

    def value_at(self, column: Index, step: Index = 0) -> Index:
        start = column // self.block * (self.block * PAGE_TOKENS)
        return start + (step * self.block + column % self.block) * self.per_step


def length(k: Tracer, vectors: Sequence[Value]) -> Value:
    return sqrt(k, total(fold(lambda sums, vector: fma(k, vector, vector, sums), vectors, k.constant(f32[LANES], 0))))


def largest_of(vectors: Sequence[Value]) -> Value:
    """Returns the largest magnitude. They are compared as integers, so that NaN is the largest."""
    return reduce(maximum, fold(maximum, [absolute(vector).view(i32) for vector in vectors])).view(f32)


def rotated_head(k: Tracer, vectors: Sequence[Value]) -> list[Value]:
    """Rotates a query or a key, in as few equal parts as its size allows. Their products stay as they were."""
    count = len(vectors) & -len(vectors)
    parts = [rotate(k, vectors[first : first + count]) for first in range(0, len(vectors), count)]
    return [vector * (count * LANES) ** -0.5 for part in parts for vector in part]


@dataclass(frozen=True)
class WriteKv:
    """Norms, rotates and rounds keys and values into their pages. A task is one KV head of a page's worth of rows."""

    heads: AttentionSpec

    def trace(self, k: Tracer) -> None:
        heads, size, padded = self.heads, self.heads.head_dim, self.heads.padded_head_dim
        reader = HeadReader(k, heads, indexed_by_row=True)
        slot_mapping = k.input("slot_mapping", i32, per_row=len(SlotMapping))
        cache = Cache(k, heads, written=True)
        key, value, rounded = k.workspace(f32, padded), k.workspace(f32, padded), k.workspace(cache.element, padded)
        for staged in key, value:
            (staged + (padded - LANES)).store(k.constant(f32[LANES], 0))
        head, first = k.program_id % heads.num_kv_heads, k.program_id // heads.num_kv_heads * PAGE_TOKENS
        stop = minimum(first + PAGE_TOKENS, k.rows)
        with k.range(first, stop) as row, k.when(slot_mapping[row * len(SlotMapping) + SlotMapping.PAGE] >= 0):
            position, page = record(slot_mapping, row, SlotMapping)
            (keys, values, key_scales, value_scales), slot = cache.head_page(page, head), position % PAGE_TOKENS
            for offset, vector in reader.vectors(row, heads.num_heads + head):
                (key + offset).store(vector)
            # A row gives a weight of zero to later values, but NaN would still reach it, and so the cached blocks of an
            # innocent prefix. In the key, NaN reaches only the rows that see it.
            source = reader.value(row, head)
            for offset, count in spans(size):
                vector = (source + offset).load(count)
                (value + offset).store(where(vector != vector, 0.0, vector))
                with k.when(any_lane(vector != vector)):
                    key[0] = float("nan")

            self._round(k, value, rounded, value_scales + slot, is_key=False)
            with k.range(0, padded, cache.block) as column:
                if heads.integers:  # one at a time, since another task may be writing the rest of each step
                    step, place = (
                        (slot // 4, slot % 4) if cache.per_step == 4 else (slot % HALF_PAGE, slot // HALF_PAGE)
                    )
                    first_step = values + (cache.value_at(column, step) + place)
                    _scatter(k, rounded + column, cache.block, first_step, cache.per_step)
                else:
                    (values + cache.value_at(column, slot)).store((rounded + column).load(cache.block))
            self._round(k, key, rounded, key_scales + slot, is_key=True, bias=cache.key_bias)
            _store_key(k, cache, rounded, keys, slot)

    def _round(
        self, k: Tracer, source: Pointer, destination: Pointer, scale: Pointer, is_key: bool, bias: int = 0
    ) -> None:
        """Converts a key or value to the cache's type. Every type saturates where float16 does."""
        offsets = range(0, self.heads.padded_head_dim, LANES)
        if not self.heads.integers:
            for offset in offsets:
                (destination + offset).store(to_half(k, (source + offset).load(LANES)))
            return
        vectors = [clamp((source + offset).load(LANES), -HALF_MAX, HALF_MAX) for offset in offsets]
        if is_key and self.heads.is_rotated:
            vectors = rotated_head(k, vectors)
        if destination.element == i8:
            scale[0], inverse = scaling(largest_of(vectors), 127.0)
        elif is_key:
            scale[0], inverse = scaling(length(k, vectors), LENGTH)
        else:
            scale[0], inverse = scaling(largest_of(vectors), LARGEST_VALUE)
        for offset, vector in zip(offsets, vectors, strict=True):
            (destination + offset).store((nearest_integer(vector * inverse) + bias).to(destination.element))


class WriteLatent(WriteKv):
    """Writes the keys of latent attention. A task is a page's worth of rows."""

    def trace(self, k: Tracer) -> None:
        heads, padded = self.heads, self.heads.padded_head_dim
        reader, cache = LatentReader(k, heads, indexed_by_row=True), Cache(k, heads, written=True)
        slot_mapping = k.input("slot_mapping", i32, per_row=len(SlotMapping))
        key, rounded = k.workspace(f32, padded), k.workspace(cache.element, padded)
        (key + (padded - LANES)).store(k.constant(f32[LANES], 0))
        first = k.program_id * PAGE_TOKENS
        stop = minimum(first + PAGE_TOKENS, k.rows)
        with k.range(first, stop) as row, k.when(slot_mapping[row * len(SlotMapping) + SlotMapping.PAGE] >= 0):
            position, page = record(slot_mapping, row, SlotMapping)
            for offset, vector in reader.key(row):
                (key + offset).store(vector)
            with k.range(0, heads.value_dim, LANES) as column:  # NaN moves to the part that is not a value.
                vector = (key + column).load(LANES)
                with k.when(any_lane(vector != vector)):
                    (key + column).store(where(vector != vector, 0.0, vector))
                    key[heads.value_dim] = float("nan")
            place = cache.head_page(page, k.constant(i64, 0))
            self._round(k, key, rounded, place.key_scales, is_key=True)
            _store_key(k, cache, rounded, place.keys, position % PAGE_TOKENS)


def _store_key(k: Tracer, cache: Cache, rounded: Pointer, keys: Pointer, slot: Value) -> None:
    lanes, steps = k.target.lanes, cache.heads.padded_head_dim // cache.per_step
    cell = Type("int", cache.element.bits * cache.per_step)
    strip = keys.view(cell) + slot // lanes * (lanes * steps)
    _scatter(k, rounded.view(cell), steps, strip + slot % lanes, lanes)


def _scatter(k: Tracer, source: Pointer, count: int, destination: Pointer, stride: int) -> None:
    with k.range(0, count, unrolled := min(8, count & -count)) as index:
        for n in range(unrolled):
            destination[(index + n) * stride] = source[index + n]
