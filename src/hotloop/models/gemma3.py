"""Gemma 3's text: Gemma 2 with norms on queries and keys, and a RoPE of their own for the windowed layers."""

from hotloop.core.json_config import Document
from hotloop.models.gemma2 import DEFAULTS, decoder
from hotloop.models.layers.attention import FULL, SLIDING, read_attention, read_layer_types
from hotloop.models.layers.model import Model


def build(config: Document) -> Model:
    config = config.over(**DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    if "attn_logit_softcapping" in config:  # transformers ignores it, so what was meant is unclear
        config.refuse("attn_logit_softcapping is not supported for this architecture; it must be null")
    ropes = config.section("rope_parameters")
    if ropes.values.keys() - {FULL, SLIDING}:
        ropes.refuse(f"it must hold {FULL} and {SLIDING} alone")
    stretched = {**ropes.section(FULL).values, **config.section("rope_scaling").values}
    full = config.over(rope_theta=1e6).but(rope_scaling=None, rope_parameters=stretched)
    local_theta = config.positive("rope_local_base_freq", 1e4)
    local = full.but(rope_theta=local_theta, rope_parameters=ropes.section(SLIDING).values)

    epsilon, window = config.positive("rms_norm_eps", 1e-6), config.count("sliding_window")
    kinds = {
        FULL: read_attention(full).with_heads(norm_epsilon=epsilon),
        SLIDING: read_attention(local).with_heads(norm_epsilon=epsilon, window=window),
    }
    period = config.count("sliding_window_pattern", 6)
    return decoder(config, [kinds[kind] for kind in read_layer_types(config, lambda layer: (layer + 1) % period)])
