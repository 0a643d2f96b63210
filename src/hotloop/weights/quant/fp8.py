"""Reads 8-bit floats with a scale for each block, row or matrix. No kernel multiplies them, so they count as floats."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np

from hotloop.abi.dtypes import DType
from hotloop.core.errors import CheckpointError
from hotloop.core.json_config import JsonConfig
from hotloop.core.sizes import ceil_div
from hotloop.weights.quant.encoded import EncodedMethod, EncodedTensor, Reader, encoded
from hotloop.weights.quant.method import Rows
from hotloop.weights.quant.pieces import (
    EXPONENTS,
    FLOATS,
    FP8,
    Pieces,
    byte_values,
    finite_values,
    misfit,
    need,
    need_matrix,
    read_rows,
)
from hotloop.weights.quant.scheme import WHOLE, Scheme, Tensors, read_block
from hotloop.weights.tensors import StoredTensor

TENSOR, CHANNEL, MX = (WHOLE, WHOLE), (1, WHOLE), (1, 32)  # the rows and inputs that share a scale


class Fp8Method(EncodedMethod):
    """Multiplies 8-bit floats by their scales. MLX keeps four of them in a word."""

    def reader(self, pieces: Pieces) -> Reader:
        quants, scales, zeros = pieces[:3]
        table = byte_values(quants.type_name if quants.type_name in FP8 else "F8_E4M3")
        if zeros and zeros.read_bytes(0, zeros.size).any():
            raise CheckpointError(f"{zeros} holds zero points, which are not supported for FP8")

        def read(low: int, high: int) -> Rows:
            values = table.take(read_rows(quants, low, high, quants.shape[-1]))
            factors = finite_values(scales, self.block_values(scales, low, high))
            with np.errstate(over="ignore"):  # Packing refuses NaN and infinity.
                values *= factors.repeat(self.group, axis=1)[:, : self.inputs] if factors.shape[1] > 1 else factors
            return values.view(np.uint8)

        return read


def suits(scales: tuple[int, ...], matrix: tuple[int, ...], block: tuple[int, int]) -> bool:
    """Returns whether a tensor of that shape has a scale for each block, in any way in which libraries save that."""
    *stack, outputs, inputs = matrix
    rows, columns = ceil_div(outputs, block[0]), ceil_div(inputs, block[1])
    forms = [(rows, columns), (rows, 1, columns, 1), *[(rows,)] * (columns == 1), *[()] * (rows == columns == 1)]
    return scales in [(*stack, *form) for form in forms] or (block == TENSOR and scales in ((), (1,)))


@lru_cache(maxsize=256)
def _method(matrix: tuple[int, ...], scales: tuple[int, ...], blocks: frozenset[tuple[int, int]]) -> Fp8Method | None:
    outputs, inputs = matrix[-2:]
    fitting = {(min(block[0], outputs), min(block[1], inputs)) for block in blocks if suits(scales, matrix, block)}
    if len(fitting) != 1:
        return None
    height, group = fitting.pop()
    return Fp8Method("FP8", DType.F32, format=None, outputs=outputs, inputs=inputs, group=group, block_rows=height)


def join_fp8(pieces: Pieces, blocks: Collection[tuple[int, int]]) -> EncodedTensor:
    """Returns the matrix, if its scales suit just one of those sizes of block."""
    *outer, width = pieces.quants.shape
    shape = *outer, width * (1 if pieces.quants.type_name in FP8 else 4)
    if not (method := _method(shape, pieces.scales.shape, frozenset(blocks))):
        misfit(pieces.quants, pieces.scales, "size of a block")
    return encoded(method, pieces)


class Fp8(Scheme):
    """FP8 as transformers, DeepSeek, Qwen and AutoFP8 write it. Despite its name, `weight_scale_inv` multiplies."""

    def __init__(self, config: JsonConfig) -> None:
        has_blocks = "weight_block_size" in config
        self._blocks = frozenset([read_block(config, "weight_block_size")] if has_blocks else [TENSOR, CHANNEL])

    def matrix_name(self, tensor: StoredTensor) -> str | None:
        return tensor.name if tensor.method.name in FP8 else None

    def join(self, name: str, tensors: Tensors) -> EncodedTensor:
        suffix = "_scale" if f"{name}_scale" in tensors else "_scale_inv"
        quants, scales = need_matrix(tensors, name, FP8, stacks=True), need(tensors, name + suffix, FLOATS + EXPONENTS)
        return join_fp8(Pieces(quants, scales), self._blocks)
