"""Reads MXFP4 experts from safetensors, where a matrix is two byte tensors: its `blocks` and its `scales`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hotloop.core.errors import CheckpointError, brief
from hotloop.kernels.formats import GROUP, MXFP4
from hotloop.weights.quant.ggml import GgmlMethod
from hotloop.weights.quant.method import Rows
from hotloop.weights.tensors import StoredTensor

NIBBLE_BYTES = 16  # in a block
_HALF = re.compile(r"(.*\.experts\.\w+_proj)_(blocks|scales)")


class Mxfp4Method(GgmlMethod):
    """Reads MXFP4 whose scales are side data, by rearranging it into GGML's MXFP4 blocks."""

    def assemble(self, parts: Sequence[Rows]) -> Rows:
        """A stored byte holds two neighbouring weights. One of GGML's holds a weight from each half of its block."""
        nibbles, exponents = parts
        (first, second), low = nibbles.view(np.uint64).reshape(-1, 2).T, np.uint64(0x0F0F0F0F0F0F0F0F)
        even = (first & low | (second & low) << 4).view(np.uint8)
        odd = (first >> 4 & low | second & ~low).view(np.uint8)
        blocks = np.empty((exponents.size, 1 + NIBBLE_BYTES), np.uint8)
        blocks[:, 0] = exponents.ravel()
        blocks[:, 1:] = (odd.astype(np.uint16) << 8 | even).view(np.uint8).reshape(-1, NIBBLE_BYTES)
        return blocks.reshape(len(nibbles), -1)


def join_mxfp4(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replaces each pair of blocks and scales by one `.weight` tensor, which holds a matrix for each expert."""
    halves = {name: half[1] for name in tensors if name.endswith("s") and (half := _HALF.fullmatch(name))}
    joined = {name: tensor for name, tensor in tensors.items() if name not in halves}
    for stem in sorted(set(halves.values())):
        blocks, scales = (_bytes(tensors, f"{stem}_{half}") for half in ("blocks", "scales"))
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, NIBBLE_BYTES):
            raise CheckpointError(
                f"{blocks} has shape {list(blocks.shape)} and its scales {list(scales.shape)}, but MXFP4 calls for "
                f"[experts, rows, groups, {NIBBLE_BYTES}] and [experts, rows, groups]"
            )
        if other := joined.get(f"{stem}.weight"):
            raise CheckpointError(f"the checkpoint has both {other} and {blocks}")
        shape, method = (*scales.shape[:2], scales.shape[2] * GROUP), Mxfp4Method("MXFP4", kept_format=MXFP4)
        joined[f"{stem}.weight"] = replace(blocks, method=method, shape=shape, side_data=scales.extents)
    return joined


def _bytes(tensors: Mapping[str, StoredTensor], name: str) -> StoredTensor:
    if not (tensor := tensors.get(name)):
        raise CheckpointError(f"the checkpoint lacks tensor {brief(name, 200)}, which is half of an MXFP4 matrix")
    if tensor.type_name != "U8":
        raise CheckpointError(f"{tensor} has type {brief(tensor.type_name)}, but MXFP4 is stored as U8")
    if tensor.size != math.prod(tensor.shape):
        raise CheckpointError(f"{tensor.path} is damaged: {tensor} has {tensor.size} bytes for {list(tensor.shape)}")
    return tensor
