"""The nodes of a model's graph. A tensor has a constant width, and a row per token or per sample of the step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from hotloop.kernels.attention_spec import AttentionSpec
from hotloop.kernels.epilogue import PRODUCT, Apply, Binary, Expression, Leaf
from hotloop.kernels.gated_delta import DeltaHeads


@dataclass(frozen=True)
class Parameter:
    """Tensors of the checkpoint, each with its number of outputs, stacked into one matrix or vector."""

    parts: tuple[tuple[str, int], ...]
    in_features: int | None = None  # None for a vector
    is_vocabulary: bool = False
    keep_float: bool = False  # too easily upset to be quantised
    experts: int = 0  # if any, each part is an expert's own matrix or vector
    is_table: bool = False  # whose rows are only looked up

    @property
    def out_features(self) -> int:
        return sum(outputs for _, outputs in self.parts) // max(1, self.experts)

    @property
    def name(self) -> str:
        return "+".join(name for name, _ in self.parts[: 1 if self.experts else None])

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: (outputs,) if self.in_features is None else (outputs, self.in_features)
            for name, outputs in self.parts
        }


@dataclass(frozen=True, kw_only=True)
class ParameterShard(Parameter):
    """What a rank holds of a parameter: some runs of its outputs, of some of its matrices."""

    whole: Parameter
    runs: tuple[range, ...]
    matrices: range

    @property
    def out_features(self) -> int:
        return sum(map(len, self.runs))


@dataclass(frozen=True)
class Embed:
    weight: Parameter
    by: Literal["token", "position"] = "token"


@dataclass(frozen=True)
class RmsNorm:
    weight: Parameter
    epsilon: float


@dataclass(frozen=True)
class LayerNorm:
    weight: Parameter
    bias: Parameter
    epsilon: float


@dataclass(frozen=True)
class FusedLinear:
    """An elementwise expression. If there are weights, the first input is multiplied by each, and the other inputs
    are the expression's operands; if not, all are."""

    expression: Expression = PRODUCT
    weights: tuple[Parameter, ...] = ()
    vectors: tuple[Parameter, ...] = ()


@dataclass(frozen=True)
class Rope:
    """The cosines and sines of each token's position times each frequency, all times `factor`."""

    frequencies: tuple[float, ...]
    factor: float = 1.0
    long: tuple[int, tuple[float, ...]] | None = None  # a length, and the frequencies of any sequence that is longer


@dataclass(frozen=True)
class Attention:
    """Takes queries, keys and values side by side, and any rotation. Keeps the keys and values as its state."""

    heads: AttentionSpec
    sinks: Parameter | None = None
    norms: tuple[Parameter, ...] = ()  # of queries, and of any keys
    shares: str = ""  # Layers with the same name here have one state, which the first of them writes.


@dataclass(frozen=True)
class GatedDeltaRule:
    """The gated delta rule. Takes queries, keys, values and output gates side by side, then strengths and times."""

    heads: DeltaHeads
    taps: tuple[Parameter, ...]
    log_rates: Parameter
    biases: Parameter
    norm: Parameter


@dataclass(frozen=True, kw_only=True)
class AttentionShard(Attention):
    """For a rank's own heads."""

    most_queries: int  # of any rank


@dataclass(frozen=True)
class Select:
    """Keeps the rows whose logits the step needs."""


@dataclass(frozen=True)
class Join:
    """Its inputs, side by side."""


@dataclass(frozen=True)
class Route:
    """From a score for each expert: the `chosen` best, with their softmax over themselves or else over all."""

    top_k: int
    renormalise: bool


@dataclass(frozen=True)
class Dispatch:
    """Takes rows and their routes. It, and what is computed from it, has a row for each expert that each row chose."""


@dataclass(frozen=True)
class Combine:
    """Takes dispatched rows and their routes, and gives each original row's weighted sum."""


@dataclass(frozen=True)
class Slice:
    """Runs of its input's columns, side by side."""

    runs: tuple[range, ...]


