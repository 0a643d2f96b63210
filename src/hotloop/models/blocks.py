"""The parts that families share."""

from dataclasses import dataclass

from hotloop.core.documents import Document
from hotloop.core.errors import brief
from hotloop.graph.functions import Weights, activate, attend, linear, linears
from hotloop.graph.ops import Tensor
from hotloop.kernels.epilogue import Activation
from hotloop.kernels.heads import Heads

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Model:
    logits: Tensor
    context: int
    unused: tuple[str, ...]  # endings of the tensors that a checkpoint may hold although the graph does not read them
    tied: tuple[str, str] | None = None  # a tensor that the graph reads, and its other name


def read_heads(config: Document) -> Heads:
    queries = config.count("num_attention_heads", most=4096)
    kv = config.count("num_key_value_heads", queries)
    size = config.count("head_dim", config.count("hidden_size") // queries, most=1024)
    if queries % kv:
        config.refuse(f"num_attention_heads ({queries}) is not a multiple of num_key_value_heads ({kv})")
    if size % 2:
        config.refuse(f"head_dim must be even, not {size}")
    return Heads(queries, kv, size, scale=size**-0.5)


def read_activation(config: Document, default: str) -> Activation:
    name = config.text("hidden_act", default)
    if name not in _ACTIVATIONS:
        config.refuse(f"hidden_act {brief(name)} is not supported; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def attention(x: Tensor, w: Weights, angles: Tensor, heads: Heads, bias: bool) -> Tensor:
    queries, kv = heads.queries * heads.size, heads.kv * heads.size
    qkv = linears(x, {w["q_proj"]: queries, w["k_proj"]: kv, w["v_proj"]: kv}, bias)
    return linear(attend(qkv, angles, heads), w["o_proj"], x.width, bias)


def gated_mlp(x: Tensor, w: Weights, width: int, activation: Activation, bias: bool) -> Tensor:
    gate, up = linear(x, w["gate_proj"], width, bias), linear(x, w["up_proj"], width, bias)
    return linear(activate(gate, activation) * up, w["down_proj"], x.width, bias)
