"""Defines attention with rotary positions (RoPE), as most families have it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, attend, broadcast, gate, linear, linears
from hotloop.graph.ops import Tensor
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.models.layers.model import read_layers
from hotloop.models.layers.rope import Positions, read_rope

SLIDING, FULL, LINEAR, CONV = "sliding_attention", "full_attention", "linear_attention", "conv"
_OLDER_TYPES = {"attention": FULL, "mamba": LINEAR}


@dataclass(frozen=True)
class Attention:
    """An attention block, from its query, key and value projections to its output projection."""

    heads: AttentionSpec
    rope: Positions
    bias: bool = False
    output_bias: bool = False
    fused: bool = False  # whether queries, keys and values come from one tensor
    sinks: bool = False
    gated: bool = False  # whether a further projection gates each of its outputs
    gate_bias: bool = False
    gates_heads: bool = False  # whether one gates each head as a whole
    shares: str = ""  # the name of its KV, if later layers read it, or if it is an earlier layer's

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        heads = self.heads
        queries, kv = heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim
        apart = {w["q_proj"]: queries} | dict.fromkeys([w["k_proj"], w["v_proj"]][: heads.sides], kv)
        qkv = linears(x, {w["qkv_proj"]: heads.qkv_width} if self.fused else apart, self.bias)
        norms = [w["q_norm"], w["k_norm"]][: heads.norm_weights]
        angles = self.rope.angles if heads.rotary_dim else None
        attended = attend(qkv, angles, heads, w["sinks"] if self.sinks else None, norms, self.shares)
        if self.gated:
            attended = gate(attended, linear(x, w["gate_proj"], queries, self.gate_bias))
        if self.gates_heads:
            by_head = linears(x, {w["gate_proj"]: heads.num_heads}, keep_float=True)
            attended = gate(attended, broadcast(by_head, queries))
        return linear(attended, w["o_proj"], x.dim, self.output_bias)

    def with_heads(self, **changes: Any) -> "Attention":
        """Returns the block with these fields of its `AttentionSpec` changed."""
        return replace(self, heads=replace(self.heads, **changes))


def read_attention(config: JsonConfig, partial_rope: bool = False) -> Attention:
    """Reads the usual attention fields of a config. `partial_rope` allows RoPE on only a part of each head."""
    queries = config.get_int("num_attention_heads", maximum=4096)
    kv = config.get_int("num_key_value_heads", queries)
    size = config.get_int("head_dim", config.get_int("hidden_size") // queries, maximum=1024)
    if queries % kv:
        config.fail(f"num_attention_heads ({queries}) is not a multiple of num_key_value_heads ({kv})")
    if size % 2:
        config.fail(f"head_dim must be even, not {size}")
    rope, bias = read_rope(config, size, partial_rope), config.get_bool("attention_bias", False)
    heads = AttentionSpec(queries, kv, size, size**-0.5, unrotated_dim=size - rope.angles.dim)
    return Attention(heads, rope, bias, bias, gate_bias=bias)


def read_unrotated_attention(config: JsonConfig) -> Attention:
    """Reads attention that has no RoPE, whatever the config says of that."""
    unused = dict.fromkeys(["rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"])
    attention = read_attention(config.replace(**unused))
    return attention.with_heads(unrotated_dim=attention.heads.head_dim)


def listed_layer_types(
    config: JsonConfig, supported: Sequence[str], default: list[str] | None = None, name: str = "layer_types"
) -> list[str]:
    """Returns each layer's type from the config's list. That must be as long as any `default`."""
    listed = config.get_list(name, len(default) if default else None, default)
    types = [_OLDER_TYPES.get(kind, kind) for kind in map(listed.get_str, listed.values)]
    for kind, stated in zip(types, listed.values.values(), strict=True):
        if kind not in supported:
            config.fail(f"the layer type {brief(stated)} is not supported; supported: {', '.join(supported)}")
    return types


def read_layer_types(config: JsonConfig, is_other: Callable[[int], object], other: str = SLIDING) -> list[str]:
    """Returns each layer's type, full or `other`. If the config lists none, `is_other` decides by index."""
    is_listed = "layer_types" in config
    default = [FULL if is_listed or not is_other(index) else other for index in read_layers(config)]
    return listed_layer_types(config, (FULL, other), default)


def windowed(attention: Attention, config: JsonConfig, slides: Callable[[int], object]) -> list[Attention]:
    """Returns each layer's attention, with the config's sliding window in the layers that have one."""
    window = config.get_int("sliding_window") if "sliding_window" in config else None
    types = read_layer_types(config, slides)
    return [attention.with_heads(window=window if kind == SLIDING else None) for kind in types]
