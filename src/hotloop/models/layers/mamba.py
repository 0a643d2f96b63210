"""Defines Mamba-2 layers, which keep a recurrent state of fixed size in place of KV."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, activate, linear, linears, rms_norm
from hotloop.graph.ops import Tensor
from hotloop.graph.recurrent import convolve, selective_scan
from hotloop.kernels.mamba import MambaHeads
from hotloop.weights.rules import MAX_CONV_KERNEL, Rule, cut, split_conv

_INFINITY = {"__float__": "Infinity"}  # as transformers 5 saves it


@dataclass(frozen=True)
class Mamba:
    """A Mamba-2 block: projections, a short convolution, the selective scan, and a gated norm over each group."""

    heads: MambaHeads
    kernel_size: int
    epsilon: float
    conv_bias: bool
    bias: bool

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        heads = self.heads
        xbc = linear(x, w["in_proj_xbc"], heads.convolved, self.bias)
        xbc = convolve(xbc, w["conv1d"], self.kernel_size, self.conv_bias, silu=True)
        times = linears(x, {w["in_proj_dt"]: heads.count}, self.bias, keep_float=True)
        scanned = selective_scan(xbc, times, heads, w["A_log"], w["dt_bias"], w["D"])
        gated = scanned * activate(linear(x, w["in_proj_z"], heads.width, self.bias), "silu")
        return linear(rms_norm(gated, w["norm"], self.epsilon, heads.groups), w["out_proj"], x.dim, self.bias)

    @property
    def layouts(self) -> tuple[Rule, ...]:
        """The rules that split its stored tensors."""
        parts = {"in_proj_z": self.heads.width, "in_proj_xbc": self.heads.convolved, "in_proj_dt": self.heads.count}
        return cut(r"in_proj(?=\.)", parts), split_conv(r"conv1d\.weight$", "conv1d.{}")


class MambaFields(NamedTuple):
    """What a family's config calls each setting of its Mamba-2 layers."""

    heads: str
    head_size: str
    groups: str
    state_size: str
    kernel_size: str
    conv_bias: str
    bias: str
    activation: str
    epsilon: str


def read_mamba(config: JsonConfig, fields: MambaFields) -> Mamba:
    """Reads the block from a config that has the family's defaults for the sizes and the epsilon."""
    count, groups = config.get_int(fields.heads, maximum=4096), config.get_int(fields.groups, maximum=4096)
    if count % groups:
        config.fail(f"{fields.heads} ({count}) is not a multiple of {fields.groups} ({groups})")
    if config.get_str(fields.activation, "silu") not in ("silu", "swish"):
        config.fail(f"{fields.activation} must be silu for this architecture")
    size, state_size = config.get_int(fields.head_size, maximum=1024), config.get_int(fields.state_size, maximum=256)
    heads = MambaHeads(count, size, groups, state_size, _read_step_limits(config))
    kernel_size = config.get_int(fields.kernel_size, maximum=MAX_CONV_KERNEL, minimum=2)
    biases = config.get_bool(fields.conv_bias, True), config.get_bool(fields.bias, False)
    return Mamba(heads, kernel_size, config.get_positive(fields.epsilon), *biases)


def _read_step_limits(config: JsonConfig) -> tuple[float, float]:
    listed = config.get_list("time_step_limit", 2, default=[0, math.inf]).values.values()
    low, high = (math.inf if limit == _INFINITY else limit for limit in listed)
    if not {type(low), type(high)} <= {int, float} or not 0 <= low <= high or low > 1e30:
        config.fail(f"time_step_limit must be a lower and an upper limit from 0 up, not {brief(list(listed))}")
    return float(low), math.inf if high > 1e30 else float(high)
