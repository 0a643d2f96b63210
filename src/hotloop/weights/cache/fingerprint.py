"""A model's fingerprint, which tells whether two answers come from the same model, wherever it is stored.

Batch results keep it, so the way in which it is computed must not change.

Hashing the weights takes seconds, so their digest is kept in the cache. That file is `_SIGNATURE`, a label, the
digest, and a checksum. The checksum also covers the state of the checkpoint's files, so it fails once they change.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import xxhash

from hotloop.core.errors import CheckpointError, reason
from hotloop.core.files import is_private, locked, make_label, publishing, read_label
from hotloop.core.json_config import Folder
from hotloop.weights.cache.packed_file import cached_path, state_of

SUFFIX = ".digest"
_SIGNATURE = b"HOTLOOPF" + struct.pack("<I", 1)  # and the version
_HASH_BYTES = 16
_DOCUMENTS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def label_of(file: BinaryIO) -> str:
    return read_label(file, _SIGNATURE, len(_SIGNATURE))


def model_fingerprint(folder: Folder, files: Sequence[Path], formats: str) -> str:
    """Covers every byte of the weight files, the configs, the tokenizer and the chat template."""
    digest = hashlib.sha256(weights_digest(folder.path, files))
    for name in _DOCUMENTS if folder.path.is_dir() else ():  # a GGUF file holds them all
        if name in folder:
            digest.update(name.encode() + _file_digest(folder.path / name))
    return f"fp_{digest.hexdigest()[:16]}_{formats}"


def with_template(fingerprint: str, template: str) -> str:
    """The fingerprint of a model that is served with this chat template in place of its own."""
    _, model, formats = fingerprint.split("_", 2)
    return f"fp_{hashlib.sha256((model + template).encode()).hexdigest()[:16]}_{formats}"


def sampled_fingerprint(folder: Folder, files: Sequence[Path], formats: str) -> str:
    """The fingerprint in batch results of version 0.1.0, which covers only the config and samples of the weights."""
    config = folder.document("config.json").values if folder.path.is_dir() else {}
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for path in files:
        with _reading(path), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(b"".join(os.pread(file.fileno(), 4096, size * n // 64) for n in range(64)))
    return f"fp_{digest.hexdigest()[:12]}_{formats}"


def weights_digest(place: Path, files: Sequence[Path]) -> bytes:
    """`place` is the checkpoint's folder, or its GGUF file. The files are read only if they are new or have changed."""
    path, states = cached_path(place, "source", SUFFIX), b""
    for source in files:
        with _reading(source):
            states += state_of(source.stat())
    with suppress(OSError), path.open("rb") as file:
        body, checksum = (data := file.read())[:-_HASH_BYTES], data[-_HASH_BYTES:]
        is_current = body.startswith(_SIGNATURE) and checksum == xxhash.xxh3_128_digest(body + states)
        if is_current and is_private(os.fstat(file.fileno())):
            return body[-_HASH_BYTES:]
    digest = _files_digest(tuple(files), states)
    body = _SIGNATURE + make_label(f"{place.resolve()}, digest of the weights") + digest
    with suppress(OSError), locked(path, timeout=0), publishing(path) as file:
        file.write(body + xxhash.xxh3_128_digest(body + states))
    return digest


@lru_cache(maxsize=4)
def _files_digest(files: tuple[Path, ...], states: bytes) -> bytes:
    """Remembered by the files' states, so that they are read only once even if the cache cannot be written."""
    return xxhash.xxh3_128_digest(b"".join(map(_file_digest, files)))


def _file_digest(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    with _reading(path), path.open("rb", buffering=0) as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.digest()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {reason(error)}") from error
