"""Handles the config keys, tensor names and tensor layouts that most GGUF architectures have in common."""

from collections.abc import Mapping

from hotloop.core.errors import CheckpointError
from hotloop.weights.gguf.architecture import EXPERT_PARTS, Config, Tensors
from hotloop.weights.gguf.architectures.rope import rope_fields
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import MAX_LAYERS, Named, Rule
from hotloop.weights.tensors import StoredTensor

NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in (*EXPERT_PARTS, "gate_up")},
}


def decoder_fields(
    keys: Keys,
    tensors: Tensors,
    mlp_width: int = 0,
    kv_heads: int = 0,
    epsilon: float | None = None,
    head_size: int = 0,
) -> Config:
    """Returns the fields that all decoders but GPT-2 have. The last four arguments replace the usual keys."""
    hidden, heads = keys.get_int("embedding_length"), keys.get_int("attention.head_count")
    context = keys.get_int("context_length")
    if not head_size:
        head_size = keys.get_int("attention.key_length", hidden // heads)
        keys.expect("attention.value_length", head_size)
    return rope_fields(keys, tensors, head_size, context) | {
        "hidden_size": hidden,
        "intermediate_size": mlp_width or keys.get_int("feed_forward_length"),
        "num_hidden_layers": keys.get_int("block_count", maximum=MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or keys.get_int("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": epsilon or keys.get_positive("attention.layer_norm_rms_epsilon"),
        "hidden_act": "silu",
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "sliding_window": None,
    }


def expert_fields(keys: Keys, required: bool = False) -> Config:
    """Returns the fields of a mixture of experts, or none for a dense model."""
    experts = keys.get_int("expert_count") if required else keys.int_if_set("expert_count")
    if not experts:
        return {}
    return {"num_local_experts": experts, "num_experts_per_tok": keys.get_int("expert_used_count", maximum=experts)}


def window_types(keys: Keys, layers: int, period: int, full_first: bool = False) -> list[str]:
    """Returns each layer's type. Unless the file lists them, the last or first of every `period` has no window."""
    name = "attention.sliding_window_pattern"
    if isinstance(stated := keys.take(name), list):
        sliding = keys.layer_bools(name, layers)
    else:
        period = 0 if stated == 0 else keys.get_int(name, period)
        sliding = [not period or (index + (not full_first)) % period > 0 for index in range(layers)]
    return ["sliding_attention" if slides else "full_attention" for slides in sliding]


def qkv_views(config: Config, rows_per_query: int = 1) -> list[Rule]:
    """Returns the rule that separates queries, keys and values, where the converter has fused them."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        layer = config | config.get("per_layer_config", {}).get(name.split(".")[2], {})
        queries, keys = (layer[f"num_{kind}_heads"] * layer["head_dim"] for kind in ("attention", "key_value"))
        return unfuse(name, tensor, "qkv", {"q": queries * rows_per_query, "k": keys, "v": keys})

    return [Rule(r"\.qkv_proj\.", apply)]


def unfuse(name: str, tensor: StoredTensor, fused: str, rows: Mapping[str, int]) -> Named:
    """Cuts a tensor into parts of that many `rows`. Each part's name has its key in `rows` in place of `fused`."""
    total, first, parts = sum(rows.values()), 0, []
    if tensor.shape[0] != total or (len(tensor.shape) == 1 and not tensor.dtype):
        raise CheckpointError(f"{tensor.path}: {tensor} cannot be split into parts of {total} rows in all")
    for part, count in rows.items():
        parts.append((name.replace(fused, part), tensor.part(first, count, total)))
        first += count
    return parts
