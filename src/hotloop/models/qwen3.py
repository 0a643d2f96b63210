"""Qwen3 is Llama with a norm on each query and key."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import Attention, read_attention
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, read_experts, read_mlp
from hotloop.models.layers.model import Block, Model, read_layers
from hotloop.models.llama import decoder
from hotloop.models.qwen2 import late_windows


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(head_dim=128)
    return decoder(config, _normed_attention(config), read_mlp(config))


def build_moe(config: JsonConfig) -> Model:
    """Builds Qwen3 MoE, which has a mixture of experts in some or all layers."""
    config = config.with_defaults(num_key_value_heads=4, num_local_experts=128)
    config = config.with_defaults(num_experts_per_tok=8, moe_intermediate_size=768)
    experts = read_experts(config, "moe_intermediate_size", config.get_bool("norm_topk_prob", False))
    listed, step = config.get_list("mlp_only_layers", default=[]), config.get_int("decoder_sparse_step", 1)
    dense = {listed.get_int(name, minimum=0) for name in listed.values}
    mlps: list[Block] = [read_mlp(config) if n in dense or (n + 1) % step else experts for n in read_layers(config)]
    attention = _normed_attention(config.replace(max_window_layers=0))  # if there is a window, all layers have it
    return decoder(config, attention, mlps).with_weight_rules(*EXPERT_LAYOUTS)


def _normed_attention(config: JsonConfig) -> list[Attention]:
    """Returns each layer's attention, with norms on its queries and keys."""
    attention = read_attention(config.with_defaults(max_position_embeddings=32768))
    return late_windows(attention.with_heads(norm_epsilon=config.get_positive("rms_norm_eps", 1e-6)), config)
