"""MPNet is RoBERTa with a learned bias on each attention score, by the distance between the two tokens."""

import math
from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, attend, embed_positions, layer_norm, linear, linears, look_up
from hotloop.graph.ops import Tensor
from hotloop.models.bert import POSITIONS, ROBERTA_HEAD
from hotloop.models.layers.encoder import Mlp, encoder, post_norm, read_heads
from hotloop.models.layers.mlp import read_activation
from hotloop.models.layers.model import Model, read_layers
from hotloop.weights.rules import gather, rename, skip_rows

# transformers uses these whatever the config says.
_PADDING_TOKEN, _UNUSED_POSITIONS, _BUCKETS, _MAX_DISTANCE = 1, 2, 32, 128
_BIASES = Weights("encoder.relative_attention_bias.weight")


def _bucket(distance: int) -> int:
    """Returns the bucket of a key that lies so far after its query. Near ones have their own, and far ones share."""
    side, size = _BUCKETS // 2, abs(distance)
    exact = side // 2
    shared = exact + int(math.log2(max(size, exact) / exact) / math.log2(_MAX_DISTANCE / exact) * (side - exact))
    return (side if distance > 0 else 0) + (size if size < exact else min(shared, side - 1))


def build(config: JsonConfig) -> Model:
    width, epsilon = config.get_int("hidden_size"), config.get_positive("layer_norm_eps", 1e-12)
    context = config.get_int("max_position_embeddings", 512, minimum=_UNUSED_POSITIONS + 1) - _UNUSED_POSITIONS
    heads = replace(read_heads(config, width), bias_reach=_MAX_DISTANCE)
    mlp = Mlp(config.get_int("intermediate_size"), read_activation(config, default="gelu"))

    def layer(x: Tensor, w: Weights) -> Tensor:
        own = w["attention"]["attn"]
        attended = attend(linears(x, {own[name]: width for name in "qkv"}, bias=True), None, heads, biases=_BIASES)
        x = post_norm(x, linear(attended, own["o"], width, bias=True), w["attention"]["LayerNorm"], epsilon)
        return post_norm(x, mlp(x, w["intermediate"]["dense"], w["output"]["dense"]), w["output"]["LayerNorm"], epsilon)

    w = Weights("embeddings")
    x = look_up(w["word_embeddings"], config.get_int("vocab_size"), width)
    x = x + embed_positions(w["position_embeddings"], context, width, _PADDING_TOKEN)
    x = layer_norm(x, w["LayerNorm"], epsilon)
    for index in read_layers(config):
        x = layer(x, Weights("encoder.layer")[index])
    places = [_bucket(far) * heads.num_heads + head for head in range(heads.num_heads) for far in heads.bias_distances]
    shape = config.get_int("relative_attention_num_buckets", _BUCKETS, minimum=_BUCKETS), heads.num_heads
    rules = rename(r"^mpnet\.", ""), skip_rows(POSITIONS, _UNUSED_POSITIONS), gather(_BIASES.path, shape, places)
    return encoder(config, x, context, ROBERTA_HEAD, *rules)
