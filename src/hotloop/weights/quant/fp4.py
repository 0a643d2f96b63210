"""Reads NVFP4 and MXFP4, whose bytes each hold two neighbouring 4-bit floats, the first in the low half."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from hotloop.core.errors import CheckpointError
from hotloop.kernels.formats import MXFP4, NVFP4
from hotloop.weights.quant.encoded import Decoder, EncodedMethod, EncodedTensor, encoded
from hotloop.weights.quant.method import Rows
from hotloop.weights.quant.panels import QuantFields
from hotloop.weights.quant.pieces import Pieces, expect, finite_values, read_rows, unpack
from hotloop.weights.tensors import StoredTensor

NV_GROUP, MX_GROUP = 16, 32
_MAX_EXPONENT = 140  # of an MXFP4 scale whose weights all fit float16, as a GPU needs


@dataclass(frozen=True, kw_only=True)
class Fp4Method(EncodedMethod):
    """Reads 4-bit floats. NVFP4's scales are 8-bit floats with a second scale, and MXFP4's are powers of two."""

    divides: bool  # whether the second scale is a divisor

    def decoder(self, pieces: Pieces) -> Decoder:
        def decode(low: int, high: int) -> QuantFields:
            quants = unpack(read_rows(pieces.quants, low, high, pieces.quants.shape[-1]), 4)
            scales = self.block_values(pieces.scales, low, high)
            if self.format == MXFP4:
                return QuantFields(quants, _exponents(pieces.scales, scales, quants))
            if scales.max() >= 0x7F:
                raise CheckpointError(f"{pieces.scales} holds NaN or a negative scale")
            return QuantFields(quants, scales, units=self._units(pieces.unit, low, high) / 2)  # The table is doubled.

        return decode

    def _units(self, tensor: StoredTensor | None, low: int, high: int) -> NDArray[np.float32]:
        if not tensor:
            return np.ones((high - low, 1), np.float32)
        values = finite_values(tensor, self.block_values(tensor, low, high, (self.outputs, self.inputs)))
        if self.divides and np.abs(values).min() < np.finfo(np.float32).tiny:
            raise CheckpointError(f"{tensor} holds a divisor of zero")
        return np.float32(1) / values if self.divides else values


def _exponents(tensor: StoredTensor, stored: Rows, quants: Rows) -> Rows:
    """A group of zeros may have any exponent, and gets a scale of 0 since subnormal scales are slow."""
    words = quants.view(np.uint64)
    is_used = (words[:, ::4] | words[:, 1::4] | words[:, 2::4] | words[:, 3::4]) & np.uint64(0x0707070707070707) != 0
    if (stored * is_used).max() > _MAX_EXPONENT:
        raise CheckpointError(f"{tensor} holds NaN or a scale that is too large")
    return np.asarray(stored * is_used + is_used, np.uint8)


@lru_cache(maxsize=256)
def _method(outputs: int, inputs: int, group: int, divides: bool) -> Fp4Method:
    name, format = ("NVFP4", NVFP4) if group == NV_GROUP else ("MXFP4", MXFP4)
    return Fp4Method(name, None, format, format=format, outputs=outputs, inputs=inputs, group=group, divides=divides)


def join_fp4(pieces: Pieces, group: int, divides: bool = False) -> EncodedTensor:
    """Returns the matrix as NVFP4 or MXFP4, by the size of its groups."""
    *stack, outputs, width = pieces.quants.shape
    inputs = width * (2 if pieces.quants.type_name == "U8" else 8)
    if inputs % group:
        raise CheckpointError(f"{pieces.quants} has {inputs} inputs, which do not make whole groups of {group}")
    expect(pieces.scales, (*stack, outputs, inputs // group))
    expect(pieces.unit, tuple(stack), (*stack, 1), (), (1,))
    return encoded(_method(outputs, inputs, group, divides), pieces)
