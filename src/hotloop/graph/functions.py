"""Provides the functions that models are written in. Calling them builds the graph and computes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from hotloop.graph import ops
from hotloop.graph.ops import FusedLinear, Parameter, Tensor
from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.epilogue import PRODUCT, Activation, Apply, Expression, Leaf
from hotloop.kernels.formats import GROUP
from hotloop.kernels.moe import SOFTMAX, Gating
from hotloop.kernels.pool import PoolMode


@dataclass(frozen=True)
class Weights:
    """A place in the checkpoint's tree of names: `w["mlp"]["up_proj"]`. Each use states the shape that it expects."""

    path: str = ""

    def __getitem__(self, key: str | int) -> "Weights":
        return Weights(f"{self.path}.{key}" if self.path else str(key))


def vector(w: Weights, dim: int) -> Parameter:
    return Parameter(((w.path, dim),))


def _vocabulary(w: Weights, vocabulary: int, dim: int, keep_float: bool) -> Parameter:
    return Parameter(((w["weight"].path, vocabulary),), dim, is_vocabulary=True, keep_float=keep_float)


def embed(w: Weights, vocabulary: int, dim: int, keep_float: bool = False) -> Tensor:
    """Looks up each token's embedding."""
    return Tensor(ops.Embed(_vocabulary(w, vocabulary, dim, keep_float)), (), dim)


def look_up(w: Weights, vocabulary: int, dim: int) -> Tensor:
    """Looks up each token in a further table, which has no part in the logits."""
    return Tensor(ops.Embed(Parameter(((w["weight"].path, vocabulary),), dim, is_table=True)), (), dim)


def embed_positions(w: Weights, context: int, dim: int, padding_token: int | None = None) -> Tensor:
    """Looks up a learned embedding of each token's position."""
    table = Parameter(((w["weight"].path, context),), dim, keep_float=True)
    return Tensor(ops.Embed(table, "position", padding_token), (), dim)


def embed_segments(w: Weights, segments: int, dim: int) -> Tensor:
    """Looks up a learned embedding that tells the second text of a pair from the first."""
    table = Parameter(((w["weight"].path, segments),), dim, keep_float=True)
    return Tensor(ops.Embed(table, by="segment"), (), dim)


def select(x: Tensor) -> Tensor:
    """Keeps the one row of each sample."""
    return Tensor(ops.Select(), (x,), x.dim, "samples")


def pool(x: Tensor, mode: PoolMode) -> Tensor:
    """Reduces each text's rows to one."""
    return Tensor(ops.Pool(mode), (x,), x.dim, "samples")


def sample(logits: Tensor) -> Tensor:
    return logits.then(ops.Sample())


def join(first: Tensor, *others: Tensor) -> Tensor:
    """Puts tensors side by side."""
    return first.then(ops.Join(), *others, dim=first.dim + sum(x.dim for x in others)) if others else first


def logits(x: Tensor, w: Weights, vocabulary: int, keep_float: bool = False) -> Tensor:
    """Projects the rows that the step samples from onto the vocabulary."""
    return select(x).then(FusedLinear(weights=(_vocabulary(w, vocabulary, x.dim, keep_float),)), dim=vocabulary)


def linear(x: Tensor, w: Weights, dim: int, bias: bool = False) -> Tensor:
    return linears(x, {w: dim}, bias)


def linears(x: Tensor, dims: dict[Weights, int], bias: bool = False, keep_float: bool = False) -> Tensor:
    """Computes several projections of `x` in one matmul, side by side."""
    weight = Parameter(tuple((w["weight"].path, dim) for w, dim in dims.items()), x.dim, keep_float=keep_float)
    product = x.then(FusedLinear(weights=(weight,)), dim=weight.out_features)
    if not bias:
        return product
    biases = Parameter(tuple((w["bias"].path, dim) for w, dim in dims.items()))
    return product.then(FusedLinear(Apply("add", (Leaf("operand"), Leaf("vector"))), vectors=(biases,)))


