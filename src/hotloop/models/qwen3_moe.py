"""Qwen3 MoE is Qwen3 with a mixture of experts in some or all layers."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, read_experts, read_mlp
from hotloop.models.layers.model import Model, read_layers
from hotloop.models.llama import Block, decoder
from hotloop.models.qwen3 import normed_attention


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(num_key_value_heads=4, num_local_experts=128)
    config = config.with_defaults(num_experts_per_tok=8, moe_intermediate_size=768)
    experts = read_experts(config, "moe_intermediate_size", config.get_bool("norm_topk_prob", False))
    listed, step = config.get_list("mlp_only_layers", default=[]), config.get_int("decoder_sparse_step", 1)
    dense = {listed.get_int(name, minimum=0) for name in listed.values}
    mlps: list[Block] = [read_mlp(config) if n in dense or (n + 1) % step else experts for n in read_layers(config)]
    attention = normed_attention(config.replace(max_window_layers=0))  # if this family has a window, all layers have it
    return decoder(config, attention, mlps).with_weight_rules(*EXPERT_LAYOUTS)
