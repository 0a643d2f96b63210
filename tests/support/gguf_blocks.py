"""Packs random GGUF blocks for the matmul, and random weights in the formats of quantised safetensors."""

import gguf
import ml_dtypes
import numpy as np

from hotloop.kernels.formats import NVFP4, TABLES, Matrix, Quantized
from hotloop.weights.quant.ggml import KEPT_FORMATS, repack
from hotloop.weights.quant.panels import QuantFields, pack_panels

from support.harness import upload

HALVES = {
    "Q4_1": [0, 1],
    "Q5_1": [0, 1],
    "Q2_K": [40, 41],
    "Q3_K": [54],
    "Q4_K": [0, 1],
    "Q5_K": [0, 1],
    "Q6_K": [104],
    "MXFP4": [],
}  # else the first alone
GROWTH = {"Q3_K": 1.04, "IQ3_S": 1.11}  # over the stored size
OTHER_FORMATS = {
    str(format): format
    for format in (
        Quantized(4, offset=True, zero_point=True, span=4),
        Quantized(3, offset=True, zero_point=True, scale_type="bf16"),
        Quantized(2, offset=True, span=2, scale_type="f32"),
        Quantized(6, offset=True, span=2, scale_type="bf16"),
        Quantized(8, span=8, scale_type="f32"),
        NVFP4,
    )
}
FORMATS = KEPT_FORMATS | OTHER_FORMATS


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


def random_fields(format, outputs, inputs, byte=None):
    """Returns the fields of one of `OTHER_FORMATS`, and their values."""
    random, each = np.random.default_rng(format.bits), 32 * format.span // format.parts
    quants = random.integers(0, 256, (outputs, inputs), np.uint8) if byte is None else np.full((outputs, inputs), byte)
    quants, shape = np.uint8(quants & 2**format.bits - 1), (outputs, -(-inputs // each))

    def spread(factors, each=each):
        return factors.astype(np.float32).repeat(each, 1)[:, :inputs]

    if format == NVFP4:
        scales = random.integers(0, 127, shape, np.uint8).view(ml_dtypes.float8_e4m3fn)
        units = random.uniform(1e-4, 1e-3, (outputs, -(-inputs // 256))).astype(np.float32)
        values = np.float32(TABLES["fp4"])[quants] * (spread(scales) * spread(units, 256))
        return QuantFields(quants, scales, units=units), values
    dtype = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}[format.scale_type]
    scales, offsets = (random.normal(size=shape) * 0.01).astype(dtype), random.normal(size=shape) * 0.05
    offsets = (random.integers(0, 2**format.bits + 1, shape) if format.zero_point else offsets).astype(dtype)
    if not format.offset:
        return QuantFields(quants, scales), (np.float32(quants) - 2 ** (format.bits - 1)) * spread(scales)
    if format.zero_point:
        return QuantFields(quants, scales, offsets), (quants - spread(offsets)) * spread(scales)
    return QuantFields(quants, scales, offsets), quants * spread(scales) + spread(offsets)


def in_planes(rows):
    rows = np.pad(rows.view(f"u{rows.itemsize}"), [(0, -len(rows) % 64), (0, 0)]).view(rows.dtype)
    return rows.reshape(-1, 4, 16, rows.shape[1]).swapaxes(0, 1).reshape(rows.shape)


def packed(device, name, outputs, inputs, byte=None):
    matrix = Matrix(outputs, inputs, FORMATS[name])
    if name in OTHER_FORMATS:
        fields, values = random_fields(matrix.format, outputs, inputs, byte)
        fields = QuantFields(*(None if own is None else in_planes(own) for own in fields))
        data = pack_panels(matrix.format, len(fields.quants), fields)
    else:
        rows, values = random_rows(name, outputs, inputs, byte)
        data = repack(planes := in_planes(rows), name)
        assert len(data) <= GROWTH.get(name, 1.03) * planes.size
    assert len(data) == matrix.size
    return matrix, upload(device, np.frombuffer(data, np.uint8)), values
