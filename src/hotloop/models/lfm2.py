"""LFM2 is Llama with a norm on each query and key, and a gated short convolution in place of most attention."""

from collections.abc import Sequence
from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.kernels.moe import Gating
from hotloop.models.layers.attention import CONV, FULL, listed_layer_types, read_attention
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, NUMBERED_MLP, GatedMlp, read_experts, read_scale
from hotloop.models.layers.model import Block, Model, architecture_of, read_layers
from hotloop.models.layers.short_conv import read_short_conv
from hotloop.models.llama import decoder
from hotloop.weights.rules import rename

LLAMA_NAMES = (
    rename(r"^(model\.)?embedding_norm\.", "model.norm."),
    rename(r"\.operator_norm\.", ".input_layernorm."),
    rename(r"\.ffn_norm\.", ".post_attention_layernorm."),
    rename(r"\.feed_forward\.", ".mlp."),
    rename(r"_layernorm(?<=\.[qk]_layernorm)", "_norm"),
    rename(r"(?<=\d\.)conv\.", "self_attn."),
    rename(r"\.out_proj\.", ".o_proj."),
    *NUMBERED_MLP,
)
_DEFAULTS = {"vocab_size": 65536, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(hidden_size=2560, intermediate_size=12288, block_ffn_dim_multiplier=1.0)
    width = config.get_int("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.get_bool("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if "block_ffn_dim_multiplier" in config:
            width = int(width * config.get_positive("block_ffn_dim_multiplier"))
            width += -width % config.get_int("block_multiple_of", 256)
    if not 0 < width <= 2**24:
        config.fail(f"block_auto_adjust_ff_dim gives an MLP of width {width}; check intermediate_size")
    return _decoder(config, GatedMlp(width, "silu"))


def build_moe(config: JsonConfig) -> Model:
    """Builds LFM2 MoE, whose experts are chosen by their sigmoid scores plus a bias, in all but the first layers."""
    config = config.with_defaults(**_DEFAULTS, hidden_size=2048, moe_intermediate_size=1792)
    config = config.with_defaults(num_experts=32, num_experts_per_tok=4).replace(hidden_act="silu")
    gating = Gating("sigmoid", config.get_bool("use_expert_bias", True), epsilon=1e-6, scale=read_scale(config))
    experts = read_experts(config, "moe_intermediate_size", config.get_bool("norm_topk_prob", True))
    dense, sparse = GatedMlp(config.get_int("intermediate_size", 7168), "silu"), replace(experts, gating=gating)
    first_sparse = config.get_int("num_dense_layers", 2, minimum=0)
    model = _decoder(config, [dense if layer < first_sparse else sparse for layer in read_layers(config)])
    bias = rename(r"\.expert_bias$", ".gate.e_score_correction_bias")
    return replace(model, rules=(*model.rules, bias, *EXPERT_LAYOUTS))


def as_llama(config: JsonConfig) -> JsonConfig:
    """Returns the config with Llama's names for the fields that all LFM models have."""
    if "Bidirectional" in architecture_of(config):
        config.fail("architectures names a bidirectional model, which is not supported")
    for name in "use_pos_enc", "block_use_swiglu":  # transformers disregards these
        if not config.get_bool(name, True):
            config.fail(f"{name} must be true for this architecture")
    tied = config.get_bool("tie_embedding", config.get_bool("tie_word_embeddings", True))
    config = config.with_defaults(max_position_embeddings=128000, rope_theta=1e6)
    return config.replace(rms_norm_eps=config.get_positive("norm_eps", 1e-5), tie_word_embeddings=tied)


def _decoder(config: JsonConfig, mlp: Block | Sequence[Block]) -> Model:
    config = as_llama(config.with_defaults(**_DEFAULTS))
    attention = read_attention(config).with_heads(norm_epsilon=config.get_positive("rms_norm_eps"))
    conv, layers = read_short_conv(config, kernel_size=3), read_layers(config)
    listed = config.get_list("full_attn_idxs", default=list(layers))
    attending = {listed.get_int(name, minimum=0) for name in listed.values}
    types = listed_layer_types(config, (FULL, CONV), [FULL if layer in attending else CONV for layer in layers])
    mixers: list[Block] = [attention if kind == FULL else conv for kind in types]
    return decoder(config, mixers, mlp).with_weight_rules(*LLAMA_NAMES, *conv.layouts)
