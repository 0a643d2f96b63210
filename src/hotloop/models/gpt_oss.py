"""gpt-oss has attention sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from hotloop.core.json_config import JsonConfig
from hotloop.graph import functions as f
from hotloop.graph.functions import Weights
from hotloop.graph.ops import Tensor
from hotloop.models.layers.attention import read_attention, windowed
from hotloop.models.layers.mlp import read_experts
from hotloop.models.layers.model import Model
from hotloop.models.llama import decoder
from hotloop.weights.rules import separate, transpose, unstack

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def build(config: JsonConfig) -> Model:
    config = config.with_defaults(hidden_size=2880, intermediate_size=2880, num_hidden_layers=36, vocab_size=201088)
    config = config.with_defaults(num_attention_heads=64, num_key_value_heads=8, head_dim=64, sliding_window=128)
    config = config.with_defaults(num_local_experts=128, rms_norm_eps=1e-5, attention_bias=True)
    config = config.with_defaults(max_position_embeddings=131072, rope_theta=150000.0)
    config = config.with_defaults(num_experts_per_tok=config.get_int("experts_per_token", 4))  # an older name
    config = config if "rope_parameters" in config else config.replace(rope_parameters=_YARN)
    experts = read_experts(config)
    slope, limit = config.get_positive("swiglu_alpha", 1.702), config.get_positive("swiglu_limit", 7.0)
    if not 1e-3 <= slope <= 1e3:  # it is multiplied in and divided out
        config.fail(f"swiglu_alpha must be from 0.001 to 1000, not {slope:g}")

    def mixture(x: Tensor, w: Weights) -> Tensor:
        def project(rows: Tensor, name: str, width: int) -> Tensor:
            return f.expert_linear(rows, [w["experts"][n][name] for n in range(experts.count)], width, bias=True)

        routes = f.route(f.score(x, w["router"], experts.count, bias=True), experts.top_k, renormalise=True)
        rows = f.dispatch(x, routes)
        gate, up = (project(rows, name, experts.width) for name in ("gate_proj", "up_proj"))
        opened = f.activate(f.at_most(gate, limit) * slope, "silu") * (1 / slope)  # gate * sigmoid(slope * gate)
        return f.combine(project(f.amplify(opened, f.clamp(up, limit)), "down_proj", x.dim), routes)

    attention = windowed(replace(read_attention(config), sinks=True), config, lambda layer: layer % 2 == 0)
    return decoder(config, attention, mixture).with_weight_rules(
        unstack(r"experts\.(\w+_proj)$", r"experts.{}.\1.weight"),
        transpose(r"experts\.\d+\.\w+\.weight$"),
        unstack(r"experts\.(\w+_proj)\.weight$", r"experts.{}.\1.weight"),  # MXFP4 and GGUF have a row per output
        unstack(r"experts\.(\w+_proj)_bias$", r"experts.{}.\1.bias", vectors=True),
        separate(r"gate_up_proj", "gate_proj", "up_proj"),
    )
