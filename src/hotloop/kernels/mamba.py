"""Computes the selective scan of a Mamba-2 layer.

Each column of the input x keeps a vector s. For a token with the time step dt, and with the vectors B and C:

    s = exp(-rate * dt) * s + (dt * x) * B;  output = s . C + skip * x

A head's columns share dt, the rate and the skip, and a group's heads share B and C. Columns never meet, so a task takes
a strip of 32, whatever heads they belong to.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass

from hotloop.core.sizes import round_up
from hotloop.kernels.formats import GROUP
from hotloop.kernels.recurrent import BLOCK, RecurrentOperation, RecurrentTask, StateShape, decay, softplus
from hotloop.kernels.rows import FloatInput, RowWriter
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32
from hotloop.lang.vectors import clamp, minimum, where

STATE_MULTIPLE = 4  # A column's state is padded to this, so that so many threads of a GPU can share it.


@dataclass(frozen=True)
class MambaHeads(StateShape):
    """The heads of a Mamba-2 layer. In the output, each group's columns are padded to whole strips."""

    count: int
    size: int  # the columns of a head
    groups: int
    state_size: int
    step_limits: tuple[float, float] = 0.0, math.inf
    shard: range | None = None  # the strips that a rank computes

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def convolved(self) -> int:
        """The width of x, B and C, which lie side by side."""
        return self.width + 2 * self.groups * self.state_size

    @property
    def group_width(self) -> int:
        return self.width // self.groups

    @property
    def group_room(self) -> int:
        return round_up(self.group_width, GROUP)

    @property
    def strips(self) -> range:
        return range(self.groups * self.group_room // GROUP) if self.shard is None else self.shard

    @property
    def touched(self) -> range:
        """The heads that have columns in its strips. The kernel is given the time steps of these alone."""
        if not self.strips:
            return range(0)
        ends = (divmod(end, self.group_room) for end in (self.strips.start * GROUP, self.strips.stop * GROUP - 1))
        first, last = ((group * self.group_width + min(own, self.group_width - 1)) // self.size for group, own in ends)
        return range(first, last + 1)

    @property
    def parts(self) -> int:
        return len(self.strips)

    @property
    def state_floats(self) -> int:
        return GROUP * round_up(self.state_size, STATE_MULTIPLE)


class ScanOperation(RecurrentOperation[MambaHeads]):
    """The kernel of the scan, for which each back end writes `recur`."""

    @abstractmethod
    def recur(self, task: "Task", count: Value) -> None:
        """Takes the strip's state through that many prepared tokens, and adds s . C to each one's `results`."""

    def trace(self, k: Tracer) -> None:
        task, writer = Task(k, self.heads), RowWriter(k, self.outputs, self.heads.parts * GROUP)
        with task.blocks() as count:
            task.prepare(count)
            k.barrier()
            self.recur(task, count)
            k.barrier()
            with k.spread(count) as token:
                writer.store(task.row + token, task.part, task.results(token).load(GROUP))


class Task(RecurrentTask):
    """Prepares a strip's tokens on any device, and locates what `recur` needs of each."""

    def __init__(self, k: Tracer, heads: MambaHeads) -> None:
        super().__init__(k, heads, heads.state_floats)
        self._heads, start = heads, (self.part + heads.strips.start) * GROUP
        self._group, self._first = start // heads.group_room, start % heads.group_room
        self._times = FloatInput(k, "times", len(heads.touched), indexed_by_row=False)
        self._x = FloatInput(k, "x", heads.convolved, indexed_by_row=False)
        self._prepared = k.workspace(f32, 3 * BLOCK * GROUP)

    def x(self, token: Index) -> Pointer:
        return self._x[self.row + token] + (self._group * self._heads.group_width + self._first)

    def b(self, token: Index) -> Pointer:
        return self._x[self.row + token] + (self._heads.width + self._group * self._heads.state_size)

    def c(self, token: Index) -> Pointer:
        return self.b(token) + self._heads.groups * self._heads.state_size

    def decays(self, token: Value) -> Pointer:
        return self._prepared + token * (3 * GROUP)

    def changes(self, token: Value) -> Pointer:
        """Returns the address of each column's dt * x."""
        return self.decays(token) + GROUP

    def results(self, token: Value) -> Pointer:
        return self.decays(token) + 2 * GROUP

    def prepare(self, count: Value) -> None:
        """Works out each column's decay and change, and starts its result with the skip."""
        k, heads = self.k, self._heads
        rates, biases, skips = (k.input(name, f32, heads.count) for name in ("log_rates", "biases", "skips"))
        lanes = math.gcd(heads.size, self.lanes if k.target.is_gpu else GROUP)  # so that a vector has one head
        with self.cells(count, GROUP, lanes) as (token, column):
            real = minimum(column, heads.group_width - lanes - self._first)  # Padding reads the last real columns.
            head = (self._group * heads.group_width + self._first + real) // heads.size
            time = self._times[self.row + token][head - heads.touched.start] + biases[head]
            step = clamp(softplus(k, time), *heads.step_limits)
            x = where(column == real, (self.x(token) + real).load(lanes), k.constant(f32[lanes], 0))
            (self.decays(token) + column).store(decay(k, rates[head], step).splat(lanes))
            (self.changes(token) + column).store(x * step)
            (self.results(token) + column).store(x * skips[head])
