"""Lists the floating-point types that checkpoints store."""

from enum import Enum

import numpy as np
from numpy.typing import NDArray


class DType(Enum):
    """A floating-point type of unquantised weights."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"

    @property
    def size(self) -> int:
        return 4 if self is DType.F32 else 2

    def widen(self, data: bytes | bytearray) -> NDArray[np.float32]:
        """Returns stored values as float32, which holds each of them exactly."""
        if self is DType.BF16:
            return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        return np.frombuffer(data, np.float16 if self is DType.F16 else np.float32).astype(np.float32)
