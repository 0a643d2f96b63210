"""Llama, and the many models that share its architecture."""

from hotloop.core.documents import Document
from hotloop.graph.functions import Weights, embed, logits, rms_norm, rotation
from hotloop.graph.ops import Tensor
from hotloop.models.blocks import Model, attention, gated_mlp, read_activation, read_heads
from hotloop.models.rope import read_rope


def build(config: Document) -> Model:
    vocabulary = config.count("vocab_size")
    heads, epsilon = read_heads(config), config.positive("rms_norm_eps", 1e-6)
    mlp_width, activation = config.count("intermediate_size"), read_activation(config, "silu")
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    tied = config.flag("tie_word_embeddings", False)
    rope, context = read_rope(config, heads.size, config.count("max_position_embeddings", 2048))
    angles = rotation(rope)

    def layer(x: Tensor, w: Weights) -> Tensor:
        x = x + attention(rms_norm(x, w["input_layernorm"], epsilon), w["self_attn"], angles, heads, attention_bias)
        h = rms_norm(x, w["post_attention_layernorm"], epsilon)
        return x + gated_mlp(h, w["mlp"], mlp_width, activation, mlp_bias)

    w = Weights("model")
    x = embed(w["embed_tokens"], vocabulary, config.count("hidden_size"))
    for index in range(config.count("num_hidden_layers", most=1024)):
        x = layer(x, w["layers"][index])
    output = logits(rms_norm(x, w["norm"], epsilon), w["embed_tokens"] if tied else Weights("lm_head"), vocabulary)
    names = "model.embed_tokens.weight", "lm_head.weight"
    return Model(output, context, unused=("rotary_emb.inv_freq",), tied=names if tied else None)
