"""How a weight matrix lies in memory. The layout is the same on every target, for prefill and decode alike.

A panel is 16 output rows, one per vector lane, so a product needs no horizontal sum. A panel is a run of blocks, each
covering the next few inputs. Panels are dealt in turn to four planes. A thread that works through consecutive rows
then reads four unbroken streams, which memory serves about a third faster than one stream or than four short ones.
"""

from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from hotloop.core.dtypes import DType
from hotloop.core.sizes import ceil_div, round_up
from hotloop.lang.values import Value

PANEL = 16
GROUP = 32  # inputs that share a scale; every row of activations is padded with zeros to a multiple of it
LINE = 4 * PANEL  # bytes: 32 bits for each row of a panel
PLANES = 4
ROW_MULTIPLE = PLANES * PANEL  # matrices are padded with zero rows, so that the widest tile never meets an edge


@dataclass(frozen=True)
class Quantized:
    """weight = scale * (quant - zero). A block is a group's lines of quants, then a float16 scale per row.

    A line holds four consecutive inputs of each row, a byte each. At 4 bits, the high nibbles hold the next four.
    """

    bits: int
    block_inputs = GROUP

    @property
    def zero(self) -> int:
        return 1 << self.bits - 1

    @property
    def scales_offset(self) -> int:
        return PANEL * GROUP * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.scales_offset + 2 * PANEL

    def __str__(self) -> str:
        return f"q{self.bits}"


@dataclass(frozen=True)
class Floats:
    """Weights in their stored type. A block is four inputs, one after another, each with a value per row."""

    dtype: DType
    block_inputs = 4

    @property
    def block_bytes(self) -> int:
        return PANEL * self.block_inputs * self.dtype.size

    def __str__(self) -> str:
        return self.dtype.value


WeightFormat: TypeAlias = Quantized | Floats
_Index = TypeVar("_Index", int, Value)
Q4, Q8 = Quantized(4), Quantized(8)


@dataclass(frozen=True)
class Matrix:
    """The shape and format of a packed matrix."""

    outputs: int
    inputs: int
    format: WeightFormat

    @property
    def blocks(self) -> int:
        return round_up(self.inputs, GROUP) // self.format.block_inputs

    @property
    def panel_bytes(self) -> int:
        return self.blocks * self.format.block_bytes

    @property
    def plane_bytes(self) -> int:
        return ceil_div(self.outputs, ROW_MULTIPLE) * self.panel_bytes

    @property
    def size(self) -> int:
        return PLANES * self.plane_bytes

    def panel_offset(self, output: _Index) -> _Index:
        """Of the panel that holds this output's row."""
        return output // PANEL % PLANES * self.plane_bytes + output // ROW_MULTIPLE * self.panel_bytes
