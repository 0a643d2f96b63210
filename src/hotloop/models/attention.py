"""Attention with rotary positions, as most families have it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hotloop.core.documents import Document
from hotloop.core.errors import brief
from hotloop.graph.functions import Weights, attend, linear, linears
from hotloop.graph.ops import Tensor
from hotloop.kernels.heads import Heads
from hotloop.models.model import read_layers
from hotloop.models.rope import Rope, read_rope

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Attention:
    heads: Heads
    rope: Rope
    bias: bool = False
    output_bias: bool = False
    fused: bool = False  # whether queries, keys and values come from one tensor

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        heads = self.heads
        queries, kv = heads.queries * heads.size, heads.kv * heads.size
        apart = {w["q_proj"]: queries, w["k_proj"]: kv, w["v_proj"]: kv}
        qkv = linears(x, {w["qkv_proj"]: heads.qkv_width} if self.fused else apart, self.bias)
        norms = [w["q_norm"], w["k_norm"]] if heads.norm_epsilon else []
        angles = self.rope.angles if heads.rotated else None
        return linear(attend(qkv, angles, heads, norms=norms), w["o_proj"], x.width, self.output_bias)

    def with_heads(self, **changes: Any) -> "Attention":
        return replace(self, heads=replace(self.heads, **changes))


def read_attention(config: Document, partial_rope: bool = False) -> Attention:
    queries = config.count("num_attention_heads", most=4096)
    kv = config.count("num_key_value_heads", queries)
    size = config.count("head_dim", config.count("hidden_size") // queries, most=1024)
    if queries % kv:
        config.refuse(f"num_attention_heads ({queries}) is not a multiple of num_key_value_heads ({kv})")
    if size % 2:
        config.refuse(f"head_dim must be even, not {size}")
    rope, bias = read_rope(config, size, partial_rope), config.flag("attention_bias", False)
    return Attention(Heads(queries, kv, size, size**-0.5, unrotated=size - rope.angles.width), rope, bias, bias)


def read_layer_types(config: Document, slides: Callable[[int], object]) -> list[str]:
    """`slides` is the family's rule by a layer's number, for configs that do not list the types."""
    layers = read_layers(config)
    if "layer_types" not in config:
        return [SLIDING if slides(index) else FULL for index in layers]
    listed = config.items("layer_types", len(layers))
    for name in listed.values:
        if listed.text(name) not in (SLIDING, FULL):
            config.refuse(f"the layer type {brief(listed.text(name))} is not supported; supported: {FULL}, {SLIDING}")
    return list(listed.values.values())


def windowed(attention: Attention, config: Document, slides: Callable[[int], object]) -> list[Attention]:
    """For each layer."""
    window = config.count("sliding_window") if "sliding_window" in config else None
    return [
        attention.with_heads(window=window if kind == SLIDING else None) for kind in read_layer_types(config, slides)
    ]
