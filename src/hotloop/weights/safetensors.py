"""Finds the tensors in safetensors files."""

import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hotloop.core.errors import CheckpointError, brief, reason
from hotloop.core.json_config import Folder, JsonConfig, reading, refuse_pointer
from hotloop.weights.quant.method import FLOAT_METHODS, QuantMethod
from hotloop.weights.quant.registry import SCHEMES
from hotloop.weights.tensors import Contents, StoredTensor, by_name, refuse_overlaps

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_REMEDY = "delete it and download it again"


def weight_files(folder: Path) -> list[str]:
    """Returns the names of the files that should hold the weights."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    index = JsonConfig.read(folder / INDEX).get_object("weight_map")
    names = sorted({index.get_str(tensor) for tensor in index.values})
    for name in names:
        if Path(name).name != name or "\0" in name:
            index.fail(f"{brief(name)} is not the name of a file in this folder")
    return names


def open_safetensors(folder: Path, modules: Sequence[str] = ()) -> Contents:
    """Reads the headers of a folder's safetensors files, and no weights.

    `modules` are folders in it that have weights too, and whose names come before those of their tensors.
    """
    files = [folder / name for name in weight_files(folder)]
    tensors = by_name([tensor for file in files for tensor in _read_header(file)])
    for scheme in SCHEMES.values():
        tensors = scheme.join(tensors)
    for module in modules:
        files.append(folder / module / SINGLE)
        tensors |= {f"{module}.{tensor.name}": tensor for tensor in _read_header(files[-1])}
    return Contents(Folder(folder), tensors, files)


def _read_header(path: Path) -> list[StoredTensor]:
    try:
        with reading(path), path.open("rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(64)
            refuse_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if length > min(size - 8, _MAX_HEADER_BYTES):
                raise CheckpointError(f"{path} is truncated or not a safetensors file; {_REMEDY}")
            file.seek(8)
            header = file.read(length)
        entries = json.loads(header, object_pairs_hook=_without_doubles)
        entries.pop("__metadata__", None)
        tensors = [_describe(path, name, entry, 8 + length, size) for name, entry in entries.items()]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({reason(error)}); {_REMEDY}") from error
    refuse_overlaps(tensors)
    return tensors


def _without_doubles(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError(f"{brief(Counter(name for name, _ in pairs).most_common(1)[0][0])} appears twice")
    return entries


def _describe(path: Path, name: str, entry: Any, data_start: int, file_size: int) -> StoredTensor:
    (first, end), shape, type_name = entry["data_offsets"], tuple(entry["shape"]), str(entry["dtype"])
    if len(shape) > 16 or not all(type(number) is int and number >= 0 for number in (first, end, *shape)):
        raise ValueError(f"tensor {brief(name)} has an invalid shape or offset")
    if data_start + end > file_size:
        where = f"tensor {brief(name, 200)} ends at byte {data_start + end} of {file_size}"
        raise CheckpointError(f"{path} is truncated: {where}; {_REMEDY}")
    method = FLOAT_METHODS.get(type_name) or QuantMethod(type_name)
    if method.dtype and end - first != math.prod(shape) * method.dtype.size:
        raise ValueError(f"tensor {brief(name)} has {end - first} bytes for shape {list(shape)}")
    return StoredTensor(name, path, data_start + first, end - first, method, shape)
