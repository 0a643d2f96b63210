"""Describes what a matmul or an attention kernel computes, whichever device runs it and however it is tiled."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.epilogue import PRODUCT, Expression
from hotloop.kernels.formats import Matrix
from hotloop.kernels.rows import FLOAT_ROWS, RowFormat

_Tiling = TypeVar("_Tiling")


class RowRange(NamedTuple):
    """A range of row counts that one kernel serves. Its `name` is part of the keys in users' tuning tables."""

    name: str
    min_rows: int
    max_rows: int
    typical: int


@dataclass(frozen=True)
class MatmulOperation(Generic[_Tiling]):
    """The constants of a matmul kernel. Each back end subclasses it with a `trace` method."""

    matrix: Matrix
    tiling: _Tiling
    epilogue: Expression = PRODUCT
    outputs: tuple[RowFormat, ...] = (FLOAT_ROWS,)
    experts: int = 0  # If any, their matrices lie one after another, and the call's rows are `ExpertTile`s.


@dataclass(frozen=True)
class AttentionOperation(Generic[_Tiling]):
    """The constants of an attention kernel. Each back end subclasses it with a `trace` method."""

    heads: AttentionSpec
    tiling: _Tiling
