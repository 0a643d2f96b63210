"""Describes the GGUF files of the models with Mamba-2 layers: Granite 4's hybrids, Nemotron-H and Nemotron 3."""

import math
from dataclasses import replace

from hotloop.weights.gguf.architecture import Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import decoder_fields, expert_fields
from hotloop.weights.gguf.architectures.hybrid import as_depthwise, attending_layers, layers_with, main_layers
from hotloop.weights.gguf.architectures.llama import GRANITE_NAMES, granite_4_mlp, granite_multipliers, llama_views
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import Named, Rule, rename
from hotloop.weights.tensors import StoredTensor
from hotloop.weights.views import LogOfNegative

_NAMES = GRANITE_NAMES | {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a.": "mamba.A_log",  # these two names have no ending
    "ssm_d.": "mamba.D",
}
_NEMOTRON_NAMES = _NAMES | {
    "attn_norm": "norm",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_latent_down": "mlp.fc1_latent_proj",
    "ffn_latent_up": "mlp.fc2_latent_proj",
}
_SIGMOID = 2  # as expert_gating_func


def _heads(keys: Keys) -> tuple[int, int]:
    """Returns the number of Mamba-2 heads, and their size."""
    heads, width = keys.get_int("ssm.time_step_rank"), keys.get_int("ssm.inner_size")
    if width % heads:
        keys.fail(f"ssm.time_step_rank is {heads} heads, which do not divide ssm.inner_size of {width}")
    return heads, width // heads


def _has(tensors: Tensors, *endings: str) -> bool:
    return any(name.endswith(endings) for name in tensors)


def _granite(keys: Keys, tensors: Tensors) -> Config:
    (layers, blocks), (heads, size) = main_layers(keys, tensors), _heads(keys)
    attending, kv_heads = attending_layers(keys, blocks)
    config = decoder_fields(keys, tensors, kv_heads=kv_heads)
    fields = {
        "num_hidden_layers": layers,
        "layer_types": ["attention" if attends else "mamba" for attends in attending[:layers]],
        "position_embedding_type": "rope" if keys.get_bool("rope.scaling.finetuned", True) else "nope",
        "attention_bias": _has(tensors, ".attn_output.bias"),
        "mamba_n_heads": heads,
        "mamba_d_head": size,
        "mamba_expand": heads * size / config["hidden_size"],
        "mamba_n_groups": keys.get_int("ssm.group_count"),
        "mamba_d_state": keys.get_int("ssm.state_size"),
        "mamba_d_conv": keys.get_int("ssm.conv_kernel"),
        "mamba_conv_bias": _has(tensors, ".ssm_conv1d.bias"),
        "mamba_proj_bias": _has(tensors, ".ssm_in.bias"),
    }
    return config | granite_multipliers(keys, config, logit_scale=1.0) | granite_4_mlp(keys, config) | fields


def _nemotron(keys: Keys, tensors: Tensors) -> Config:
    (layers, blocks), (heads, size) = main_layers(keys, tensors), _heads(keys)
    attending, kv_heads = attending_layers(keys, blocks)
    feeding, width = layers_with(keys, "feed_forward_length", blocks)
    keys.disregard("rope.dimension_count")  # There is no RoPE, and this need not even fit in a head.
    # This key holds the field that the model reads. Some files have only the other.
    epsilon = keys.positive_if_set("attention.layer_norm_epsilon")
    # With transformers 5, the converter takes every model for one with experts, and leaves dense layers unlisted.
    dense = {n: tensors[name] for n in range(layers) if (name := f"blk.{n}.ffn_up.weight") in tensors}
    width = next((tensor.shape[0] for tensor in dense.values()), width)
    config, experts = decoder_fields(keys, tensors, width, kv_heads, epsilon), _nemotron_experts(keys)
    listed = ["*" if attending[n] else ("E" if experts else "-") if feeding[n] else "M" for n in range(layers)]
    letters = ["-" if n in dense else letter for n, letter in enumerate(listed)]
    fields = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(letters),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "attention_bias": _has(tensors, ".attn_output.bias"),
        "mlp_bias": _has(tensors, ".ffn_up.bias", ".ffn_up_shexp.bias"),
        "mamba_num_heads": heads,
        "mamba_head_dim": size,
        "n_groups": keys.get_int("ssm.group_count"),
        "ssm_state_size": keys.get_int("ssm.state_size"),
        "conv_kernel": keys.get_int("ssm.conv_kernel"),
        "use_conv_bias": _has(tensors, ".ssm_conv1d.bias"),
        "use_bias": _has(tensors, ".ssm_in.bias"),
    }
    return config | fields | (experts if "E" in letters else {})


def _nemotron_experts(keys: Keys) -> Config:
    if not (experts := expert_fields(keys)):
        return {}
    keys.expect("expert_gating_func", _SIGMOID)
    groups = keys.int_if_set("expert_group_count") or 1
    return experts | {
        "moe_intermediate_size": keys.get_int("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": keys.get_int("expert_shared_feed_forward_length"),
        "n_shared_experts": keys.int_if_set("expert_shared_count", maximum=1) or 1,
        "moe_latent_size": keys.int_if_set("moe_latent_size"),
        "norm_topk_prob": keys.get_bool("expert_weights_norm", False),
        "routed_scaling_factor": keys.positive_if_set("expert_weights_scale") or 1.0,
        "n_group": groups,
        "topk_group": keys.int_if_set("expert_group_used_count", maximum=groups) or groups,
    }


def _as_vector(name: str, tensor: StoredTensor) -> Named:
    """A file has a row for each head or group in these vectors."""
    vector = replace(tensor, shape=(math.prod(tensor.shape),))
    return [(name, vector.viewed(LogOfNegative()) if name.endswith("A_log") else vector)]


def _views(config: Config) -> list[Rule]:
    vectors = Rule(r"\.mamba\.(A_log|D|norm\.weight)$", _as_vector)
    return [*llama_views(config), vectors, Rule(r"\.conv1d\.weight$", as_depthwise)]


def _nemotron_views(config: Config) -> list[Rule]:
    return [*_views(config), rename(r"\.(mamba|self_attn|mlp)\.", ".mixer.")]


GRANITE_HYBRID = GgufArchitecture(_granite, _NAMES, _views)
NEMOTRON_H = GgufArchitecture(_nemotron, _NEMOTRON_NAMES, _nemotron_views)