def head_linear(x: Tensor, w: Weights, heads: int, size: int) -> Tensor:
    """Projects each head's columns to `size` by a matrix of its own. The heads' matrices are stacked in one tensor."""
    if x.dim % (heads * GROUP) or size % GROUP:
        raise ValueError(f"cannot project {heads} heads from {x.dim} columns to {size} each, in whole groups")
    weight = Parameter(((w["weight"].path, heads * size),), x.dim // heads, head_outputs=size)
    return x.then(FusedLinear(weights=(weight,)), dim=heads * size)


def rms_norm(x: Tensor, w: Weights, epsilon: float, groups: int = 1) -> Tensor:
    return x.then(ops.RmsNorm(vector(w["weight"], x.dim), epsilon, groups))


def unweighted_rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x.then(ops.RmsNorm(None, epsilon))


def layer_norm(x: Tensor, w: Weights, epsilon: float, bias: bool = True) -> Tensor:
    return x.then(ops.LayerNorm(vector(w["weight"], x.dim), vector(w["bias"], x.dim) if bias else None, epsilon))


def activate(x: Tensor, function: Activation) -> Tensor:
    return x.then(FusedLinear(Apply(function, (Leaf("operand"),))))


def gate(x: Tensor, by: Tensor) -> Tensor:
    """Returns x * sigmoid(by)."""
    return x.combined("gate", by)


def amplify(x: Tensor, by: Tensor) -> Tensor:
    """Returns x * (1 + by)."""
    return x.combined("amplify", by)


def at_most(x: Tensor, limit: float) -> Tensor:
    return x.then(FusedLinear(Apply("at_most", (Leaf("operand"),), limit)))


def clamp(x: Tensor, limit: float) -> Tensor:
    return x.then(FusedLinear(Apply("clamp", (Leaf("operand"),), limit)))


def scale(x: Tensor, w: Weights) -> Tensor:
    """Multiplies each column by its own learned factor."""
    return x.then(FusedLinear(Apply("multiply", (Leaf("operand"), Leaf("vector"))), vectors=(vector(w, x.dim),)))


def columns(x: Tensor, *runs: range) -> Tensor:
    return x.then(ops.Slice(runs), dim=sum(map(len, runs)))


def broadcast(x: Tensor, dim: int) -> Tensor:
    """Widens `x` to `dim` columns, a multiple of its own, by repeating each."""
    return x.then(ops.Broadcast(), dim=dim)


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
    biases: Weights | None = None,
) -> Tensor:
    """Applies attention within each token's sequence. Queries and keys get their `norms`, then `angles`."""
    given = qkv.dim, angles.dim if angles else 0, len(norms), qkv.rows
    if given != (heads.qkv_width, heads.rotary_dim, heads.norm_weights, "tokens"):
        raise ValueError(f"widths, norms and rows of {given} do not suit {heads}")
    sink_scores = vector(sinks, heads.num_heads) if sinks else None
    table = vector(biases, heads.num_heads * len(heads.bias_distances)) if biases else None
    norm_weights = tuple(vector(w["weight"], heads.head_dim) for w in norms)
    op = ops.Attention(heads, sink_scores, norm_weights, shares, biases=table)
    return qkv.then(op, *[angles] if angles else [], dim=heads.num_heads * heads.head_dim)


def attend_to_latent(
    absorbed: Tensor, rotary: Tensor, compressed: Tensor, angles: Tensor, heads: AttentionSpec, norm: Weights
) -> Tensor:
    """Gives each head a weighted sum of latents. Its query is its part of `absorbed` and then of `rotary`."""
    if (given := [x.dim for x in (absorbed, rotary, compressed, angles)]) != list(heads.latent_inputs.values()):
        raise ValueError(f"widths of {given} do not suit {heads}")
    op = ops.LatentAttention(heads, latent_norm=vector(norm["weight"], heads.value_dim))
    return absorbed.then(op, rotary, compressed, angles)


def score(x: Tensor, w: Weights, experts: int, bias: bool = False) -> Tensor:
    """Gives each row a score for each expert. The router's weights are never quantised."""
    return linears(x, {w: experts}, bias, keep_float=True)


def route(
    scores: Tensor, top_k: int, renormalise: bool, gating: Gating = SOFTMAX, bias: Weights | None = None
) -> Tensor:
    """Picks each row's best experts. `bias` is read only if the gating has one."""
    size, rest = divmod(scores.dim, gating.groups)
    lacks_pairs = gating.has_bias and size < 2 and gating.top_groups < gating.groups
    if rest or lacks_pairs or not top_k <= size * gating.top_groups <= scores.dim or (gating.has_bias and not bias):
        raise ValueError(f"cannot choose {top_k} of {scores.dim} experts with {gating}")
    selection_bias = vector(bias, scores.dim) if bias and gating.has_bias else None
    return scores.then(ops.Route(top_k, renormalise, gating, selection_bias))


def dispatch(x: Tensor, routes: Tensor) -> Tensor:
    """Copies each row for every expert that it was routed to."""
    return x.then(ops.Dispatch(), routes)


def expert_linear(
    x: Tensor, ws: Sequence[Weights], dim: int, bias: bool = False, scales: Sequence[Weights] = ()
) -> Tensor:
    """Multiplies each dispatched row by its expert's matrix, and applies any bias and scale of that expert."""

    def each(own: Sequence[Weights], inputs: int | None = None) -> Parameter:
        return Parameter(tuple((w.path, dim) for w in own), inputs, experts=len(ws))

    # Only the matmul knows a row's expert, so these cannot be left to fusion.
    vectors: list[Parameter] = []
    expression: Expression = PRODUCT
    if bias:
        expression = Apply("add", (expression, Leaf("vector")))
        vectors.append(each([w["bias"] for w in ws]))
    if scales:
        expression = Apply("multiply", (expression, Leaf("vector", len(vectors))))
        vectors.append(each(scales))
    return x.then(FusedLinear(expression, (each([w["weight"] for w in ws], x.dim),), tuple(vectors)), dim=dim)


def combine(x: Tensor, routes: Tensor) -> Tensor:
    """Adds up the experts' results for each original row, by the routes' weights."""
    return x.then(ops.Combine(), routes)
