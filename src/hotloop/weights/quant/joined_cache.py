"""Caches where a checkpoint's quantised matrices lie. A mixture of experts may have 100,000 tensors to check."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hotloop.abi.dtypes import DType
from hotloop.core.digest import source_digest
from hotloop.core.json_config import Folder
from hotloop.kernels.formats import Quantized
from hotloop.weights.cache.derived import derived_file
from hotloop.weights.quant.encoded import EncodedMethod, EncodedTensor, encoded
from hotloop.weights.quant.method import stored_method
from hotloop.weights.quant.pieces import Pieces
from hotloop.weights.quant.registry import QUANTIZATION_FILES
from hotloop.weights.quant.scheme import Scheme
from hotloop.weights.tensors import StoredTensor


def cached_join(
    folder: Folder, files: Sequence[Path], scheme: Scheme, join: Callable[[], dict[str, StoredTensor]]
) -> dict[str, StoredTensor]:
    """Returns what `join` returns, which must be whole tensors with no views, or what it returned for these files."""
    configs = [folder.path / name for name in ("config.json", *QUANTIZATION_FILES) if name in folder]
    code = source_digest(__name__, join.__module__, "hotloop.weights.quant.joining", scheme.__module__)
    cached = derived_file(files[0], "matrices.contents", [*files, *configs], code)
    if data := cached.read():
        return _decode(data, files)
    cached.write(_encode(tensors := join(), files), f"{files[0]}, places of its matrices")
    return tensors


def _encode(tensors: dict[str, StoredTensor], files: Sequence[Path]) -> bytes:
    numbers, methods = {file: n for n, file in enumerate(files)}, dict[EncodedMethod, int]()

    def place(own: StoredTensor | None) -> object:
        return own and (own.name, numbers[own.path], own.offset, own.size, own.type_name, *own.shape)

    listed = [
        (name, methods.setdefault(own.method, len(methods)), *map(place, own.pieces))
        if isinstance(own, EncodedTensor)
        else (name, None, place(own))
        for name, own in tensors.items()
    ]
    described = [(f"{own.__module__}:{type(own).__name__}", asdict(own)) for own in methods]
    return json.dumps([described, listed], default=lambda dtype: dtype.value, separators=(",", ":")).encode()


def _decode(data: bytes, files: Sequence[Path]) -> dict[str, StoredTensor]:
    def tensor(own: Any) -> Any:
        return own and StoredTensor(own[0], files[own[1]], own[2], own[3], stored_method(own[4]), tuple(own[5:]))

    described, listed = json.loads(data)
    methods = []
    for kind, own in described:
        formats = {field: own[field] and Quantized(**own[field]) for field in ("format", "kept_format")}
        methods.append(resolve_name(kind)(**own | formats | {"dtype": own["dtype"] and DType(own["dtype"])}))
    return {
        name: tensor(pieces[0]) if method is None else encoded(methods[method], Pieces(*map(tensor, pieces)))
        for name, method, *pieces in listed
    }
