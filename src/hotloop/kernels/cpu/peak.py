"""Times inner loops on data that never leaves the first-level cache, to find the most that a prefill could do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add

from hotloop.device.cpu.peak import best_seconds
from hotloop.device.device import Device
from hotloop.device.plan import Call
from hotloop.kernels.cpu.products import Weights, product_for
from hotloop.kernels.cpu.tiling import choose_tiling
from hotloop.kernels.formats import GROUP, Matrix, WeightFormat
from hotloop.lang.primitives import add_word_pairs, pin
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Value, f32, i16, i32, u8

_INPUTS, _CHAINS = 1 << 18, 12


@dataclass(frozen=True)
class InnerLoop:
    """Runs the matmul's innermost loop on zeros."""

    format: WeightFormat
    tokens: int
    vectors: int

    def trace(self, k: Tracer) -> None:
        product, lanes = product_for(self.format, k.target), k.target.lanes
        zeros = k.input("zeros", u8, 1 << 14)
        sums = k.workspace(f32, self.tokens * self.vectors * lanes)
        cells = [[sums + (t * self.vectors + v) * lanes for v in range(self.vectors)] for t in range(self.tokens)]

        @contextmanager
        def blocks() -> Iterator[tuple[Weights, list[Pointer]]]:
            with k.range(_INPUTS // self.format.block_inputs) as block:
                start = zeros + block % 2 * 64  # moves, so that no load can leave the loop

                def weights(vector: int, operand: int) -> Value:
                    element, stored = product.operands[operand], start + 4 * lanes * (operand * self.vectors + vector)
                    return stored.view(element).load(4 * lanes // element.size)

                yield weights, [start + 4 * GROUP * token for token in range(self.tokens)]

        product.accumulate(k, blocks(), cells)


@dataclass(frozen=True)
class WordProducts:
    """Runs the loop of attention on integers, without its loads."""

    def trace(self, k: Tracer) -> None:
        sums = [k.variable(i32[k.target.lanes], 0) for _ in range(_CHAINS)]
        words = k.variable(i16[2 * k.target.lanes], k.program_id)
        with k.range(_INPUTS):
            for own in sums:
                words.set(pin(k, words.get()))  # so that no product is known to be the same as the last
                own.set(pin(k, add_word_pairs(k, own.get(), words.get(), words.get())))
        k.workspace(i32, k.target.lanes).store(reduce(add, [own.get() for own in sums]))


def peak_word_products(device: Device) -> float:
    """Measures attention's integer multiply-adds per second, over all threads."""
    tasks = 16 * device.properties.threads
    multiply_adds = tasks * _INPUTS * _CHAINS * 2 * device.properties.target.lanes
    return multiply_adds / best_seconds(device, Call(WordProducts(), {}, tasks))


def peak_multiply_adds(device: Device, matrix: Matrix) -> float:
    """Measures multiply-adds per second in the matrix's format, over all threads."""
    tokens, vectors = choose_tiling(matrix, 512, device.properties).tiles[0]
    tasks = 32 * device.properties.threads
    with device.temporary(1 << 14) as zeros:
        seconds = best_seconds(device, Call(InnerLoop(matrix.format, tokens, vectors), {"zeros": zeros}, tasks))
    return tasks * _INPUTS * tokens * vectors * device.properties.target.lanes / seconds
