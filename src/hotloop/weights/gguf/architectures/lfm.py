"""Describes the GGUF files of LFM2, LFM2 MoE and LFM3. A layer with no KV heads is a short convolution."""

from hotloop.weights.gguf.architecture import OUTER_NAMES, Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import NAMES, decoder_fields, expert_fields, qkv_views, window_types
from hotloop.weights.gguf.architectures.hybrid import as_depthwise, attending_layers
from hotloop.weights.gguf.architectures.rope import proportional_rope
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import MAX_LAYERS, Rule

_NAMES = NAMES | {f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")}
_NAMES |= {"exp_probs_b.bias": "mlp.expert_bias"}
_LFM3_NAMES = _NAMES | {
    "attn_gate": "self_attn.g_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
_LFM2_OUTER_NAMES = OUTER_NAMES | {"token_embd_norm": "model.embedding_norm"}  # Despite its name, it is the last norm.
_SIGMOID = 2  # as expert_gating_func


def _lfm2(keys: Keys, tensors: Tensors) -> Config:
    attending, kv_heads = attending_layers(keys, keys.get_int("block_count", maximum=MAX_LAYERS))
    config = decoder_fields(keys, tensors, kv_heads=kv_heads)
    return config | {
        "model_type": "lfm2",
        "layer_types": ["full_attention" if attends else "conv" for attends in attending],
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": keys.get_int("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(keys: Keys, tensors: Tensors) -> Config:
    config = _lfm2(keys, tensors) | expert_fields(keys, required=True)
    keys.expect("expert_gating_func", _SIGMOID)
    return config | {
        "model_type": "lfm2_moe",
        "num_experts": config["num_local_experts"],
        "moe_intermediate_size": keys.get_int("expert_feed_forward_length"),
        "num_dense_layers": keys.int_if_set("leading_dense_block_count") or 0,
        "use_expert_bias": any(".exp_probs_b." in name for name in tensors),
        "norm_topk_prob": keys.get_bool("expert_weights_norm", True),
        "routed_scaling_factor": keys.positive_if_set("expert_weights_scale") or 1.0,
    }


def _lfm3(keys: Keys, tensors: Tensors) -> Config:
    config = _lfm2(keys, tensors)
    windows = window_types(keys, config["num_hidden_layers"], period=1)
    local = {"rope_type": "default", "rope_theta": keys.get_positive("rope.freq_base_swa", 10000.0)}
    return config | {
        "model_type": "lfm3",
        "layer_types": [kind if kind == "conv" else windows[n] for n, kind in enumerate(config["layer_types"])],
        "sliding_window": keys.get_int("attention.sliding_window"),
        "rope_parameters": {"full_attention": proportional_rope(keys, config), "sliding_attention": local},
        "rope_scaling": None,
        "use_attention_gate": any(".attn_gate." in name for name in tensors),
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in tensors,
    }


def _views(config: Config) -> list[Rule]:
    return [*qkv_views(config), Rule(r"\.conv\.conv\.weight$", as_depthwise)]


LFM2 = GgufArchitecture(_lfm2, _NAMES, _views, _LFM2_OUTER_NAMES)
LFM2_MOE = GgufArchitecture(_lfm2_moe, _NAMES, _views, _LFM2_OUTER_NAMES)
LFM3 = GgufArchitecture(_lfm3, _LFM3_NAMES, _views)
