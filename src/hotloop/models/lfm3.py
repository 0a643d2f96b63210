"""LFM3 is LFM2 with sliding windows in some layers, a gate on each attention head, and a norm after each block."""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import rms_norm
from hotloop.models.layers.attention import CONV, FULL, SLIDING, Attention, listed_layer_types, read_attention
from hotloop.models.layers.mlp import GatedMlp
from hotloop.models.layers.model import Block, Model, read_layers
from hotloop.models.layers.short_conv import read_short_conv
from hotloop.models.lfm2 import LLAMA_NAMES, as_llama
from hotloop.models.llama import decoder
from hotloop.weights.rules import rename

_ROPES = {SLIDING: {"rope_theta": 1e4}, FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5}}


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(vocab_size=128000, hidden_size=2048, num_hidden_layers=24, sliding_window=256)
    config = as_llama(config.with_defaults(num_attention_heads=16, num_key_value_heads=4, head_dim=128))
    usual = [FULL if n % 4 == 2 else SLIDING if n and n % 4 == 0 else CONV for n in read_layers(config)]
    types, epsilon = listed_layer_types(config, (FULL, SLIDING, CONV), usual), config.get_positive("rms_norm_eps")
    attentions = {kind: _read_attention(config, kind) for kind in (FULL, SLIDING) if kind in types}
    conv = read_short_conv(config, kernel_size=7)

    def normed(block: Block) -> Block:
        is_normed = config.get_bool("use_sandwich_norm", True)
        return (lambda x, w: rms_norm(block(x, w), w["post_norm"], epsilon)) if is_normed else block

    mlp = normed(GatedMlp(config.get_int("intermediate_size", 7680), "silu"))
    model = decoder(config, [normed(attentions.get(kind) or conv) for kind in types], mlp)
    context = min((own.rope.context for own in attentions.values()), default=model.context)
    return replace(model, context=context).with_weight_rules(
        rename(r"\.post_operator_norm\.", ".self_attn.post_norm."),
        rename(r"\.post_ffn_norm\.", ".mlp.post_norm."),
        rename(r"\.g_proj\.", ".gate_proj."),
        *LLAMA_NAMES,
        *conv.layouts,
    )


def _read_attention(config: JsonConfig, kind: str) -> Attention:
    ropes = config.get_object("rope_parameters").values or _ROPES
    if config.values.get("rope_scaling") or ropes.keys() - _ROPES.keys() or not ropes.get(kind):
        config.fail(f"RoPE must be given in rope_parameters, under {FULL} and {SLIDING} alone")
    attention = read_attention(config.replace(rope_parameters=ropes[kind])).with_heads(
        window=config.get_int("sliding_window") if kind == SLIDING else None,
        norm_epsilon=config.get_positive("rms_norm_eps"),
    )
    return replace(attention, gates_heads=config.get_bool("use_attention_gate", True))
