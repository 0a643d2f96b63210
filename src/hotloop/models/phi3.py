"""Phi-3 and Phi-4: Llama with fused projections, and RoPE that may be long or partial."""

from dataclasses import replace

from hotloop.core.json_config import Document
from hotloop.models.layers.attention import read_attention, windowed
from hotloop.models.layers.mlp import FUSED_GATE, read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder


def build(config: Document) -> Model:
    config = config.over(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    attention = replace(read_attention(_with_long_rope(config), partial_rope=True), fused=True)
    return decoder(config, windowed(attention, config, lambda layer: True), read_mlp(config)).stored(FUSED_GATE)


def _with_long_rope(config: Document) -> Document:
    """The first releases had other names for it."""
    for field in "rope_scaling", "rope_parameters":
        rope = config.section(field)
        if rope.text("rope_type", rope.text("type", "")) in ("su", "yarn"):
            return config.but(**{field: rope.but(rope_type="longrope").values})
    return config
