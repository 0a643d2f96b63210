"""Splits the matrix that expands a latent into keys and values, so that attention can absorb each half."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hotloop.core.errors import CheckpointError
from hotloop.weights.quant.encoded import EncodedTensor
from hotloop.weights.quant.method import FLOAT_METHODS, Rows
from hotloop.weights.rules import Named, Rule
from hotloop.weights.tensors import Extent, StoredTensor
from hotloop.weights.views import Strided


@dataclass(frozen=True, kw_only=True)
class TransposedHeads(StoredTensor):
    """The heads of another matrix, each transposed. Quants would be grouped the wrong way, so they become float16."""

    source: StoredTensor

    @property
    def extents(self) -> tuple[Extent, ...]:
        return self.source.extents

    @property
    def cache_key(self) -> tuple[object, ...]:
        return "transposed heads", self.shape, *self.source.cache_key

    @property
    def row_bytes(self) -> int:
        assert self.dtype
        return self.shape[1] * self.dtype.size

    def row_reader(self) -> Callable[[int, int], Rows]:
        source, head_rows = self.source, self.shape[1]
        read, heads = source.row_reader(), []
        for first in range(0, source.shape[0], head_rows):
            rows = read(first, first + head_rows)
            if source.method == self.method:
                heads.append(rows.view(f"u{self.row_bytes // head_rows}").T)
                continue
            with np.errstate(all="ignore"):  # Packing refuses infinity.
                heads.append(source.method.dequantize(rows).astype(np.float16).T)
        whole = np.ascontiguousarray(np.concatenate(heads)).view(np.uint8)
        return lambda first, stop: whole[first:stop]


def split_expansion(heads: int, key_dim: int, value_dim: int, latent_dim: int) -> Rule:
    """Makes `k_b_proj`, which takes each head's query to the latent, and `v_b_proj` from `kv_b_proj`."""
    period = key_dim + value_dim

    def apply(name: str, tensor: StoredTensor) -> Named:
        if tensor.shape != (shape := (heads * period, latent_dim)):
            raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but its config calls for {list(shape)}")
        if isinstance(tensor, EncodedTensor) and tensor.may_reorder:  # Every head needs its inputs in order.
            tensor = tensor.as_floats()
        keys, values = (
            tensor.viewed(Strided(heads * period, first, size, period), (heads * size, latent_dim))
            for first, size in ((0, key_dim), (key_dim, value_dim))
        )
        is_quantised = tensor.method.is_supported and (tensor.method.is_narrow or not tensor.dtype)
        place = tensor.name, tensor.path, tensor.offset, tensor.size
        method = FLOAT_METHODS["F16"] if is_quantised else tensor.method
        turned = TransposedHeads(*place, method, (heads * latent_dim, key_dim), source=keys)
        return [(name.replace("kv_b_proj", "k_b_proj"), turned), (name.replace("kv_b_proj", "v_b_proj"), values)]

    return Rule(r"\.kv_b_proj\.weight$", apply)
