"""Rewrites of the graph. Only `quantize_kv` changes a bit of any result."""

from dataclasses import replace

from hotloop.graph.ops import Attend, Compute, Parameter, RmsNorm, Select, Tensor, consumers, in_order
from hotloop.kernels.epilogue import Expression, Leaf, substitute
from hotloop.kernels.heads import KvType

MOST_MATRICES = 2  # a gated pair


def quantize_kv(output: Tensor, storage: KvType) -> Tensor:
    rewritten: dict[Tensor, Tensor] = {}
    for tensor in in_order(output):
        op = tensor.op
        if isinstance(op, Attend):
            op = replace(op, heads=replace(op.heads, storage=storage))
        rewritten[tensor] = replace(tensor, op=op, inputs=tuple(rewritten[source] for source in tensor.inputs))
    return rewritten[output]


def fuse(output: Tensor) -> Tensor:
    """Folds elementwise ops into the matmuls that only they read. A result that is needed elsewhere stays."""
    tensors = in_order(output)
    readers = consumers(tensors)
    rewritten: dict[Tensor, Tensor] = {}
    for tensor in tensors:
        new = replace(tensor, inputs=tuple(rewritten[source] for source in tensor.inputs))
        if isinstance(new.op, Compute) and not new.op.weights:
            new = _absorb(new, new.op, {rewritten[source] for source in tensor.inputs if len(readers[source]) == 1})
        rewritten[tensor] = new
    return rewritten[output]


def _absorb(tensor: Tensor, op: Compute, unshared: set[Tensor]) -> Tensor:
    multiplied: list[Tensor] = []  # empty, or the one tensor that every absorbed matrix multiplies
    operands: list[Tensor] = []
    weights: list[Parameter] = []
    vectors = list(op.vectors)
    terms: dict[Leaf, Expression] = {}
    for index, source in enumerate(tensor.inputs):
        inner = source.op
        offsets = {"product": len(weights), "operand": len(operands), "vector": len(vectors)}
        if (
            source in unshared
            and isinstance(inner, Compute)
            and 0 < len(inner.weights) <= MOST_MATRICES - len(weights)
            and multiplied in ([], [source.inputs[0]])
        ):
            term = _renumbered(inner.expression, offsets)
            multiplied = [source.inputs[0]]
            operands += source.inputs[1:]
            weights += inner.weights
            vectors += inner.vectors
        else:
            term = Leaf("operand", len(operands))
            operands.append(source)
        terms[Leaf("operand", index)] = term
    expression = substitute(op.expression, lambda leaf: terms.get(leaf, leaf))
    return replace(tensor, op=Compute(expression, tuple(weights), tuple(vectors)), inputs=(*multiplied, *operands))


def _renumbered(expression: Expression, offsets: dict[str, int]) -> Expression:
    return substitute(expression, lambda leaf: Leaf(leaf.kind, leaf.index + offsets[leaf.kind]))


def select_early(output: Tensor) -> Tensor:
    """Moves the selection of sampled rows up to the last attention: after it, no other row affects anything."""
    tensors = in_order(output)
    readers = consumers(tensors)
    narrowed: set[Tensor] = set()
    for tensor in reversed(tensors):
        only_sampled = all(isinstance(reader.op, Select) or reader in narrowed for reader in readers[tensor])
        if isinstance(tensor.op, Compute | RmsNorm) and readers[tensor] and only_sampled:
            narrowed.add(tensor)

    rewritten: dict[Tensor, Tensor] = {}
    selections: dict[Tensor, Tensor] = {}

    def selected(tensor: Tensor) -> Tensor:
        if tensor.rows == "samples":
            return tensor
        return selections.setdefault(tensor, Tensor(Select(), (tensor,), tensor.width, "samples"))

    for tensor in tensors:
        inputs = tuple(rewritten[source] for source in tensor.inputs)
        if isinstance(tensor.op, Select):
            rewritten[tensor] = selected(inputs[0])
        elif tensor in narrowed:
            rewritten[tensor] = replace(tensor, inputs=tuple(map(selected, inputs)), rows="samples")
        else:
            rewritten[tensor] = replace(tensor, inputs=inputs)
    return rewritten[output]
