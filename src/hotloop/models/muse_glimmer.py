"""Muse Glimmer has a norm on both sides of each block, and gated attention whose norms have no weights.

By default, every fourth layer has neither a sliding window nor RoPE.
"""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, embed, rms_norm, soft_cap, unweighted_rms_norm
from hotloop.models.gemma2 import read_cap, sandwich_layer
from hotloop.models.layers.attention import Attention, read_attention, windowed
from hotloop.models.layers.mlp import GatedMlp, read_activation
from hotloop.models.layers.model import Model, language_model, predict, read_layers
from hotloop.models.layers.rope import rope_settings
from hotloop.weights.rules import drop, shift


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(vocab_size=202048, hidden_size=6656, intermediate_size=19968, num_hidden_layers=52)
    config = config.with_defaults(num_attention_heads=32, num_key_value_heads=2, head_dim=128, sliding_window=2048)
    config = config.with_defaults(max_position_embeddings=131072, final_logit_softcapping=20)
    epsilon, post_epsilon = config.get_positive("rms_norm_eps", 1e-5), config.get_positive("post_norm_eps", 1e-8)
    mlp = GatedMlp(config.get_int("intermediate_size"), read_activation(config, "hidden_activation"))
    attentions = _read_attentions(config, epsilon)

    w = Weights("model")
    x = embed(w["embed_tokens"], config.get_int("vocab_size"), config.get_int("hidden_size"))
    x = unweighted_rms_norm(x, epsilon)
    for index, attention in enumerate(attentions):
        x = sandwich_layer(x, w["layers"][index], attention, mlp, epsilon, post_epsilon)
    logits = predict(rms_norm(x, w["norm"], epsilon), w["embed_tokens"], config)
    logits = logits * config.get_positive("output_multiplier", 26**-0.5)
    capped = soft_cap(logits, read_cap(config, "final_logit_softcapping"))
    return language_model(capped, attentions[0].rope.context).with_weight_rules(
        drop(r"^(model\.)?vision_(adapter|projection)\."), shift(r"layernorm\.weight$", 1)
    )


def _read_attentions(config: JsonConfig, epsilon: float) -> list[Attention]:
    usual, layers = replace(read_attention(config), gated=True, gate_bias=False), read_layers(config)
    scale = usual.heads.scale * config.get_positive("qk_scale_factor", 3.87)
    usual = usual.with_heads(scale=scale, norm_epsilon=epsilon, has_norm_weights=False)
    is_local, theta = [(layers[-1] - n) % 4 > 0 for n in layers], rope_settings(config).get_positive("rope_theta", 1e4)
    listed = config.get_list("layer_rope_theta", len(layers), [theta * local for local in is_local])
    if any(own not in (0, theta) for own in listed.values.values()):  # transformers reads only whether each is 0
        config.fail(f"each entry of layer_rope_theta must be 0 or rope_theta, which is {theta:g}")
    pairs = zip(windowed(usual, config, is_local.__getitem__), listed.values.values(), strict=True)
    return [own if rotates else own.with_heads(unrotated_dim=own.heads.head_dim) for own, rotates in pairs]
