"""Defines how a weight matrix lies in memory. The layout is the same on every target, for prefill and decode alike.

A panel is 16 output rows, one per vector lane, so a product needs no horizontal sum. A panel is a run of blocks, each
covering the next few inputs. Panels go to four planes in turn. A thread that works through consecutive rows then reads
four unbroken streams, which memory serves about a third faster than one stream or than four short ones.
"""

from dataclasses import dataclass
from math import gcd
from typing import Literal, TypeAlias, TypeVar

from hotloop.abi.dtypes import DType
from hotloop.core.sizes import ceil_div, round_up
from hotloop.lang.values import Value

PANEL = 16
GROUP = 32  # inputs that share a scale; every row of activations is padded with zeros to a multiple of it
LINE = 4 * PANEL  # bytes: 32 bits for each row of a panel
EACH_BYTE = 0x01010101  # A byte times this fills 32 bits.
RUN = 8  # blocks that share a head
PLANES = 4
TABLES = {
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # 4-bit floats (E2M1), doubled to be whole
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),  # GGML's IQ4_NL and IQ4_XS
}
WORD_LENGTH = 16000.0
ROW_MULTIPLE = PLANES * PANEL  # matrices are padded with zero rows, so that the widest tile never meets an edge

ScaleType: TypeAlias = Literal["f16", "bf16", "f32", "i8", "u4", "e4m3", "e8m0"]


