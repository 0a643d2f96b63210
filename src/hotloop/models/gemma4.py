"""In Gemma 4's text model, the last layers may read earlier layers' KV, and each may have an embedding of its own."""

import math

from hotloop.core.json_config import JsonConfig
from hotloop.graph import functions as f
from hotloop.graph.functions import Weights
from hotloop.graph.ops import Tensor
from hotloop.models.gemma2 import DEFAULTS, read_cap
from hotloop.models.layers.gemma4_attention import read_attentions
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, Experts, GatedMlp, read_activation
from hotloop.models.layers.model import Model, language_model, predict
from hotloop.weights.rules import MAX_EXPERTS, drop, rename, repeat, split


def build_unified(config: JsonConfig) -> Model:
    """Builds the unified variant, which has neither per-layer embeddings nor experts."""
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return build(config.replace(hidden_size_per_layer_input=0, enable_moe_block=False))


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(**DEFAULTS | {"num_hidden_layers": 30, "sliding_window": 512}, vocab_size=262144)
    config = config.with_defaults(max_position_embeddings=131072, hidden_size_per_layer_input=256)
    width, vocabulary, attentions = config.get_int("hidden_size"), config.get_int("vocab_size"), read_attentions(config)
    epsilon = config.get_positive("rms_norm_eps", 1e-6)
    ple_dim = config.get_int("hidden_size_per_layer_input", 0, minimum=0)
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    config = config.with_defaults(moe_intermediate_size=config.values.get("expert_intermediate_size"))  # an older name
    if "attn_logit_softcapping" in config:  # transformers ignores it, so what was meant is unclear
        config.fail("attn_logit_softcapping is not supported for this architecture; it must be null")
    if ple_dim and config.get_int("vocab_size_per_layer_input", 262144) != vocabulary:
        config.fail("vocab_size_per_layer_input must equal vocab_size")

    def norm(x: Tensor, w: Weights) -> Tensor:
        return f.rms_norm(x, w, epsilon)

    def feed_forward(x: Tensor, w: Weights, doubled: bool) -> Tensor:
        mlp = GatedMlp(config.get_int("intermediate_size") * (2 if doubled else 1), activation)
        dense = mlp(norm(x, w["pre_feedforward_layernorm"]), w["mlp"])
        if not config.get_bool("enable_moe_block", False):
            return dense
        count = config.get_int("num_experts", maximum=MAX_EXPERTS)
        top_k = config.get_int("top_k_experts", maximum=count)
        experts = Experts(config.get_int("moe_intermediate_size"), activation, count, top_k)
        scores = f.score(norm(x, w["router"]["norm"]), w["router"]["proj"], count) * (1 / math.sqrt(width))
        scales = [w["router"]["per_expert_scale"][n] for n in range(count)]
        sparse = experts.mix(norm(x, w["pre_feedforward_layernorm_2"]), scores, w["experts"], scales)
        return norm(dense, w["post_feedforward_layernorm_1"]) + norm(sparse, w["post_feedforward_layernorm_2"])

    def per_layer_input(index: int) -> Tensor:
        projected = f.linear(embedded, root["per_layer_model_projection"][index], ple_dim) * (1 / math.sqrt(width))
        looked_up = f.columns(table, range(index * ple_dim, (index + 1) * ple_dim)) * math.sqrt(ple_dim)
        return (norm(projected, root["per_layer_projection_norm"]) + looked_up) * math.sqrt(0.5)

    root, kv_sharing = Weights("model"), [n for n, attention in enumerate(attentions) if not attention.heads.sides]
    x = embedded = f.embed(root["embed_tokens"], vocabulary, width) * width**0.5
    table = f.look_up(root["embed_tokens_per_layer"], vocabulary, len(attentions) * ple_dim)
    for index, attention in enumerate(attentions):
        w, doubled = root["layers"][index], index in kv_sharing and config.get_bool("use_double_wide_mlp", False)
        x = x + norm(attention(norm(x, w["input_layernorm"]), w["self_attn"]), w["post_attention_layernorm"])
        x = x + norm(feed_forward(x, w, doubled), w["post_feedforward_layernorm"])
        if ple_dim:
            gated = f.activate(f.linear(x, w["per_layer_input_gate"], ple_dim), activation) * per_layer_input(index)
            x = x + norm(f.linear(gated, w["per_layer_projection"], width), w["post_per_layer_input_norm"])
        x = f.scale(x, w["layer_scalar"])
    logits = predict(norm(x, root["norm"]), root["embed_tokens"], config)
    capped = f.soft_cap(logits, read_cap(config, "final_logit_softcapping"))
    return language_model(capped, config.get_int("max_position_embeddings")).with_weight_rules(
        *(drop(rf"layers\.{index}\.self_attn\.[kv]_") for index in kv_sharing),  # the first releases hold these
        split(r"(per_layer_model_projection)\.weight$", r"\1.{}.weight", len(attentions)),
        split(r"(per_expert_scale)$", r"\1.{}"),
        repeat(r"layer_scalar$|per_expert_scale", width),
        rename(r"router\.scale$", "router.norm.weight"),
        *EXPERT_LAYOUTS,
    )
