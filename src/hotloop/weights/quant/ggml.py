"""Reads GGML's quantised blocks, and moves their bits into the kernels' panels without changing any weight's value."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop.kernels import codebook
from hotloop.kernels.formats import EACH_BYTE, MXFP4, Q4, Q8, Quantized
from hotloop.weights.quant.method import FLOAT_METHODS, QuantMethod, Rows
from hotloop.weights.quant.panels import Bytes, QuantFields, Words, across_lanes, join_panels, pack_panels

_MAX_EXPONENT = 140  # of an MXFP4 scale whose weights all fit float16, as a GPU needs
_IQ3_S = Quantized(4, scale_type="i8", codebook=True)


def _take(blocks: Bytes, start: int, stop: int, dtype: type = np.uint32) -> NDArray[Any]:
    return np.ascontiguousarray(blocks[:, start:stop]).view(dtype)


def _fields(words: Words, bits: int, run: int) -> Words:
    """Unpacks bit fields. GGML fills the lowest field of `run` words' bytes, then their next field, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None]
    return (words.reshape(-1, 1, run) >> shifts & np.uint32(((1 << bits) - 1) * EACH_BYTE)).reshape(len(words), -1)


def _neighbours(packed: Bytes, bits: int) -> Bytes:
    """Unpacks bit fields where each byte holds consecutive values, the first in its lowest bits."""
    fields: Bytes = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (fields & np.uint8((1 << bits) - 1)).reshape(len(packed), -1)


def _simple(blocks: Bytes, halves: int, bits: int) -> QuantFields:
    """Reads Q4_0 to Q5_1 and IQ4_NL, whose blocks hold a scale, any offset, any fifth bits, and the nibbles."""
    start = 2 * halves
    quants = _fields(_take(blocks, blocks.shape[1] - 16, blocks.shape[1]), 4, run=4)
    if bits == 5:
        quants |= np.unpackbits(blocks[:, start : start + 4], axis=1, bitorder="little").view(np.uint32) << 4
    return QuantFields(quants, *(_take(blocks, first, first + 2, np.float16) for first in range(0, start, 2)))


def _q8_0(blocks: Bytes) -> QuantFields:
    return QuantFields(_take(blocks, 2, 34) ^ np.uint32(0x80 * EACH_BYTE), _take(blocks, 0, 2, np.float16))


def _q2_k(blocks: Bytes) -> QuantFields:
    return QuantFields(
        _fields(_take(blocks, 16, 80), 2, run=8), blocks[:, :16], units=_take(blocks, 80, 84, np.float16)
    )


def _q3_k(blocks: Bytes) -> QuantFields:
    quants = _fields(_take(blocks, 32, 96), 2, run=8) | _fields(_take(blocks, 0, 32), 1, run=8) << 2
    scales = _fields(_take(blocks, 96, 104), 4, run=2) | _fields(_take(blocks, 104, 108), 2, run=1) << 4
    return QuantFields(quants, scales.view(np.int8) - 32, units=_take(blocks, 108, 110, np.float16))


def _with_minimums(blocks: Bytes, bits: int) -> QuantFields:
    """Reads Q4_K and Q5_K. Of the eight groups' 6-bit scales and minimums, the last four are stored in pieces."""
    quants = _fields(_take(blocks, blocks.shape[1] - 128, blocks.shape[1]), 4, run=8)
    if bits == 5:
        quants |= _fields(_take(blocks, 16, 48), 1, run=8) << 4
    scales, minimums, nibbles = _take(blocks, 4, 16).T

    def all_eight(early: Words, late: Words) -> NDArray[np.int8]:
        return np.stack([early & 63 * EACH_BYTE, late & 15 * EACH_BYTE | early >> 2 & 48 * EACH_BYTE], 1).view(np.int8)

    units = _take(blocks, 0, 4, np.float16)
    return QuantFields(quants, all_eight(scales, nibbles), -all_eight(minimums, nibbles >> 4), units)


def _q6_k(blocks: Bytes) -> QuantFields:
    quants = _fields(_take(blocks, 0, 128), 4, run=16) | _fields(_take(blocks, 128, 192), 2, run=8) << 4
    return QuantFields(quants, blocks[:, 192:208], units=_take(blocks, 208, 210, np.float16))


def _iq4_xs(blocks: Bytes) -> QuantFields:
    scales = (_neighbours(blocks[:, 4:8], 4) | _neighbours(blocks[:, 2:4], 2) << 4).view(np.int8) - 32
    return QuantFields(_fields(_take(blocks, 8, 136), 4, run=4), scales, units=_take(blocks, 0, 2, np.float16))


