"""Granite MoE is Granite with a mixture of experts in each layer."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.granite import scaled_decoder
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, read_experts
from hotloop.models.layers.model import Model
from hotloop.weights.rules import rename


def build(config: JsonConfig) -> Model:
    experts = read_experts(config.with_defaults(num_local_experts=8, num_experts_per_tok=2))
    return scaled_decoder(config, experts).with_weight_rules(
        rename(r"router(\.layer)?\.", "gate."),
        rename(r"input_linear\.weight$", "experts.gate_up_proj"),
        rename(r"output_linear\.weight$", "experts.down_proj"),
        *EXPERT_LAYOUTS,
    )