@dataclass(frozen=True)
class Quantized:
    """A quantised weight format: weight = scale * (quant - zero), or with `offset`, scale * quant + offset.

    With `zero_point` too, the offset is stored in steps of the scale: weight = scale * (quant - offset). With a
    `table`, a quant stands for that entry of `TABLES`. `codebook.py` describes the blocks of a `codebook` format.

    A block is one group. It holds its lines of quants, then the scales of each of its `parts`, then their offsets. A
    line has four consecutive inputs of each row, a byte each. Below 8 bits, the next four inputs follow in the next
    bits of the same bytes, and run on into the next line. The bits beyond a quant's fourth have lines of their own.

    Each run of blocks starts with a head. If `span` blocks share their scales and offsets, those are in the head and
    not in the blocks. Otherwise it has any units of the run's scales, and then those of its offsets.

    | `scale_type` | A scale or an offset is |
    |---|---|
    | f16, bf16, f32 | That float |
    | i8 | An int8, times a float16 unit |
    | u4 | Half a byte, times a float16 unit. The scale is the low half, and the high half is the offset, negated |
    | e4m3 | An 8-bit float, times a float32 unit. Only a scale that is not negative can be stored |
    | e8m0 | The exponent field of four times the scale. So 0 is zero, and the least scale is a normal float32 |
    """

    bits: int
    offset: bool = False
    zero_point: bool = False
    parts: int = 1
    span: Literal[1, 2, 4, 8] = 1
    scale_type: ScaleType = "f16"
    table: Literal["fp4", "iq4"] | None = None
    codebook: bool = False
    block_inputs = GROUP

    @property
    def zero(self) -> int:
        """What is added to a weight's whole number to make it unsigned. Small quants with an offset need nothing."""
        if self.table or self.codebook:
            return self.largest
        return 0 if self.offset and self.bits <= 4 else 1 << self.bits - 1

    @property
    def largest(self) -> int:
        """The largest magnitude of a weight's whole number."""
        if self.table or self.codebook:
            return -min(TABLES[self.table]) if self.table else 15
        return self.zero or (1 << self.bits) - 1

    @property
    def factors(self) -> int:
        """The number of scales and offsets that each row stores for a block, or for a span of them."""
        return self.parts * (2 if self.offset and self.scale_type != "u4" else 1)

    @property
    def factor_bytes(self) -> int:
        """The size of one stored scale or offset."""
        return {"f16": 2, "bf16": 2, "f32": 4}.get(self.scale_type, 1)

    @property
    def unit_bytes(self) -> int:
        """The size of one unit, or 0 if there are none."""
        return {"i8": 2, "u4": 2, "e4m3": 4}.get(self.scale_type, 0)

    @property
    def scales_offset(self) -> int:
        return PANEL * (14 if self.codebook else GROUP * self.bits // 8)

    @property
    def block_bytes(self) -> int:
        return self.scales_offset + (self.factors * PANEL * self.factor_bytes if self.span == 1 else 0)

    @property
    def head_bytes(self) -> int:
        if self.span > 1:
            return RUN // self.span * self.factors * PANEL * self.factor_bytes
        return (1 + self.offset) * PANEL * self.unit_bytes

    def __str__(self) -> str:
        if self.table == "fp4":
            return "mxfp4" if self.scale_type == "e8m0" else "nvfp4"
        if self.table or self.codebook:
            return "iq3_s" if self.codebook else "iq4_xs" if self.unit_bytes else "iq4_nl"
        if self.unit_bytes:
            return f"q{self.bits}_k"
        name = f"q{self.bits}" + ("_z" if self.zero_point else "_1" if self.offset else "")
        is_usual = (self.span, self.scale_type) == (1, "f16")
        return name if is_usual else f"{name} with {self.scale_type} per {self.span * GROUP}"


@dataclass(frozen=True)
class Rotated:
    """A 4-bit format for CPUs: weight = unit * scale * (quant - zero), in a row that `hadamard.py` has rotated.

    Blocks hold their quants as `Quantized` does. Each run of blocks starts with a head of their scales, which are int8
    and so small that a scale times a quant is still int8. A panel ends with each row's float32 unit. So a row's whole
    product is an integer, and no float is touched until it is complete.
    """

    bits, zero, largest, max_scale = 4, 8, 8, 15
    block_inputs, block_bytes, head_bytes = GROUP, PANEL * GROUP // 2, RUN * PANEL

    def __str__(self) -> str:
        return "rotated q4"


def rotation_size(inputs: int) -> int:
    """Returns how many neighbouring inputs are rotated together. A row is padded with zeros to a multiple of it."""
    return gcd(round_up(inputs, 2 * GROUP), 256)


@dataclass(frozen=True)
class Words:
    """A 16-bit format for CPUs: weight = unit * quant. A line holds two consecutive inputs of each row, as int16.

    Rows of weights and of activations are both scaled to the Euclidean length `WORD_LENGTH`. So a weight plus an
    activation fits int16, and by the Cauchy-Schwarz inequality no sum of their products can overflow int32. A panel
    ends with a line of its rows' float32 units, and a line of the int32 corrections that `WinogradDot` needs.
    """

    block_inputs, block_bytes, head_bytes = 16, 8 * LINE, 0

    def __str__(self) -> str:
        return "q16"


@dataclass(frozen=True)
class Floats:
    """An unquantised weight format. A block is four inputs, one after another, each with a value per row."""

    dtype: DType
    block_inputs, head_bytes = 4, 0

    @property
    def block_bytes(self) -> int:
        return PANEL * self.block_inputs * self.dtype.size

    def __str__(self) -> str:
        return self.dtype.value


WeightFormat: TypeAlias = Quantized | Rotated | Words | Floats
_Index = TypeVar("_Index", int, Value)
Q4, Q8 = Quantized(4), Quantized(8)
MXFP4, NVFP4 = Quantized(4, scale_type="e8m0", table="fp4"), Quantized(4, parts=2, scale_type="e4m3", table="fp4")
ROTATED_Q4, Q16 = Rotated(), Words()


@dataclass(frozen=True)
class Matrix:
    """The shape and format of a packed matrix."""

    out_features: int
    in_features: int
    format: WeightFormat
    gap: int = 0  # the bytes between one expert's matrix and the next, in which the expert's other matrices lie

    @property
    def blocks(self) -> int:
        multiple = rotation_size(self.in_features) if isinstance(self.format, Rotated) else GROUP
        return round_up(self.in_features, multiple) // self.format.block_inputs

    @property
    def units_offset(self) -> int:
        """The size of a panel's blocks with their heads. Its rows' units follow them, if the format has any."""
        return self.blocks * self.format.block_bytes + ceil_div(self.blocks, RUN) * self.format.head_bytes

    @property
    def panel_bytes(self) -> int:
        return self.units_offset + LINE * {Rotated: 1, Words: 2}.get(type(self.format), 0)

    @property
    def block_stride(self) -> int:
        """The average size of a block, including its part of the run's head."""
        return self.format.block_bytes + self.format.head_bytes // RUN

    @property
    def plane_bytes(self) -> int:
        return ceil_div(self.out_features, ROW_MULTIPLE) * self.panel_bytes

    @property
    def size(self) -> int:
        return PLANES * self.plane_bytes

    @property
    def stride(self) -> int:
        """The distance from one expert's matrix to the next."""
        return self.size + self.gap

    def extent(self, experts: int) -> int:
        """Returns the bytes from the start of the first expert's matrix to the end of the last, or else its size."""
        return max(1, experts) * self.stride - self.gap

    def panel_offset(self, output: _Index) -> _Index:
        """Returns the offset of the panel that holds this output's row."""
        return output // PANEL % PLANES * self.plane_bytes + output // ROW_MULTIPLE * self.panel_bytes
