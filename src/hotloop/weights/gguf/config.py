"""From a GGUF file's metadata to transformers' config.json. What the file leaves out is as llama.cpp takes it."""

from collections.abc import Callable

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.weights.gguf.architectures import gemma4, qwen3_5
from hotloop.weights.gguf.architectures.decoder import Config, Tensors, decoder_fields, expert_fields, window_types
from hotloop.weights.gguf.keys import Keys, refuse_foreign
from hotloop.weights.rules import MAX_LAYERS


def derive_config(metadata: JsonConfig, tensors: Tensors) -> Config:
    """Takes the tensors that become fields out of `tensors`."""
    architecture = metadata.get_str("general.architecture")
    if architecture not in _ARCHITECTURES:
        metadata.fail(f"architecture {brief(architecture)} is not supported; supported: {', '.join(_ARCHITECTURES)}")
    refuse_foreign(metadata)
    if "token_embd.weight" not in tensors:
        metadata.fail("tensor token_embd.weight is missing")
    keys = Keys(metadata, architecture)
    config = _ARCHITECTURES[architecture](keys, tensors)
    keys.refuse_unread()
    vocabulary = tensors["token_embd.weight"].shape[0]
    return config | {"vocab_size": vocabulary, "tie_word_embeddings": "output.weight" not in tensors}


def _llama(keys: Keys, tensors: Tensors) -> Config:
    experts, window = expert_fields(keys), keys.count_if_set("attention.sliding_window")
    model_type = "mixtral" if experts else "mistral" if window else "llama"
    return decoder_fields(keys, tensors) | experts | {"model_type": model_type, "sliding_window": window}


def _qwen(keys: Keys, tensors: Tensors, model_type: str) -> Config:
    config = decoder_fields(keys, tensors)
    layer_types = ["full_attention"] * config["num_hidden_layers"]
    return config | {"model_type": model_type, "use_sliding_window": False, "layer_types": layer_types}


def _qwen3_moe(keys: Keys, tensors: Tensors) -> Config:
    config, experts = _qwen(keys, tensors, "qwen3_moe"), keys.count("expert_count")
    used = keys.count("expert_used_count", most=experts)
    return config | {
        "num_experts": experts,
        "num_experts_per_tok": used,
        "moe_intermediate_size": keys.count("expert_feed_forward_length", config["intermediate_size"] // used),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _gemma(keys: Keys, tensors: Tensors, window: int | None, period: int, layers_of_27b: int) -> Config:
    config = decoder_fields(keys, tensors)
    types = window_types(keys, layers := config["num_hidden_layers"], period)
    # No key holds the scale of attention, and only the largest model's is not the usual one.
    scalar = config["hidden_size"] // config["num_attention_heads"] if layers == layers_of_27b else config["head_dim"]
    return config | {
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": scalar,
        "sliding_window": window,
        "layer_types": types if window else ["full_attention"] * layers,
    }


def _gemma2(keys: Keys, tensors: Tensors) -> Config:
    config = _gemma(keys, tensors, keys.count("attention.sliding_window", 4096), period=2, layers_of_27b=46)
    keys.expect("rope.freq_base_swa", config["rope_theta"])
    return config | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.positive("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.positive("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: Keys, tensors: Tensors) -> Config:
    return _gemma(keys, tensors, keys.count_if_set("attention.sliding_window"), period=6, layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "rope_local_base_freq": keys.positive("rope.freq_base_swa", 10000.0),
        "attn_logit_softcapping": None,
        "final_logit_softcapping": keys.positive_if_set("final_logit_softcapping"),
    }


def _phi3(keys: Keys, tensors: Tensors) -> Config:
    window = keys.count_if_set("attention.sliding_window")  # which llama.cpp stores and then disregards
    return decoder_fields(keys, tensors) | {"model_type": "phi3", "sliding_window": window}


def _granite(keys: Keys, tensors: Tensors) -> Config:
    config, experts = decoder_fields(keys, tensors), expert_fields(keys)
    if not keys.flag("rope.scaling.finetuned", True):
        keys.refuse("rope.scaling.finetuned", "is false, which means no RoPE and is not supported")
    if not experts:
        keys.take("expert_shared_feed_forward_length")  # Granite 4's name for a dense model's only MLP
    for name in "conv_kernel", "group_count", "inner_size", "state_size", "time_step_rank":
        keys.take(f"ssm.{name}")  # which Granite 4's files have even if no layer is recurrent
    multipliers = {
        "attention_multiplier": keys.positive_if_set("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.positive_if_set("embedding_scale") or 1.0,
        "residual_multiplier": keys.positive_if_set("residual_scale") or 1.0,
        "logits_scaling": keys.positive("logit_scale"),
    }
    return config | experts | multipliers | {"model_type": "granitemoe" if experts else "granite"}


def _smollm3(keys: Keys, tensors: Tensors) -> Config:
    config: Config = decoder_fields(keys, tensors) | {"model_type": "smollm3"}
    if keys.take("attention.rope_pattern") is None:  # older files have no RoPE in every fourth layer
        return config | {"no_rope_layer_interval": 4}
    rotating = keys.flags("attention.rope_pattern", config["num_hidden_layers"])
    return config | {"no_rope_layers": list(map(int, rotating))}


def _gpt2(keys: Keys, tensors: Tensors) -> Config:
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    for name in "attention.key_length", "attention.value_length":
        keys.expect(name, hidden / heads)
    return {
        "model_type": "gpt2",
        "n_embd": hidden,
        "n_head": heads,
        "n_inner": keys.count("feed_forward_length"),
        "n_layer": keys.count("block_count", most=MAX_LAYERS),
        "n_positions": keys.count("context_length"),
        "layer_norm_epsilon": keys.positive("attention.layer_norm_epsilon"),
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }


def _gpt_oss(keys: Keys, tensors: Tensors) -> Config:
    config = decoder_fields(keys, tensors, mlp_width=keys.count("expert_feed_forward_length"))
    keys.take("feed_forward_length")  # which repeats that
    keys.expect("rope.freq_base_swa", config["rope_theta"])
    rope = config["rope_scaling"] or {"rope_type": "default"}
    fields = {
        "model_type": "gpt_oss",
        # Older files do not say that this model was trained without rounding the ends of YaRN's ramp.
        "rope_scaling": rope | {"truncate": keys.flag("rope.scaling.yarn_truncate", False)},
        "sliding_window": keys.count("attention.sliding_window"),
        "layer_types": window_types(keys, config["num_hidden_layers"], period=2),
    }
    return config | expert_fields(keys, required=True) | fields


_ARCHITECTURES: dict[str, Callable[[Keys, Tensors], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": gemma4.derive,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "granite": _granite,
    "granitemoe": _granite,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda keys, tensors: _qwen(keys, tensors, "qwen2"),
    "qwen3": lambda keys, tensors: _qwen(keys, tensors, "qwen3"),
    "qwen35": qwen3_5.derive,
    "qwen35moe": qwen3_5.derive_moe,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
