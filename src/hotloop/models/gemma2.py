"""Gemma 2 has a norm on both sides of each block, a sliding window in every other layer, and soft caps."""

from collections.abc import Sequence

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, embed, rms_norm, soft_cap
from hotloop.graph.ops import Tensor
from hotloop.models.layers.attention import Attention, read_attention, windowed
from hotloop.models.layers.mlp import GatedMlp, read_activation
from hotloop.models.layers.model import Model, language_model, predict
from hotloop.weights.rules import shift

# Saved configs leave out what equals these.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(**DEFAULTS, vocab_size=256000, max_position_embeddings=8192)
    config = config.with_defaults(attn_logit_softcapping=50, final_logit_softcapping=30)
    attention = read_attention(config).with_heads(soft_cap=read_cap(config, "attn_logit_softcapping"))
    return decoder(config, windowed(attention, config, lambda layer: layer % 2 == 0))


def read_cap(config: JsonConfig, name: str) -> float | None:
    """Returns the soft cap in a field, or None if there is none."""
    return config.get_positive(name) if name in config else None


def sandwich_layer(
    x: Tensor, w: Weights, attention: Attention, mlp: GatedMlp, epsilon: float, post_epsilon: float
) -> Tensor:
    """Applies attention and then the MLP, each with a norm before it and another after it."""
    h = attention(rms_norm(x, w["input_layernorm"], epsilon), w["self_attn"])
    x = x + rms_norm(h, w["post_attention_layernorm"], post_epsilon)
    h = mlp(rms_norm(x, w["pre_feedforward_layernorm"], epsilon), w["mlp"])
    return x + rms_norm(h, w["post_feedforward_layernorm"], post_epsilon)


def decoder(config: JsonConfig, attentions: Sequence[Attention]) -> Model:
    """Builds the decoder that Gemma 2 and Gemma 3 share, given each layer's attention."""
    width, epsilon = config.get_int("hidden_size"), config.get_positive("rms_norm_eps", 1e-6)
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    mlp = GatedMlp(config.get_int("intermediate_size"), activation)
    scale = config.get_positive("query_pre_attn_scalar") ** -0.5

    w = Weights("model")
    x = embed(w["embed_tokens"], config.get_int("vocab_size"), width) * width**0.5
    for index, attention in enumerate(attentions):
        x = sandwich_layer(x, w["layers"][index], attention.with_heads(scale=scale), mlp, epsilon, epsilon)
    logits = predict(rms_norm(x, w["norm"], epsilon), w["embed_tokens"], config)
    capped = soft_cap(logits, read_cap(config, "final_logit_softcapping"))
    return language_model(capped, config.get_int("max_position_embeddings")).with_weight_rules(
        shift(r"norm\.weight$", 1)
    )
