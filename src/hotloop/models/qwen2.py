"""Qwen2 and Qwen2.5 are Llama with biases on queries, keys and values."""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import Attention, read_attention, windowed
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(max_position_embeddings=32768)
    attention = replace(read_attention(config), bias=True, output_bias=False)
    return decoder(config, late_windows(attention, config), read_mlp(config))


def late_windows(attention: Attention, config: JsonConfig) -> list[Attention]:
    """Returns each layer's attention. Later layers have the sliding window, but only if the config turns it on."""
    if not config.get_bool("use_sliding_window", False):
        return windowed(attention, config.replace(sliding_window=None), lambda _: False)
    first = config.get_int("max_window_layers", 28, minimum=0)
    return windowed(attention, config.with_defaults(sliding_window=4096), lambda layer: layer >= first)
