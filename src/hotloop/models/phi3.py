"""Phi-3 and Phi-4 are Llama with fused projections, and with a RoPE that may be LongRoPE or partial."""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import read_attention, windowed
from hotloop.models.layers.mlp import FUSED_GATE, read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(max_position_embeddings=4096, original_max_position_embeddings=4096)
    config = config.with_defaults(rms_norm_eps=1e-5)
    attention = replace(read_attention(_with_long_rope(config), partial_rope=True), fused=True)
    attentions = windowed(attention, config, lambda layer: True)
    return decoder(config, attentions, read_mlp(config)).with_weight_rules(FUSED_GATE)


def _with_long_rope(config: JsonConfig) -> JsonConfig:
    """Renames the RoPE types "su" and "yarn", which the first releases used for LongRoPE."""
    for field in "rope_scaling", "rope_parameters":
        rope = config.get_object(field)
        if rope.get_str("rope_type", rope.get_str("type", "")) in ("su", "yarn"):
            return config.replace(**{field: rope.replace(rope_type="longrope").values})
    return config
