"""Describes Muse Glimmer's GGUF files. Only the layers with a sliding window have RoPE."""

from hotloop.weights.gguf.architecture import Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import NAMES, decoder_fields, window_types
from hotloop.weights.gguf.architectures.llama import llama_views
from hotloop.weights.gguf.keys import Keys, shortest
from hotloop.weights.rules import Rule, shift

_NAMES = NAMES | {
    "attn_gate": "self_attn.gate_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _config(keys: Keys, tensors: Tensors) -> Config:
    config = decoder_fields(keys, tensors)
    types = window_types(keys, config["num_hidden_layers"], period=4)
    keys.expect("rope.freq_base_swa", config["rope_theta"])
    queries, kv = (_norm_factor(keys, tensors, part, config) for part in ("attn_q_norm", "attn_k_norm"))
    return config | {
        "model_type": "muse_glimmer_text",
        "layer_types": types,
        "layer_rope_theta": [config["rope_theta"] * (kind == "sliding_attention") for kind in types],
        "sliding_window": keys.get_int("attention.sliding_window"),
        "final_logit_softcapping": keys.positive_if_set("final_logit_softcapping"),
        "output_multiplier": keys.get_positive("logit_scale"),
        "qk_scale_factor": queries * kv,
    }


def _norm_factor(keys: Keys, tensors: Tensors, part: str, config: Config) -> float:
    """Removes the weights that the converter makes up for a norm that has none, and returns their one value."""
    values: set[float] = set()
    for name in (f"blk.{n}.{part}.weight" for n in range(config["num_hidden_layers"])):
        if name not in tensors or tensors[name].shape != (config["head_dim"],) or not tensors[name].dtype:
            keys.metadata.fail(f"tensor {name} must be a vector of {config['head_dim']} floats")
        values |= set(tensors.pop(name).vector().tolist())
        if len(values) > 1:
            keys.metadata.fail(f"tensor {name} must repeat one value, which is the same in every layer")
    return float(shortest(values.pop()))


def _views(config: Config) -> list[Rule]:
    return [*llama_views(config), shift(r"layernorm\.weight$", -1)]


MUSE_GLIMMER = GgufArchitecture(_config, _NAMES, _views)
