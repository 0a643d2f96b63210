"""Adapts a graph to the quantisation that its checkpoint comes with."""

from collections.abc import Mapping, Sequence

from hotloop.graph.ops import Embed, Parameter, Tensor, in_order, parameters
from hotloop.graph.passes.act_order import ORDER, permute_inputs
from hotloop.graph.passes.fusion import unstack
from hotloop.weights.quant.encoded import EncodedTensor
from hotloop.weights.quant.orders import input_order, order_digests
from hotloop.weights.tensors import StoredTensor


def adapt_to_formats(output: Tensor, stored: Mapping[str, StoredTensor]) -> tuple[Tensor, dict[str, StoredTensor]]:
    """Returns a graph whose every matmul has one format and one order of inputs, and the tensors that it reads."""
    tensors = dict(stored)
    tables = {tensor.op.weight for tensor in in_order(output) if isinstance(tensor.op, Embed)}
    for parameter in parameters(output):
        for name, _ in parameter.parts if parameter.keep_float or parameter in tables else ():
            # A router needs exact inputs, and a row that is looked up needs its columns in the model's order.
            if isinstance(own := tensors[name], EncodedTensor) and (parameter.keep_float or own.is_reordered()):
                tensors[name] = own.as_floats()
    orders = order_digests(tensors)
    output = unstack(output, lambda name: (tensors[name].method.kept_format, orders.get(name)))
    if orders:
        output = permute_inputs(output, orders)
        names = [name for parameter in parameters(output) for name, _ in parameter.parts if name not in tensors]
        tensors |= {name: input_order(tensors[name.removesuffix(ORDER)]) for name in names}
    return output, tensors


def drop_zero_biases(tensors: dict[str, StoredTensor], needed: Sequence[Parameter]) -> None:
    """Removes the biases of zeros that AutoGPTQ gives to the quantised layers of a model that has none."""
    expected = {name for parameter in needed for name, _ in parameter.parts}
    layers = {own.name.removesuffix("qweight") + "bias" for own in tensors.values() if own.name.endswith(".qweight")}
    for name, own in list(tensors.items()):
        is_spare = name not in expected and own.name in layers and own.dtype and len(own.shape) == 1
        if is_spare and own.size and not own.vector().any():
            del tensors[name]
