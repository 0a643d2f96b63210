"""Reorders the inputs of the matrices that were quantised in another order (act-order) and are packed in that order."""

from collections.abc import Mapping
from dataclasses import replace

from hotloop.graph.ops import FusedLinear, Parameter, Permute, Tensor
from hotloop.graph.passes.fusion import rewrite

ORDER = ".order"  # follows a matrix's name, in the name of its order


def permute_inputs(output: Tensor, orders: Mapping[str, object]) -> Tensor:
    """Puts a `Permute` before each matmul whose matrix is named in `orders`, where equal values mean equal orders.

    Matmuls with the same input and order share one, so that they can still fuse. The pass must run before fusion, and
    after `unstack` has parted any stacked matrices whose orders differ.
    """
    permuted: dict[tuple[Tensor, tuple[object, ...]], Tensor] = {}

    def change(_: Tensor, tensor: Tensor) -> Tensor:
        if not isinstance(op := tensor.op, FusedLinear) or not op.weights:
            return tensor
        (weight,), (x, *operands) = op.weights, tensor.inputs
        names = [name for name, _ in weight.parts[: weight.experts or 1]]
        if not any(name in orders for name in names):
            return tensor
        if (key := (x, tuple(map(orders.get, names)))) not in permuted:
            order = Parameter(tuple((name + ORDER, x.dim) for name in names), experts=weight.experts)
            permuted[key] = x.then(Permute(order))
        return replace(tensor, inputs=(permuted[key], *operands))

    return rewrite(output, change)
