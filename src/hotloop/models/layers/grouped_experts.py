"""Reads a mixture of experts that is routed as DeepSeek-V3's is: by biased scores, and within the best groups."""

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.kernels.epilogue import Activation
from hotloop.kernels.moe import Gating
from hotloop.models.layers.mlp import Experts, GatedMlp, read_scale
from hotloop.weights.rules import MAX_EXPERTS


def read_grouped_experts(config: JsonConfig, activation: Activation) -> Experts:
    """Reads the experts, and `n_shared_experts` more of their width that every token goes through."""
    count, width = config.get_int("n_routed_experts", maximum=MAX_EXPERTS), config.get_int("moe_intermediate_size")
    gating = _read_gating(config, count)
    top_k = config.get_int("num_experts_per_tok", maximum=count // gating.groups * gating.top_groups)
    shared_width = width * config.get_int("n_shared_experts", 0, maximum=MAX_EXPERTS, minimum=0)
    shared = GatedMlp(shared_width, activation) if shared_width else None
    return Experts(width, activation, count, top_k, config.get_bool("norm_topk_prob", True), gating, shared=shared)


def _read_gating(config: JsonConfig, experts: int) -> Gating:
    groups = config.get_int("n_group", 1, maximum=max(1, experts // 2))
    if experts % groups:
        config.fail(f"n_routed_experts ({experts}) is not a multiple of n_group ({groups})")
    if (method := config.get_str("topk_method", "noaux_tc")) != "noaux_tc":
        config.fail(f"topk_method {brief(method)} is not supported; supported: noaux_tc")
    if (scoring := config.get_str("scoring_func", "sigmoid")) not in ("sigmoid", "softmax"):
        config.fail(f"scoring_func {brief(scoring)} is not supported; supported: sigmoid, softmax")
    top_groups = config.get_int("topk_group", 1, maximum=groups)
    return Gating("sigmoid" if scoring == "sigmoid" else "softmax", True, groups, top_groups, 1e-20, read_scale(config))
