"""Finds the tensors in safetensors files. They are read in strips and never mapped, which keeps packing small."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.core.documents import Document, missing, refuse_pointer
from hotloop.core.dtypes import DType
from hotloop.core.errors import CheckpointError, brief, reason

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {"F32": DType.F32, "F16": DType.F16, "BF16": DType.BF16}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    type_name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        if self.type_name not in _DTYPES:
            supported = ", ".join(_DTYPES)
            raise CheckpointError(f"tensor {self.name} has type {brief(self.type_name)}; supported: {supported}")
        return _DTYPES[self.type_name]

    def read(self, first: int, count: int) -> bytes:
        """The bytes of `count` elements."""
        size = self.dtype.size
        try:
            with self.path.open("rb", buffering=0) as file:
                data = os.pread(file.fileno(), count * size, self.offset + first * size)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {reason(error)}") from error
        if len(data) != count * size:
            raise CheckpointError(f"{self.path} was cut short while tensor {self.name} was being read")
        return data


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    index = Document.read(folder / INDEX).section("weight_map")
    names = sorted({index.text(tensor) for tensor in index.values})
    for name in names:
        if Path(name).name != name or "\0" in name:
            index.refuse(f"{brief(name)} is not the name of a file in this folder")
    return names


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        for tensor in _read_header(folder / name):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise CheckpointError(f"tensor {tensor.name} is in both {tensors[tensor.name].path} and {tensor.path}")
    return tensors


def _read_header(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(64)
            refuse_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if length > min(size - 8, _LARGEST_HEADER):
                raise CheckpointError(f"{path} is truncated or not a safetensors file; delete it and download it again")
            file.seek(8)
            entries = json.loads(file.read(length), object_pairs_hook=_without_doubles)
        tensors = {
            _describe(path, name, entry, 8 + length, size): entry["data_offsets"]
            for name, entry in entries.items()
            if name != "__metadata__"
        }
    except FileNotFoundError:
        raise missing(path) from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {reason(error)}") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{path} has a damaged header ({reason(error)}); delete it and download it again"
        ) from error

    reached = 0
    for tensor, (first, end) in sorted(tensors.items(), key=lambda item: item[1]):
        if first < reached:
            raise CheckpointError(f"{path} is damaged: tensor {tensor.name} overlaps another")
        reached = end
    return list(tensors)


def _without_doubles(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, entry in pairs:
        if name in entries:
            raise ValueError(f"{brief(name)} appears twice")
        entries[name] = entry
    return entries


def _describe(path: Path, name: str, entry: Any, data_start: int, file_size: int) -> StoredTensor:
    (first, end), shape, type_name = entry["data_offsets"], tuple(entry["shape"]), str(entry["dtype"])
    if len(shape) > 16 or not all(type(number) is int and number >= 0 for number in (first, end, *shape)):
        raise ValueError(f"tensor {brief(name)} has an invalid shape or offset")
    if data_start + end > file_size:
        raise CheckpointError(
            f"{path} is truncated: tensor {name} ends at byte {data_start + end} of {file_size}; "
            "delete it and download it again"
        )
    if type_name in _DTYPES and end - first != math.prod(shape) * _DTYPES[type_name].size:
        raise ValueError(f"tensor {brief(name)} has {end - first} bytes for shape {list(shape)}")
    return StoredTensor(name, path, data_start + first, type_name, shape)
