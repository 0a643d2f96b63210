"""The cache of what was found in a model's files. Making a tokenizer of a GGUF file's vocabulary takes seconds.

A note is `_HEADER`, a label and its content. For a GGUF file, the content is a line of JSON that lists the files,
tensors and texts, and then the texts.
"""

import hashlib
import json
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from hotloop.core.digest import source_digest
from hotloop.core.files import (
    LABEL_BYTES,
    cache_folder,
    is_private,
    locked,
    make_label,
    publishing,
    read_label,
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


class Note:
    """Bytes that were derived from some files, and are kept until those or `salt` change.

    It is made before the files are read, so that a change meanwhile leaves what is written stale. It is filed under
    `model`, which is one of the files, and `kind`.
    """

    def __init__(self, model: Path, kind: str, files: Sequence[Path], salt: bytes) -> None:
        stem = hashlib.sha256(os.fsencode(model.parent.resolve() / model.name)).hexdigest()[:16]
        self._model, self._path = model, cache_folder() / "weights" / f"{stem}-{kind}{SUFFIX}"
        self._fingerprint = hashlib.sha256(salt + repr([_identity(file) for file in files]).encode()).digest()

    def _header(self, label: bytes, content: bytes) -> bytes:
        checksum = xxhash.xxh3_128(label)
        checksum.update(content)
        return _HEADER.pack(_SIGNATURE, self._fingerprint, checksum.digest())

    def read(self) -> bytes | None:
        with suppress(OSError), self._path.open("rb", buffering=0) as file:
            if is_private(os.fstat(file.fileno())):
                header, label, content = file.read(_HEADER.size), file.read(LABEL_BYTES), file.read()
                return content if header == self._header(label, content) else None
        return None

    def write(self, content: bytes, description: str, model: Path | None = None) -> None:
        """Does nothing if it cannot, or if another process is at it. The label has `model`, if it is another file."""
        label = make_label(f"{model or self._model}, {description}")
        with suppress(OSError), locked(self._path, timeout=0), publishing(self._path) as file:
            file.writelines((self._header(label, content), label, content))


class Saved:
    """The note of what was found in a GGUF file, which may be any of a model's splits."""

    def __init__(self, model: Path) -> None:
        splits = [model.parent / name for name in split_names(model.name)]
        self._model, self._note = model, Note(splits[0], "gguf", splits, source_digest("hotloop.weights.gguf.opening"))

    def read(self) -> Found | None:
        found = _decode(content, self._model.parent) if (content := self._note.read()) else None
        return found if found and self._model in found.files else None  # a whole file may have a split's name

    def write(self, found: Found) -> None:
        self._note.write(_encode(found), "config and tokenizer", found.files[0])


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
    start = body.index(b"\n") + 1
    index = json.loads(body[:start])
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
