"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from hotloop.core.json_config import Document
from hotloop.models.layers.attention import Attention, read_attention, windowed
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder


def build(config: Document) -> Model:
    config = config.over(max_position_embeddings=32768)
    attention = replace(read_attention(config), bias=True, output_bias=False)
    return decoder(config, late_windows(attention, config), read_mlp(config))


def late_windows(attention: Attention, config: Document) -> list[Attention]:
    """Configs state a window whether or not it is in use."""
    if not config.flag("use_sliding_window", False):
        return windowed(attention, config.but(sliding_window=None), lambda _: False)
    first = config.count("max_window_layers", 28, least=0)
    return windowed(attention, config.over(sliding_window=4096), lambda layer: layer >= first)
