"""Granite is Llama with multipliers on its embeddings, attention scores, residuals and logits."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import read_attention
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, read_experts, read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.llama import Block, decoder
from hotloop.weights.rules import rename


def build(config: JsonConfig) -> Model:
    return _scaled_decoder(config, read_mlp(config))


def build_moe(config: JsonConfig) -> Model:
    """Builds Granite MoE, which has a mixture of experts in each layer."""
    experts = read_experts(config.with_defaults(num_local_experts=8, num_experts_per_tok=2))
    return _scaled_decoder(config, experts).with_weight_rules(
        rename(r"router(\.layer)?\.", "gate."),
        rename(r"input_linear\.weight$", "experts.gate_up_proj"),
        rename(r"output_linear\.weight$", "experts.down_proj"),
        *EXPERT_LAYOUTS,
    )


def _scaled_decoder(config: JsonConfig, mlp: Block) -> Model:
    """Builds Granite's decoder around a dense or mixture-of-experts feed-forward block."""
    return decoder(
        config,
        read_attention(config).with_heads(scale=config.get_positive("attention_multiplier", 1)),
        mlp,
        embedding_scale=config.get_positive("embedding_multiplier", 1),
        residual_scale=config.get_positive("residual_multiplier", 1),
        logit_scale=1 / config.get_positive("logits_scaling", 1),
    )
