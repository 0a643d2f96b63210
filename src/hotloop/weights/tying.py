"""Compares a checkpoint's output matrix with its embedding, to tell whether the two are really tied.

A checkpoint whose config ties them may store the matrix under either name, or under both.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from hotloop.graph.ops import Parameter
from hotloop.weights.cache.derived import derived_file
from hotloop.weights.tensors import StoredTensor

HEAD = "lm_head.weight"
_STRIP_BYTES = 4 << 20


def tie(tensors: dict[str, StoredTensor], parameters: Sequence[Parameter]) -> None:
    """Leaves a tied matrix under the embedding's name alone."""
    name, *untied = [parameter.name for parameter in parameters if parameter.is_vocabulary]
    if not untied and HEAD in tensors:
        tensors.setdefault(name, tensors.pop(HEAD))


def has_own_head(tensors: Mapping[str, StoredTensor], parameters: Sequence[Parameter]) -> bool:
    """Returns whether the graph ties the two matrices although the checkpoint has two that differ.

    Comparing them takes as long as reading both, so the answer is cached until their files change.
    """
    name, *untied = [parameter.name for parameter in parameters if parameter.is_vocabulary]
    if untied or name not in tensors or HEAD not in tensors:
        return False
    embedding, head = tensors[name], tensors[HEAD]
    salt = repr((embedding.cache_key, head.cache_key)).encode()
    cached = derived_file(head.path, "head.contents", [embedding.path, head.path], salt)
    if (verdict := cached.read()) is None:
        verdict = b"same" if same_values(embedding, head) else b"different"
        cached.write(verdict, f"{head.path}, comparison of its head")
    return verdict != b"same"


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Compares two matrices in full. Two of different types can be the same only if neither is quantised."""
    is_alike = (first.type_name, first.size) == (second.type_name, second.size)
    if first.shape != second.shape or len(first.shape) != 2 or not first.size:
        return False
    if not is_alike and not (first.dtype and second.dtype):
        return False
    rows, step = first.shape[0], _STRIP_BYTES // max(first.row_bytes, 1) + 1

    def strips(tensor: StoredTensor) -> Iterator[NDArray[np.uint8 | np.float32]]:
        read = tensor.row_reader()
        for start in range(0, rows, step):
            data = read(start, min(start + step, rows))
            yield data if is_alike else tensor.method.dequantize(data)

    return all(map(np.array_equal, strips(first), strips(second)))
