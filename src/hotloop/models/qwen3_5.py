"""Qwen3.5's text model has gated delta-rule layers, and gated attention in every fourth.

Its mixture of experts also has a shared expert.
"""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, broadcast, gate, linears
from hotloop.graph.ops import Tensor
from hotloop.models.layers.attention import FULL, LINEAR, Attention, read_attention, read_layer_types
from hotloop.models.layers.gated_delta import DELTA_LAYOUTS, read_delta
from hotloop.models.layers.mlp import EXPERT_LAYOUTS, GatedMlp, read_experts, read_mlp
from hotloop.models.layers.model import TEXT_ALONE, Block, Model, MtpHead
from hotloop.models.llama import decoder
from hotloop.weights.rules import Rule, drop, rename, separate, shift

_DEFAULTS = {"vocab_size": 248320, "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768}
_MTP = r"^(language_model\.)?(model\.)?(language_model\.)?mtp\."
_ROPES = "rope_scaling", "rope_parameters"


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(hidden_size=4096, intermediate_size=12288)
    config = config.with_defaults(num_hidden_layers=32, num_key_value_heads=4)
    return _decoder(config, read_mlp(config))


def build_moe(config: JsonConfig) -> Model:
    config = config.with_defaults(hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
    config = config.with_defaults(num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512)
    if config.get_list("mlp_only_layers", default=[]).values or config.get_int("decoder_sparse_step", 1) != 1:
        config.fail("mlp_only_layers and decoder_sparse_step are not supported: every layer must have experts")
    experts = read_experts(config, "moe_intermediate_size")
    shared = GatedMlp(config.get_int("shared_expert_intermediate_size", 512), experts.activation)

    def mixture(x: Tensor, w: Weights) -> Tensor:
        weight = linears(x, {w["shared_expert_gate"]: 1}, keep_float=True)
        return experts(x, w) + gate(shared(x, w["shared_expert"]), broadcast(weight, x.dim))

    return _decoder(config, mixture).with_weight_rules(*EXPERT_LAYOUTS)


def _decoder(config: JsonConfig, mlp: Block) -> Model:
    config = config.with_defaults(**_DEFAULTS, partial_rotary_factor=0.25)
    for name in "attn_output_gate", "norm_topk_prob":  # transformers disregards these
        if not config.get_bool(name, True):
            config.fail(f"{name} must be true for this architecture")
    # Text has the same position along all three of an image's axes, so it does not matter which pairs turn with which.
    stated = [name for name in _ROPES if config.values.get(name)]
    ropes = {name: config.get_object(name).replace(mrope_section=None).values for name in stated}
    attention = read_attention(config.replace(**ropes), partial_rope=True)
    attention = replace(attention.with_heads(norm_epsilon=config.get_positive("rms_norm_eps", 1e-6)), gated=True)
    kinds: dict[str, Block] = {FULL: attention, LINEAR: read_delta(config)}
    period = config.get_int("full_attention_interval", 4)
    types = read_layer_types(config, lambda layer: (layer + 1) % period, LINEAR)
    queries = separate(r"(?<=self_attn\.)q_proj", "q_proj", "gate_proj", run=attention.heads.head_dim)
    model = replace(decoder(config, [kinds[kind] for kind in types], mlp), mtp=_head(config, attention, mlp, queries))
    return model.with_weight_rules(
        *TEXT_ALONE,  # a config of the text alone may come with the whole model's tensors
        drop(_MTP),
        shift(r"(layernorm|[qk]_norm|model\.norm)\.weight$", 1),
        queries,
        *DELTA_LAYOUTS,
    )


def _head(config: JsonConfig, attention: Attention, mlp: Block, queries: Rule) -> MtpHead:
    def build() -> Tensor:
        from hotloop.models.layers.mtp import draft_logits  # A start without the head need not import this.

        return draft_logits(config, attention, mlp)

    first_layer = rename(_MTP, "mtp."), drop(r"^mtp\.layers\.(?!0\.)")  # It drafts every token of a draft.
    rules = *first_layer, shift(r"norm(_embedding|_hidden)?\.weight$", 1), queries, *EXPERT_LAYOUTS
    return MtpHead(_MTP, rules, build, bool(config.values.get("mtp_num_hidden_layers")))
