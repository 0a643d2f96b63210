"""Emits the integer dot products of a register tile, with the best instruction that a target has for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from hotloop.kernels.formats import GROUP
from hotloop.lang import primitives as p
from hotloop.lang.target import Target
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Pointer, Type, Value, i8, i16, i32, i64, u8

Weights: TypeAlias = Callable[[int, int], Value]  # (vector of the tile, operand of the block) -> a register
Tile: TypeAlias = list[list[Value]]  # [token][vector]


def in_register_order(rows: int, vectors: int) -> list[tuple[int, int]]:
    """Orders a tile's cells so that, if operands load at first use, only the shorter side waits in registers."""
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    return cells if vectors <= rows else sorted(cells, key=lambda cell: cell[1])


def broadcast(k: Tracer, word: Pointer, element: Type) -> Value:
    """Loads 32 bits into every lane of a register."""
    return word.view(i32)[0].splat(k.target.lanes).view(element)


@dataclass(frozen=True)
class Dot:
    """An instruction that multiplies `quant`s and adds in `sums`. Each step takes 32 bits of a token's activations."""

    quant: Type
    sums: Type
    signed: bool = False  # whether it takes weights as i8

    @property
    def steps(self) -> int:
        """The number of steps in a group."""
        return GROUP * self.quant.size // 4

    @property
    def weight(self) -> Type:
        return u8 if self.quant == i8 and not self.signed else self.quant

    def operand(self, unpack: Callable[[int], Value], step: int) -> Value:
        """Returns the weights of one step, from a function that gives them with a row in each lane."""
        return unpack(step)

    def reordered(self, tile: Tile) -> Tile:
        """Puts sums in the order in which `add` keeps them, or back. It may add a token at the end."""
        return tile

    def add(self, k: Tracer, tile: Tile, weight: Weights, activations: Sequence[Pointer], steps: range) -> Tile:
        """Returns the tile's sums with the products of those steps added."""

        @cache
        def sixteen_quants(token: int, offset: int) -> Value:
            return (activations[token] + offset).view(i32).load(4)

        @cache
        def quants(token: int, step: int) -> Value:
            if self.signed:  # Arm's instruction picks its four from a register.
                return sixteen_quants(token, step // 4 * 16).shuffle([step % 4] * k.target.lanes).view(i8)
            return broadcast(k, activations[token] + 4 * step, self.quant)

        tile = [list(row) for row in tile]
        for step in steps:
            for t, v in in_register_order(len(tile), len(tile[0])):
                tile[t][v] = p.pin(k, self._added(k, tile[t][v], weight(v, step), quants(t, step)))
        return tile

    def _added(self, k: Tracer, sums: Value, weights: Value, x: Value) -> Value:
        if self.quant == i16:
            return p.add_word_pairs(k, sums, weights, x)
        return sums + p.dot_byte_pairs(k, weights, x) if self.sums == i16 else p.add_byte_quads(k, sums, weights, x)


class MatrixDot(Dot):
    """Arm's i8mm instruction, which multiplies eight inputs of two tokens by those of two rows of weights.

    So a register of sums holds two rows for two tokens, and a register of weights holds two steps of two rows.
    """

    def operand(self, unpack: Callable[[int], Value], step: int) -> Value:
        first, row = step & -2, step % 2 * 2
        return unpack(first).view(i32).shuffle([row, row + 4, row + 1, row + 5], unpack(first + 1).view(i32)).view(i8)

    def reordered(self, tile: Tile) -> Tile:
        tile = tile + tile[-1:] * (len(tile) % 2)
        pairs = [list(zip(tile[t & -2], tile[t | 1], strict=True)) for t in range(len(tile))]
        return [[_joined(one, other, t % 2).view(i32) for one, other in row] for t, row in enumerate(pairs)]

    def add(self, k: Tracer, tile: Tile, weight: Weights, activations: Sequence[Pointer], steps: range) -> Tile:
        @cache
        def quants(token: int, step: int) -> Value:
            one, other = (activations[min(t, len(activations) - 1)] + 4 * step for t in (token, token + 1))
            return one.view(i64).load(1).shuffle([0, 1], other.view(i64).load(1)).view(i8)

        tile = [list(row) for row in tile]
        for step in steps[::2]:
            for v in range(len(tile[0])):
                for t, row in enumerate(tile):
                    row[v] = p.pin(k, p.add_byte_matrices(k, row[v], quants(t & -2, step), weight(v, step + t % 2)))
        return tile


class WinogradDot(Dot):
    """Multiplies int16 by Winograd's identity: a x + b y = (a + y) (b + x) - a b - x y, for two steps at once.

    Without an instruction that adds its own products, that takes as many instructions as the plain way, but only half
    as many multiplications, which fewer of a core's pipes can do. The sums of a b and of x y must be taken off later.
    """

    def add(self, k: Tracer, tile: Tile, weight: Weights, activations: Sequence[Pointer], steps: range) -> Tile:
        quants = cache(lambda token, step: broadcast(k, activations[token] + 4 * step, i16))
        tile = [list(row) for row in tile]
        for step in steps[::2]:
            for t, v in in_register_order(len(tile), len(tile[0])):
                factors = weight(v, step) + quants(t, step + 1), weight(v, step + 1) + quants(t, step)
                tile[t][v] = p.pin(k, p.add_word_pairs(k, tile[t][v], *factors))
        return tile


def _joined(one: Value, other: Value, half: int) -> Value:
    """Returns the lower or the upper halves of two registers, side by side."""
    return one.view(i64).shuffle([half, half + 2], other.view(i64))


def dot_for(target: Target, largest_sum: int, staged: bool) -> Dot:
    """Picks the instruction. `largest_sum` bounds half of the products under one scale, which may fit int16."""
    if target.byte_dot == "quads":
        return Dot(i8, i32)
    if target.byte_dot == "signed quads":  # Reordering the weights pays only if several tokens then use them.
        return (MatrixDot if staged and target.matrix_unit == "i8mm" else Dot)(i8, i32, signed=True)
    return Dot(i8, i16) if target.byte_dot == "pairs" and largest_sum < 2**15 else Dot(i16, i32)
