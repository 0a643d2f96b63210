"""MXFP4 experts in safetensors, where a matrix is two tensors of bytes: its `blocks` of nibbles, and their `scales`."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from hotloop.core.errors import CheckpointError, brief
from hotloop.kernels.formats import GROUP
from hotloop.weights.tensors import NIBBLE_BYTES, Exponents, StoredTensor

_HALF = re.compile(r"(.*\.experts\.\w+_proj)_(blocks|scales)")


def join_mxfp4(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each such pair becomes one `.weight`, of a matrix for each expert."""
    joined = {name: tensor for name, tensor in tensors.items() if not _HALF.fullmatch(name)}
    for stem in sorted({match[1] for name in tensors if (match := _HALF.fullmatch(name))}):
        blocks, scales = (_bytes(tensors, f"{stem}_{half}") for half in ("blocks", "scales"))
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, NIBBLE_BYTES):
            raise CheckpointError(
                f"{blocks} has shape {list(blocks.shape)} and its scales {list(scales.shape)}, but MXFP4 calls for "
                f"[experts, rows, groups, {NIBBLE_BYTES}] and [experts, rows, groups]"
            )
        if other := joined.get(f"{stem}.weight"):
            raise CheckpointError(f"the checkpoint has both {other} and {blocks}")
        shape, exponents = (*scales.shape[:2], scales.shape[2] * GROUP), Exponents(scales.path, scales.offset)
        joined[f"{stem}.weight"] = replace(blocks, type_name="MXFP4", shape=shape, exponents=exponents)
    return joined


def _bytes(tensors: Mapping[str, StoredTensor], name: str) -> StoredTensor:
    if not (tensor := tensors.get(name)):
        raise CheckpointError(f"the checkpoint lacks tensor {brief(name, 200)}, which is half of an MXFP4 matrix")
    if tensor.type_name != "U8":
        raise CheckpointError(f"{tensor} has type {brief(tensor.type_name)}, but MXFP4 is stored as U8")
    if tensor.size != math.prod(tensor.shape):
        raise CheckpointError(f"{tensor.path} is damaged: {tensor} has {tensor.size} bytes for {list(tensor.shape)}")
    return tensor
