"""The cache of what was found in a GGUF file: parsing a vocabulary and making a tokenizer of it takes seconds.

A file is `_HEADER`, a label, a line of JSON that lists the files, tensors and texts, and then the texts.
"""

import hashlib
import json
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from hotloop.core.files import (
    LABEL_BYTES,
    cache_folder,
    is_private,
    locked,
    make_label,
    publishing,
    read_label,
    source_digest,
)
from hotloop.weights.gguf.splits import split_names
from hotloop.weights.tensors import StoredTensor, Tiled, file_identity

SUFFIX = ".contents"
_SIGNATURE = b"HOTLOOPG" + struct.pack("<I", 1)  # and the version
_HEADER = struct.Struct("<12s32s16s")  # signature, fingerprint, checksum of all that follows


class Found(NamedTuple):
    files: list[Path]
    tensors: dict[str, StoredTensor]
    texts: dict[str, str]


def label_of(file: BinaryIO) -> str:
    return read_label(file, _SIGNATURE, _HEADER.size)


class Saved:
    """Made before the model is read, so that a change meanwhile leaves what is written stale."""

    def __init__(self, model: Path) -> None:
        splits = [model.parent / name for name in split_names(model.name)]
        stem = hashlib.sha256(os.fsencode(model.parent.resolve() / splits[0].name)).hexdigest()[:16]
        self._model, self._path = model, cache_folder() / "weights" / f"{stem}-gguf{SUFFIX}"
        identities = repr([_identity(split) for split in splits]).encode()
        self._fingerprint = hashlib.sha256(source_digest("core", "weights") + identities).digest()

    def _header(self, body: bytes) -> bytes:
        return _HEADER.pack(_SIGNATURE, self._fingerprint, xxhash.xxh3_128_digest(body))

    def read(self) -> Found | None:
        with suppress(OSError), self._path.open("rb", buffering=0) as file:
            if is_private(os.fstat(file.fileno())) and file.read(_HEADER.size) == self._header(body := file.read()):
                found = _decode(body, self._model.parent)
                return found if self._model in found.files else None  # a whole file may have a split's name
        return None

    def write(self, found: Found) -> None:
        """Does nothing if it cannot, or if another process is at it."""
        body = make_label(f"{found.files[0]}, config and tokenizer") + _encode(found)
        with suppress(OSError), locked(self._path, timeout=0), publishing(self._path) as file:
            file.writelines((self._header(body), body))


def _identity(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        return file_identity(path)
    return ()


def _encode(found: Found) -> bytes:
    texts = {name: text.encode() for name, text in found.texts.items()}
    index = {
        "files": [file.name for file in found.files],
        "tensors": {name: vars(tensor) | {"path": tensor.path.name} for name, tensor in found.tensors.items()},
        "texts": {name: len(text) for name, text in texts.items()},
    }
    return b"".join([json.dumps(index).encode(), b"\n", *texts.values()])


def _decode(body: bytes, folder: Path) -> Found:
    start = body.index(b"\n", LABEL_BYTES) + 1
    index = json.loads(body[LABEL_BYTES:start])
    files = {name: folder / name for name in index["files"]}
    tensors = {}
    for name, fields in index["tensors"].items():
        typed = {"shape": tuple(fields["shape"]), "tiled": fields["tiled"] and Tiled(*fields["tiled"])}
        tensors[name] = StoredTensor(**fields | typed | {"path": files[fields["path"]]})
    texts = {}
    for name, size in index["texts"].items():
        texts[name] = str(memoryview(body)[start : start + size], "utf-8")
        start += size
    return Found(list(files.values()), tensors, texts)
