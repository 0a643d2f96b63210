"""Describes Gemma 4's GGUF files, which give much of the config layer by layer, and some only by their tensors."""

from hotloop.weights.gguf.architecture import EXPERT_PARTS, OUTER_NAMES, Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import decoder_fields, expert_fields, qkv_views, window_types
from hotloop.weights.gguf.architectures.gemma import GEMMA_NAMES
from hotloop.weights.gguf.architectures.rope import proportional_rope
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import MAX_LAYERS

_OUTER_NAMES = OUTER_NAMES | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_NAMES = GEMMA_NAMES | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{part}_exps.weight": f"experts.{part}_proj" for part in (*EXPERT_PARTS, "gate_up")},
}


def _gemma4(keys: Keys, tensors: Tensors) -> Config:
    layers = keys.get_int("block_count", maximum=MAX_LAYERS)
    kv_layers = layers - (keys.int_if_set("attention.shared_kv_layers", maximum=layers - 1) or 0)
    widths = keys.layer_ints("feed_forward_length", layers)
    kv_heads = keys.layer_ints("attention.head_count_kv", layers)
    if widths not in ([widths[0]] * kv_layers + [widths[0] * times] * (layers - kv_layers) for times in (1, 2)):
        keys.fail("feed_forward_length may only differ by being doubled in the layers that share KV")
    config, types = decoder_fields(keys, tensors, widths[0], kv_heads[0]), window_types(keys, layers, period=6)
    if types[-1] != "full_attention":
        keys.fail("attention.sliding_window_pattern must end with a global layer")
    sizes = {"full_attention": config["head_dim"], "sliding_attention": keys.get_int("attention.key_length_swa")}
    for name in "attention.value_length_swa", "rope.dimension_count_swa":
        keys.expect(name, sizes["sliding_attention"])
    first_global = types.index("full_attention")
    ropes = {
        "full_attention": proportional_rope(keys, config),
        "sliding_attention": {"rope_type": "default", "rope_theta": keys.get_positive("rope.freq_base_swa", 10000.0)},
    }
    per_layer = {str(n): {"head_dim": sizes[types[n]], "num_key_value_heads": kv_heads[n]} for n in range(layers)}
    fields = {
        "model_type": "gemma4_text",
        "hidden_activation": "gelu_pytorch_tanh",
        "layer_types": types,
        "per_layer_config": per_layer,
        "rope_parameters": ropes,
        "rope_scaling": None,
        "sliding_window": keys.get_int("attention.sliding_window"),
        "attention_k_eq_v": not any(f"blk.{first_global}.attn_{part}.weight" in tensors for part in ("v", "qkv")),
        "num_kv_shared_layers": layers - kv_layers,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.int_if_set("embedding_length_per_layer_input") or 0,
        "vocab_size_per_layer_input": tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": keys.positive_if_set("final_logit_softcapping"),
    }
    return config | fields | _experts(keys)


def _experts(keys: Keys) -> Config:
    if not (experts := expert_fields(keys)):
        keys.take("expert_feed_forward_length")
        return {}
    return {
        "enable_moe_block": True,
        "num_experts": experts["num_local_experts"],
        "top_k_experts": experts["num_experts_per_tok"],
        "moe_intermediate_size": keys.get_int("expert_feed_forward_length"),
    }


GEMMA4 = GgufArchitecture(_gemma4, _NAMES, qkv_views, _OUTER_NAMES)
