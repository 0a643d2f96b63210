"""Describes the GGUF files of DeepSeek V3, Kimi K2 and GLM-4.7-Flash, which llama.cpp calls `deepseek2`.

Newer files hold `kv_b_proj` in two halves, as absorbed attention needs it, and state the latent's sizes as those of a
head. Older files hold it whole.
"""

import math
from dataclasses import replace

from hotloop.weights.gguf.architecture import Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import decoder_fields, expert_fields
from hotloop.weights.gguf.architectures.hybrid import main_layers
from hotloop.weights.gguf.architectures.llama import GRANITE_NAMES
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import Named, Rule
from hotloop.weights.tensors import StoredTensor

_NAMES = GRANITE_NAMES | {f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "k_b", "v_b", "kv_b")}
_NAMES |= {
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_SIGMOID = 2  # as expert_gating_func


def _config(keys: Keys, tensors: Tensors) -> Config:
    (layers, _), rotated = main_layers(keys, tensors), keys.get_int("rope.dimension_count")
    config = decoder_fields(keys, tensors, head_size=rotated)
    latent, ending = keys.get_int("attention.kv_lora_rank"), ""
    if keys.take("attention.key_length_mla"):
        keys.expect("attention.key_length", latent + rotated)
        keys.expect("attention.value_length", latent)
        ending = "_mla"
    for layer in range(layers):
        if f"blk.{layer}.attn_k_b.weight" in tensors:  # Some files have both forms.
            tensors.pop(f"blk.{layer}.attn_kv_b.weight", None)
    rope = config["rope_scaling"] or {}
    # The converter stores a tenth of mscale_all_dim. As in llama.cpp, mscale is taken to be the same.
    if rope.get("rope_type") == "yarn" and (tenth := keys.positive_if_set("rope.scaling.yarn_log_multiplier")):
        rope["mscale_all_dim"] = round(10 * tenth, 6)
        rope["attention_factor"] /= 1 + 0.1 * math.log(max(rope["factor"], 1))
    fields = {
        "model_type": "deepseek_v3",
        "num_hidden_layers": layers,
        "num_key_value_heads": config["num_attention_heads"],
        "attention_bias": "blk.0.attn_kv_a_mqa.bias" in tensors,
        "q_lora_rank": keys.int_if_set("attention.q_lora_rank"),
        "kv_lora_rank": latent,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": keys.get_int(f"attention.key_length{ending}", minimum=rotated + 1) - rotated,
        "v_head_dim": keys.get_int(f"attention.value_length{ending}"),
        "num_nextn_predict_layers": 0,
    }
    return config | fields | _experts(keys, tensors)


def _experts(keys: Keys, tensors: Tensors) -> Config:
    experts, groups = expert_fields(keys), keys.int_if_set("expert_group_count") or 1
    if experts and not any(".exp_probs_b." in name for name in tensors):
        keys.metadata.fail("tensor exp_probs_b is missing, as in DeepSeek V2, whose routing is not supported")
    keys.expect("expert_gating_func", _SIGMOID)  # GLM's files may lack it.
    return experts | {
        "first_k_dense_replace": keys.int_if_set("leading_dense_block_count") or 0,
        "moe_intermediate_size": keys.get_int("expert_feed_forward_length"),
        "n_shared_experts": keys.int_if_set("expert_shared_count") or 0,
        "norm_topk_prob": keys.get_bool("expert_weights_norm", False),
        "routed_scaling_factor": keys.positive_if_set("expert_weights_scale") or 1.0,
        "n_group": groups,
        "topk_group": keys.int_if_set("expert_group_used_count", maximum=groups) or groups,
    }


def _stack_heads(name: str, tensor: StoredTensor) -> Named:
    return [(name, replace(tensor, shape=(math.prod(tensor.shape[:-1]), *tensor.shape[-1:])))]


DEEPSEEK2 = GgufArchitecture(_config, _NAMES, lambda config: [Rule(r"\.[kv]_b_proj\.weight$", _stack_heads)])