@dataclass(frozen=True)
class Broadcast:
    """Its input's one column, in every column."""


@dataclass(frozen=True)
class Gather:
    """Every rank's input, each at its own `first` column or in its own rows. Only the first so many `ranks` get it."""

    first: int
    ranks: int


@dataclass(frozen=True)
class Sum:
    """Of the inputs on those ranks."""

    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Deal:
    """Keeps the run of rows that this rank is home to. No run but the last is below `shortest`."""

    shortest: int


@dataclass(frozen=True)
class Pull:
    """As `Dispatch`, for the rank's `experts` alone: of its own rows, or else of the other ranks'."""

    experts: range
    remote: bool


@dataclass(frozen=True)
class Return:
    """As `Combine`, at the rows' homes. Takes what became of the rank's own rows, of the others', and the routes."""


RankOp: TypeAlias = Gather | Sum | Deal | Pull | Return  # which no model uses: `sharding.py` brings them in
RowOp: TypeAlias = (
    RmsNorm | LayerNorm | FusedLinear | Join | Slice | Broadcast | Route | Dispatch | Combine
)  # no row affects another
Op: TypeAlias = RowOp | RankOp | Embed | Rope | Attention | GatedDeltaRule | Select
RowKind: TypeAlias = Literal["tokens", "samples"]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    op: Op
    inputs: tuple[Tensor, ...]
    dim: int
    rows: RowKind = "tokens"

    def __add__(self, other: Tensor) -> Tensor:
        return self.combined("add", other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        if isinstance(other, Tensor):
            return self.combined("multiply", other)
        if other == 1:
            return self
        return self.then(FusedLinear(Apply("scale", (Leaf("operand"),), other)))

    def then(self, op: Op, *others: Tensor, width: int | None = None) -> Tensor:
        return Tensor(op, (self, *others), width or self.dim, self.rows)

    def combined(self, function: Binary, other: Tensor) -> Tensor:
        if (other.dim, other.rows) != (self.dim, self.rows):
            raise ValueError(f"cannot {function} {self.rows} x {self.dim} and {other.rows} x {other.dim}")
        return self.then(FusedLinear(Apply(function, (Leaf("operand", 0), Leaf("operand", 1)))), other)


def in_order(output: Tensor) -> list[Tensor]:
    """Every tensor that `output` depends on, each after its inputs. A deep model would overflow a recursion."""
    ordered: dict[Tensor, None] = {}
    stack = [output]
    while stack:
        waiting = next((source for source in stack[-1].inputs if source not in ordered), None)
        if waiting is None:
            ordered[stack.pop()] = None
        else:
            stack.append(waiting)
    return list(ordered)


def describe(output: Tensor) -> str:
    """The whole graph as text, which is equal only for graphs that compute the same."""
    numbers = {tensor: number for number, tensor in enumerate(in_order(output))}
    return repr([(t.op, [numbers[source] for source in t.inputs], t.dim, t.rows) for t in numbers])


def consumers(tensors: list[Tensor]) -> dict[Tensor, list[Tensor]]:
    """Who reads each tensor, once per use."""
    found: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in tensors}
    for tensor in tensors:
        for source in tensor.inputs:
            found[source].append(tensor)
    return found


def parameters(output: Tensor) -> list[Parameter]:
    """Each parameter once, in the order that a step reads them."""
    found: list[Parameter] = []
    for tensor in in_order(output):
        match tensor.op:
            case Embed(weight) | RmsNorm(weight):
                found.append(weight)
            case FusedLinear(_, weights, vectors):
                found += weights + vectors
            case LayerNorm(weight, bias):
                found += weight, bias
            case Attention(_, sinks, norms):
                found += [*norms, sinks] if sinks else norms
            case GatedDeltaRule(_, taps, log_rates, biases, norm):
                found += *taps, log_rates, biases, norm
    return list(dict.fromkeys(found))
