"""ModernBERT is a pre-norm encoder with RoPE and a gated MLP. Two layers in three see only a window of tokens."""

from dataclasses import replace

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, activate, layer_norm, look_up, pool, select
from hotloop.graph.ops import Tensor
from hotloop.models.layers.attention import FULL, SLIDING, Attention, read_attention, read_layer_types
from hotloop.models.layers.encoder import dense, encoder
from hotloop.models.layers.mlp import GatedMlp, read_activation
from hotloop.models.layers.model import Model
from hotloop.weights.rules import rename, separate

_NAMES = {r"^model\.": "", r"attn\.Wqkv": "attn.qkv_proj", r"attn\.Wo": "attn.o_proj", r"mlp\.Wo": "mlp.down_proj"}


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(max_position_embeddings=8192)
    width, epsilon = config.get_int("hidden_size"), config.get_positive("norm_eps", 1e-5)
    activation = read_activation(config, "hidden_activation", "gelu")
    mlp = GatedMlp(config.get_int("intermediate_size"), activation, config.get_bool("mlp_bias", False))
    window = config.get_int("local_attention", 128) // 2 + 1
    kinds = {
        FULL: _attention(config, FULL, config.get_positive("global_rope_theta", 160000.0)),
        SLIDING: _attention(config, SLIDING, config.get_positive("local_rope_theta", 1e4)).with_heads(window=window),
    }

    def norm(x: Tensor, w: Weights) -> Tensor:
        return layer_norm(x, w, epsilon, config.get_bool("norm_bias", False))

    def head(x: Tensor, labels: int) -> Tensor:
        if (mode := config.get_str("classifier_pooling", "cls")) not in ("cls", "mean"):
            config.fail(f"classifier_pooling must be cls or mean, not {brief(mode)}")
        x = select(x) if mode == "cls" else pool(x, "mean")
        x = dense(x, Weights("head.dense"), width, config.get_bool("classifier_bias", False))
        x = norm(activate(x, read_activation(config, "classifier_activation", "gelu")), Weights("head.norm"))
        return dense(x, Weights("classifier"), labels)

    w, period = Weights("embeddings"), config.get_int("global_attn_every_n_layers", 3)
    x = norm(look_up(w["tok_embeddings"], config.get_int("vocab_size"), width), w["norm"])
    for index, kind in enumerate(read_layer_types(config, lambda layer: layer % period)):
        w = Weights("layers")[index]
        x = x + kinds[kind](norm(x, w["attn_norm"]) if index else x, w["attn"])
        x = x + mlp(norm(x, w["mlp_norm"]), w["mlp"])
    rules = [*(rename(old, new) for old, new in _NAMES.items()), separate(r"\bWi\b", "gate_proj", "up_proj", run=None)]
    return encoder(config, norm(x, Weights("final_norm")), kinds[FULL].rope.context, head, *rules)


def _attention(config: JsonConfig, kind: str, theta: float) -> Attention:
    rope = {**config.get_object("rope_parameters").get_object(kind).values, **config.get_object("rope_scaling").values}
    own = config.replace(rope_theta=theta, rope_parameters=rope, rope_scaling=None)
    return replace(read_attention(own), fused=True).with_heads(causal=False)
