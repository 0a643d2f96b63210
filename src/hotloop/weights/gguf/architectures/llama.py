"""Describes the GGUF files of Llama (with Mistral and Mixtral), Ministral 3, Granite, SmolLM3 and Phi-3."""

import math

from hotloop.core.errors import CheckpointError
from hotloop.weights.gguf.architecture import EXPERT_PARTS, Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import NAMES, decoder_fields, expert_fields, qkv_views
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.gguf.splitting import SPLITTINGS
from hotloop.weights.rules import Named, Rule
from hotloop.weights.tensors import StoredTensor
from hotloop.weights.views import DeinterleaveHeads

GRANITE_NAMES = NAMES | {f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in EXPERT_PARTS}


def _llama(keys: Keys, tensors: Tensors) -> Config:
    experts, window = expert_fields(keys), keys.int_if_set("attention.sliding_window")
    model_type = "mixtral" if experts else "mistral" if window else "llama"
    return decoder_fields(keys, tensors) | experts | {"model_type": model_type, "sliding_window": window}


def _mistral3(keys: Keys, tensors: Tensors) -> Config:
    config = decoder_fields(keys, tensors)
    rope = config["rope_scaling"] or {"rope_type": "default"}
    if rope["rope_type"] == "yarn" and (strength := keys.positive_if_set("rope.scaling.yarn_log_multiplier")):
        rope["attention_factor"] /= 1 + 0.1 * strength * math.log(max(rope["factor"], 1))
    rope["llama_4_scaling_beta"] = keys.positive_if_set("attention.temperature_scale")
    window = keys.int_if_set("attention.sliding_window")
    return config | {"model_type": "ministral3", "rope_scaling": rope, "sliding_window": window}


def _granite(keys: Keys, tensors: Tensors) -> Config:
    config, experts = decoder_fields(keys, tensors), expert_fields(keys)
    if not keys.get_bool("rope.scaling.finetuned", True):
        keys.fail("rope.scaling.finetuned is false, which means no RoPE and is not supported")
    if not experts:
        keys.take("expert_shared_feed_forward_length")  # Granite 4's name for a dense model's only MLP
    for name in "conv_kernel", "group_count", "inner_size", "state_size", "time_step_rank":
        keys.take(f"ssm.{name}")  # which Granite 4's files have even if no layer is recurrent
    config |= granite_multipliers(keys, config)
    if experts and keys.take("expert_shared_feed_forward_length"):  # Granite 4 with experts and no recurrent layer
        layers = {"layer_types": ["attention"] * config["num_hidden_layers"], "position_embedding_type": "rope"}
        return config | granite_4_mlp(keys, config) | layers
    return config | experts | {"model_type": "granitemoe" if experts else "granite"}


def granite_multipliers(keys: Keys, config: Config, logit_scale: float | None = None) -> Config:
    """Returns the fields of Granite's multipliers. The logits' scale is required, unless it has a default here."""
    return {
        "attention_multiplier": keys.positive_if_set("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.positive_if_set("embedding_scale") or 1.0,
        "residual_multiplier": keys.positive_if_set("residual_scale") or 1.0,
        "logits_scaling": keys.get_positive("logit_scale", logit_scale),
    }


def granite_4_mlp(keys: Keys, config: Config) -> Config:
    """Returns the fields of Granite 4's MLP, and of any experts beside it."""
    if not (experts := expert_fields(keys)):
        keys.take("expert_used_count")
    width = keys.get_int("expert_shared_feed_forward_length", None if experts else config["intermediate_size"])
    return {"model_type": "granitemoehybrid", "shared_intermediate_size": width, "num_local_experts": 0} | experts


def _smollm3(keys: Keys, tensors: Tensors) -> Config:
    config: Config = decoder_fields(keys, tensors) | {"model_type": "smollm3"}
    if keys.take("attention.rope_pattern") is None:  # older files have no RoPE in every fourth layer
        return config | {"no_rope_layer_interval": 4}
    rotating = keys.layer_bools("attention.rope_pattern", config["num_hidden_layers"])
    return config | {"no_rope_layers": list(map(int, rotating))}


def _phi3(keys: Keys, tensors: Tensors) -> Config:
    window = keys.int_if_set("attention.sliding_window")  # which llama.cpp stores and then disregards
    return decoder_fields(keys, tensors) | {"model_type": "phi3", "sliding_window": window}


def llama_views(config: Config) -> list[Rule]:
    """llama.cpp's RoPE pairs neighbouring rows of a head, so the converter interleaves the halves of each."""

    def deinterleave(name: str, tensor: StoredTensor) -> Named:
        rows, heads = tensor.shape[0], config["num_attention_heads" if ".q_proj." in name else "num_key_value_heads"]
        if rows % (2 * heads):
            raise CheckpointError(
                f"{tensor.path}: {tensor} has {rows} rows, which do not make {heads} heads of an even size"
            )
        return [(name, tensor.viewed(DeinterleaveHeads(rows // heads)))]

    return [*qkv_views(config), Rule(r"\.[qk]_proj\.", deinterleave)]


LLAMA = GgufArchitecture(_llama, NAMES, llama_views)
# The converter names a tokenizer by its ids for one text, which misses that Granite 3 splits off no digits first.
GRANITE = GgufArchitecture(_granite, GRANITE_NAMES, llama_views, pre_tokenizers={"refact": SPLITTINGS["gpt-2"]})
MISTRAL3 = GgufArchitecture(_mistral3, NAMES, llama_views)
SMOLLM3 = GgufArchitecture(_smollm3, NAMES, llama_views)
PHI3 = GgufArchitecture(_phi3, NAMES | {"ffn_up": "mlp.gate_up_proj"}, lambda config: [])
