"""Qwen3-Next computes as Qwen3.5 MoE does, but stores a delta-rule layer's projections together for each key head."""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.models import qwen3_5
from hotloop.models.layers.gated_delta import read_delta
from hotloop.models.layers.model import Model
from hotloop.weights.rules import collect


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(vocab_size=151936, num_hidden_layers=48, num_experts=512, num_experts_per_tok=10)
    heads = read_delta(config).heads
    key, values = heads.key_size, heads.group * heads.value_size
    return replace(qwen3_5.build_moe(config), mtp=None).with_weight_rules(
        collect("in_proj_qkvz", heads.keys, {"in_proj_qkv": (key, key, values), "in_proj_z": (values,)}),
        collect("in_proj_ba", heads.keys, {"in_proj_b": (heads.group,), "in_proj_a": (heads.group,)}),
    )
