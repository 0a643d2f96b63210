"""Convolves each channel with its own few latest values, which a sequence keeps as recurrent state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hotloop.core.sizes import ceil_div, round_up
from hotloop.kernels.formats import GROUP
from hotloop.kernels.recurrent import BLOCK, RecurrentOperation, RecurrentTask, StateShape
from hotloop.kernels.rows import FloatInput, RowWriter
from hotloop.lang.gpu import gpu
from hotloop.lang.maths import silu
from hotloop.lang.primitives import fma, prefetch
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import Index, Pointer, Value, f32
from hotloop.lang.vectors import LANES

_WIDEST_BAND = 128  # channels, whose block of tokens takes half of a small first-level cache


class Convolution:
    """Emits a causal depthwise convolution of a task's channels. Their latest inputs follow its matrices in a state."""

    def __init__(self, task: RecurrentTask, channels: int, kernel_size: int) -> None:
        self._task, self._channels, self._earlier = task, channels, kernel_size - 1
        self._inputs = task.k.workspace(f32, (self._earlier + BLOCK) * channels)
        task.restore(self._inputs, self._earlier * channels)

    def inputs(self, token: Index) -> Pointer:
        """Returns where the caller puts that token's channels, for each token of a block."""
        return self._inputs + (self._earlier + token) * self._channels

    def run(
        self, count: Value, weights: Sequence[Pointer], lanes: int, store: Callable[[Value, Value, Value], None]
    ) -> None:
        """Convolves a block. `weights` are oldest first, and `store` takes a token, a channel and a vector of sums."""
        task, k, channels = self._task, self._task.k, self._channels
        k.barrier()
        with task.cells(count, channels, lanes) as (token, channel):
            sums = k.constant(f32[lanes], 0)
            for n, weight in enumerate(weights):
                values = (self._inputs + ((token + n) * channels + channel)).load(lanes)
                sums = fma(k, values, (weight + channel).load(lanes), sums)
            store(token, channel, sums)
        with k.range(count) as token, k.when(task.is_saved(token)):
            latest = self._inputs + (token + 1) * channels
            task.copy(task.after(token) + task.matrix_floats, latest, self._earlier * channels)
        k.barrier()
        for n in range(self._earlier):
            task.copy(self._inputs + n * channels, self._inputs + (count + n) * channels, channels)


@dataclass(frozen=True)
class ConvChannels(StateShape):
    """The shape of a convolution that is an op of its own. A part is a band of neighbouring channels."""

    channels: int
    kernel_size: int
    has_bias: bool = False
    has_silu: bool = False

    @property
    def band(self) -> int:
        return math.gcd(round_up(self.channels, GROUP), _WIDEST_BAND)

    @property
    def parts(self) -> int:
        return ceil_div(self.channels, self.band)

    @property
    def state_floats(self) -> int:
        return (self.kernel_size - 1) * self.band


class CausalConv(RecurrentOperation[ConvChannels]):
    """Convolves each channel, adds any bias, and applies any SiLU. It serves all devices."""

    def trace(self, k: Tracer) -> None:
        if k.target.is_gpu:
            gpu(k).resident_blocks = 2  # or the assembler spills, to fit more
        shape, band, task = self.heads, self.heads.band, RecurrentTask(k, self.heads)
        x, first = FloatInput(k, "x", shape.channels, indexed_by_row=False), task.part * band
        weights = [k.input(f"weights{n}", f32, shape.parts * band) + first for n in range(shape.kernel_size)]
        bias = k.input("bias", f32, shape.parts * band) + first if shape.has_bias else None
        writer, convolution = RowWriter(k, self.outputs, shape.channels), Convolution(task, band, shape.kernel_size)

        def store(token: Value, channel: Value, sums: Value) -> None:
            if not k.target.is_gpu:  # The next block's inputs lie too far apart for the hardware to foresee.
                for line in range(0, GROUP, LANES):
                    prefetch(k, x[task.row + token + BLOCK] + (first + channel + line))
            sums = sums + (bias + channel).load(GROUP) if bias else sums
            writer.store(task.row + token, (first + channel) // GROUP, silu(k, sums) if shape.has_silu else sums)

        with task.blocks() as count:
            with task.cells(count, band, task.lanes) as (token, channel):
                values = (x[task.row + token] + (first + channel)).load(task.lanes)
                (convolution.inputs(token) + channel).store(values)
            convolution.run(count, weights, GROUP, store)
