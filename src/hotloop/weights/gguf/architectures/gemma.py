"""Describes the GGUF files of Gemma 2, Gemma 3 and EmbeddingGemma."""

from hotloop.weights.gguf.architecture import Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import NAMES, decoder_fields, qkv_views, window_types
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import Rule, shift

GEMMA_NAMES = NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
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
    config = _gemma(keys, tensors, keys.get_int("attention.sliding_window", 4096), period=2, layers_of_27b=46)
    keys.expect("rope.freq_base_swa", config["rope_theta"])
    return config | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.get_positive("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.get_positive("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: Keys, tensors: Tensors) -> Config:
    return _gemma(keys, tensors, keys.int_if_set("attention.sliding_window"), period=6, layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "rope_local_base_freq": keys.get_positive("rope.freq_base_swa", 10000.0),
        "attn_logit_softcapping": None,
        "final_logit_softcapping": keys.positive_if_set("final_logit_softcapping"),
    }


def _embedding(keys: Keys, tensors: Tensors) -> Config:
    keys.take("attention.causal")  # This architecture looks both ways, whatever the key says.
    return _gemma3(keys, tensors) | {"use_bidirectional_attention": True}


def _views(config: Config) -> list[Rule]:
    """The converter adds 1 to the weights of each norm."""
    return [*qkv_views(config), shift(r"norm\.weight$", -1)]


GEMMA2 = GgufArchitecture(_gemma2, GEMMA_NAMES, _views)
GEMMA3 = GgufArchitecture(_gemma3, GEMMA_NAMES, _views)
GEMMA_EMBEDDING = GgufArchitecture(_embedding, GEMMA_NAMES, _views)
