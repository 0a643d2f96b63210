"""What models are written in. Calling these builds the graph; nothing is computed."""

from collections.abc import Sequence
from dataclasses import dataclass

from hotloop.graph import ops
from hotloop.graph.ops import FusedLinear, Parameter, Tensor
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.epilogue import PRODUCT, Activation, Apply, Expression, Leaf
from hotloop.kernels.gated_delta import DeltaHeads


@dataclass(frozen=True)
class Weights:
    """A place in the checkpoint's tree of names: `w["mlp"]["up_proj"]`. Each use states the shape that it expects."""

    path: str = ""

    def __getitem__(self, key: str | int) -> "Weights":
        return Weights(f"{self.path}.{key}" if self.path else str(key))


def _vocabulary(w: Weights, vocabulary: int, width: int, delicate: bool) -> Parameter:
    return Parameter(((w["weight"].path, vocabulary),), width, is_vocabulary=True, keep_float=delicate)


def embed(w: Weights, vocabulary: int, width: int, delicate: bool = False) -> Tensor:
    return Tensor(ops.Embed(_vocabulary(w, vocabulary, width, delicate)), (), width)


def look_up(w: Weights, vocabulary: int, width: int) -> Tensor:
    """In a further table, which has no part in the logits."""
    return Tensor(ops.Embed(Parameter(((w["weight"].path, vocabulary),), width, is_table=True)), (), width)


def embed_positions(w: Weights, context: int, width: int) -> Tensor:
    table = Parameter(((w["weight"].path, context),), width, keep_float=True)
    return Tensor(ops.Embed(table, by="position"), (), width)


def logits(x: Tensor, w: Weights, vocabulary: int, delicate: bool = False) -> Tensor:
    """For the rows that the step samples from."""
    selected = Tensor(ops.Select(), (x,), x.dim, "samples")
    return selected.then(FusedLinear(weights=(_vocabulary(w, vocabulary, x.dim, delicate),)), width=vocabulary)


def linear(x: Tensor, w: Weights, width: int, bias: bool = False) -> Tensor:
    return linears(x, {w: width}, bias)


def linears(x: Tensor, widths: dict[Weights, int], bias: bool = False, delicate: bool = False) -> Tensor:
    """Several projections of `x`, side by side."""
    weight = Parameter(tuple((w["weight"].path, width) for w, width in widths.items()), x.dim, keep_float=delicate)
    product = x.then(FusedLinear(weights=(weight,)), width=weight.out_features)
    if not bias:
        return product
    vector = Parameter(tuple((w["bias"].path, width) for w, width in widths.items()))
    return product.then(FusedLinear(Apply("add", (Leaf("operand"), Leaf("vector"))), vectors=(vector,)))


def rms_norm(x: Tensor, w: Weights, epsilon: float) -> Tensor:
    return x.then(ops.RmsNorm(Parameter(((w["weight"].path, x.dim),)), epsilon))


def layer_norm(x: Tensor, w: Weights, epsilon: float) -> Tensor:
    weight, bias = (Parameter(((w[name].path, x.dim),)) for name in ("weight", "bias"))
    return x.then(ops.LayerNorm(weight, bias, epsilon))


def activate(x: Tensor, function: Activation) -> Tensor:
    return x.then(FusedLinear(Apply(function, (Leaf("operand"),))))


def gate(x: Tensor, by: Tensor) -> Tensor:
    """x * sigmoid(by)."""
    return x.combined("gate", by)


def amplify(x: Tensor, by: Tensor) -> Tensor:
    """x * (1 + by)."""
    return x.combined("amplify", by)


def at_most(x: Tensor, limit: float) -> Tensor:
    return x.then(FusedLinear(Apply("at_most", (Leaf("operand"),), limit)))


def clamp(x: Tensor, limit: float) -> Tensor:
    return x.then(FusedLinear(Apply("clamp", (Leaf("operand"),), limit)))


def scale(x: Tensor, w: Weights) -> Tensor:
    """Each column by its own factor."""
    vector = Parameter(((w.path, x.dim),))
    return x.then(FusedLinear(Apply("multiply", (Leaf("operand"), Leaf("vector"))), vectors=(vector,)))


