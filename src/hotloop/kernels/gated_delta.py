"""Computes a gated delta-rule layer between its projections: convolution, recurrence and gated norm, in one call.

Each value head keeps a matrix S. For a token with key k, query q and value v:

    S = decay * S;  S += k * (strength * (v - k . S));  output = q . S

Tokens pass through this one by one, so no chunking changes a bit.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from hotloop.abi.batch import NO_STATE, Resume, SequenceField
from hotloop.core.sizes import ceil_div, round_up
from hotloop.kernels.attention_metadata import fields
from hotloop.kernels.formats import GROUP
from hotloop.kernels.rows import FloatInput, RowFormat, RowWriter
from hotloop.lang.maths import exp, log, sigmoid, silu
from hotloop.lang.primitives import fma, prefetch, sqrt
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32, i32, i64, u8
from hotloop.lang.vectors import LANES, absolute, maximum, minimum, total, where

_BLOCK = 32  # tokens that are prepared at a time
_FORGOTTEN = 1e-20  # A smaller decay counts as 0, or its products would be subnormal, and slow.


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a gated delta-rule layer, and the size of its recurrent state."""

    keys: int  # heads, each with its query and its `group` of value heads
    group: int
    key_size: int
    value_size: int
    conv_kernel_size: int
    epsilon: float

    scale_bytes, integers = 0, False  # The state is always float32.

    @property
    def values(self) -> int:
        return self.keys * self.group

    @property
    def convolved(self) -> int:
        """The width of queries, keys and values. The output's gates follow them."""
        return 2 * self.keys * self.key_size + self.values * self.value_size

    @property
    def key_room(self) -> int:
        return round_up(self.key_size, GROUP)

    @property
    def value_room(self) -> int:
        """A value head's size when padded to whole groups, as it is in the output too."""
        return round_up(self.value_size, GROUP)

    @property
    def channels(self) -> int:
        """The convolved channels of one key head, with their padding."""
        return 2 * self.key_room + self.group * self.value_room

    @property
    def matrix_floats(self) -> int:
        return self.group * self.key_size * self.value_room

    @property
    def state_floats(self) -> int:
        """The size of one key head's state: its matrices, then the convolution's latest inputs."""
        return self.matrix_floats + (self.conv_kernel_size - 1) * self.channels

    @property
    def data_bytes(self) -> int:
        return 4 * self.keys * self.state_floats


@dataclass(frozen=True)
class DeltaOperation(ABC):
    """The kernel of the layer, for which each back end writes `recur`. A task is one sequence and one key head."""

    heads: DeltaHeads
    outputs: tuple[RowFormat, ...]

    @abstractmethod
    def recur(self, task: "Task", count: Value) -> None:
        """Takes the matrices through that many prepared tokens, and leaves each one's `results`."""

    def trace(self, k: Tracer) -> None:
        task = Task(k, self)
        task.begin()
        with k.range(0, task.tokens, _BLOCK) as done:
            task.row.set(task.first_row + done)
            count = minimum(task.tokens - done, _BLOCK)
            task.convolve(count)
            task.prepare(count)
            self.recur(task, count)
            task.finish(count)


