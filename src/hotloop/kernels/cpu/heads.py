"""Applies the norm and RoPE to queries and keys on a CPU, as they are read."""

from collections.abc import Iterator

from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.rows import FloatInput
from hotloop.lang.primitives import fma, sqrt
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, f32
from hotloop.lang.vectors import LANES, spans, total


class HeadReader:
    """Declares the projected heads, the rotation and the norm's weight, and reads heads that are ready to multiply."""

    def __init__(self, k: Tracer, heads: AttentionSpec, indexed_by_row: bool) -> None:
        self._k, self._heads = k, heads
        self.qkv = FloatInput(k, "qkv", heads.qkv_width, indexed_by_row=indexed_by_row)
        if heads.rotary_dim:
            self._rotation = FloatInput(k, "rotation", heads.rotary_dim, indexed_by_row=indexed_by_row)
        if heads.norm_epsilon:
            self._weight = k.input("norm", f32, heads.head_dim) if heads.has_norm_weights else None
            self._normed = k.workspace(f32, heads.head_dim)

    def vectors(self, row: Value, head: Value) -> Iterator[tuple[int, Value]]:
        """Yields a head's vectors, each with its offset. Element i rotates with element i + rotary_dim / 2."""
        heads = self._heads
        source = self.qkv[row] + head * heads.head_dim
        if heads.norm_epsilon:
            source = self._norm(source, self._weight)
        yield from self._rotated(row, source)
        for start, lanes in spans(heads.unrotated_dim):
            yield heads.rotary_dim + start, (source + (heads.rotary_dim + start)).load(lanes)

    def _rotated(self, row: Value, source: Pointer) -> Iterator[tuple[int, Value]]:
        pairs = self._heads.rotary_dim // 2
        for start, lanes in spans(pairs):
            low, high = (source + start).load(lanes), (source + (pairs + start)).load(lanes)
            cosine, sine = ((self._rotation[row] + (half + start)).load(lanes) for half in (0, pairs))
            yield start, low * cosine - high * sine
            yield pairs + start, high * cosine + low * sine

    def value(self, row: Value, head: Value) -> Pointer:
        source = self.qkv[row] + (self._heads.first_value + head) * self._heads.head_dim
        return self._norm(source, None) if self._heads.value_norm else source

    def _norm(self, source: Pointer, weight: Pointer | None) -> Pointer:
        k, size = self._k, self._heads.value_dim
        squares = k.constant(f32[LANES], 0)
        for start, lanes in spans(size):
            zeros = k.constant(f32[lanes], 0)
            values = (source + start).load(lanes).shuffle([min(lane, lanes) for lane in range(LANES)], zeros)
            squares = fma(k, values, values, squares)
        factor = 1.0 / sqrt(k, total(squares) / size + (self._heads.norm_epsilon or 0.0))
        for start, lanes in spans(size):
            normed = (source + start).load(lanes) * factor
            (self._normed + start).store(normed * (weight + start).load(lanes) if weight else normed)
        return self._normed


class LatentReader(HeadReader):
    """Reads the heads of latent attention, in which the rotated part comes last."""

    def __init__(self, k: Tracer, heads: AttentionSpec, indexed_by_row: bool) -> None:
        self._k, self._heads = k, heads
        self._absorbed, self._rotary, self._compressed, self._rotation = (
            FloatInput(k, name, width, indexed_by_row=indexed_by_row) for name, width in heads.latent_inputs.items()
        )
        self._weight, self._normed = k.input("norm", f32, heads.value_dim), k.workspace(f32, heads.value_dim)

    def vectors(self, row: Value, head: Value) -> Iterator[tuple[int, Value]]:
        """Yields a query's vectors, each with its offset."""
        absorbed = self._absorbed[row] + head * self._heads.value_dim
        return self._joined(row, absorbed, self._rotary[row] + head * self._heads.rotary_dim)

    def key(self, row: Value) -> Iterator[tuple[int, Value]]:
        """Yields the key's vectors, each with its offset."""
        source = self._compressed[row]
        return self._joined(row, self._norm(source, self._weight), source + self._heads.value_dim)

    def _joined(self, row: Value, latent: Pointer, rotary: Pointer) -> Iterator[tuple[int, Value]]:
        for start, lanes in spans(self._heads.value_dim):
            yield start, (latent + start).load(lanes)
        for start, vector in self._rotated(row, rotary):
            yield self._heads.value_dim + start, vector
