"""Reads a packed block's quants, scales and offsets, as `Quantized` lays them out."""

from typing import NamedTuple

from hotloop.abi.dtypes import DType
from hotloop.kernels import codebook
from hotloop.kernels.formats import EACH_BYTE, LINE, PANEL, RUN, TABLES, Quantized, Rotated, WeightFormat
from hotloop.lang.primitives import can_shuffle_bytes, from_half, shuffle_bytes, widen
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32, i8, i32, u8, u16, u32
from hotloop.lang.vectors import concatenate, minimum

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
    k: Tracer, format: Quantized | Rotated, block: WeightBlock, first_lane: Index, lanes: int, pair: Index, second: int
) -> Value:
    """Reads four inputs' quants of each row, as the bytes of a u32. They are one of the two fours of a `pair`."""

    def line(index: Index) -> Value:
        return (block.data + (index * LINE + 4 * first_lane)).view(u32).load(lanes)

    def field(first_line: int, bits: int) -> Value:
        position = (2 * pair + second) * bits
        index, shift = first_line + (position >> 3), position & 7
        low = line(index) >> shift
        if bits == 3 and (isinstance(shift, Value) or shift > 5):  # It may run on into the next line.
            own = (0xFF >> shift if isinstance(shift, int) else k.constant(u32, 0xFF) >> shift) * EACH_BYTE
            low = low & own | line(index + 1 if isinstance(index, int) else minimum(index + 1, 2)) << 8 - shift & ~own
        return low & ((1 << bits) - 1) * EACH_BYTE

    if isinstance(format, Quantized) and format.codebook:
        return codebook.read_quants(k, block.data, first_lane, lanes, pair, second)
    return field(0, 4) | field(LOW_LINES, format.bits - 4) << 4 if 4 < format.bits < 8 else field(0, format.bits)


def table_values(k: Tracer, format: Quantized | Rotated, quants: Value) -> Value:
    """Replaces each byte by its entry in the format's table, if it has one, plus the format's zero."""
    if not isinstance(format, Quantized) or not format.table:
        return quants
    values = [value + format.zero for value in TABLES[format.table]]
    if can_shuffle_bytes(k):
        return shuffle_bytes(k, values, quants.view(u8)).view(u32)
    pairs = k.table(format.table, u16, [low | high << 8 for high in values for low in values])
    indices = (quants | quants >> 4).view(u16) & 0xFF
    return concatenate([pairs[indices[n]] for n in range(indices.type.lanes)]).view(u32)


def _stored_factors(format: Quantized, block: WeightBlock, index: Index, first_lane: Index, lanes: int) -> Value:
    element = {1: u8, 2: u16, 4: u32}[format.factor_bytes]
    if format.span == 1:
        return ((block.data + format.scales_offset).view(element) + (index * PANEL + first_lane)).load(lanes)
    earlier = (block.number >> format.span.bit_length() - 1) * format.factors
    return (block.head.view(element) + ((earlier + index) * PANEL + first_lane)).load(lanes)


def read_factors(
    k: Tracer, format: Quantized, block: WeightBlock, part: Index, first_lane: Index, lanes: int, offsets: bool = False
) -> Value:
    """Reads a part's scales, or its `offsets` or zero points, as float32."""
    is_shared = format.scale_type == "u4"  # One byte holds both.
    stored = _stored_factors(format, block, part + (offsets and not is_shared) * format.parts, first_lane, lanes)
    if format.scale_type in ("i8", "u4"):
        counts = codebook.scales(stored) if format.codebook else stored.view(i8).to(i32)
        if is_shared:
            counts = -(stored.to(i32) >> 4) if offsets else stored.to(i32) & 15
        return counts.to(f32) * from_half(k, (block.head.view(u16) + (first_lane + offsets * PANEL)).load(lanes))
    if format.scale_type == "e8m0":
        return (stored.to(i32) << 23).view(f32) * 0.25
    if format.scale_type == "e4m3":  # Its fields, moved into a float16's, make 2^-8 of its value.
        return from_half(k, stored.to(u16) << 7) * ((block.head.view(f32) + first_lane).load(lanes) * 256.0)
    return widen(k, stored, DType[format.scale_type.upper()])


def read_scales(block: WeightBlock, first_lane: Index, lanes: int) -> Value:
    """Reads the whole-number scales of a `Rotated` block, as int32."""
    return (block.head.view(i8) + (block.number * PANEL + first_lane)).load(lanes).to(i32)
