"""Reads a packed block's quants, scales and offsets, as `Quantized` lays them out."""

from collections.abc import Callable
from typing import NamedTuple

from hotloop.kernels.formats import FP4_VALUES, PANEL, RUN, Quantized, Rotated, WeightFormat
from hotloop.lang.primitives import can_shuffle_bytes, from_half, shuffle_bytes
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Type, Value, f32, i8, i32, u16
from hotloop.lang.vectors import maximum, where

LOW_LINES = 4


class WeightBlock(NamedTuple):
    """The addresses of a packed block and of the head that its run of blocks shares."""

    data: Pointer
    head: Pointer  # of its run
    number: Index = 0  # within the run

    def moved(self, offset: Index) -> "WeightBlock":
        return WeightBlock(self.data + offset, self.head + offset, self.number)


def find_block(format: WeightFormat, panel: Pointer, block: Value) -> WeightBlock:
    size, head = format.block_bytes, format.head_bytes
    if not head:
        return WeightBlock(panel + block * size, panel)
    run = panel + (block & -RUN) * (size + head // RUN)
    return WeightBlock(run + ((block & RUN - 1) * size + head), run, block & RUN - 1)


def read_quants(
    format: Quantized | Rotated, line: Callable[[int], Value], quad: int, element: Type, odd: int = 0
) -> Value:
    """Reads the quants of the block's nth four inputs.

    `line` gives u16 or u32. 16-bit elements take even or `odd` bytes.
    """

    def field(index: int, position: int, bits: int, to: int) -> Value:
        shift = position + 8 * odd - to
        return (line(index) >> shift if shift >= 0 else line(index) << -shift).view(element) & (1 << bits) - 1 << to

    if format.bits == 8:
        return field(quad, 0, 8, to=0)
    low, more = field(quad // 2, quad % 2 * 4, 4, to=0), format.bits - 4
    return low | field(LOW_LINES + quad * more // 8, quad * more % 8, more, to=4) if more else low


def table_values(k: Tracer, format: Quantized, quants: Value) -> Value:
    """Returns the values that the quants stand for, plus the format's zero. Bytes must fill a register."""
    if quants.type.bits == 8 and can_shuffle_bytes(k):
        return shuffle_bytes(k, [value + format.zero for value in FP4_VALUES], quants)
    code = quants & 7
    magnitude = code + (maximum(code, 4) - 4) + 2 * (maximum(code, 6) - 6)  # its steps double at 4 and at 6
    flip = where(quants > 7, k.constant(quants.type, -1), 0)
    return (magnitude ^ flip) - flip + format.zero


def read_factors(
    k: Tracer, format: Quantized, block: WeightBlock, index: Index, first_lane: Index, lanes: int
) -> Value:
    """Reads the scales of that part, or after the last part the offsets, as float32, which holds each exactly."""
    stored = block.data + format.scales_offset
    if format.table:
        return ((stored + first_lane).load(lanes).to(i32) << 23).view(f32) * 0.25
    if not format.two_level:
        return from_half(k, (stored.view(u16) + (first_lane + index * PANEL)).load(lanes))
    units = from_half(k, (block.head.view(u16) + (first_lane + index // format.parts * PANEL)).load(lanes))
    return (stored.view(i8) + (first_lane + index * PANEL)).load(lanes).to(i32).to(f32) * units


def read_scales(block: WeightBlock, first_lane: Index, lanes: int) -> Value:
    """Reads the whole-number scales of a `Rotated` block, as int32."""
    return (block.head.view(i8) + (block.number * PANEL + first_lane)).load(lanes).to(i32)
