"""Defines how a weight matrix lies in memory. The layout is the same on every target, for prefill and decode alike.

A panel is 16 output rows, one per vector lane, so a product needs no horizontal sum. A panel is a run of blocks, each
covering the next few inputs. Panels go to four planes in turn. A thread that works through consecutive rows then reads
four unbroken streams, which memory serves about a third faster than one stream or than four short ones.
"""

from dataclasses import dataclass
from math import gcd
from typing import TypeAlias, TypeVar

from hotloop.abi.dtypes import DType
from hotloop.core.sizes import ceil_div, round_up
from hotloop.lang.values import Value

PANEL = 16
GROUP = 32  # inputs that share a scale; every row of activations is padded with zeros to a multiple of it
LINE = 4 * PANEL  # bytes: 32 bits for each row of a panel
RUN = 8  # blocks that share a head
PLANES = 4
FP4_VALUES = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12  # of 4-bit floats (E2M1), doubled to be whole
WORD_LENGTH = 16000.0
ROW_MULTIPLE = PLANES * PANEL  # matrices are padded with zero rows, so that the widest tile never meets an edge


@dataclass(frozen=True)
class Quantized:
    """A quantised weight format: weight = scale * (quant - zero), or with `offset`, scale * quant + offset.

    A block is one group. It holds its lines of quants, then the scales of each of its `parts`, then its offsets. A line
    has four consecutive inputs of each row, a byte each. Below 8 bits, the high nibbles hold the next four, and the
    bits beyond a quant's fourth follow in lines of their own, as fields from the lowest bit up.

    Scales and offsets are float16. With `two_level` they are int8, and count units that a run of blocks shares: each
    run starts with a head of the scales' float16 units, then the offsets'.

    With `table`, weight = scale * FP4_VALUES[quant], and a scale is a power of two. Its byte is the exponent field of
    four times the scale, which leaves 0 for zero and makes even the least scale a normal float32.
    """

    bits: int
    offset: bool = False
    two_level: bool = False
    parts: int = 1
    table: bool = False
    block_inputs = GROUP

    @property
    def zero(self) -> int:
        """The zero point: what is added to a quant, or to its value from the table, to make it unsigned."""
        return -min(FP4_VALUES) if self.table else 1 << self.bits - 1

    @property
    def factor_bytes(self) -> int:
        """The size of one scale or offset."""
        return 1 if self.two_level or self.table else 2

    @property
    def scales_offset(self) -> int:
        return PANEL * GROUP * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.scales_offset + (self.parts + self.offset) * PANEL * self.factor_bytes

    @property
    def head_bytes(self) -> int:
        return (1 + self.offset) * 2 * PANEL if self.two_level else 0

    def __str__(self) -> str:
        return "mxfp4" if self.table else f"q{self.bits}" + ("_k" if self.two_level else "_1" if self.offset else "")


@dataclass(frozen=True)
class Rotated:
    """A 4-bit format for CPUs: weight = unit * scale * (quant - zero), in a row that `hadamard.py` has rotated.

    Blocks hold their quants as `Quantized` does. Each run of blocks starts with a head of their scales, which are int8
    and so small that a scale times a quant is still int8. A panel ends with each row's float32 unit. So a row's whole
    product is an integer, and no float is touched until it is complete.
    """

    bits, zero, max_scale = 4, 8, 15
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
Q4, Q8, MXFP4 = Quantized(4), Quantized(8), Quantized(4, table=True)
ROTATED_Q4, Q16 = Rotated(), Words()


@dataclass(frozen=True)
class Matrix:
    """The shape and format of a packed matrix."""

    out_features: int
    in_features: int
    format: WeightFormat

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

    def panel_offset(self, output: _Index) -> _Index:
        """Returns the offset of the panel that holds this output's row."""
        return output // PANEL % PLANES * self.plane_bytes + output // ROW_MULTIPLE * self.panel_bytes
