"""Fuses ops into matmuls, and makes the other rewrites of a whole graph. Only `quantize_kv` changes any result."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby

from hotloop.graph.ops import (
    Attention,
    Embed,
    FusedLinear,
    Join,
    Parameter,
    Rope,
    RowOp,
    Select,
    Tensor,
    consumers,
    in_order,
)
from hotloop.kernels.attention_spec import KvType
from hotloop.kernels.epilogue import Expression, Leaf, substitute
from hotloop.kernels.formats import Matrix

MAX_MATRICES = 2  # a gated pair


def rewrite(output: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Rebuilds the graph. `change` is given each old tensor, and a copy of it whose inputs are already rebuilt."""
    rewritten: dict[Tensor, Tensor] = {}
    for tensor in in_order(output):
        rewritten[tensor] = change(tensor, replace(tensor, inputs=tuple(rewritten[source] for source in tensor.inputs)))
    return rewritten[output]


def quantize_kv(output: Tensor, storage: KvType) -> Tensor:
    """Sets the type in which every attention layer stores its keys and values."""

    def change(_: Tensor, tensor: Tensor) -> Tensor:
        if not isinstance(op := tensor.op, Attention):
            return tensor
        return replace(tensor, op=replace(op, heads=replace(op.heads, storage=storage)))

    return rewrite(output, change)


def untie(output: Tensor, head: Parameter, table: Parameter) -> Tensor:
    """Looks embeddings up in `table`, wherever they were looked up in `head`."""

    def change(_: Tensor, tensor: Tensor) -> Tensor:
        is_tied = isinstance(op := tensor.op, Embed) and op.weight == head
        return replace(tensor, op=replace(op, weight=table)) if isinstance(op, Embed) and is_tied else tensor

    return rewrite(output, change)


def short_context(output: Tensor) -> int | None:
    """Returns the length beyond which a sequence takes long RoPE's other frequencies, if the model has those."""
    return next((op.long[0] for tensor in in_order(output) if isinstance(op := tensor.op, Rope) and op.long), None)


def unstack(output: Tensor, format_of: Callable[[str], object]) -> Tensor:
    """Splits a stacked matmul whose tensors have different formats into several, and joins their products.

    It must run before fusion.
    """

    def change(_: Tensor, tensor: Tensor) -> Tensor:
        if not isinstance(op := tensor.op, FusedLinear) or not op.weights or op.weights[0].experts:
            return tensor
        runs = groupby(op.weights[0].parts, lambda part: format_of(part[0]))
        stacks = [replace(op.weights[0], parts=tuple(parts)) for _, parts in runs]
        products = tuple(replace(tensor, op=FusedLinear(weights=(stack,)), dim=stack.out_features) for stack in stacks)
        return replace(tensor, op=Join(), inputs=products) if len(stacks) > 1 else tensor

    return rewrite(output, change)


def fuse(output: Tensor, matrices: Mapping[Parameter, Matrix] | None = None) -> Tensor:
    """Folds elementwise ops into the matmuls that only they read. A result that is needed elsewhere stays.

    Two matmuls become one only if their `matrices` are alike.
    """
    readers = consumers(output)

    def change(old: Tensor, tensor: Tensor) -> Tensor:
        if not isinstance(tensor.op, FusedLinear) or tensor.op.weights:
            return tensor
        unshared = {new for source, new in zip(old.inputs, tensor.inputs, strict=True) if len(readers[source]) == 1}
        return _absorb(tensor, tensor.op, unshared, matrices or {})

    return rewrite(output, change)


def _absorb(tensor: Tensor, op: FusedLinear, unshared: set[Tensor], matrices: Mapping[Parameter, Matrix]) -> Tensor:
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
            and isinstance(inner, FusedLinear)
            and 0 < len(inner.weights) <= MAX_MATRICES - len(weights)
            and multiplied in ([], [source.inputs[0]])
            and all(matrices.get(weight) == matrices.get(inner.weights[0]) for weight in weights)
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
    return replace(tensor, op=FusedLinear(expression, tuple(weights), tuple(vectors)), inputs=(*multiplied, *operands))


def _renumbered(expression: Expression, offsets: dict[str, int]) -> Expression:
    return substitute(expression, lambda leaf: Leaf(leaf.kind, leaf.index + offsets[leaf.kind]))


def select_early(output: Tensor) -> Tensor:
    """Moves the selection of sampled rows up to the last layer that mixes rows, since no others matter after it."""
    readers = consumers(output)
    narrowed: set[Tensor] = set()
    for tensor in reversed(readers):
        only_sampled = all(isinstance(reader.op, Select) or reader in narrowed for reader in readers[tensor])
        if isinstance(tensor.op, RowOp) and readers[tensor] and only_sampled:
            narrowed.add(tensor)

    selections: dict[Tensor, Tensor] = {}

    def selected(tensor: Tensor) -> Tensor:
        if tensor.rows == "samples":
            return tensor
        return selections.setdefault(tensor, Tensor(Select(), (tensor,), tensor.dim, "samples"))

    def change(old: Tensor, tensor: Tensor) -> Tensor:
        if isinstance(tensor.op, Select):
            return selected(tensor.inputs[0])
        if old not in narrowed:
            return tensor
        return replace(tensor, inputs=tuple(map(selected, tensor.inputs)), rows="samples")

    return rewrite(output, change)