def columns(x: Tensor, *runs: range) -> Tensor:
    return x.then(ops.Slice(runs), width=sum(map(len, runs)))


def broadcast(x: Tensor, width: int) -> Tensor:
    return x.then(ops.Broadcast(), width=width)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return activate(x * (1 / cap), "tanh") * cap if cap else x


def rotation(rope: ops.Rope) -> Tensor:
    return Tensor(rope, (), 2 * len(rope.frequencies))


def attend(
    qkv: Tensor,
    angles: Tensor | None,
    heads: AttentionSpec,
    sinks: Weights | None = None,
    norms: Sequence[Weights] = (),
    shares: str = "",
) -> Tensor:
    """Causal attention of each token over its sequence so far. Queries and keys get their `norms`, then `angles`."""
    given = qkv.dim, angles.dim if angles else 0, len(norms), qkv.rows
    if given != (heads.qkv_width, heads.rotary_dim, (1 + bool(heads.sides)) * bool(heads.norm_epsilon), "tokens"):
        raise ValueError(f"widths, norms and rows of {given} do not suit {heads}")
    sink_scores = Parameter(((sinks.path, heads.num_heads),)) if sinks else None
    op = ops.Attention(
        heads, sink_scores, tuple(Parameter(((w["weight"].path, heads.head_dim),)) for w in norms), shares
    )
    return qkv.then(op, *[angles] if angles else [], width=heads.num_heads * heads.head_dim)


def gated_delta(
    qkvz: Tensor, gates: Tensor, heads: DeltaHeads, taps: Weights, log_rates: Weights, biases: Weights, norm: Weights
) -> Tensor:
    """Convolves queries, keys and values, runs the delta rule on them, and norms and gates each head's output."""
    convolution = tuple(Parameter(((taps[n].path, heads.convolved),)) for n in range(heads.taps))
    by_head = (Parameter(((w.path, heads.values),)) for w in (log_rates, biases))
    op = ops.GatedDeltaRule(
        heads, convolution, next(by_head), next(by_head), Parameter(((norm["weight"].path, heads.value_size),))
    )
    spaced = qkvz.then(op, gates, width=heads.values * heads.value_room)
    runs = (range(first, first + heads.value_size) for first in range(0, spaced.dim, heads.value_room))
    return spaced if heads.value_room == heads.value_size else columns(spaced, *runs)


def score(x: Tensor, w: Weights, experts: int, bias: bool = False) -> Tensor:
    return linears(x, {w: experts}, bias, delicate=True)


def route(scores: Tensor, chosen: int, renormalise: bool) -> Tensor:
    """Picks each row's best experts."""
    if chosen > scores.dim:
        raise ValueError(f"cannot choose {chosen} of {scores.dim} experts")
    return scores.then(ops.Route(chosen, renormalise))


def dispatch(x: Tensor, routes: Tensor) -> Tensor:
    return x.then(ops.Dispatch(), routes)


def expert_linear(
    x: Tensor, ws: Sequence[Weights], width: int, bias: bool = False, scales: Sequence[Weights] = ()
) -> Tensor:
    """Each dispatched row meets the matrix of the expert that it was sent to, and then any bias and scale of its."""

    def each(own: Sequence[Weights], inputs: int | None = None) -> Parameter:
        return Parameter(tuple((w.path, width) for w in own), inputs, experts=len(ws))

    # Only the matmul knows a row's expert, so these cannot be left to fusion.
    vectors: list[Parameter] = []
    expression: Expression = PRODUCT
    if bias:
        expression = Apply("add", (expression, Leaf("vector")))
        vectors.append(each([w["bias"] for w in ws]))
    if scales:
        expression = Apply("multiply", (expression, Leaf("vector", len(vectors))))
        vectors.append(each(scales))
    return x.then(FusedLinear(expression, (each([w["weight"] for w in ws], x.dim),), tuple(vectors)), width=width)


def combine(x: Tensor, routes: Tensor) -> Tensor:
    return x.then(ops.Combine(), routes)
