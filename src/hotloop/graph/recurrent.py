"""Defines the recurrent ops, and the functions that models use them through. Only models that have one import this."""

from dataclasses import dataclass, replace

from hotloop.abi.parallel import Rank, partition
from hotloop.graph.functions import Weights, columns, vector
from hotloop.graph.ops import OpShard, Parameter, RecurrentOp, Tensor, scaled
from hotloop.kernels.convolution import ConvChannels
from hotloop.kernels.formats import GROUP
from hotloop.kernels.gated_delta import DeltaHeads
from hotloop.kernels.mamba import MambaHeads


@dataclass(frozen=True)
class GatedDeltaRule(RecurrentOp):
    """A Gated DeltaNet layer. It takes queries, keys, values and output gates side by side, then its b and a gates."""

    heads: DeltaHeads
    conv_weights: tuple[Parameter, ...]  # one vector for each position of the convolution's kernel
    log_rates: Parameter
    biases: Parameter
    norm: Parameter

    label, input_names = "delta", ("x", "gates")

    def shard(self, rank: Rank) -> OpShard:
        """Gives the rank some key heads, each with its value heads."""
        heads, key_dim = self.heads, self.heads.keys * self.heads.key_size
        runs = [partition(heads.keys, n, rank.count) for n in range(rank.count)]
        keys, values = runs[rank.number], scaled(runs[rank.number], heads.group)
        q, k = (scaled(keys, heads.key_size, first) for first in (0, key_dim))
        v, z = (scaled(values, heads.value_size, first) for first in (2 * key_dim, heads.convolved))
        conv_weights = tuple(weight.shard((q, k, v)) for weight in self.conv_weights)
        log_rates, biases = self.log_rates.shard((values,)), self.biases.shard((values,))
        op = GatedDeltaRule(replace(heads, keys=len(keys)), conv_weights, log_rates, biases, self.norm)
        outputs = [scaled(run, heads.group * heads.value_room) for run in runs]
        return OpShard(op, ((q, k, v, z), (values, scaled(values, 1, heads.values))), outputs, rank.number)

    def multiply_adds(self) -> int:
        return 4 * self.heads.keys * self.heads.matrix_floats


@dataclass(frozen=True)
class CausalConv(RecurrentOp):
    """Convolves each column with its own latest values."""

    heads: ConvChannels
    weights: tuple[Parameter, ...]  # one vector for each position of the kernel, oldest first
    bias: Parameter | None

    label, input_names = "convolve", ("x",)

    def shard(self, rank: Rank) -> OpShard:
        runs = [partition(self.heads.channels, n, rank.count, GROUP) for n in range(rank.count)]
        own = (runs[rank.number],)
        weights, bias = tuple(weight.shard(own) for weight in self.weights), self.bias and self.bias.shard(own)
        return OpShard(CausalConv(replace(self.heads, channels=len(own[0])), weights, bias), (own,), runs, rank.number)

    def multiply_adds(self) -> int:
        return self.heads.channels * self.heads.kernel_size


@dataclass(frozen=True)
class SelectiveScan(RecurrentOp):
    """The recurrence of a Mamba-2 layer. It takes each head's time step, and then x, B and C side by side."""

    heads: MambaHeads
    log_rates: Parameter
    biases: Parameter  # of the time steps
    skips: Parameter

    label, input_names = "scan", ("times", "x")

    def shard(self, rank: Rank) -> OpShard:
        """Gives the rank some strips of columns. It reads its second input whole, since many strips share B and C."""
        runs = [partition(self.heads.parts, n, rank.count) for n in range(rank.count)]
        heads = replace(self.heads, shard=runs[rank.number])
        outputs = [scaled(run, GROUP) for run in runs]
        return OpShard(replace(self, heads=heads), ((heads.touched,),), outputs, rank.number)

    def multiply_adds(self) -> int:
        return 3 * self.heads.parts * self.heads.state_floats


def _without_padding(spaced: Tensor, size: int, room: int) -> Tensor:
    """Keeps the first `size` of every `room` columns."""
    runs = (range(first, first + size) for first in range(0, spaced.dim, room))
    return spaced if room == size else columns(spaced, *runs)


def gated_delta(
    qkvz: Tensor, gates: Tensor, heads: DeltaHeads, conv: Weights, log_rates: Weights, biases: Weights, norm: Weights
) -> Tensor:
    """Convolves queries, keys and values, runs the delta rule on them, and norms and gates each head's output."""
    convolution = tuple(vector(conv[n], heads.convolved) for n in range(heads.conv_kernel_size))
    by_head = vector(log_rates, heads.values), vector(biases, heads.values)
    op = GatedDeltaRule(heads, convolution, *by_head, vector(norm["weight"], heads.value_size))
    spaced = qkvz.then(op, gates, dim=heads.values * heads.value_room)
    return _without_padding(spaced, heads.value_size, heads.value_room)


def convolve(x: Tensor, w: Weights, kernel_size: int, bias: bool = False, silu: bool = False) -> Tensor:
    """Applies a causal depthwise convolution, whose weight the rule `split_conv` has split into `w[0]`, `w[1]`, ..."""
    weights = tuple(vector(w[n], x.dim) for n in range(kernel_size))
    shape = ConvChannels(x.dim, kernel_size, bias, silu)
    return x.then(CausalConv(shape, weights, vector(w["bias"], x.dim) if bias else None))


def selective_scan(
    xbc: Tensor, times: Tensor, heads: MambaHeads, log_rates: Weights, biases: Weights, skips: Weights
) -> Tensor:
    """Runs Mamba-2's recurrence on x, B and C. A head's time step is the softplus of its `times` plus its bias."""
    if (xbc.dim, times.dim) != (heads.convolved, heads.count) or heads.count % heads.groups:
        raise ValueError(f"widths of {xbc.dim} and {times.dim} do not suit {heads}")
    op = SelectiveScan(heads, *(vector(w, heads.count) for w in (log_rates, biases, skips)))
    return _without_padding(times.then(op, xbc, dim=heads.parts * GROUP), heads.group_width, heads.group_room)
