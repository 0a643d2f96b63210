"""Reads integer quants that are stored with a row for each output, as compressed-tensors and MLX store them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from hotloop.core.errors import CheckpointError
from hotloop.core.sizes import ceil_div
from hotloop.weights.quant.encoded import Decoder, EncodedMethod, integer_format
from hotloop.weights.quant.method import Rows
from hotloop.weights.quant.panels import QuantFields
from hotloop.weights.quant.pieces import Pieces, read_rows, unpack
from hotloop.weights.tensors import StoredTensor

Offsets: TypeAlias = Literal["none", "zero points", "floats"]


@dataclass(frozen=True, kw_only=True)
class IntegerMethod(EncodedMethod):
    """Reads quants that are either int8, or unsigned fields in a stream of bits. Zero points may be either too."""

    def decoder(self, pieces: Pieces) -> Decoder:
        format = self.format
        assert format
        quants, wanted = pieces.quants, [*pieces.quants.shape[:-2], self.outputs, self.inputs]
        if shape := pieces.shape:
            stated = stated_shape(shape)
            if stated not in (wanted, wanted[-2:] * (len(stated) // 2)):
                raise CheckpointError(f"{shape} says {stated[:4]}, but its matrix has shape {wanted}")

        def decode(low: int, high: int) -> QuantFields:
            data = read_rows(quants, low, high, quants.shape[-1])
            fields = self._unsigned(quants, data) if quants.type_name == "I8" else unpack(data, format.bits)
            offsets = None
            if zeros := pieces.zeros:
                is_float = format.offset and not format.zero_point
                offsets = self.factors(zeros, low, high) if is_float else self._zero_points(zeros, low, high)
            return QuantFields(fields, self.factors(pieces.scales, low, high), offsets)

        return decode

    def _unsigned(self, tensor: StoredTensor, signed: Rows) -> Rows:
        assert self.format
        values = signed + np.uint8(1 << self.format.bits - 1)
        if self.format.bits < 8 and values.max() >> self.format.bits:
            raise CheckpointError(f"{tensor} holds a value beyond the {self.format.bits} bits that its config states")
        return values

    def _zero_points(self, tensor: StoredTensor, low: int, high: int) -> Rows | None:
        """Packed zero points are streams of bits that run down the columns, and start afresh with each matrix."""
        assert self.format
        if tensor.type_name == "I8":
            return self.zero_points(tensor, self._unsigned(tensor, self.block_values(tensor, low, high)))
        (height, groups), bits = tensor.shape[-2:], self.format.bits
        matrices, rows = np.divmod(np.arange(low, high), self.outputs)
        first, shifts = np.divmod(matrices * height * 32 + rows * bits, 32)
        last = first + (shifts + bits > 32)
        words = read_rows(tensor, int(first[0]), int(last[-1]) + 1, groups).view(np.uint32).astype(np.uint64)
        pairs = words[first - first[0]] | words[last - first[0]] << np.uint64(32)
        zeros = pairs >> shifts[:, None].astype(np.uint64) & np.uint64((1 << bits) - 1)
        return self.zero_points(tensor, zeros.astype(np.uint8))


def stated_shape(tensor: StoredTensor) -> list[int]:
    """Reads a tensor that holds the shape of a matrix."""
    return list(tensor.read_bytes(0, tensor.size).view(f"i{int(tensor.type_name[1:]) // 8}").tolist())


def packed_zeros_shape(method: EncodedMethod) -> tuple[int, int]:
    assert method.format
    return ceil_div(method.outputs * method.format.bits, 32), ceil_div(method.inputs, method.group)


@lru_cache(maxsize=256)
def integer_method(
    outputs: int, inputs: int, bits: int, block: tuple[int, int], scale_type: str, offsets: Offsets
) -> IntegerMethod:
    height, group = min(block[0], outputs), min(block[1], inputs)
    format = integer_format(bits, group, inputs, scale_type, offsets != "none", offsets == "zero points")
    sizes = {"outputs": outputs, "inputs": inputs, "group": group, "block_rows": height}
    return IntegerMethod(f"INT{bits}", None, format, format=format, may_reorder=True, **sizes)
