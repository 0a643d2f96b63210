"""Mixtral is Mistral with a mixture of experts in each layer."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import read_attention, windowed
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, NUMBERED_MLP, read_experts
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(num_key_value_heads=8, num_local_experts=8, num_experts_per_tok=2)
    config = config.with_defaults(max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6)
    attention = windowed(read_attention(config), config, lambda layer: True)
    return decoder(config, attention, read_experts(config)).with_weight_rules(*NUMBERED_MLP, *EXPERT_LAYOUTS)
