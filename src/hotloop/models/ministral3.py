"""Ministral 3 is Mistral with queries that grow with their position, beyond the context that it was trained on."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import read_attention
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Model
from hotloop.models.layers.rope import rope_settings, without_rope_field
from hotloop.models.llama import decoder

_GROWTH, _TRAINED = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1}


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(vocab_size=131072, hidden_size=4096, intermediate_size=14336, num_hidden_layers=34)
    config = config.with_defaults(num_attention_heads=32, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    config = config.with_defaults(max_position_embeddings=262144)
    if "rope_parameters" not in config:
        config = config.replace(rope_parameters=_YARN | {_TRAINED: 16384, _GROWTH: 0.1})
    if "layer_types" in config:  # transformers disregards it
        config.fail("layer_types is not supported for this architecture, whose layers are all alike")
    rope = rope_settings(config)
    attention = read_attention(without_rope_field(config, _GROWTH)).with_heads(
        window=config.get_int("sliding_window") if "sliding_window" in config else None,
        query_growth=rope.get_positive(_GROWTH) if rope.values.get(_GROWTH) else 0.0,
        growth_period=rope.get_int(_TRAINED),
    )
    return decoder(config, attention, read_mlp(config))
