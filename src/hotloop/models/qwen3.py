"""Qwen3 is Llama with a norm on each query and key."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import Attention, read_attention
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder
from hotloop.models.qwen2 import late_windows


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(head_dim=128)
    return decoder(config, normed_attention(config), read_mlp(config))


def normed_attention(config: JsonConfig) -> list[Attention]:
    """Returns each layer's attention, with norms on its queries and keys."""
    attention = read_attention(config.with_defaults(max_position_embeddings=32768))
    return late_windows(attention.with_heads(norm_epsilon=config.get_positive("rms_norm_eps", 1e-6)), config)
