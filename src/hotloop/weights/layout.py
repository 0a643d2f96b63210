"""Matches a graph's parameters with a checkpoint's tensors, and decides each one's format and place."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotloop.core.dtypes import DType
from hotloop.core.errors import CheckpointError
from hotloop.core.report import warn
from hotloop.core.sizes import round_up
from hotloop.graph.ops import Parameter
from hotloop.kernels.formats import GROUP, Q4, Q8, Floats, Matrix, WeightFormat
from hotloop.weights.safetensors import StoredTensor

HEADER_BYTES = 4096
_ALIGNMENT = 128


@dataclass(frozen=True)
class Entry:
    parameter: Parameter
    sources: tuple[StoredTensor, ...]
    matrix: Matrix | None  # a vector is float32, padded to whole groups
    offset: int
    size: int

    @property
    def fitted(self) -> bool:
        """Whether rounding to the nearest step would be too coarse."""
        return bool(self.matrix and self.matrix.format == Q4)


def tie(tensors: dict[str, StoredTensor], name: str, other: str) -> None:
    """A tied matrix may be stored under either name, or both. Leaves it under the first."""
    copy = tensors.pop(other, None)
    if copy and tensors.setdefault(name, copy) is not copy and not _look_alike(tensors[name], copy):
        warn(
            f"{other} is ignored because tie_word_embeddings is true, "
            f"but it differs from {name}; set that to false to use it"
        )


def _look_alike(first: StoredTensor, second: StoredTensor) -> bool:
    """Compares a few thousand values, since this is done at each start."""
    size = math.prod(first.shape)
    count = min(size, 1024)

    def values(tensor: StoredTensor, start: int) -> NDArray[np.float32]:
        return tensor.dtype.widen(tensor.read(start, count))

    return first.shape == second.shape and all(
        np.allclose(values(first, start), values(second, start), rtol=0.01, atol=1e-6)
        for start in (0, (size - count) // 2, size - count)
    )


def check_tensors(
    parameters: Sequence[Parameter], tensors: Mapping[str, StoredTensor], ignorable: Callable[[str], bool]
) -> None:
    """A tensor that the graph would not read means that the config describes some other model."""
    expected = {name: shape for parameter in parameters for name, shape in parameter.shapes().items()}
    for name, shape in expected.items():
        if name not in tensors:
            raise CheckpointError(f"the checkpoint lacks tensor {name}, which its config.json calls for")
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(tensors[name].shape)}, but config.json calls for {list(shape)}"
            )
    for name in tensors:
        if name not in expected and not ignorable(name):
            raise CheckpointError(f"the checkpoint has tensor {name}, for which its config.json has no place")


def lay_out(parameters: Sequence[Parameter], tensors: Mapping[str, StoredTensor], quantization: str) -> list[Entry]:
    def stored_types(vocabulary: bool) -> set[DType]:
        matrices = [p for p in parameters if p.inputs and p.is_vocabulary == vocabulary]
        return {tensors[name].dtype for parameter in matrices for name, _ in parameter.parts}

    formats = {vocabulary: _format(quantization, vocabulary, stored_types(vocabulary)) for vocabulary in (False, True)}
    entries, offset = [], HEADER_BYTES
    for parameter in parameters:
        inputs = parameter.inputs
        matrix = Matrix(parameter.outputs, inputs, formats[parameter.is_vocabulary]) if inputs else None
        size = matrix.size if matrix else 4 * round_up(parameter.outputs, GROUP)
        entries.append(Entry(parameter, tuple(tensors[name] for name, _ in parameter.parts), matrix, offset, size))
        offset += round_up(size, _ALIGNMENT)
    return entries


def _format(quantization: str, is_vocabulary: bool, stored: set[DType]) -> WeightFormat:
    if quantization == "none":
        return Floats(common_type(stored))
    # Every logit's error is this one matrix's, with no later layer to average it out.
    return Q4 if quantization == "q4" and not is_vocabulary else Q8


def common_type(stored: set[DType]) -> DType:
    return next(iter(stored)) if len(stored) == 1 else DType.F32


def matrices_of(entries: Sequence[Entry]) -> dict[Parameter, Matrix]:
    return {entry.parameter: entry.matrix for entry in entries if entry.matrix}


def packed_size(entries: Sequence[Entry]) -> int:
    return entries[-1].offset + entries[-1].size
