"""Describes the GGUF files of gpt-oss."""

from dataclasses import replace

from hotloop.weights.gguf.architecture import EXPERT_PARTS, Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import NAMES, decoder_fields, expert_fields, qkv_views, window_types
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.gguf.splitting import SPLITTINGS

_NAMES = {name: new for name, new in NAMES.items() if name.startswith("attn_")} | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in EXPERT_PARTS},
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in EXPERT_PARTS},
}
_TIKTOKEN = replace(SPLITTINGS["gpt-4o"], ignore_merges=True)  # the model was trained with tiktoken, which does so


def _gpt_oss(keys: Keys, tensors: Tensors) -> Config:
    config = decoder_fields(keys, tensors, mlp_width=keys.get_int("expert_feed_forward_length"))
    keys.take("feed_forward_length")  # which repeats that
    keys.expect("rope.freq_base_swa", config["rope_theta"])
    rope = config["rope_scaling"] or {"rope_type": "default"}
    fields = {
        "model_type": "gpt_oss",
        # Older files do not say that this model was trained without rounding the ends of YaRN's ramp.
        "rope_scaling": rope | {"truncate": keys.get_bool("rope.scaling.yarn_truncate", False)},
        "sliding_window": keys.get_int("attention.sliding_window"),
        "layer_types": window_types(keys, config["num_hidden_layers"], period=2),
    }
    return config | expert_fields(keys, required=True) | fields


GPT_OSS = GgufArchitecture(_gpt_oss, _NAMES, qkv_views, pre_tokenizers={"gpt-4o": _TIKTOKEN})
