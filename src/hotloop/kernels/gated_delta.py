"""Computes a gated delta-rule layer between its projections: convolution, recurrence and gated norm, in one call.

Each value head keeps a matrix S. For a token with key k, query q and value v:

    S = decay * S;  S += k * (strength * (v - k . S));  output = q . S

Tokens pass through this one by one, so no chunking changes a bit.
"""

from abc import abstractmethod
from dataclasses import dataclass

from hotloop.core.sizes import ceil_div, round_up
from hotloop.kernels.convolution import Convolution
from hotloop.kernels.formats import GROUP
from hotloop.kernels.recurrent import BLOCK, RecurrentOperation, RecurrentTask, StateShape, decay, softplus
from hotloop.kernels.rows import FloatInput, RowWriter
from hotloop.lang.maths import sigmoid, silu
from hotloop.lang.primitives import fma, prefetch, sqrt
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32
from hotloop.lang.vectors import LANES, total


@dataclass(frozen=True)
class DeltaHeads(StateShape):
    """The heads of a gated delta-rule layer, and the size of its recurrent state."""

    keys: int  # heads, each with its query and its `group` of value heads
    group: int
    key_size: int
    value_size: int
    conv_kernel_size: int
    epsilon: float

    @property
    def parts(self) -> int:
        return self.keys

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


class DeltaOperation(RecurrentOperation[DeltaHeads]):
    """The kernel of the layer, for which each back end writes `recur`. A task is one sequence and one key head."""

    @abstractmethod
    def recur(self, task: "Task", count: Value) -> None:
        """Takes the matrices through that many prepared tokens, and leaves each one's `results`."""

    def trace(self, k: Tracer) -> None:
        task = Task(k, self)
        with task.blocks() as count:
            task.convolve(count)
            task.prepare(count)
            self.recur(task, count)
            task.finish(count)


class Task(RecurrentTask):
    """Emits the stages of one task that all devices share, and locates their results for `recur`."""

    def __init__(self, k: Tracer, kernel: DeltaOperation) -> None:
        self.heads = heads = kernel.heads
        super().__init__(k, heads, heads.matrix_floats)
        self._x = FloatInput(k, "x", heads.convolved + heads.values * heads.value_size, indexed_by_row=False)
        self._gates = FloatInput(k, "gates", 2 * heads.values, indexed_by_row=False)
        self._writer = RowWriter(k, kernel.outputs, heads.values * heads.value_room)
        self._width = heads.group * heads.value_room

        self._convolution = Convolution(self, heads.channels, heads.conv_kernel_size)
        self._conv_weights = [k.workspace(f32, heads.channels) for _ in range(heads.conv_kernel_size)]
        self._mixed = k.workspace(f32, BLOCK * heads.channels)
        self._factors = k.workspace(f32, 2 * BLOCK * heads.group)
        self._results, self._output_gates = (k.workspace(f32, BLOCK * self._width) for _ in range(2))
        if heads.key_size % GROUP or heads.value_size % GROUP:
            for weights in self._conv_weights:
                self.copy(weights, None, heads.channels)
            self.copy(self._convolution.inputs(0), None, BLOCK * heads.channels)
            self.copy(self._output_gates, None, BLOCK * self._width)
            k.barrier()
        for n, weights in enumerate(self._conv_weights):
            self._take_channels(weights, k.input(f"conv_weights{n}", f32, heads.convolved))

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

    def prefetch(self, token: Value, portion: Value, portions: int) -> None:
        """Prefetches a portion of the inputs of the token a block ahead. They lie too far apart for the hardware to."""
        heads, x = self.heads, self._x[self.row + token + BLOCK]
        keys, values = heads.keys * heads.key_size, heads.group * heads.value_size
        runs = (0, heads.key_size), (keys, heads.key_size), (2 * keys, values), (heads.convolved, values)
        for first, size in runs:
            each = ceil_div(size, portions * LANES) * LANES
            for line in range(0, each, LANES):
                prefetch(self.k, x + (first + self.part * size + portion * each + line))

    def _take_values(self, destination: Pointer, source: Pointer) -> None:
        size = self.heads.value_size
        with self.k.range(self.heads.group) as own:
            head = self.part * self.heads.group + own
            self.copy(destination + own * self.heads.value_room, source + head * size, size, aligned=False)

    def _take_channels(self, destination: Pointer, source: Pointer) -> None:
        heads = self.heads
        for side in 0, 1:
            start = source + (side * heads.keys + self.part) * heads.key_size
            self.copy(destination + side * heads.key_room, start, heads.key_size, aligned=False)
        self._take_values(destination + 2 * heads.key_room, source + 2 * heads.keys * heads.key_size)

    def convolve(self, count: Value) -> None:
        def store(token: Value, channel: Value, sums: Value) -> None:
            (self.query(token) + channel).store(silu(self.k, sums))

        with self.k.range(count) as token:
            x = self._x[self.row + token]
            self._take_channels(self._convolution.inputs(token), x)
            self._take_values(self._output_gates + token * self._width, x + self.heads.convolved)
        self._convolution.run(count, self._conv_weights, self.lanes, store)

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
                head, gates = self.part * heads.group + own, self._gates[self.row + token]
                time, factors = softplus(k, gates[heads.values + head] + biases[head]), self.factors(token, own)
                factors[0], factors[1] = decay(k, rates[head], time), sigmoid(k, gates[head])
        k.barrier()

    def finish(self, count: Value) -> None:
        k, heads, room = self.k, self.heads, self.heads.value_room
        weight = k.input("norm", f32, room)
        k.barrier()
        with k.spread(count * heads.group) as index:
            result, gates = self._results + index * room, self._output_gates + index * room
            factor = 1.0 / sqrt(k, self._squares(result, room) / heads.value_size + heads.epsilon)
            first = (self.part * heads.group + index % heads.group) * (room // GROUP)
            with k.range(0, room, GROUP) as offset:
                normed = (result + offset).load(GROUP) * factor * (weight + offset).load(GROUP)
                gated = normed * silu(k, (gates + offset).load(GROUP))
                self._writer.store(self.row + index // heads.group, first + offset // GROUP, gated)
