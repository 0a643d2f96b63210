"""Defines gated delta-rule layers, which keep a recurrent state of fixed size in place of KV."""

from dataclasses import dataclass

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, columns, linear, linears
from hotloop.graph.ops import Tensor
from hotloop.graph.recurrent import gated_delta
from hotloop.kernels.gated_delta import DeltaHeads
from hotloop.weights.rules import MAX_CONV_KERNEL, rename, split_conv

DELTA_LAYOUTS = split_conv(r"conv1d\.weight$", "conv1d.{}"), rename(r"\.linear_attn\.", ".self_attn.")


@dataclass(frozen=True)
class GatedDelta:
    """A gated delta-rule block (linear attention), with its projections and its short convolution."""

    heads: DeltaHeads
    tiled: bool = False  # whether `out_proj` takes each key head's first value head, then each one's second, and so on

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        heads = self.heads
        qkvz = linears(x, {w["in_proj_qkv"]: heads.convolved, w["in_proj_z"]: heads.values * heads.value_size})
        gates = linears(x, {w["in_proj_b"]: heads.values, w["in_proj_a"]: heads.values}, keep_float=True)
        mixed = gated_delta(qkvz, gates, heads, w["conv1d"], w["A_log"], w["dt_bias"], w["norm"])
        if self.tiled and 1 < heads.group < heads.values:
            size, order = heads.value_size, sorted(range(heads.values), key=lambda head: head % heads.group)
            mixed = columns(mixed, *(range(head * size, (head + 1) * size) for head in order))
        return linear(mixed, w["out_proj"], x.dim)


def read_delta(config: JsonConfig) -> GatedDelta:
    keys, values = config.get_int("linear_num_key_heads", 16, 4096), config.get_int("linear_num_value_heads", 32, 4096)
    if values % keys:
        config.fail(f"linear_num_value_heads ({values}) is not a multiple of linear_num_key_heads ({keys})")
    for name in "hidden_act", "output_gate_type":
        if config.get_str(name, "silu") not in ("silu", "swish"):
            config.fail(f"{name} must be silu for this architecture")
    key_size, value_size = (config.get_int(f"linear_{side}_head_dim", 128, maximum=256) for side in ("key", "value"))
    conv_size = config.get_int("linear_conv_kernel_dim", 4, maximum=MAX_CONV_KERNEL)
    epsilon = config.get_positive("rms_norm_eps", 1e-6)
    heads = DeltaHeads(keys, values // keys, key_size, value_size, conv_size, epsilon)
    return GatedDelta(heads, config.get_bool("out_proj_is_tiled", False))
