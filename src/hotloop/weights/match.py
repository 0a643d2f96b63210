"""Matches a graph's parameters with a checkpoint's tensors, before any is read."""

import re
from collections.abc import Mapping, Sequence

from hotloop.core.errors import CheckpointError, brief
from hotloop.graph.ops import Parameter
from hotloop.weights.quant.method import FLOAT_METHODS
from hotloop.weights.tensors import StoredTensor

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def check_tensors(parameters: Sequence[Parameter], tensors: Mapping[str, StoredTensor], is_gguf: bool) -> None:
    """Raises unless the tensors are exactly those that the graph reads, with the right shapes and known types.

    A tensor that the graph would not read means that the config describes some other model.
    """
    expected = {name: shape for parameter in parameters for name, shape in parameter.shapes().items()}
    config = "header" if is_gguf else "config.json"
    for name, shape in expected.items():
        if not (tensor := tensors.get(name)):
            stem = name.removesuffix("weight")
            if quants := tensors.get(stem + "qweight") or tensors.get(stem + "weight_packed"):
                raise CheckpointError(f"{quants} is quantised, but the {config} has no quantization_config for that")
            stored = _as_stored(name, tensors)
            if stack := next((tensor for tensor in tensors.values() if tensor.name == stored), None):
                raise CheckpointError(f"{stack} holds fewer experts than the {config} calls for")
            if is_gguf:
                from hotloop.weights.gguf.architectures.registry import outer_name  # a start need not wait for this

                stored = outer_name(stored)
            raise CheckpointError(f"the checkpoint lacks tensor {stored}, which its {config} calls for")
        if not tensor.method.is_supported:
            supported = f"{', '.join(FLOAT_METHODS)}, and the types of a quantisation that its config names"
            raise CheckpointError(f"{tensor} has type {brief(tensor.type_name)}; supported: {supported}")
        if tensor.shape != shape:
            known_as = f" as {name}" if tensor.name != name else ""
            raise CheckpointError(
                f"{tensor} has shape {list(tensor.shape)}{known_as}, but {config} calls for {list(shape)}"
            )
    for name, tensor in tensors.items():
        if name not in expected:
            if any(tensors[other].name == tensor.name for other in expected):
                raise CheckpointError(f"{tensor} holds more experts than the {config} calls for")
            raise CheckpointError(f"the checkpoint has {tensor}, for which its {config} has no place")


def _as_stored(name: str, tensors: Mapping[str, StoredTensor]) -> str:
    """Infers the stored name of a missing tensor from the same tensor in another layer."""
    layer, kind = _LAYER.search(name), _LAYER.sub("", name, count=1)
    other = next((tensor for own, tensor in tensors.items() if _LAYER.sub("", own, count=1) == kind), None)
    return _LAYER.sub(layer[0], other.name, count=1) if layer and other else name