def _mxfp4(blocks: Bytes) -> QuantFields:
    """Reads MXFP4. A block of zeros may have any exponent, and gets a scale of 0 since subnormal scales are slow."""
    nibbles = _take(blocks, 1, 17, np.uint64)
    is_used = (nibbles[:, :1] | nibbles[:, 1:]) & np.uint64(0x7777777777777777) != 0
    exponents = blocks[:, :1] * is_used
    if exponents.max() > _MAX_EXPONENT:  # This includes 0xFF, the format's NaN.
        raise FloatingPointError
    return QuantFields(_fields(nibbles.view(np.uint32), 4, run=4), exponents + is_used)


def _repack_iq3_s(rows: Rows) -> bytes:
    """Writes the blocks that `kernels/codebook.py` describes."""
    blocks, count = rows.reshape(-1, 110), len(rows)
    indices, ninths = blocks[:, 2:66].reshape(-1, 4, 2), _neighbours(blocks[:, 66:74], 1).reshape(-1, 4, 2)
    signs = _neighbours(blocks[:, 74:106], 1).view(np.uint32).reshape(-1, 4, 2)
    plain = codebook.entries()[indices[..., 0] + 256 * ninths[..., 0].astype(np.uint16)] ^ signs[..., 0] * 15
    lines = plain[:, ::2] | plain[:, 1::2] << 4
    flips = sum(signs[:, n, 1] << n for n in range(4))
    last = sum(ninths[:, n, 1] << n for n in range(4)) | _neighbours(blocks[:, 106:110], 4).reshape(-1) << 4
    pieces = (lines, 2), (np.uint16(flips | flips >> 12), 1), (indices[..., 1], 4), (last, 1)
    packed = np.hstack([across_lanes(np.asarray(values), count, each) for values, each in pieces])
    return join_panels(_IQ3_S, count, packed, _take(blocks, 0, 2, np.float16))


_TYPES: dict[str, tuple[Quantized, int, Callable[[Bytes], QuantFields]]] = {  # with the bytes of GGML's block
    "Q4_0": (Q4, 18, partial(_simple, halves=1, bits=4)),
    "Q4_1": (Quantized(4, offset=True), 20, partial(_simple, halves=2, bits=4)),
    "Q5_0": (Quantized(5), 22, partial(_simple, halves=1, bits=5)),
    "Q5_1": (Quantized(5, offset=True), 24, partial(_simple, halves=2, bits=5)),
    "Q8_0": (Q8, 34, _q8_0),
    "Q2_K": (Quantized(2, offset=True, parts=2, scale_type="u4"), 84, _q2_k),
    "Q3_K": (Quantized(3, parts=2, scale_type="i8"), 110, _q3_k),
    "Q4_K": (Quantized(4, offset=True, scale_type="i8"), 144, partial(_with_minimums, bits=4)),
    "Q5_K": (Quantized(5, offset=True, scale_type="i8"), 176, partial(_with_minimums, bits=5)),
    "Q6_K": (Quantized(6, parts=2, scale_type="i8"), 210, _q6_k),
    "IQ4_NL": (Quantized(4, table="iq4"), 18, partial(_simple, halves=1, bits=4)),
    "IQ4_XS": (Quantized(4, scale_type="i8", table="iq4"), 136, _iq4_xs),
    "MXFP4": (MXFP4, 17, _mxfp4),
}
KEPT_FORMATS = {name: format for name, (format, _, _) in _TYPES.items()} | {"IQ3_S": _IQ3_S}


class GgmlMethod(QuantMethod):
    """Reads one of GGML's block types, as GGUF files store them."""

    is_supported = True

    def dequantize(self, rows: Rows) -> NDArray[np.float32]:
        import gguf  # slow to import

        with np.errstate(all="ignore"):  # whoever packs the values refuses NaN
            return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[self.name]), np.float32)

    def repack(self, rows: Rows) -> bytes:
        return repack(rows, self.name)


@cache
def ggml_method(type_name: str) -> QuantMethod:
    """Returns the method for a tensor of that type in a GGUF file."""
    return FLOAT_METHODS.get(type_name) or GgmlMethod(type_name, kept_format=KEPT_FORMATS.get(type_name))


def repack(rows: Rows, type_name: str) -> bytes:
    """Packs the rows of whole panels. Raises `FloatingPointError` if a scale is NaN, infinite or too large."""
    if type_name == "IQ3_S":
        return _repack_iq3_s(rows)
    format, block_bytes, read = _TYPES[type_name]
    return pack_panels(format, len(rows), read(rows.reshape(-1, block_bytes)))
