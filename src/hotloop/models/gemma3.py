"""Gemma 3's text model is Gemma 2 with norms on queries and keys, and a separate RoPE for sliding-window layers."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.gemma2 import DEFAULTS, decoder
from hotloop.models.layers.attention import FULL, SLIDING, read_attention, read_layer_types
from hotloop.models.layers.model import Model


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(**DEFAULTS, vocab_size=262208, max_position_embeddings=131072)
    if "attn_logit_softcapping" in config:  # transformers ignores it, so what was meant is unclear
        config.fail("attn_logit_softcapping is not supported for this architecture; it must be null")
    ropes = config.get_object("rope_parameters")
    if ropes.values.keys() - {FULL, SLIDING}:
        ropes.fail(f"it must hold {FULL} and {SLIDING} alone")
    stretched = {**ropes.get_object(FULL).values, **config.get_object("rope_scaling").values}
    full = config.with_defaults(rope_theta=1e6).replace(rope_scaling=None, rope_parameters=stretched)
    local_theta = config.get_positive("rope_local_base_freq", 1e4)
    local = full.replace(rope_theta=local_theta, rope_parameters=ropes.get_object(SLIDING).values)

    epsilon, window = config.get_positive("rms_norm_eps", 1e-6), config.get_int("sliding_window")
    kinds = {
        FULL: read_attention(full).with_heads(norm_epsilon=epsilon),
        SLIDING: read_attention(local).with_heads(norm_epsilon=epsilon, window=window),
    }
    if config.get_bool("use_bidirectional_attention", False):  # EmbeddingGemma's window is shared by both sides.
        kinds[FULL] = kinds[FULL].with_heads(causal=False)
        kinds[SLIDING] = kinds[SLIDING].with_heads(causal=False, window=window // 2 + 1)
    period = config.get_int("sliding_window_pattern", 6)
    return decoder(config, [kinds[kind] for kind in read_layer_types(config, lambda layer: (layer + 1) % period)])
