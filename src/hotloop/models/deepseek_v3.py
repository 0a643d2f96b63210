"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash have latent attention, and grouped experts in all but the first layers."""

from collections.abc import Sequence
from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import listed_layer_types
from hotloop.models.layers.grouped_experts import read_grouped_experts
from hotloop.models.layers.latent_attention import read_latent_attention
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, read_mlp
from hotloop.models.layers.model import Block, Model, read_layers
from hotloop.models.llama import decoder
from hotloop.weights.rules import MAX_LAYERS, drop


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(vocab_size=129280, hidden_size=7168, intermediate_size=18432, num_hidden_layers=61)
    config = config.with_defaults(num_attention_heads=128, q_lora_rank=1536, qk_nope_head_dim=128, v_head_dim=128)
    config = config.with_defaults(n_routed_experts=config.get_int("num_local_experts", 256), num_experts_per_tok=8)
    config = config.with_defaults(n_group=8, topk_group=4, moe_intermediate_size=2048, routed_scaling_factor=2.5)
    dense = config.get_int("first_k_dense_replace", 3, minimum=0)
    return _decoder(config.with_defaults(max_position_embeddings=4096), [n < dense for n in read_layers(config)])


def build_glm(config: JsonConfig) -> Model:
    config = config.with_defaults(vocab_size=154880, hidden_size=2048, intermediate_size=10240, num_hidden_layers=47)
    config = config.with_defaults(num_attention_heads=20, q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256)
    config = config.with_defaults(n_routed_experts=config.get_int("num_local_experts", 64), num_experts_per_tok=4)
    config = config.with_defaults(moe_intermediate_size=1536, routed_scaling_factor=1.8)
    config = config.with_defaults(max_position_embeddings=202752, rms_norm_eps=1e-5)
    dense = config.get_int("first_k_dense_replace", 1, minimum=0)
    usual = ["dense" if n < dense else "sparse" for n in read_layers(config)]
    types = listed_layer_types(config, ("dense", "sparse"), usual, "mlp_layer_types")
    return _decoder(config, [kind == "dense" for kind in types])


def _decoder(config: JsonConfig, is_dense: Sequence[bool]) -> Model:
    config = config.with_defaults(kv_lora_rank=512, n_shared_experts=1, norm_topk_prob=True)
    config = config.replace(norm_topk_prob=config.get_bool("norm_topk_prob", False))  # null is false
    config.get_int("moe_layer_freq", 1, maximum=1)  # transformers disregards it
    attention, mlp = read_latent_attention(config), read_mlp(config)
    mlps: list[Block] = [mlp if dense else read_grouped_experts(config, mlp.activation) for dense in is_dense]
    # Multi-token prediction layers, which only draft tokens, are numbered on from the model's own.
    drafting = config.get_int("num_mtp_layers", 1, MAX_LAYERS, minimum=0)
    drafting = config.get_int("num_nextn_predict_layers", drafting, MAX_LAYERS, minimum=0)
    unused = [drop(rf"^model\.layers\.{len(mlps) + n}\.") for n in range(drafting)]
    model = replace(decoder(config, attention, mlps), context=attention.rope.context)
    return model.with_weight_rules(*unused, *attention.layouts, *EXPERT_LAYOUTS)
