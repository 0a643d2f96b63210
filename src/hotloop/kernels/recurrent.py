"""Holds what the kernels of all recurrent layers share: how a task finds its sequence's state, and where it saves it.

The batch names the slot that each sequence starts from, and for each token the slot, if any, that takes the state after
it. A task has one sequence and one part of the state. It takes the tokens in order, so no chunking changes a bit.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from hotloop.abi.batch import NO_STATE, Resume, SequenceField
from hotloop.kernels.attention_metadata import fields
from hotloop.kernels.rows import RowFormat
from hotloop.lang.maths import exp, log
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32, i32, i64, u8
from hotloop.lang.vectors import LANES, absolute, maximum, minimum, where

BLOCK = 32  # tokens that are prepared at a time
_FORGOTTEN = 1e-20  # A smaller decay counts as 0, or its products would be subnormal, and slow.


class StateShape(ABC):
    """The shape of a recurrent layer, whose float32 state is made of parts that never affect each other."""

    scale_bytes = 0

    @property
    @abstractmethod
    def parts(self) -> int: ...

    @property
    @abstractmethod
    def state_floats(self) -> int:
        """The size of one part."""

    @property
    def data_bytes(self) -> int:
        return 4 * self.parts * self.state_floats


_Shape = TypeVar("_Shape", bound=StateShape)


@dataclass(frozen=True)
class RecurrentOperation(ABC, Generic[_Shape]):
    """The kernel of a recurrent layer. Its rows are the step's sequences, and each has a task for each part."""

    heads: _Shape
    outputs: tuple[RowFormat, ...]

    @abstractmethod
    def trace(self, k: Tracer) -> None: ...


def softplus(k: Tracer, x: Value) -> Value:
    """Returns log(1 + e^x). The quotient makes up for the bits of a small power that are lost in adding 1."""
    power = exp(k, -absolute(x))
    rounded = power + 1.0
    return maximum(x, 0.0) + where(rounded == 1.0, power, log(k, rounded) * (power / (rounded - 1.0)))


def decay(k: Tracer, log_rate: Value, time: Value) -> Value:
    """Returns the share of a state that is left after that time."""
    left = exp(k, -(exp(k, log_rate) * time))
    return where(left < _FORGOTTEN, 0.0, left)


class RecurrentTask:
    """Locates one task's tokens and states. A part starts with `matrix_floats` that every token rewrites."""

    def __init__(self, k: Tracer, shape: StateShape, matrix_floats: int = 0) -> None:
        self.k, self.matrix_floats, self._state_floats = k, matrix_floats, shape.state_floats
        sequence, self.part = k.program_id // shape.parts, k.program_id % shape.parts
        sequences = k.input("sequences", i32, per_row=len(SequenceField)) + sequence * len(SequenceField)
        self._tokens = sequences[SequenceField.TOKENS].to(i64)
        resume = k.input("resumes", i32, per_row=len(Resume)) + sequence * len(Resume)
        self.first_row, self._source = fields(resume, Resume)
        self._saves = k.input("saves", i32)
        self._states, self._page_bytes = k.output("cache", u8), k.scalar("page_bytes")
        self._scratch = k.workspace(f32, matrix_floats)  # for the matrices, between two saves
        self.row, self._current = k.variable(i64, 0), k.variable(i64, 0)  # of the block of tokens
        self.lanes = 4 if k.target.is_gpu else LANES

    def _state(self, slot: Value) -> Pointer:
        return (self._states + slot.to(i64) * self._page_bytes).view(f32) + self.part * self._state_floats

    @property
    def has_no_state(self) -> Value:
        return self._source == NO_STATE

    @property
    def current(self) -> Pointer:
        """The address of the matrices before the block of tokens."""
        return self.k.pointer(self._current.get(), f32)

    def is_saved(self, token: Index) -> Value:
        return self._saves[self.row + token] != NO_STATE

    def after(self, token: Index) -> Pointer:
        """Returns where the state must be after that token of the block. Unless it is saved, only matrices fit."""
        saved = self._state(self._saves[self.row + token])
        return self.k.pointer(where(self.is_saved(token), saved.address, self._scratch.address), f32)

    def copy(self, destination: Pointer, source: Pointer | None, size: int, aligned: bool = True) -> None:
        """Copies floats, or writes zeros if there is no source."""
        lanes = math.gcd(size, self.lanes) if aligned or not self.k.target.is_gpu else 1
        with self.k.spread(0, size, lanes) as offset:
            (destination + offset).store((source + offset).load(lanes) if source else self.k.constant(f32[lanes], 0))

    def restore(self, destination: Pointer, size: int) -> None:
        """Copies the floats that follow the matrices in the state that the sequence starts from."""
        with self.k.when(self._source != NO_STATE):
            self.copy(destination, self._state(self._source) + self.matrix_floats, size)
        with self.k.when(self._source == NO_STATE):
            self.copy(destination, None, size)

    @contextmanager
    def blocks(self) -> Iterator[Value]:
        """Emits a loop over the sequence's blocks of tokens, and yields how many tokens the block has."""
        k = self.k
        self._current.set(self._state(self._source).address)
        with k.when(self._source == NO_STATE):
            self.copy(self._scratch, None, self.matrix_floats)
            self._current.set(self._scratch.address)
        with k.range(0, self._tokens, BLOCK) as done:
            self.row.set(self.first_row + done)
            count = minimum(self._tokens - done, BLOCK)
            yield count
            self._current.set(self.after(count - 1).address)
            k.barrier()

    @contextmanager
    def cells(self, count: Value, width: int, lanes: int) -> Iterator[tuple[Value, Value]]:
        """Emits a loop over the vectors in so many tokens' rows, and yields each one's token and column."""
        if self.k.target.is_gpu:
            with self.k.spread(0, count * width, lanes) as index:
                yield index // width, index % width
        else:
            with self.k.range(count) as token, self.k.range(0, width, lanes) as column:
                yield token, column
