"""GPT-2: learned positions, LayerNorm, and a feed-forward block with no gate."""

from hotloop.core.json_config import Document
from hotloop.graph.functions import Weights, activate, attend, embed, embed_positions, layer_norm, linear
from hotloop.graph.ops import Tensor
from hotloop.kernels.attention_spec import Heads
from hotloop.models.layers.mlp import read_activation
from hotloop.models.layers.model import Model, predict, read_layers
from hotloop.weights.rules import drop, rename, transpose


def build(config: Document) -> Model:
    config = config.over(tie_word_embeddings=True)
    width, context, count = config.count("n_embd"), config.count("n_positions"), config.count("n_head", most=4096)
    if width % count or width // count > 1024:
        config.refuse(f"n_embd ({width}) must be n_head ({count}) times a head size of at most 1024")
    size, inner = width // count, config.count("n_inner", 4 * width)
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    activation = read_activation(config, "activation_function", "gelu_new")

    def heads(index: int) -> Heads:
        scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        divisor = index + 1 if config.flag("scale_attn_by_inverse_layer_idx", False) else 1
        return Heads(count, count, size, scale / divisor, unrotated=size)

    def layer(x: Tensor, w: Weights, heads: Heads) -> Tensor:
        qkv = linear(layer_norm(x, w["ln_1"], epsilon), w["attn"]["c_attn"], 3 * width, bias=True)
        x = x + linear(attend(qkv, None, heads), w["attn"]["c_proj"], width, bias=True)
        h = linear(layer_norm(x, w["ln_2"], epsilon), w["mlp"]["c_fc"], inner, bias=True)
        return x + linear(activate(h, activation), w["mlp"]["c_proj"], width, bias=True)

    w = Weights()
    # A few of the last norm's outputs are in the hundreds, so 8 bits in the vocabulary would swamp the logits.
    x = embed(w["wte"], config.count("vocab_size"), width, delicate=True) + embed_positions(w["wpe"], context, width)
    for index in read_layers(config, "n_layer"):
        x = layer(x, w["h"][index], heads(index))
    return Model(predict(layer_norm(x, w["ln_f"], epsilon), w["wte"], config, delicate=True), context).stored(
        rename(r"^transformer\.", ""),
        drop(r"\.attn\.(masked_)?bias$"),  # the causal mask
        transpose(r"\.c_\w+\.weight$"),
    )
