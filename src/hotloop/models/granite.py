"""Granite is Llama with multipliers on its embeddings, attention scores, residuals and logits."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import read_attention
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import Block, decoder


def build(config: JsonConfig) -> Model:
    return scaled_decoder(config, read_mlp(config))


def scaled_decoder(config: JsonConfig, mlp: Block) -> Model:
    """Builds Granite's decoder around a dense or mixture-of-experts feed-forward block."""
    return decoder(
        config,
        read_attention(config).with_heads(scale=config.get_positive("attention_multiplier", 1)),
        mlp,
        embedding_scale=config.get_positive("embedding_multiplier", 1),
        residual_scale=config.get_positive("residual_multiplier", 1),
        logit_scale=1 / config.get_positive("logits_scaling", 1),
    )
