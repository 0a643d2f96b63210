"""Describes the GGUF files of encoders: BERT and its relatives, Nomic BERT and ModernBERT."""

from functools import partial

from hotloop.core.errors import brief
from hotloop.weights.gguf.architecture import Config, GgufArchitecture, Tensors
from hotloop.weights.gguf.architectures.decoder import NAMES, qkv_views, unfuse, window_types
from hotloop.weights.gguf.keys import Keys
from hotloop.weights.gguf.pooling import CLASSIFIER, classifier_fields
from hotloop.weights.rules import MAX_LAYERS, Rule, rename

_SEGMENTS, _INNER = "token_types.weight", "cls.weight"
_OUTER_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
_BERT_NAMES = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_qkv": "attention.self.qkv",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_AS_DISTILBERT = {
    r"^encoder": "transformer",
    r"self\.([qkv])\w+": r"\1_lin",
    r"attention\.output\.dense": "attention.out_lin",
    r"attention\.output\.LayerNorm": "sa_layer_norm",
    r"intermediate\.dense": "ffn.lin1",
    r"output\.dense": "ffn.lin2",
    r"output\.LayerNorm": "output_layer_norm",
    r"^pooler\.dense": "pre_classifier",
}
_NOMIC_NAMES = NAMES | {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
_MODERN_OUTER_NAMES = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
}
_MODERN_NAMES = {
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}


def _encoder_fields(keys: Keys, tensors: Tensors) -> Config:
    hidden, heads = keys.get_int("embedding_length"), keys.get_int("attention.head_count")
    keys.expect("attention.head_count_kv", heads)
    for name in "attention.key_length", "attention.value_length", "rope.dimension_count":
        keys.expect(name, hidden / heads)
    if keys.get_bool("attention.causal", False):
        keys.fail("attention.causal is true, which is not supported for an encoder")
    return classifier_fields(keys, tensors) | {
        "hidden_size": hidden,
        "intermediate_size": keys.get_int("feed_forward_length"),
        "num_hidden_layers": keys.get_int("block_count", maximum=MAX_LAYERS),
        "num_attention_heads": heads,
        "max_position_embeddings": keys.get_int("context_length"),
    }


def _post_norm_fields(keys: Keys, tensors: Tensors) -> Config:
    """Returns the fields that BERT and Nomic BERT share."""
    if (_INNER in tensors) != (CLASSIFIER in tensors):
        keys.metadata.fail(
            "its classifier has only one of its two layers, so its scores would be wrong; llama.cpp's converter "
            "drops BERT's pooler layer, so give the model's safetensors checkpoint"
        )
    if (activation := keys.get_str("classifier.activation", "tanh")) != "tanh":
        keys.fail(f"classifier.activation is {brief(activation)}, and only tanh is supported")
    return _encoder_fields(keys, tensors) | {
        "layer_norm_eps": keys.get_positive("attention.layer_norm_epsilon"),
        "type_vocab_size": tensors[_SEGMENTS].shape[0] if _SEGMENTS in tensors else 1,
    }


def _bert(keys: Keys, tensors: Tensors) -> Config:
    """RoBERTa's files are plain BERT, since the converter cuts off the positions that it never uses."""
    config = _post_norm_fields(keys, tensors)
    if _SEGMENTS in tensors:
        return config | {"model_type": "bert", "hidden_act": "gelu"}
    keys.expect("attention.layer_norm_epsilon", 1e-12)  # Only DistilBERT has no segments, and this is its constant.
    fields = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "n_heads": "num_attention_heads"}
    fields["n_layers"] = "num_hidden_layers"
    return config | {own: config[usual] for own, usual in fields.items()} | {"model_type": "distilbert"}


def _bert_views(config: Config) -> list[Rule]:
    rows = dict.fromkeys(("query", "key", "value"), int(config["hidden_size"]))
    names = _AS_DISTILBERT if config["model_type"] == "distilbert" else {}
    return [Rule(r"\.qkv\.", partial(unfuse, fused="qkv", rows=rows)), *map(rename, names, names.values())]


def _nomic(keys: Keys, tensors: Tensors) -> Config:
    config = _post_norm_fields(keys, tensors)
    return config | {
        "model_type": "nomic_bert",
        "hidden_act": "silu",
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": config["hidden_size"] // config["num_attention_heads"],
        "rope_theta": keys.get_positive("rope.freq_base", 10000.0),
    }


def _modern(keys: Keys, tensors: Tensors) -> Config:
    config, window = _encoder_fields(keys, tensors), keys.int_if_set("attention.sliding_window")
    types = window_types(keys, layers := config["num_hidden_layers"], period=3, full_first=True)
    # The converter stores the field that the model uses under the key for RMS norms, and an unused one under the other.
    epsilon = keys.positive_if_set("attention.layer_norm_rms_epsilon")
    return config | {
        "model_type": "modernbert",
        "norm_eps": epsilon or keys.get_positive("attention.layer_norm_epsilon"),
        "hidden_activation": keys.get_str("hidden_activation", "gelu"),
        "local_attention": window,
        "layer_types": types if window else ["full_attention"] * layers,
        "global_rope_theta": keys.get_positive("rope.freq_base", 10000.0),
        "local_rope_theta": keys.get_positive("rope.freq_base_swa", 10000.0),
        "attention_bias": "blk.0.attn_qkv.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "norm_bias": "output_norm.bias" in tensors,
        "classifier_bias": "cls.bias" in tensors,
        "classifier_pooling": ("mean", "cls")[keys.get_int("classifier.pooling_type", 1, maximum=2) - 1],
        "classifier_activation": keys.get_str("classifier.activation", "gelu"),
    }


BERT = GgufArchitecture(_bert, _BERT_NAMES, _bert_views, _OUTER_NAMES, "encoder.layer", is_encoder=True)
NOMIC_BERT = GgufArchitecture(_nomic, _NOMIC_NAMES, qkv_views, _OUTER_NAMES, "layers", is_encoder=True)
MODERN_BERT = GgufArchitecture(_modern, _MODERN_NAMES, lambda _: [], _MODERN_OUTER_NAMES, "layers", is_encoder=True)
