"""The fields of config.json that most GGUF architectures give in the same keys."""

from typing import Any

from hotloop.weights.gguf.architectures.rope import rope_fields
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import MAX_LAYERS
from hotloop.weights.tensors import StoredTensor

Config = dict[str, Any]
Tensors = dict[str, StoredTensor]  # by their GGUF names


def decoder_fields(keys: Keys, tensors: Tensors, mlp_width: int = 0, kv_heads: int = 0) -> Config:
    """What all but GPT-2 have. An architecture whose keys for them are unusual gives the last two itself."""
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    head_size, context = keys.count("attention.key_length", hidden // heads), keys.count("context_length")
    keys.expect("attention.value_length", head_size)
    return rope_fields(keys, tensors, head_size, context) | {
        "hidden_size": hidden,
        "intermediate_size": mlp_width or keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count", most=MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or keys.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "hidden_act": "silu",
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "sliding_window": None,
    }


def expert_fields(keys: Keys, required: bool = False) -> Config:
    """Empty for a dense model."""
    experts = keys.count("expert_count") if required else keys.count_if_set("expert_count")
    if not experts:
        return {}
    return {"num_local_experts": experts, "num_experts_per_tok": keys.count("expert_used_count", most=experts)}


def window_types(keys: Keys, layers: int, period: int) -> list[str]:
    """Unless the file lists them or has a period of its own, one layer in that many is global."""
    name = "attention.sliding_window_pattern"
    if isinstance(stated := keys.take(name), list):
        sliding = keys.flags(name, layers)
    else:
        period = 0 if stated == 0 else keys.count(name, period)
        sliding = [not period or (index + 1) % period > 0 for index in range(layers)]
    return ["sliding_attention" if slides else "full_attention" for slides in sliding]
