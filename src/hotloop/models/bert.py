"""BERT is a post-norm encoder with learned positions. RoBERTa and XLM-RoBERTa differ in where those start."""

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import (
    Weights,
    attend,
    embed_positions,
    embed_segments,
    layer_norm,
    linear,
    linears,
    look_up,
)
from hotloop.graph.ops import Tensor
from hotloop.models.layers.encoder import Mlp, encoder, first_token_head, post_norm, read_heads
from hotloop.models.layers.mlp import read_activation
from hotloop.models.layers.model import Model, read_layers
from hotloop.weights.rules import rename, skip_rows

ROBERTA_HEAD = first_token_head(Weights("classifier.dense"), "tanh", Weights("classifier.out_proj"))
POSITIONS = r"position_embeddings\.weight$"


def build(config: JsonConfig) -> Model:
    context = config.get_int("max_position_embeddings", 512)
    head = first_token_head(Weights("pooler.dense"), "tanh", Weights("classifier"))
    return encoder(config, _hidden(config, context), context, head, rename(r"^bert\.", ""))


def build_roberta(config: JsonConfig) -> Model:
    """Builds RoBERTa, whose positions start after the id of its padding token, and do not count that token."""
    unused = config.get_int("pad_token_id", 1, minimum=0) + 1
    context = config.get_int("max_position_embeddings", 512, minimum=unused + 1) - unused
    rules = rename(r"^roberta\.", ""), skip_rows(POSITIONS, unused)
    return encoder(config, _hidden(config, context, unused - 1), context, ROBERTA_HEAD, *rules)


def _hidden(config: JsonConfig, context: int, padding_token: int | None = None) -> Tensor:
    if (kind := config.get_str("position_embedding_type", "absolute")) != "absolute":
        config.fail(f"position_embedding_type {brief(kind)} is not supported; supported: absolute")
    if config.get_bool("is_decoder", False):
        config.fail("is_decoder is not supported for this architecture")
    width, epsilon = config.get_int("hidden_size"), config.get_positive("layer_norm_eps", 1e-12)
    heads = read_heads(config, width)
    mlp = Mlp(config.get_int("intermediate_size"), read_activation(config, default="gelu"))

    def layer(x: Tensor, w: Weights) -> Tensor:
        own, output = w["attention"]["self"], w["attention"]["output"]
        qkv = linears(x, {own[name]: width for name in ("query", "key", "value")}, bias=True)
        x = post_norm(x, linear(attend(qkv, None, heads), output["dense"], width, True), output["LayerNorm"], epsilon)
        return post_norm(x, mlp(x, w["intermediate"]["dense"], w["output"]["dense"]), w["output"]["LayerNorm"], epsilon)

    w = Weights("embeddings")
    x = look_up(w["word_embeddings"], config.get_int("vocab_size"), width)
    x = x + embed_segments(w["token_type_embeddings"], config.get_int("type_vocab_size", 2), width)
    x = x + embed_positions(w["position_embeddings"], context, width, padding_token)
    x = layer_norm(x, w["LayerNorm"], epsilon)
    for index in read_layers(config):
        x = layer(x, Weights("encoder.layer")[index])
    return x
