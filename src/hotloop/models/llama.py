"""Llama is a pre-norm decoder with RoPE and a gated MLP. Most other families are this decoder with other blocks."""

from collections.abc import Sequence

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, embed, rms_norm
from hotloop.graph.ops import Tensor
from hotloop.models.layers.attention import Attention, read_attention
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Block, Model, language_model, predict, read_layers


def build(config: JsonConfig) -> Model:
    return decoder(config, read_attention(config), read_mlp(config))


def decoder(
    config: JsonConfig,
    attention: Block | Sequence[Block],
    mlp: Block | Sequence[Block],
    embedding_scale: float = 1,
    residual_scale: float = 1,
    logit_scale: float = 1,
) -> Model:
    """Builds Llama's decoder. `attention` and `mlp` are each one block for all layers, or a block for each layer."""
    epsilon, layers = config.get_positive("rms_norm_eps", 1e-6), read_layers(config)
    attentions = attention if isinstance(attention, Sequence) else [attention for _ in layers]
    mlps = mlp if isinstance(mlp, Sequence) else [mlp for _ in layers]

    def layer(x: Tensor, w: Weights, attention: Block, mlp: Block) -> Tensor:
        x = x + attention(rms_norm(x, w["input_layernorm"], epsilon), w["self_attn"]) * residual_scale
        return x + mlp(rms_norm(x, w["post_attention_layernorm"], epsilon), w["mlp"]) * residual_scale

    w = Weights("model")
    x = embed(w["embed_tokens"], config.get_int("vocab_size"), config.get_int("hidden_size")) * embedding_scale
    for index in layers:
        x = layer(x, w["layers"][index], attentions[index], mlps[index])
    logits = predict(rms_norm(x, w["norm"], epsilon), w["embed_tokens"], config) * logit_scale
    contexts = (own.rope.context for own in attentions if isinstance(own, Attention))
    return language_model(logits, next(contexts, config.get_int("max_position_embeddings", 2048)))
