"""Times inner loops on data that never leaves the first-level cache, to find the most that a prefill could do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add

from hotloop.device.cpu.peak import best_seconds
from hotloop.device.device import Device
from hotloop.device.plan import Call
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.cpu.attention_amx import can_use_amx
from hotloop.kernels.cpu.dots import Weights
from hotloop.kernels.cpu.pages import factor_type
from hotloop.kernels.cpu.products import product_for
from hotloop.kernels.cpu.tiling import choose_tiling
from hotloop.kernels.formats import GROUP, Matrix, WeightFormat
from hotloop.lang import amx
from hotloop.lang.primitives import add_byte_quads, add_word_pairs, pin
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, i8, i16, i32, u8

_INPUTS, _CHAINS, _TILE_STEPS = 1 << 18, 12, 1 << 17


@dataclass(frozen=True)
class InnerLoop:
    """Runs the matmul's innermost loop on zeros."""

    format: WeightFormat
    tokens: int
    vectors: int

    def trace(self, k: Tracer) -> None:
        product, lanes = product_for(Matrix(GROUP, 2 * GROUP, self.format), k.target, staged=True), k.target.lanes
        zeros = k.input("zeros", u8, 1 << 14)
        sums = k.workspace(product.cell, self.tokens * self.vectors * lanes)
        cells = [[sums + (t * self.vectors + v) * lanes for v in range(self.vectors)] for t in range(self.tokens)]

        @contextmanager
        def blocks() -> Iterator[tuple[Weights, list[Pointer], Value]]:
            with k.range(_INPUTS // self.format.block_inputs) as block:
                start = zeros + block % 2 * 64  # moves, so that no load can leave the loop

                def weights(vector: int, operand: int) -> Value:
                    element, stored = product.operands[operand], start + 4 * lanes * (operand * self.vectors + vector)
                    return stored.view(element).load(4 * lanes // element.size)

                yield weights, [start + 4 * GROUP * token for token in range(self.tokens)], block % 2

        product.accumulate(k, blocks(), cells)


@dataclass(frozen=True)
class IntegerProducts:
    """Runs the loop of attention on integers, without its loads. Each lane takes two words a step, or four bytes."""

    per_step: int

    def trace(self, k: Tracer) -> None:
        sums = [k.variable(i32[k.target.lanes], 0) for _ in range(_CHAINS)]
        words = k.variable(i16[2 * k.target.lanes], k.program_id)
        with k.range(_INPUTS):
            for own in sums:
                words.set(pin(k, words.get()))  # so that no product is known to be the same as the last
                if self.per_step == 2:
                    own.set(pin(k, add_word_pairs(k, own.get(), words.get(), words.get())))
                else:
                    own.set(pin(k, add_byte_quads(k, own.get(), words.get().view(i8), words.get().view(i8))))
        k.workspace(i32, k.target.lanes).store(reduce(add, [own.get() for own in sums]))


@dataclass(frozen=True)
class TileProducts:
    """Runs AMX's product, without any loads."""

    def trace(self, k: Tracer) -> None:
        amx.configure(k, [(amx.TILE_ROWS, amx.ROW_BYTES)] * 8)
        with k.range(_TILE_STEPS // 4):
            for tile in range(4):
                amx.add_byte_products(k, tile, 4 + tile // 2, 6 + tile % 2, "ss")
        amx.release(k)


def _peak_tile_products(device: Device) -> float:
    tasks = 16 * device.properties.threads
    multiply_adds = tasks * _TILE_STEPS * amx.TILE_ROWS**2 * amx.ROW_BYTES
    return multiply_adds / best_seconds(device, Call(TileProducts(), {}, tasks))


def peak_integer_products(device: Device, heads: AttentionSpec) -> float:
    """Measures attention's integer multiply-adds per second, over all threads."""
    target, tasks = device.properties.target, 16 * device.properties.threads
    if can_use_amx(heads, target):
        return _peak_tile_products(device)
    per_step = 4 // factor_type(heads, target).size
    multiply_adds = tasks * _INPUTS * _CHAINS * per_step * target.lanes
    return multiply_adds / best_seconds(device, Call(IntegerProducts(per_step), {}, tasks))


def peak_multiply_adds(device: Device, matrix: Matrix) -> float:
    """Measures multiply-adds per second in the matrix's format, over all threads."""
    if (tiling := choose_tiling(matrix, 512, device.properties)).amx:
        return _peak_tile_products(device)
    tokens, vectors = tiling.tiles[0]
    tasks = 32 * device.properties.threads
    with device.temporary(1 << 14) as zeros:
        seconds = best_seconds(device, Call(InnerLoop(matrix.format, tokens, vectors), {"zeros": zeros}, tasks))
    return tasks * _INPUTS * tokens * vectors * device.properties.target.lanes / seconds
