"""Brings keys and values to shared memory, a few stages ahead of attention. Integers are widened there."""

from collections.abc import Iterator
from typing import NamedTuple

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cuda.pages import Cache
from hotloop.lang.gpu import WIDEST_ACCESS as CHUNK
from hotloop.lang.gpu import GpuTracer
from hotloop.lang.values import Pointer, Value, f16, f32, i8, i32, u8
from hotloop.lang.vectors import where
from hotloop.lang.warps import await_copies, commit_copies, copy_async

WIDE_HEAD = 256  # Beyond this, unrolled loops would spill, and so would the sums of all columns.


class History(NamedTuple):
    """One KV head's keys from `first` to `stop`, whose pages are listed from `table` on."""

    table: Value
    head: Value
    first: Value
    stop: Value


class Feed:
    """A pipeline in shared memory, through which a block reads one KV head's history."""

    def __init__(
        self, k: GpuTracer, heads: AttentionSpec, history: History, columns: int, keys: int, stages: int
    ) -> None:
        """Reserves that many stages, each with that many whole keys and that many columns of their values."""
        self._k, self._history, self._keys, self._stages = k, history, keys, stages
        self._cache, self._pages = Cache(k, heads, written=False), k.input("pages", i32)
        # A latent's values are read from its staged keys.
        self._integers, self._widths = heads.integers, (heads.padded_head_dim, columns)[: 1 if heads.is_latent else 2]
        self.strides = [2 * width + CHUNK for width in self._widths]
        self._staged = list(self._widths) if self._integers else self.strides
        self._size = keys * (sum(self._staged) + (8 if self._integers else 0))
        self._ring = k.shared(u8, stages * self._size)
        self._widened = k.shared(u8, keys * sum(self.strides) if self._integers else 0)
        self._reading, self._writing = k.variable(i32, 0), k.variable(i32, 0)

    def start(self, column: Value) -> None:
        for stage in range(self._stages - 1):
            self._fetch(self._history.first + stage * self._keys, column, self._ring + stage * self._size)
        self._reading.set(0)
        self._writing.set((self._stages - 1) * self._size)

    def take(self, key: Value, column: Value) -> tuple[Pointer, Pointer]:
        k, last = self._k, (self._stages - 1) * self._size
        await_copies(k, self._stages - 2)
        k.barrier()  # this stage has arrived, and all are done with the last one
        self._fetch(key + (self._stages - 1) * self._keys, column, self._ring + self._writing)
        stage = self._ring + self._reading
        self._writing.set(self._reading)
        self._reading.set(where(self._reading == last, k.constant(i32, 0), self._reading + self._size))
        if self._integers:
            self._widen(stage, key)
            stage = self._widened
        return stage, stage + (self._keys * self.strides[0] if len(self.strides) > 1 else 2 * column)

    def _each(self, count: int) -> Iterator[Value]:
        """Yields the indices below `count` that this thread takes. Unrolled, each keeps its addresses in registers."""
        k = self._k
        if self._widths[0] > WIDE_HEAD:
            with k.spread(count) as turn:
                yield turn.to(i32)
            return
        for first in range(0, count, k.threads):
            with k.when(k.thread + first < count):
                yield k.thread + first

    def _fetch(self, key: Value, column: Value, stage: Pointer) -> None:
        """Starts the copies of one stage. Slots past the last key may hold anything, so zeros stand in for them."""
        k, history, size = self._k, self._history, 1 if self._integers else 2
        with k.when(key < history.stop):
            page, slot = self._pages[history.table + key // PAGE_TOKENS], key % PAGE_TOKENS
            for side, (width, stride) in enumerate(zip(self._widths, self._staged, strict=True)):
                first = self._cache.token(page, history.head, side, slot) + column * (size * side)
                for index in self._each(self._keys * width * size // CHUNK):
                    token, offset = index // (width * size // CHUNK), index % (width * size // CHUNK) * CHUNK
                    source = first + (token * self._cache.token_bytes + offset)
                    copy_async(k, stage + (token * stride + offset), source, key + token < history.stop)
                stage += self._keys * stride
            if self._integers:
                with k.when(k.thread < self._keys // 2):
                    side_of, token = k.thread // (self._keys // 4), k.thread % (self._keys // 4) * 4
                    destination = stage + k.thread * CHUNK
                    copy_async(k, destination, self._cache.scale(page, history.head, side_of, slot + token))
        commit_copies(k)

    def _widen(self, stage: Pointer, key: Value) -> None:
        k, widened, scales = self._k, self._widened, (stage + self._keys * sum(self._widths)).view(f32)
        for side, (width, stride) in enumerate(zip(self._widths, self.strides, strict=True)):
            for index in self._each(self._keys * width // 8):
                token, element = index // (width // 8), index % (width // 8) * 8
                scale = where(key + token < self._history.stop, scales[token + side * self._keys], 0.0)
                values = (stage + index * 8).view(i8).load(8).to(i32).to(f32) * scale
                (widened + (token * stride + 2 * element)).view(f16).store(values.to(f16))
            stage, widened = stage + self._keys * width, widened + self._keys * stride
        k.barrier()