class Task:
    """Emits the stages of one task that all devices share, and locates their results for `recur`."""

    def __init__(self, k: Tracer, kernel: DeltaOperation) -> None:
        self.k, self.heads = k, (heads := kernel.heads)
        sequence, self._head = k.program_id // heads.keys, k.program_id % heads.keys
        sequences = k.input("sequences", i32, per_row=len(SequenceField)) + sequence * len(SequenceField)
        self.tokens = sequences[SequenceField.TOKENS].to(i64)
        resume = k.input("resumes", i32, per_row=len(Resume)) + sequence * len(Resume)
        self.first_row, self._source = fields(resume, Resume)
        self._saves = k.input("saves", i32)
        self._states, self._page_bytes = k.output("cache", u8), k.scalar("page_bytes")
        self._x = FloatInput(k, "x", heads.convolved + heads.values * heads.value_size, indexed_by_row=False)
        self._gates = FloatInput(k, "gates", 2 * heads.values, indexed_by_row=False)
        self._writer = RowWriter(k, kernel.outputs, heads.values * heads.value_room)
        self._lanes, self._width = 4 if k.target.is_gpu else LANES, heads.group * heads.value_room

        self._conv_weights = k.workspace(f32, heads.conv_kernel_size * heads.channels)
        self._inputs = k.workspace(f32, (heads.conv_kernel_size - 1 + _BLOCK) * heads.channels)
        self._mixed = k.workspace(f32, _BLOCK * heads.channels)
        self._factors = k.workspace(f32, 2 * _BLOCK * heads.group)
        self._results, self._output_gates = (k.workspace(f32, _BLOCK * self._width) for _ in range(2))
        self.scratch = k.workspace(f32, heads.matrix_floats)  # for the matrices, between two saves
        self.row, self._current = k.variable(i64, 0), k.variable(i64, 0)

    def _state(self, slot: Value) -> Pointer:
        return (self._states + slot.to(i64) * self._page_bytes).view(f32) + self._head * self.heads.state_floats

    @property
    def current(self) -> Pointer:
        """The address of the matrices before the block of tokens."""
        return self.k.pointer(self._current.get(), f32)

    def is_saved(self, token: Index) -> Value:
        return self._saves[self.row + token] != NO_STATE

    def after(self, token: Index) -> Pointer:
        """Returns where the matrices must be after that token of the block."""
        saved = self._state(self._saves[self.row + token])
        return self.k.pointer(where(self.is_saved(token), saved.address, self.scratch.address), f32)

    def query(self, token: Value) -> Pointer:
        return self._mixed + token * self.heads.channels

    def key(self, token: Index) -> Pointer:
        return self._mixed + (token * self.heads.channels + self.heads.key_room)

    def values(self, token: Value) -> Pointer:
        return self.key(token) + self.heads.key_room

    def results(self, token: Value) -> Pointer:
        return self._results + token * self._width

    def factors(self, token: Value, head: Value) -> Pointer:
        """Returns the address of the decay, which the strength follows."""
        return self._factors + 2 * (token * self.heads.group + head)

    def _copy(self, destination: Pointer, source: Pointer | None, size: int, aligned: bool = True) -> None:
        """Copies floats, or writes zeros if there is no source."""
        lanes = math.gcd(size, self._lanes) if aligned or not self.k.target.is_gpu else 1
        with self.k.spread(0, size, lanes) as offset:
            (destination + offset).store((source + offset).load(lanes) if source else self.k.constant(f32[lanes], 0))

    def prefetch(self, token: Value, portion: Value, portions: int) -> None:
        """Prefetches a portion of the inputs of the token a block ahead. They lie too far apart for the hardware to."""
        heads, x = self.heads, self._x[self.row + token + _BLOCK]
        keys, values = heads.keys * heads.key_size, heads.group * heads.value_size
        runs = (0, heads.key_size), (keys, heads.key_size), (2 * keys, values), (heads.convolved, values)
        for first, size in runs:
            each = ceil_div(size, portions * LANES) * LANES
            for line in range(0, each, LANES):
                prefetch(self.k, x + (first + self._head * size + portion * each + line))

    def _take_values(self, destination: Pointer, source: Pointer) -> None:
        size = self.heads.value_size
        with self.k.range(self.heads.group) as own:
            head = self._head * self.heads.group + own
            self._copy(destination + own * self.heads.value_room, source + head * size, size, aligned=False)

    def _take_channels(self, destination: Pointer, source: Pointer) -> None:
        heads = self.heads
        for side in 0, 1:
            start = source + (side * heads.keys + self._head) * heads.key_size
            self._copy(destination + side * heads.key_room, start, heads.key_size, aligned=False)
        self._take_values(destination + 2 * heads.key_room, source + 2 * heads.keys * heads.key_size)

    def begin(self) -> None:
        k, heads, remembered = self.k, self.heads, (self.heads.conv_kernel_size - 1) * self.heads.channels
        if heads.key_size % GROUP or heads.value_size % GROUP:
            self._copy(self._conv_weights, None, heads.conv_kernel_size * heads.channels)
            self._copy(self._inputs, None, remembered + _BLOCK * heads.channels)
            self._copy(self._output_gates, None, _BLOCK * self._width)
            k.barrier()
        for n in range(heads.conv_kernel_size):
            self._take_channels(self._conv_weights + n * heads.channels, k.input(f"conv{n}", f32, heads.convolved))
        self._current.set(self._state(self._source).address)
        with k.when(self._source != NO_STATE):
            self._copy(self._inputs, self.current + heads.matrix_floats, remembered)
        with k.when(self._source == NO_STATE):
            self._copy(self._inputs, None, remembered)
            self._copy(self.scratch, None, heads.matrix_floats)
            self._current.set(self.scratch.address)

    def convolve(self, count: Value) -> None:
        k, heads, channels, lanes = self.k, self.heads, self.heads.channels, self._lanes
        with k.range(count) as token:
            x = self._x[self.row + token]
            self._take_channels(self._inputs + (heads.conv_kernel_size - 1 + token) * channels, x)
            self._take_values(self._output_gates + token * self._width, x + heads.convolved)
        k.barrier()
        with k.range(count) as token:
            with k.spread(0, channels, lanes) as channel:
                sums = k.constant(f32[lanes], 0)
                for n in range(heads.conv_kernel_size):
                    weights = (self._conv_weights + (n * channels + channel)).load(lanes)
                    sums = fma(k, (self._inputs + ((token + n) * channels + channel)).load(lanes), weights, sums)
                (self.query(token) + channel).store(silu(k, sums))
            with k.when(self.is_saved(token)):
                latest = self._inputs + (token + 1) * channels
                self._copy(self.after(token) + heads.matrix_floats, latest, (heads.conv_kernel_size - 1) * channels)
        k.barrier()
        for n in range(heads.conv_kernel_size - 1):
            self._copy(self._inputs + n * channels, self._inputs + (count + n) * channels, channels)

    def _squares(self, vector: Pointer, room: int) -> Value:
        sums = self.k.variable(f32[LANES], 0)
        with self.k.range(0, room, LANES) as offset:
            sums.set(fma(self.k, (vector + offset).load(LANES), (vector + offset).load(LANES), sums))
        return total(sums.get())

    def prepare(self, count: Value) -> None:
        """Gives queries and keys their lengths, and each value head its factors."""
        k, heads = self.k, self.heads
        rates, biases = (k.input(name, f32, heads.values) for name in ("log_rates", "biases"))
        with k.spread(count) as token:
            for vector, length in (self.query(token), heads.key_size**-0.5), (self.key(token), 1.0):
                factor = length / sqrt(k, self._squares(vector, heads.key_room) + 1e-6)
                with k.range(0, heads.key_room, LANES) as offset:
                    (vector + offset).store((vector + offset).load(LANES) * factor)
            with k.range(heads.group) as own:
                head, gates = self._head * heads.group + own, self._gates[self.row + token]
                time = gates[heads.values + head] + biases[head]
                softplus = maximum(time, 0.0) + log(k, 1.0 + exp(k, -absolute(time)))
                decay, factors = exp(k, -(exp(k, rates[head]) * softplus)), self.factors(token, own)
                factors[0], factors[1] = where(decay < _FORGOTTEN, 0.0, decay), sigmoid(k, gates[head])
        k.barrier()

    def finish(self, count: Value) -> None:
        k, heads, room = self.k, self.heads, self.heads.value_room
        weight = k.input("norm", f32, room)
        self._current.set(self.after(count - 1).address)
        k.barrier()
        with k.spread(count * heads.group) as index:
            result, gates = self._results + index * room, self._output_gates + index * room
            factor = 1.0 / sqrt(k, self._squares(result, room) / heads.value_size + heads.epsilon)
            first = (self._head * heads.group + index % heads.group) * (room // GROUP)
            with k.range(0, room, GROUP) as offset:
                normed = (result + offset).load(GROUP) * factor * (weight + offset).load(GROUP)
                gated = normed * silu(k, (gates + offset).load(GROUP))
                self._writer.store(self.row + index // heads.group, first + offset // GROUP, gated)
        k.barrier()
