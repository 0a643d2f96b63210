"""DistilBERT is BERT under other names, with no embedding of segments."""

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, attend, embed_positions, layer_norm, linear, linears, look_up
from hotloop.graph.ops import Tensor
from hotloop.models.layers.encoder import Mlp, encoder, first_token_head, post_norm, read_heads
from hotloop.models.layers.mlp import read_activation
from hotloop.models.layers.model import Model, read_layers
from hotloop.weights.rules import rename

_EPSILON = 1e-12  # Its config has no field for this.


def build(config: JsonConfig) -> Model:
    width, context = config.get_int("dim"), config.get_int("max_position_embeddings", 512)
    heads = read_heads(config, width, "n_heads")
    mlp = Mlp(config.get_int("hidden_dim"), read_activation(config, "activation", "gelu"))

    def layer(x: Tensor, w: Weights) -> Tensor:
        qkv = linears(x, {w["attention"][f"{name}_lin"]: width for name in "qkv"}, bias=True)
        attended = linear(attend(qkv, None, heads), w["attention"]["out_lin"], width, bias=True)
        x = post_norm(x, attended, w["sa_layer_norm"], _EPSILON)
        return post_norm(x, mlp(x, w["ffn"]["lin1"], w["ffn"]["lin2"]), w["output_layer_norm"], _EPSILON)

    w = Weights("embeddings")
    x = look_up(w["word_embeddings"], config.get_int("vocab_size"), width)
    x = layer_norm(x + embed_positions(w["position_embeddings"], context, width), w["LayerNorm"], _EPSILON)
    for index in read_layers(config, "n_layers"):
        x = layer(x, Weights("transformer.layer")[index])
    head = first_token_head(Weights("pre_classifier"), "relu", Weights("classifier"))
    return encoder(config, x, context, head, rename(r"^distilbert\.", ""))
