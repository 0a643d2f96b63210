"""Defines the interface through which packing decodes a stored tensor, and implements it for plain floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from hotloop.abi.dtypes import DType
from hotloop.kernels.formats import Quantized

Rows = NDArray[np.uint8]  # [row, byte]


@dataclass(frozen=True)
class QuantMethod:
    """One scheme in which a checkpoint stores values. The base class itself stands for a type that cannot be read."""

    is_supported: ClassVar[bool] = False
    is_narrow: ClassVar[bool] = False  # whether it stores fewer than 16 bits a value, even if it reads as float32
    name: str  # as safetensors or GGML calls the type; they agree on the floats
    dtype: DType | None = None  # set only for floats
    kept_format: Quantized | None = None  # the format of hotloop's kernels that holds these values exactly, if any

    def assemble(self, parts: Sequence[Rows]) -> Rows:
        """Joins a tensor's own rows with the rows of its side data, into the form that the other methods take."""
        return parts[0]

    def dequantize(self, rows: Rows) -> NDArray[np.float32]:
        """Returns the values of the rows."""
        raise NotImplementedError

    def repack(self, rows: Rows) -> bytes:
        """Moves the bits of whole panels' rows into `kept_format`. Raises `FloatingPointError` for a bad scale."""
        raise NotImplementedError


class FloatMethod(QuantMethod):
    """Reads values that are stored as float32, float16 or bfloat16."""

    is_supported = True

    def dequantize(self, rows: Rows) -> NDArray[np.float32]:
        assert self.dtype
        return np.asarray(self.dtype.widen(rows.tobytes()), np.float32).reshape(len(rows), -1)


FLOAT_METHODS = {dtype.name: FloatMethod(dtype.name, dtype) for dtype in (DType.F32, DType.F16, DType.BF16)}


@lru_cache
def stored_method(type_name: str) -> QuantMethod:
    """Returns the method for a tensor of that type in safetensors. Only floats can be read alone."""
    return FLOAT_METHODS.get(type_name) or QuantMethod(type_name)
