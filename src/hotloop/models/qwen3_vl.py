"""The text models of Qwen3-VL are Qwen3 and Qwen3 MoE, with other defaults and no sliding window."""

from hotloop.core.json_config import JsonConfig
from hotloop.models import qwen3
from hotloop.models.layers.mlp import EXPERT_STACKS
from hotloop.models.layers.model import Model
from hotloop.models.layers.rope import without_rope_field
from hotloop.weights.rules import rename, transpose


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(hidden_size=4096, intermediate_size=22016, num_hidden_layers=32)
    return qwen3.build(_for_text(config.with_defaults(num_attention_heads=32, num_key_value_heads=32)))


def build_moe(config: JsonConfig) -> Model:
    config = config.with_defaults(hidden_size=2048, intermediate_size=5632, num_hidden_layers=24)
    config = config.with_defaults(num_attention_heads=16, num_key_value_heads=16, norm_topk_prob=True)
    config = config.with_defaults(num_local_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
    if not config.get_bool("norm_topk_prob", True):  # transformers disregards it
        config.fail("norm_topk_prob must be true for this architecture")
    hidden, width = config.get_int("hidden_size"), config.get_int("moe_intermediate_size")
    # The released stacks have a row for each input. As in transformers, a stack's shape tells whether it does.
    return qwen3.build_moe(_for_text(config.replace(norm_topk_prob=True))).with_weight_rules(
        rename(r"experts\.(\w+_proj)$", r"experts.stacked_\1"),
        EXPERT_STACKS,
        transpose(r"stacked_gate_up_proj", unless=(2 * width, hidden)),
        transpose(r"stacked_down_proj", unless=(hidden, width)),
        rename("stacked_", ""),
    )


def _for_text(config: JsonConfig) -> JsonConfig:
    """Text has the same position along all three of an image's axes, so its RoPE is the plain one."""
    config = config.with_defaults(vocab_size=151936, max_position_embeddings=128000, rope_theta=5e5)
    return without_rope_field(config, "mrope_section").replace(use_sliding_window=False, layer_types=None)
