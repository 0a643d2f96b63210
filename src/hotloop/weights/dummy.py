"""Makes random weights, already packed, for checking and timing a device with no checkpoint."""

import zlib

import numpy as np

from hotloop.abi.dtypes import DType
from hotloop.core.sizes import round_up
from hotloop.device.buffer import Buffer
from hotloop.device.device import Device
from hotloop.graph.ops import Parameter
from hotloop.kernels.formats import GROUP, PANEL, Q4, Q8, ROW_MULTIPLE, Floats, Matrix

# A large matrix repeats itself after this many blocks. It is a prime, so that this many panels all differ. That covers
# a vocabulary of 131,000 tokens, whose logits would otherwise tie and slow the sampler.
_PERIOD = 8209


def dummy_weights(device: Device, parameter: Parameter, matrix: Matrix | None) -> Buffer:
    """Returns random weights that are the same on every device.

    A matrix is scaled so that its outputs are as large as its inputs. Its shape must need no padding.
    """
    random = np.random.default_rng(zlib.crc32(parameter.name.encode()))
    if matrix is None:
        vector = (1 + 0.1 * random.normal(size=parameter.out_features)).astype(np.float32)
        size = 4 * round_up(parameter.out_features, GROUP)
        pattern = vector.tobytes().ljust(size, b"\0")
    else:
        assert matrix.in_features % GROUP == 0 and (matrix.out_features % ROW_MULTIPLE == 0 or parameter.keep_float)
        size = matrix.size * max(1, parameter.experts)
        pattern = _blocks(random, matrix, min(_PERIOD, size // matrix.format.block_bytes))
    fill_with_pattern(device, buffer := device.allocate(size), pattern)
    return buffer


def fill_with_pattern(device: Device, buffer: Buffer, pattern: bytes) -> None:
    """Repeats the pattern through the buffer. The device makes the copies, so gigabytes take little time."""
    device.write(buffer, pattern[: buffer.size])
    filled = len(pattern)
    while filled < buffer.size:
        device.copy(buffer.slice(filled), buffer.slice(0, min(filled, buffer.size - filled)))
        filled *= 2


def _blocks(random: np.random.Generator, matrix: Matrix, count: int) -> bytes:
    format, spread = matrix.format, matrix.in_features**-0.5
    if isinstance(format, Floats):
        values = random.normal(scale=spread, size=count * PANEL * format.block_inputs).astype(np.float32)
        if format.dtype is DType.BF16:
            return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        return values.astype(f"f{format.dtype.size}").tobytes()
    assert format in (Q4, Q8)
    quants = random.integers(256, size=(count, format.scales_offset), dtype=np.uint8)
    scales = random.choice([-1, 1], size=(count, PANEL)) * spread * 3**0.5 / format.zero
    return np.hstack([quants, scales.astype(np.float16).view(np.uint8)]).tobytes()
