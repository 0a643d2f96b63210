"""GPT-2 has learned positions, LayerNorm, and a feed-forward block with no gate."""

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, activate, attend, embed, embed_positions, layer_norm, linear
from hotloop.graph.ops import Tensor
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.models.layers.mlp import read_activation
from hotloop.models.layers.model import Model, language_model, predict, read_layers
from hotloop.weights.rules import drop, rename, transpose


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(tie_word_embeddings=True)
    width, context = config.get_int("n_embd"), config.get_int("n_positions")
    count = config.get_int("n_head", maximum=4096)
    if width % count or width // count > 1024:
        config.fail(f"n_embd ({width}) must be n_head ({count}) times a head size of at most 1024")
    size, inner = width // count, config.get_int("n_inner", 4 * width)
    epsilon = config.get_positive("layer_norm_epsilon", 1e-5)
    activation = read_activation(config, "activation_function", "gelu_new")

    def heads(index: int) -> AttentionSpec:
        scale = size**-0.5 if config.get_bool("scale_attn_weights", True) else 1.0
        divisor = index + 1 if config.get_bool("scale_attn_by_inverse_layer_idx", False) else 1
        return AttentionSpec(count, count, size, scale / divisor, unrotated_dim=size)

    def layer(x: Tensor, w: Weights, heads: AttentionSpec) -> Tensor:
        qkv = linear(layer_norm(x, w["ln_1"], epsilon), w["attn"]["c_attn"], 3 * width, bias=True)
        x = x + linear(attend(qkv, None, heads), w["attn"]["c_proj"], width, bias=True)
        h = linear(layer_norm(x, w["ln_2"], epsilon), w["mlp"]["c_fc"], inner, bias=True)
        return x + linear(activate(h, activation), w["mlp"]["c_proj"], width, bias=True)

    w = Weights()
    # A few of the last norm's outputs are in the hundreds, so 8 bits in the vocabulary would swamp the logits.
    x = embed(w["wte"], config.get_int("vocab_size"), width, keep_float=True)
    x = x + embed_positions(w["wpe"], context, width)
    for index in read_layers(config, "n_layer"):
        x = layer(x, w["h"][index], heads(index))
    logits = predict(layer_norm(x, w["ln_f"], epsilon), w["wte"], config, keep_float=True)
    return language_model(logits, context).with_weight_rules(
        rename(r"^transformer\.", ""),
        drop(r"\.attn\.(masked_)?bias$"),  # the causal mask
        transpose(r"\.c_\w+\.weight$"),
    )
