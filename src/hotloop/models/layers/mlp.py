"""Defines feed-forward blocks: a dense MLP, and a mixture of experts (MoE)."""

from collections.abc import Sequence
from dataclasses import dataclass

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig
from hotloop.graph.functions import Weights, activate, combine, dispatch, expert_linear, linear, route, score
from hotloop.graph.ops import Tensor
from hotloop.kernels.epilogue import Activation
from hotloop.kernels.moe import SOFTMAX, Gating
from hotloop.models.layers.model import Block
from hotloop.weights.rules import MAX_EXPERTS, rename, separate, unstack

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
FUSED_GATE = separate(r"gate_up_proj(?=\.weight$)", "gate_proj", "up_proj", run=None)
NUMBERED_MLP = rename(r"\.w1\.", ".gate_proj."), rename(r"\.w2\.", ".down_proj."), rename(r"\.w3\.", ".up_proj.")
EXPERT_STACKS = unstack(r"experts\.(\w+_proj)$", r"experts.{}.\1.weight")
EXPERT_LAYOUTS = rename(r"\.block_sparse_moe\.", ".mlp."), EXPERT_STACKS, FUSED_GATE


@dataclass(frozen=True)
class GatedMlp:
    """A dense feed-forward block, which computes `down(activation(gate(x)) * up(x))`."""

    width: int
    activation: Activation
    bias: bool = False

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        gate, up = (linear(x, w[name], self.width, self.bias) for name in ("gate_proj", "up_proj"))
        return linear(activate(gate, self.activation) * up, w["down_proj"], x.dim, self.bias)


@dataclass(frozen=True)
class PlainMlp:
    """A dense feed-forward block with no gate, which computes `down(activation(up(x)))`."""

    width: int
    activation: Activation
    bias: bool = False

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        hidden = activate(linear(x, w["up_proj"], self.width, self.bias), self.activation)
        return linear(hidden, w["down_proj"], x.dim, self.bias)


@dataclass(frozen=True)
class Experts:
    """A mixture of `count` MLPs, of which a router picks `top_k` for each token."""

    width: int
    activation: Activation
    count: int
    top_k: int
    renormalise: bool = True
    gating: Gating = SOFTMAX
    is_gated: bool = True  # whether each expert is like a `GatedMlp`, and not a `PlainMlp`
    shared: Block | None = None  # an MLP that every token goes through as well
    latent: int = 0  # If set, the experts work on a projection of that width.
    latent_bias: bool = False

    def __call__(self, x: Tensor, w: Weights) -> Tensor:
        rows = linear(x, w["fc1_latent_proj"], self.latent, self.latent_bias) if self.latent else x
        mixed = self.mix(rows, score(x, w["gate"], self.count), w["experts"], bias=w["gate"]["e_score_correction_bias"])
        if self.latent:
            mixed = linear(mixed, w["fc2_latent_proj"], x.dim, self.latent_bias)
        return mixed + self.shared(x, w["shared_experts"]) if self.shared else mixed

    def mix(
        self, x: Tensor, scores: Tensor, w: Weights, scales: Sequence[Weights] = (), bias: Weights | None = None
    ) -> Tensor:
        """Routes each row by its `scores` and the gating's `bias`, and returns the weighted sum of its experts."""

        def each(name: str) -> list[Weights]:
            return [w[n][name] for n in range(self.count)]

        routes = route(scores, self.top_k, self.renormalise, self.gating, bias)
        rows = dispatch(x, routes)
        hidden = expert_linear(rows, each("up_proj"), self.width)
        if self.is_gated:
            hidden = activate(expert_linear(rows, each("gate_proj"), self.width), self.activation) * hidden
        else:
            hidden = activate(hidden, self.activation)
        return combine(expert_linear(hidden, each("down_proj"), x.dim, scales=scales), routes)


def read_activation(config: JsonConfig, field: str = "hidden_act", default: str = "silu") -> Activation:
    name = config.get_str(field, default)
    if name not in _ACTIVATIONS:
        config.fail(f"{field} {brief(name)} is not supported; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_scale(config: JsonConfig) -> float:
    """Returns the factor on the weights of the chosen experts."""
    return config.get_positive("routed_scaling_factor", 1.0)


def read_mlp(config: JsonConfig) -> GatedMlp:
    return GatedMlp(config.get_int("intermediate_size"), read_activation(config), config.get_bool("mlp_bias", False))


def read_experts(config: JsonConfig, width: str = "intermediate_size", renormalise: bool = True) -> Experts:
    """Reads the usual MoE fields of a config. `width` names the field that has an expert's inner size."""
    count = config.get_int("num_experts" if "num_experts" in config else "num_local_experts", maximum=MAX_EXPERTS)
    top_k = config.get_int("num_experts_per_tok", maximum=count)
    return Experts(config.get_int(width), read_activation(config), count, top_k, renormalise)
