"""Finds the matrices that were quantised with their inputs in another order (act-order), and reads those orders."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from hotloop.core.digest import source_digest
from hotloop.weights.cache.derived import derived_file
from hotloop.weights.quant.encoded import EncodedTensor
from hotloop.weights.tensors import StoredTensor

_SORTED = "-"


@dataclass(frozen=True, kw_only=True)
class InputOrder(StoredTensor):
    """A vector that holds, for each column of a packed matrix, the input that it multiplies."""

    matrix: StoredTensor

    @property
    def cache_key(self) -> tuple[object, ...]:
        return "order", *self.matrix.cache_key

    def vector(self) -> NDArray[np.float32]:
        matrix, order = self.matrix, None
        if isinstance(matrix, EncodedTensor) and matrix.may_reorder:
            order = matrix.method.input_order(matrix.pieces)
        return (np.arange(self.shape[0]) if order is None else order).astype(np.float32)


def input_order(matrix: StoredTensor) -> InputOrder:
    """Returns the order of any matrix. Among experts, one that is not reordered needs an order too."""
    place = matrix.name, matrix.path, matrix.offset, matrix.size
    return InputOrder(*place, matrix.method, matrix.shape[-1:], matrix=matrix)


def order_digests(tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Returns a digest of the order of each reordered matrix.

    A mixture of experts has tens of thousands of orders to read, so the digests are cached until their files change.
    """
    matrices = {name: own for name, own in tensors.items() if isinstance(own, EncodedTensor) and own.may_reorder}
    if not matrices:
        return {}
    files = sorted({matrix.pieces.g_idx.path for matrix in matrices.values() if matrix.pieces.g_idx})
    salt = xxhash.xxh3_128_digest(
        "\n".join(f"{own.name} {own.method.group}" for own in matrices.values()).encode(errors="replace")
    )
    cached = derived_file(files[0], "orders.contents", files, salt + source_digest(__name__))
    if (digests := cached.read()) is None:
        orders = (matrix.method.input_order(matrix.pieces) for matrix in matrices.values())
        digests = " ".join(_SORTED if own is None else xxhash.xxh3_128_hexdigest(own.data) for own in orders).encode()
        cached.write(digests, f"{files[0]}, orders of its inputs")
    return {name: digest for name, digest in zip(matrices, digests.decode().split(), strict=True) if digest != _SORTED}
