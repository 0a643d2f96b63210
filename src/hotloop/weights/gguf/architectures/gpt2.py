"""Describes GPT-2's GGUF files."""

from hotloop.weights.gguf.architecture import Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.rules import MAX_LAYERS, transpose

_OUTER_NAMES = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"}
_NAMES = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


def _gpt2(keys: Keys, tensors: Tensors) -> Config:
    hidden, heads = keys.get_int("embedding_length"), keys.get_int("attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    for name in "attention.key_length", "attention.value_length":
        keys.expect(name, hidden / heads)
    return {
        "model_type": "gpt2",
        "n_embd": hidden,
        "n_head": heads,
        "n_inner": keys.get_int("feed_forward_length"),
        "n_layer": keys.get_int("block_count", maximum=MAX_LAYERS),
        "n_positions": keys.get_int("context_length"),
        "layer_norm_epsilon": keys.get_positive("attention.layer_norm_epsilon"),
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }


# The original checkpoint has a row for each input, and the converter transposes that.
GPT2 = GgufArchitecture(_gpt2, _NAMES, lambda config: [transpose(r"\.c_\w+\.weight$")], _OUTER_NAMES, layer_prefix="h")
