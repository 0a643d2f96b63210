"""Granite is Llama with multipliers on its embeddings, attention scores, residuals and logits."""

from collections.abc import Sequence

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import Attention, read_attention
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, read_experts, read_mlp
from hotloop.models.layers.model import Block, Model, read_layers
from hotloop.models.llama import decoder
from hotloop.weights.rules import rename

GRANITE_EXPERTS = (
    rename(r"router(\.layer)?\.", "gate."),
    rename(r"input_linear\.weight$", "experts.gate_up_proj"),
    rename(r"output_linear\.weight$", "experts.down_proj"),
    *EXPERT_LAYOUTS,
)


def build(config: JsonConfig) -> Model:
    return scaled_decoder(config, [read_attention(config)] * len(read_layers(config)), read_mlp(config))


def build_moe(config: JsonConfig) -> Model:
    """Builds Granite MoE, which has a mixture of experts in each layer."""
    experts = read_experts(config.with_defaults(num_local_experts=8, num_experts_per_tok=2))
    attentions = [read_attention(config)] * len(read_layers(config))
    return scaled_decoder(config, attentions, experts).with_weight_rules(*GRANITE_EXPERTS)


def scaled_decoder(config: JsonConfig, mixers: Sequence[Block], mlp: Block) -> Model:
    """Builds Granite's decoder around a feed-forward block, and each layer's attention or what replaces it."""
    scale = config.get_positive("attention_multiplier", 1)
    return decoder(
        config,
        [own.with_heads(scale=scale) if isinstance(own, Attention) else own for own in mixers],
        mlp,
        embedding_scale=config.get_positive("embedding_multiplier", 1),
        residual_scale=config.get_positive("residual_multiplier", 1),
        logit_scale=1 / config.get_positive("logits_scaling", 1),
    )
