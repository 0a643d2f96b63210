"""What models are written in. Calling these builds the graph; nothing is computed."""

from dataclasses import dataclass

from hotloop.graph import ops
from hotloop.graph.ops import Compute, Parameter, Tensor
from hotloop.kernels.epilogue import Activation, Apply, Leaf
from hotloop.kernels.heads import Heads


@dataclass(frozen=True)
class Weights:
    """A place in the checkpoint's tree of names: `w["mlp"]["up_proj"]`. Each use states the shape that it expects."""

    path: str = ""

    def __getitem__(self, key: str | int) -> "Weights":
        return Weights(f"{self.path}.{key}" if self.path else str(key))


def embed(w: Weights, vocabulary: int, width: int) -> Tensor:
    return Tensor(ops.Embed(Parameter(((w["weight"].path, vocabulary),), width, is_vocabulary=True)), (), width)


def logits(x: Tensor, w: Weights, vocabulary: int) -> Tensor:
    """For the rows that the step samples from."""
    selected = Tensor(ops.Select(), (x,), x.width, "samples")
    weight = Parameter(((w["weight"].path, vocabulary),), x.width, is_vocabulary=True)
    return selected.then(Compute(weights=(weight,)), width=vocabulary)


def linear(x: Tensor, w: Weights, width: int, bias: bool = False) -> Tensor:
    return linears(x, {w: width}, bias)


def linears(x: Tensor, widths: dict[Weights, int], bias: bool = False) -> Tensor:
    """Several projections of `x`, side by side."""
    weight = Parameter(tuple((w["weight"].path, width) for w, width in widths.items()), x.width)
    product = x.then(Compute(weights=(weight,)), width=weight.outputs)
    if not bias:
        return product
    vector = Parameter(tuple((w["bias"].path, width) for w, width in widths.items()))
    return product.then(Compute(Apply("add", (Leaf("operand"), Leaf("vector"))), vectors=(vector,)))


def rms_norm(x: Tensor, w: Weights, epsilon: float) -> Tensor:
    return x.then(ops.RmsNorm(Parameter(((w["weight"].path, x.width),)), epsilon))


def activate(x: Tensor, function: Activation) -> Tensor:
    return x.then(Compute(Apply(function, (Leaf("operand"),))))


def rotation(rope: ops.Rotation) -> Tensor:
    return Tensor(rope, (), 2 * len(rope.frequencies))


def attend(qkv: Tensor, angles: Tensor, heads: Heads, sinks: Weights | None = None) -> Tensor:
    """Causal attention of each token over its sequence so far, with queries and keys rotated by `angles`."""
    if (qkv.width, angles.width, qkv.rows) != (heads.qkv_width, heads.size, "tokens"):
        raise ValueError(f"widths {qkv.width} and {angles.width} do not suit {heads}")
    sink_scores = Parameter(((sinks.path, heads.queries),)) if sinks else None
    return qkv.then(ops.Attend(heads, sink_scores), angles, width=heads.queries * heads.size)
