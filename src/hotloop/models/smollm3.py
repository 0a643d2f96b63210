"""SmolLM3 is Llama without RoPE in some layers."""

from hotloop.core.json_config import JsonConfig
from hotloop.models.layers.attention import read_attention
from hotloop.models.layers.mlp import read_mlp
from hotloop.models.layers.model import Model, read_layers
from hotloop.models.llama import decoder


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(num_key_value_heads=4, max_position_embeddings=32768)
    config = config.with_defaults(rope_theta=2e6, tie_word_embeddings=True)
    if config.get_bool("use_sliding_window", False):
        config.fail("use_sliding_window is not supported for this architecture")
    layers, period = read_layers(config), config.get_int("no_rope_layer_interval", 4)
    # Despite the field's name, 1 marks a layer that has RoPE.
    listed = config.get_list("no_rope_layers", len(layers), default=[min(1, (n + 1) % period) for n in layers])
    with_rope = read_attention(config)
    without_rope = with_rope.with_heads(unrotated_dim=with_rope.heads.head_dim)
    attentions = [with_rope if listed.get_int(name, minimum=0, maximum=1) else without_rope for name in listed.values]
    return decoder(config, attentions, read_mlp(config))
