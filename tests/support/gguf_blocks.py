"""Packs GGUF blocks for the matmul."""

import gguf
import numpy as np

from hotloop.kernels.formats import Matrix
from hotloop.weights.quant.ggml import KEPT_FORMATS, repack

from support.harness import upload

HALVES = {
    "Q4_1": [0, 1],
    "Q5_1": [0, 1],
    "Q4_K": [0, 1],
    "Q5_K": [0, 1],
    "Q6_K": [104],
    "MXFP4": [],
}  # else the first alone


def random_rows(name, outputs, inputs, byte=None):
    """Any bits but for the float16 fields. Returns the stored rows and their values."""
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(list(name.encode()))
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (outputs * inputs // weights, size), np.uint8)
    if byte is not None:
        blocks[:] = byte
    if name == "MXFP4":
        blocks[:, 0] = random.integers(100, 141, len(blocks))
    for half in HALVES.get(name, [0]):
        blocks.view(np.float16)[:, half] = random.normal(size=len(blocks)) * 10.0 ** random.integers(-6, 0, len(blocks))
    return blocks.reshape(outputs, -1), gguf.dequantize(blocks.reshape(outputs, -1), kind)


def packed(device, name, outputs, inputs, byte=None):
    rows, values = random_rows(name, outputs, inputs, byte)
    planes = np.pad(rows, [(0, -outputs % 64), (0, 0)]).reshape(-1, 4, 16, rows.shape[1]).swapaxes(0, 1)
    matrix, data = Matrix(outputs, inputs, KEPT_FORMATS[name]), repack(planes.reshape(-1, rows.shape[1]), name)
    assert len(data) == matrix.size <= 1.03 * planes.size
    return matrix, upload(device, np.frombuffer(data, np.uint8)), values
