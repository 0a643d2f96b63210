"""Reads GGML's quantised blocks, and moves their bits into the kernels' panels without changing any weight's value."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop.kernels.formats import MXFP4, PANEL, Q4, Q8, RUN, Quantized
from hotloop.weights.quant.method import FLOAT_METHODS, QuantMethod, Rows

_Bytes: TypeAlias = NDArray[np.uint8]  # [GGML's block, byte]
_Words: TypeAlias = NDArray[np.integer[Any]]  # uint32
_EACH = 0x01010101  # NumPy is quickest on four quants at a time
_MAX_EXPONENT = 140  # of an MXFP4 scale whose weights all fit float16, as a GPU needs


class _Fields(NamedTuple):
    quants: _Words  # unsigned, a byte each, in the order of the inputs
    factors: NDArray[Any]  # each group's scales, then its offset
    units: NDArray[np.float16] | None = None


def _take(blocks: _Bytes, start: int, stop: int, dtype: type = np.uint32) -> NDArray[Any]:
    return np.ascontiguousarray(blocks[:, start:stop]).view(dtype)


def _fields(words: _Words, bits: int, run: int) -> _Words:
    """Unpacks bit fields. GGML fills the lowest field of `run` words' bytes, then their next field, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None]
    return (words.reshape(-1, 1, run) >> shifts & np.uint32(((1 << bits) - 1) * _EACH)).reshape(len(words), -1)


def _simple(blocks: _Bytes, halves: int, bits: int) -> _Fields:
    """Reads Q4_0 to Q5_1, whose blocks hold a scale, an optional offset, optional fifth bits, and the nibbles."""
    start = 2 * halves
    quants = _fields(_take(blocks, blocks.shape[1] - 16, blocks.shape[1]), 4, run=4)
    if bits == 5:
        quants |= np.unpackbits(blocks[:, start : start + 4], axis=1, bitorder="little").view(np.uint32) << 4
    return _Fields(quants, _take(blocks, 0, start, np.float16))


def _q8_0(blocks: _Bytes) -> _Fields:
    return _Fields(_take(blocks, 2, 34) ^ np.uint32(0x80 * _EACH), _take(blocks, 0, 2, np.float16))


def _with_minimums(blocks: _Bytes, bits: int) -> _Fields:
    """Reads Q4_K and Q5_K. Of the eight groups' 6-bit scales and minimums, the last four are stored in pieces."""
    quants = _fields(_take(blocks, blocks.shape[1] - 128, blocks.shape[1]), 4, run=8)
    if bits == 5:
        quants |= _fields(_take(blocks, 16, 48), 1, run=8) << 4
    early, nibbles = blocks[:, 4:12].reshape(-1, 2, 4), blocks[:, 12:16]
    late = np.stack([nibbles & 15, nibbles >> 4], 1) | early >> 6 << 4
    factors = np.concatenate([early & 63, late], 2).swapaxes(1, 2).astype(np.int8)
    factors[..., 1] *= -1
    return _Fields(quants, factors, _take(blocks, 0, 4, np.float16))


def _q6_k(blocks: _Bytes) -> _Fields:
    quants = _fields(_take(blocks, 0, 128), 4, run=16) | _fields(_take(blocks, 128, 192), 2, run=8) << 4
    return _Fields(quants, _take(blocks, 192, 208, np.int8), _take(blocks, 208, 210, np.float16))


def _mxfp4(blocks: _Bytes) -> _Fields:
    """Reads MXFP4. A block of zeros may have any exponent, and gets a scale of 0 since subnormal scales are slow."""
    nibbles = _take(blocks, 1, 17, np.uint64)
    is_used = (nibbles[:, :1] | nibbles[:, 1:]) & np.uint64(0x7777777777777777) != 0
    exponents = blocks[:, :1] * is_used
    if exponents.max() > _MAX_EXPONENT:  # This includes 0xFF, the format's NaN.
        raise FloatingPointError
    return _Fields(_fields(nibbles.view(np.uint32), 4, run=4), exponents + is_used)


_TYPES: dict[str, tuple[Quantized, int, Callable[[_Bytes], _Fields]]] = {  # with the bytes of GGML's block
    "Q4_0": (Q4, 18, partial(_simple, halves=1, bits=4)),
    "Q4_1": (Quantized(4, offset=True), 20, partial(_simple, halves=2, bits=4)),
    "Q5_0": (Quantized(5), 22, partial(_simple, halves=1, bits=5)),
    "Q5_1": (Quantized(5, offset=True), 24, partial(_simple, halves=2, bits=5)),
    "Q8_0": (Q8, 34, _q8_0),
    "Q4_K": (Quantized(4, offset=True, two_level=True), 144, partial(_with_minimums, bits=4)),
    "Q5_K": (Quantized(5, offset=True, two_level=True), 176, partial(_with_minimums, bits=5)),
    "Q6_K": (Quantized(6, two_level=True, parts=2), 210, _q6_k),
    "MXFP4": (MXFP4, 17, _mxfp4),
}
KEPT_FORMATS = {name: format for name, (format, _, _) in _TYPES.items()}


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


def repack(rows: _Bytes, type_name: str) -> bytes:
    """Packs the rows of whole panels. Raises `FloatingPointError` if a scale is NaN, infinite or too large."""
    format, block_bytes, read = _TYPES[type_name]
    quants, factors, units = read(rows.reshape(-1, block_bytes))
    if not np.isfinite(factors if units is None else units).all():
        raise FloatingPointError

    def across_lanes(values: NDArray[Any], count: int) -> _Bytes:
        """Rearranges values of shape [row, piece, count] into the bytes of each panel's pieces."""
        turned = values.reshape(len(rows) // PANEL, PANEL, -1).swapaxes(1, 2)
        return np.ascontiguousarray(turned).view(np.uint8).reshape(-1, count * PANEL * values.itemsize)

    quads = across_lanes(quants, 8).view(np.uint32).reshape(-1, 8, PANEL)
    blocks = np.hstack([*_lines(quads, format.bits), across_lanes(factors, format.parts + format.offset)])
    if units is not None:
        blocks = np.hstack([across_lanes(units, 1 + format.offset), blocks.reshape(-1, RUN * format.block_bytes)])
    return blocks.tobytes()


def _lines(quads: _Words, bits: int) -> list[_Bytes]:
    def gathered(fields: _Words, width: int) -> _Bytes:
        lines = fields[:, :: 8 // width].copy()
        for n in range(1, 8 // width):
            lines |= fields[:, n :: 8 // width] << n * width
        return lines.reshape(len(quads), -1).view(np.uint8)

    if bits in (4, 8):
        return [gathered(quads, bits)]
    nibble = np.uint32(15 * _EACH)
    return [gathered(quads & nibble, 4), gathered(quads >> 4 & nibble, bits - 4)]
