"""Gated delta-rule layers, which keep a state of fixed size in place of KV."""

from dataclasses import dataclass

from hotloop.core.documents import Document
from hotloop.graph.functions import Weights, gated_delta, linear, linears
from hotloop.graph.ops import Tensor
from hotloop.kernels.delta import DeltaHeads
from hotloop.models.mlp import read_activation
from hotloop.weights.rules import by_tap, rename

DELTA_LAYOUTS = by_tap(r"conv1d\.weight$", "conv1d.{}"), rename(r"\.linear_attn\.", ".self_attn.")


@dataclass(frozen=True)
class GatedDelta:
    heads: DeltaHeads

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        heads = self.heads
        qkvz = linears(x, {w["in_proj_qkv"]: heads.convolved, w["in_proj_z"]: heads.values * heads.value_size})
        gates = linears(x, {w["in_proj_b"]: heads.values, w["in_proj_a"]: heads.values}, delicate=True)
        mixed = gated_delta(qkvz, gates, heads, w["conv1d"], w["A_log"], w["dt_bias"], w["norm"])
        return linear(mixed, w["out_proj"], x.width)


def read_delta(config: Document) -> GatedDelta:
    keys, values = config.count("linear_num_key_heads", 16, 4096), config.count("linear_num_value_heads", 32, 4096)
    if values % keys:
        config.refuse(f"linear_num_value_heads ({values}) is not a multiple of linear_num_key_heads ({keys})")
    if read_activation(config) != "silu":
        config.refuse("hidden_act must be silu for this architecture")
    key_size, value_size = (config.count(f"linear_{side}_head_dim", 128, most=256) for side in ("key", "value"))
    taps, epsilon = config.count("linear_conv_kernel_dim", 4, most=16), config.positive("rms_norm_eps", 1e-6)
    return GatedDelta(DeltaHeads(keys, values // keys, key_size, value_size, taps, epsilon))
