"""What a matmul or an attention kernel is to compute, whichever device has it and however that tiles it."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.epilogue import PRODUCT, Expression
from hotloop.kernels.formats import Matrix
from hotloop.kernels.rows import FLOAT_ROWS, RowFormat

_Tiling = TypeVar("_Tiling")


class RowRange(NamedTuple):
    """Counts of rows that share a kernel."""

    name: str
    min_rows: int
    max_rows: int
    typical: int


@dataclass(frozen=True)
class MatmulOperation(Generic[_Tiling]):
    matrix: Matrix
    tiling: _Tiling
    epilogue: Expression = PRODUCT
    outputs: tuple[RowFormat, ...] = (FLOAT_ROWS,)
    experts: int = 0  # If any, their matrices lie one after another, and the call's rows are `Share`s of them.


@dataclass(frozen=True)
class AttentionOperation(Generic[_Tiling]):
    heads: AttentionSpec
    tiling: _Tiling
