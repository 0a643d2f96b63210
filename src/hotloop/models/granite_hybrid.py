"""Granite 4 is Granite with Mamba-2 in place of some attention, and with an MLP beside any experts."""

from dataclasses import replace

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.models.granite import GRANITE_EXPERTS, scaled_decoder
from hotloop.models.layers.attention import FULL, LINEAR, listed_layer_types, read_attention, read_unrotated_attention
from hotloop.models.layers.mamba import Mamba, MambaFields, read_mamba
from hotloop.models.layers.mlp import GatedMlp, read_activation, read_experts
from hotloop.models.layers.model import Block, Model, read_layers
from hotloop.weights.rules import rename

_SIZES = "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"
_FIELDS = MambaFields(*_SIZES, "mamba_conv_bias", "mamba_proj_bias", "hidden_act", "rms_norm_eps")


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(vocab_size=32000, hidden_size=4096, intermediate_size=11008, num_hidden_layers=32)
    config = config.with_defaults(num_attention_heads=32, num_local_experts=8, num_experts_per_tok=2, rms_norm_eps=1e-6)
    config = config.with_defaults(layer_types=config.values.get("layers_block_type"))  # an older name
    types = listed_layer_types(config, (FULL, LINEAR), [LINEAR for _ in read_layers(config)])
    if (positions := config.get_str("position_embedding_type", "nope")) not in ("nope", "rope"):
        config.fail(f"position_embedding_type {brief(positions)} is not supported; supported: nope, rope")
    attention = read_attention(config) if positions == "rope" else read_unrotated_attention(config)
    mamba = _read_mamba(config) if LINEAR in types else None

    mlp: Block = GatedMlp(config.get_int("shared_intermediate_size", 1024), read_activation(config))
    place = ".mlp."
    if config.get_int("num_local_experts", minimum=0):
        mlp, place = replace(read_experts(config), shared=mlp), ".mlp.shared_experts."
    mixers: list[Block] = [mamba if mamba and kind == LINEAR else attention for kind in types]
    return scaled_decoder(config, mixers, mlp).with_weight_rules(
        rename(r"\.shared_mlp\.input_linear\.", f"{place}gate_up_proj."),
        rename(r"\.shared_mlp\.output_linear\.", f"{place}down_proj."),
        rename(r"\.mamba\.", ".self_attn."),
        *GRANITE_EXPERTS,
        *(mamba.layouts if mamba else ()),
    )


def _read_mamba(config: JsonConfig) -> Mamba:
    config = config.with_defaults(mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256, mamba_d_conv=4)
    width = round(config.get_positive("mamba_expand", 2) * config.get_int("hidden_size"))
    if config.values.get("mamba_d_head", "auto") == "auto":
        config = config.replace(mamba_d_head=width // config.get_int("mamba_n_heads"))
    if (mamba := read_mamba(config, _FIELDS)).heads.width != width:
        config.fail(f"mamba_n_heads times mamba_d_head must equal mamba_expand times hidden_size, which is {width}")
    return mamba
