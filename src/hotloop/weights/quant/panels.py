"""Arranges quants and their scales into the panels of a `Quantized` format. No weight changes its value."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop.core.sizes import ceil_div
from hotloop.kernels.formats import EACH_BYTE, GROUP, PANEL, RUN, Quantized

Bytes: TypeAlias = NDArray[np.uint8]
Words: TypeAlias = NDArray[np.integer[Any]]  # uint32, since NumPy is quickest on four quants at a time
_EXPONENTS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000, "e4m3": 0x7F}  # all set in NaN and infinity


class QuantFields(NamedTuple):
    """The numbers of whole panels' rows. Each array holds them row after row, in any shape.

    Scales, offsets and units have the bits that the format stores, in any type of that size. There is one for each
    part of a group, or for each span of groups. A row's last span may be short.
    """

    quants: NDArray[Any]  # unsigned, a byte each, in whole groups of inputs
    scales: NDArray[Any]
    offsets: NDArray[Any] | None = None
    units: NDArray[Any] | None = None  # for each run of groups: that of the scales, then any of the offsets


def pack_panels(format: Quantized, rows: int, fields: QuantFields) -> bytes:
    """Returns the rows' panels. Raises `FloatingPointError` if a scale, offset or unit is NaN or infinite."""
    quads = across_lanes(np.ascontiguousarray(fields.quants).view(np.uint32), rows, GROUP // 4).view(np.uint32)
    lines = _lines(quads.reshape(-1, GROUP // 4, PANEL), format.bits)
    factors = [own.view(f"u{format.factor_bytes}") for own in (fields.scales, fields.offsets) if own is not None]
    if exponent := _EXPONENTS.get(format.scale_type):
        is_signed = format.scale_type == "e4m3" and factors[0].max() > exponent
        if is_signed or any((own & exponent == exponent).any() for own in factors):
            raise FloatingPointError
    columns = [across_lanes(own, rows, format.parts) for own in factors]
    if format.span == 1:
        return join_panels(format, rows, np.hstack([*lines, *columns]), fields.units)
    return _with_heads(format, rows, np.hstack(lines), np.hstack(columns))


def join_panels(format: Quantized, rows: int, blocks: Bytes, units: NDArray[Any] | None) -> bytes:
    """Returns the panels of these finished blocks, with any units in their heads."""
    if units is None:
        return blocks.tobytes()
    if not np.isfinite(units).all():
        raise FloatingPointError
    return _with_heads(format, rows, blocks, across_lanes(units, rows, 1 + format.offset))


def across_lanes(values: NDArray[Any], rows: int, count: int) -> Bytes:
    """Rearranges values of shape [row, piece, count] into the bytes of each panel's pieces."""
    turned = values.reshape(rows // PANEL, PANEL, -1).swapaxes(1, 2)
    return np.ascontiguousarray(turned).view(np.uint8).reshape(-1, count * PANEL * values.itemsize)


def _with_heads(format: Quantized, rows: int, blocks: Bytes, heads: Bytes) -> bytes:
    panels = rows // PANEL
    runs, size = ceil_div(len(blocks) // panels, RUN), blocks.size // panels

    def in_runs(data: Bytes, each: int) -> Bytes:
        data = data.reshape(panels, -1)
        missing = runs * each - data.shape[1]
        return (np.pad(data, [(0, 0), (0, missing)]) if missing else data).reshape(-1, each)

    joined = np.hstack([in_runs(heads, format.head_bytes), in_runs(blocks, RUN * format.block_bytes)])
    return joined.reshape(panels, -1)[:, : runs * format.head_bytes + size].tobytes()


def _lines(quads: Words, bits: int) -> list[Bytes]:
    """Returns the lines of each block, from its quants in the shape [block, four inputs, row]."""
    if 4 < bits < 8:
        return _lines(quads & 15 * EACH_BYTE, 4) + _lines(quads >> 4 & 15 * EACH_BYTE, bits - 4)
    if bits == 3:  # A line ends within the third four, and within the sixth.
        q = quads.swapaxes(0, 1)
        first = q[0] | q[1] << 3 | (q[2] & 3 * EACH_BYTE) << 6
        second = q[2] >> 2 & EACH_BYTE | q[3] << 1 | q[4] << 4 | (q[5] & EACH_BYTE) << 7
        return [line.view(np.uint8) for line in (first, second, q[5] >> 1 & 3 * EACH_BYTE | q[6] << 2 | q[7] << 5)]
    lines = quads[:, :: 8 // bits].copy()
    for n in range(1, 8 // bits):
        lines |= quads[:, n :: 8 // bits] << n * bits
    return [lines.reshape(len(quads), -1).view(np.uint8)]
