"""Provides the instructions of Intel's AMX, which multiplies tiles of up to 16 rows of 64 bytes in eight registers."""

from collections.abc import Sequence
from typing import Any, Literal

from llvmlite import ir

from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, coerce, i8, i64, llvm_type, u8, u16
from hotloop.lang.vectors import where

TILE_ROWS, ROW_BYTES = 16, 64


def _emit(k: Tracer, name: str, tiles: Sequence[int], *operands: Any) -> None:
    k.intrinsic(f"llvm.x86.{name}", ir.VoidType(), *map(llvm_type(i8), tiles), *operands)


def configure(k: Tracer, shapes: Sequence[tuple[Index, int]]) -> None:
    """Gives each register its rows and its bytes per row, and clears it. One with no rows must not be used."""
    config = k.stack(u8, 64)
    config.store(k.constant(u8[64], [1] + [0] * 63))
    for tile, (rows, row_bytes) in enumerate(shapes):
        count = coerce(k.builder, i64, rows)
        config.view(u16)[8 + tile], config[48 + tile] = where(count > 0, k.constant(u16, row_bytes), 0), count
    _emit(k, "ldtilecfg", [], config.ir)


def release(k: Tracer) -> None:
    """Frees the registers, so that the system need not save them when it switches threads."""
    _emit(k, "tilerelease", [])


def zero(k: Tracer, tile: int) -> None:
    _emit(k, "tilezero", [tile])


def load(k: Tracer, tile: int, rows: Pointer, stride: int, reused: bool = True) -> None:
    """Loads rows that are `stride` bytes apart. Unless they will be `reused`, they spare the first-level cache."""
    _emit(k, "tileloadd64" if reused else "tileloaddt164", [tile], rows.ir, llvm_type(i64)(stride))


def store(k: Tracer, tile: int, rows: Pointer, stride: int) -> None:
    _emit(k, "tilestored64", [tile], rows.ir, llvm_type(i64)(stride))


def add_byte_products(k: Tracer, sums: int, left: int, right: int, signs: Literal["ss", "su", "us"]) -> None:
    """Adds a matrix product to int32 sums. Each row of `right` has four bytes for each column.

    `signs` tells whether each side's bytes are signed or unsigned.
    """
    _emit(k, f"tdpb{signs}d", [sums, left, right])
