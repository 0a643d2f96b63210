"""Finds, checks and reads the several tensors that together hold one quantised matrix in safetensors."""

import math
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from hotloop.core.errors import CheckpointError, brief
from hotloop.core.logging import printable
from hotloop.weights.quant.method import FLOAT_METHODS, Rows
from hotloop.weights.tensors import StoredTensor

FLOATS = tuple(FLOAT_METHODS)
FP8 = "F8_E4M3", "F8_E5M2"
EXPONENTS = "U8", "F8_E8M0"  # the types in which a power of two is stored
_SIZES = {"F16": 2, "BF16": 2, "F32": 4, "I32": 4, "U32": 4, "I64": 8}  # The other types here take a byte.
_held = WeakValueDictionary[StoredTensor, NDArray[Any]]()  # The parts of a fused matrix that stack share one copy.


class Pieces(NamedTuple):
    """The tensors of one matrix, or of a stack with a matrix for each expert."""

    quants: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None = None  # zero points or offsets
    g_idx: StoredTensor | None = None  # the group of each input
    unit: StoredTensor | None = None  # a second scale, for a whole matrix
    shape: StoredTensor | None = None  # the matrix's shape, where a scheme stores it as a tensor


def find(tensors: Mapping[str, StoredTensor], name: str, types: Collection[str]) -> StoredTensor | None:
    """Returns the tensor of that name if there is one, and raises if it has another type or the wrong size."""
    if not (tensor := tensors.get(name)):
        return None
    if (type_name := tensor.method.name) not in types:
        raise CheckpointError(f"{tensor} has type {brief(type_name)}, but its scheme calls for {' or '.join(types)}")
    if not 0 < tensor.size == math.prod(tensor.shape) * _SIZES.get(type_name, 1):
        raise CheckpointError(f"{tensor.path} is damaged: {tensor} has {tensor.size} bytes for {list(tensor.shape)}")
    return tensor


def need(tensors: Mapping[str, StoredTensor], name: str, types: Collection[str]) -> StoredTensor:
    """Returns the tensor of that name, as `find` does, and raises if there is none."""
    if not (tensor := find(tensors, name, types)):
        raise CheckpointError(f"the checkpoint lacks tensor {printable(name[:200])}, a part of a quantised matrix")
    return tensor


def need_matrix(tensors: Mapping[str, StoredTensor], name: str, types: Collection[str], stacks: bool) -> StoredTensor:
    """Returns a tensor as `need` does. It must be a matrix, or with `stacks` it may hold one for each expert."""
    if len((tensor := need(tensors, name, types)).shape) not in (2, 2 + stacks):
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but it should hold a matrix")
    return tensor


def expect(tensor: StoredTensor | None, *shapes: tuple[int, ...]) -> None:
    """Raises if the tensor exists and has none of those shapes."""
    if tensor and tensor.shape not in shapes:
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but its matrix calls for {list(shapes[0])}")


def misfit(quants: StoredTensor, scales: StoredTensor, fields: str) -> NoReturn:
    raise CheckpointError(
        f"{quants} has shape {list(quants.shape)} and {scales} has {list(scales.shape)}, which do not suit the "
        f"{fields} in the quantisation's config"
    )


def read_rows(tensor: StoredTensor, low: int, high: int, width: int) -> Rows:
    """Reads some rows of a tensor, taking each row to have `width` elements."""
    size = width * _SIZES.get(tensor.type_name, 1)
    return tensor.read_bytes(low * size, (high - low) * size).reshape(-1, size)


def read_transposed(tensor: StoredTensor) -> NDArray[Any]:
    """Reads a matrix whole, and returns its transpose as unsigned integers of its elements' size."""
    if (held := _held.get(tensor)) is not None:
        return held
    elements = tensor.read_bytes(0, tensor.size).view(f"u{_SIZES[tensor.type_name]}").reshape(tensor.shape)
    turned = np.empty(tensor.shape[::-1], elements.dtype)
    for first in range(0, len(elements), 64):  # A band of rows stays in the cache while its columns are gathered.
        turned[:, first : first + 64] = elements[first : first + 64].T
    _held[tensor] = turned
    return turned


def unpack(data: NDArray[Any], bits: int) -> Rows:
    """Gives a byte to each field of rows that are streams of bits, lowest first. They must end with a whole eight."""
    packed = np.ascontiguousarray(data).view(np.uint8)
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.astype(np.uint16)
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    padded = np.zeros((packed.size // bits, 8), np.uint8)
    padded[:, :bits] = packed.reshape(-1, bits)
    words: NDArray[Any] = padded.view(np.uint64)
    for fields, lanes in (4, 1), (2, 1 | 1 << 32), (1, 0x0001000100010001):  # Each step parts the halves of every run.
        mask = np.uint64(((1 << fields * bits) - 1) * lanes)
        words = words & mask | (words >> fields * bits & mask) << 8 * fields
    return words.view(np.uint8).reshape(len(packed), -1)


@cache
def byte_values(type_name: str) -> NDArray[np.float32]:
    """Returns the value of each byte in an 8-bit float type. A code that is not a finite number gives NaN."""
    codes = np.arange(256)
    if type_name in EXPONENTS:
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127)).astype(np.float32)
    digits, bias, first_special = (3, 7, 0x7F) if type_name == "F8_E4M3" else (2, 15, 0x7C)
    exponents, fractions = np.divmod(codes & 0x7F, 1 << digits)
    sizes = ((exponents > 0) + fractions / (1 << digits)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return np.where(codes & 0x7F >= first_special, np.nan, np.where(codes > 127, -sizes, sizes)).astype(np.float32)


def finite_values(tensor: StoredTensor, data: NDArray[Any], type_name: str = "") -> NDArray[np.float32]:
    """Returns the floats in some of a tensor's rows, and raises if one is NaN or infinite."""
    values = tensor.method.dequantize(data) if tensor.dtype else byte_values(type_name or tensor.type_name).take(data)
    if not np.isfinite(values).all():
        raise CheckpointError(f"{tensor} holds NaN or infinity")
    return values
