"""What models are written in. Calling these builds the graph; nothing is computed."""

from collections.abc import Sequence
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


def _vocabulary(w: Weights, vocabulary: int, width: int, delicate: bool) -> Parameter:
    return Parameter(((w["weight"].path, vocabulary),), width, is_vocabulary=True, is_delicate=delicate)


def embed(w: Weights, vocabulary: int, width: int, delicate: bool = False) -> Tensor:
    return Tensor(ops.Embed(_vocabulary(w, vocabulary, width, delicate)), (), width)


def embed_positions(w: Weights, context: int, width: int) -> Tensor:
    table = Parameter(((w["weight"].path, context),), width, is_delicate=True)
    return Tensor(ops.Embed(table, by="position"), (), width)


def logits(x: Tensor, w: Weights, vocabulary: int, delicate: bool = False) -> Tensor:
    """For the rows that the step samples from."""
    selected = Tensor(ops.Select(), (x,), x.width, "samples")
    return selected.then(Compute(weights=(_vocabulary(w, vocabulary, x.width, delicate),)), width=vocabulary)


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


def layer_norm(x: Tensor, w: Weights, epsilon: float) -> Tensor:
    weight, bias = (Parameter(((w[name].path, x.width),)) for name in ("weight", "bias"))
    return x.then(ops.LayerNorm(weight, bias, epsilon))


def activate(x: Tensor, function: Activation) -> Tensor:
    return x.then(Compute(Apply(function, (Leaf("operand"),))))


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return activate(x * (1 / cap), "tanh") * cap if cap else x


def rotation(rope: ops.Rotation) -> Tensor:
    return Tensor(rope, (), 2 * len(rope.frequencies))


def attend(
    qkv: Tensor, angles: Tensor | None, heads: Heads, sinks: Weights | None = None, norms: Sequence[Weights] = ()
) -> Tensor:
    """Causal attention of each token over its sequence so far. Queries and keys get their `norms`, then `angles`."""
    given = qkv.width, angles.width if angles else 0, len(norms), qkv.rows
    if given != (heads.qkv_width, heads.rotated, 2 * bool(heads.norm_epsilon), "tokens"):
        raise ValueError(f"widths, norms and rows of {given} do not suit {heads}")
    sink_scores = Parameter(((sinks.path, heads.queries),)) if sinks else None
    op = ops.Attend(heads, sink_scores, tuple(Parameter(((w["weight"].path, heads.size),)) for w in norms))
    return qkv.then(op, *[angles] if angles else [], width=heads.queries * heads.size)


def route(x: Tensor, w: Weights, experts: int, chosen: int, renormalise: bool) -> Tensor:
    """Scores the experts for each row, and picks the best."""
    if chosen > experts:
        raise ValueError(f"cannot choose {chosen} of {experts} experts")
    router = Parameter(((w["weight"].path, experts),), x.width, is_delicate=True)
    return x.then(Compute(weights=(router,)), width=experts).then(ops.Route(chosen, renormalise))


def dispatch(x: Tensor, routes: Tensor) -> Tensor:
    return x.then(ops.Dispatch(), routes)


def expert_linear(x: Tensor, ws: Sequence[Weights], width: int) -> Tensor:
    """Each dispatched row meets the matrix of the expert that it was sent to."""
    weight = Parameter(tuple((w["weight"].path, width) for w in ws), x.width, experts=len(ws))
    return x.then(Compute(weights=(weight,)), width=width)


def combine(x: Tensor, routes: Tensor) -> Tensor:
    return x.then(ops.Combine(), routes)
