"""Each layer of Nemotron-H and Nemotron 3 is one block: Mamba-2, attention without RoPE, an MLP, or experts."""

from dataclasses import replace

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, embed, rms_norm
from hotloop.models.layers.attention import FULL, LINEAR, listed_layer_types, read_unrotated_attention
from hotloop.models.layers.grouped_experts import read_grouped_experts
from hotloop.models.layers.mamba import MambaFields, read_mamba
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, Experts, PlainMlp, read_activation
from hotloop.models.layers.model import Block, Model, language_model, predict
from hotloop.weights.rules import MAX_LAYERS, drop, rename

_LETTERS = {"M": LINEAR, "E": "moe", "*": FULL, "-": "mlp"}
_SIZES = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
_FIELDS = MambaFields(*_SIZES, "use_conv_bias", "use_bias", "mamba_hidden_act", "layer_norm_epsilon")
_OLDER = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_OLDER |= {"mamba_dt_limit": "time_step_limit", "layer_types": "layers_block_type"}


def build(config: JsonConfig) -> Model:
    config = config.replace(**{new: config.values[old] for old, new in _OLDER.items() if old in config})
    config = config.with_defaults(vocab_size=131072, hidden_size=4096, max_position_embeddings=4096)
    config = config.with_defaults(num_attention_heads=32, num_key_value_heads=8, layer_norm_epsilon=1e-5)
    config = config.with_defaults(mamba_num_heads=128, mamba_head_dim=64, n_groups=8, ssm_state_size=128, conv_kernel=4)
    config = config.replace(head_dim=config.get_int("head_dim", config.get_int("attention_head_dim", 128)))
    if "sliding_window" in config:  # transformers ignores it, so what was meant is unclear
        config.fail("sliding_window is not supported for this architecture; it must be null")
    types, mamba, attention = _read_types(config), read_mamba(config, _FIELDS), read_unrotated_attention(config)
    activation, bias = read_activation(config, "mlp_hidden_act", "relu2"), config.get_bool("mlp_bias", False)
    mlp = PlainMlp(config.get_int("intermediate_size", 21504), activation, bias)
    blocks: dict[str, Block] = {LINEAR: mamba, FULL: attention, "mlp": mlp}
    if "moe" in types:
        blocks["moe"] = _read_experts(config, mlp)

    w = Weights("model")
    x = embed(w["embed_tokens"], config.get_int("vocab_size"), config.get_int("hidden_size"))
    for index, kind in enumerate(types):
        x = x + blocks[kind](rms_norm(x, w["layers"][index]["norm"], mamba.epsilon), w["layers"][index]["mixer"])
    logits = predict(rms_norm(x, w["norm"], mamba.epsilon), w["embed_tokens"], config)
    return language_model(logits, attention.rope.context).with_weight_rules(
        drop(r"^mtp\."),  # multi-token prediction layers, which only draft tokens
        rename(r"^backbone\.", "model."),
        rename(r"^(model\.)?embeddings?\.", "model.embed_tokens."),
        rename(r"^(model\.)?norm_f\.", "model.norm."),
        *mamba.layouts,
        *EXPERT_LAYOUTS,
    )


def _read_types(config: JsonConfig) -> list[str]:
    """Returns each layer's type, from a list or from the older string with a letter for each."""
    if "layers_block_type" not in config:
        pattern = config.get_str("hybrid_override_pattern", "ME*-")
        for letter in sorted(set(pattern) - _LETTERS.keys()):
            config.fail(f"hybrid_override_pattern has {brief(letter)}; supported: {', '.join(_LETTERS)}")
        config = config.replace(layers_block_type=[_LETTERS[letter] for letter in pattern])
    types = listed_layer_types(config, tuple(_LETTERS.values()), name="layers_block_type")
    if len(types) > MAX_LAYERS or not {LINEAR, FULL} & set(types):
        config.fail(f"there must be at most {MAX_LAYERS} layers, and at least one of Mamba-2 or attention")
    return types


def _read_experts(config: JsonConfig, mlp: PlainMlp) -> Experts:
    config = config.with_defaults(n_routed_experts=config.get_int("num_local_experts", 8), num_experts_per_tok=2)
    config.get_int("n_shared_experts", 1, maximum=1)  # transformers disregards it
    experts = read_grouped_experts(config.with_defaults(moe_intermediate_size=7688), mlp.activation)
    shared = replace(mlp, width=config.get_int("moe_shared_expert_intermediate_size", 7688))
    latent = config.get_int("moe_latent_size") if "moe_latent_size" in config else 0
    return replace(experts, is_gated=False, shared=shared, latent=latent, latent_bias=mlp.bias)
