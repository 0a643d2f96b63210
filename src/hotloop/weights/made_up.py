"""Random weights, already packed, for checking and timing a device with no checkpoint."""

import zlib

import numpy as np

from hotloop.core.dtypes import DType
from hotloop.core.sizes import round_up
from hotloop.device.buffer import Buffer
from hotloop.device.device import Device
from hotloop.graph.ops import Parameter
from hotloop.kernels.formats import GROUP, PANEL, Q4, Q8, ROW_MULTIPLE, Floats, Matrix

_PERIOD = 4099  # blocks, after which a large matrix repeats itself; a prime, so that its panels differ


def made_up(device: Device, parameter: Parameter, matrix: Matrix | None) -> Buffer:
    """The same on every device. A matrix keeps the size of its inputs, and may have no padding."""
    random = np.random.default_rng(zlib.crc32(parameter.name.encode()))
    if matrix is None:
        vector = (1 + 0.1 * random.normal(size=parameter.outputs)).astype(np.float32)
        data = vector.tobytes().ljust(4 * round_up(parameter.outputs, GROUP), b"\0")
    else:
        assert matrix.inputs % GROUP == 0 and (matrix.outputs % ROW_MULTIPLE == 0 or parameter.is_delicate)
        blocks, size = _blocks(random, matrix), matrix.size * max(1, parameter.experts)
        data = (blocks * (size // len(blocks) + 1))[:size]
    device.write(buffer := device.allocate(len(data)), data)
    return buffer


def _blocks(random: np.random.Generator, matrix: Matrix) -> bytes:
    format, spread = matrix.format, matrix.inputs**-0.5
    if isinstance(format, Floats):
        values = random.normal(scale=spread, size=_PERIOD * PANEL * format.block_inputs).astype(np.float32)
        if format.dtype is DType.BF16:
            return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        return values.astype(f"f{format.dtype.size}").tobytes()
    assert format in (Q4, Q8)
    quants = random.integers(256, size=(_PERIOD, format.scales_offset), dtype=np.uint8)
    scales = random.choice([-1, 1], size=(_PERIOD, PANEL)) * spread * 3**0.5 / format.zero
    return np.hstack([quants, scales.astype(np.float16).view(np.uint8)]).tobytes()
