"""Mistral is Llama with a sliding window."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import read_attention, windowed
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return decoder(config, windowed(read_attention(config), config, lambda layer: True), read_mlp(config))
