"""Nomic BERT is a post-norm encoder with RoPE and a gated MLP.

Its releases name their fields as GPT-2 does, and transformers' own checkpoints as BERT does.
"""

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, embed_segments, layer_norm, look_up
from hotloop.graph.ops import Tensor
from hotloop.models.layers.attention import read_attention
from hotloop.models.layers.encoder import encoder, first_token_head, post_norm
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Model, read_layers
from hotloop.weights.rules import drop, rename, split

_OLD_FIELDS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "max_position_embeddings": "max_trained_positions",
}
# The releases' own code has these switches. Only these values of them describe this architecture.
_FIXED = {"activation_function": "swiglu", "rotary_emb_fraction": 1, "moe_every_n_layers": 0}
_OFF = "prenorm", "rotary_emb_interleaved", "use_rms_norm", "parallel_block", "causal", "rotary_emb_scale_base"
_OLD_TENSORS = {
    r"^(nomic_)?bert\.": "",
    r"^encoder\.layers": "layers",
    r"^emb_ln": "embeddings.LayerNorm",
    r"attn\.out_proj": "self_attn.o_proj",
    r"fc11": "up_proj",
    r"fc12": "gate_proj",
    r"fc2": "down_proj",
    r"norm1": "post_attention_layernorm",
    r"norm2": "post_mlp_layernorm",
}


def build(config: JsonConfig) -> Model:
    for name, value in (_FIXED | dict.fromkeys(_OFF, False)).items():
        if name in config and config.values[name] != value:
            config.fail(f"{name} of {brief(config.values[name])} is not supported for this architecture")
    config = config.with_defaults(**{new: config.values[old] for new, old in _OLD_FIELDS.items() if old in config})
    config = config.with_defaults(rope_theta=1000.0)
    rope = config.get_object("rope_parameters")
    if rope.values.get("rope_type") == "dynamic":  # That changes nothing within the trained context.
        config = config.replace(rope_parameters={"rope_theta": rope.values.get("rope_theta")})
    width, epsilon = config.get_int("hidden_size"), config.get_positive("layer_norm_eps", 1e-12)
    attention, mlp = read_attention(config).with_heads(causal=False), read_mlp(config)

    def layer(x: Tensor, w: Weights) -> Tensor:
        x = post_norm(x, attention(x, w["self_attn"]), w["post_attention_layernorm"], epsilon)
        return post_norm(x, mlp(x, w["mlp"]), w["post_mlp_layernorm"], epsilon)

    w = Weights("embeddings")
    x = look_up(w["word_embeddings"], config.get_int("vocab_size"), width)
    x = x + embed_segments(w["token_type_embeddings"], config.get_int("type_vocab_size", 2), width)
    x = layer_norm(x, w["LayerNorm"], epsilon)
    for index in read_layers(config):
        x = layer(x, Weights("layers")[index])
    rules = [rename(old, new) for old, new in _OLD_TENSORS.items()]
    rules += [drop(r"\.inv_freq$"), split(r"attn\.Wqkv", "self_attn.{}_proj", 3)]
    rules += [rename(rf"\.{n}_proj", f".{name}_proj") for n, name in enumerate("qkv")]
    head = first_token_head(Weights("pooler.dense"), "tanh", Weights("classifier"))
    return encoder(config, x, attention.rope.context, head, *rules)
