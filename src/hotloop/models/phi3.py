"""Phi-3 and Phi-4: Llama with fused projections, and RoPE that may be long or partial."""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import read_attention, windowed
from hotloop.models.layers.mlp import FUSED_GATE, read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    attention = replace(read_attention(_with_long_rope(config), partial_rope=True), fused=True)
    return decoder(config, windowed(attention, config, lambda layer: True), read_mlp(config)).with_weight_rules(
        FUSED_GATE
    )


def _with_long_rope(config: JsonConfig) -> JsonConfig:
    """The first releases had other names for it."""
    for field in "rope_scaling", "rope_parameters":
        rope = config.get_object(field)
        if rope.get_str("rope_type", rope.get_str("type", "")) in ("su", "yarn"):
            return config.replace(**{field: rope.replace(rope_type="longrope").values})
    return config
