"""Reads and writes a small file in the cache that holds derived bytes, such as a digest or a parsed header.

The file is `_SIGNATURE`, a checksum, a label for people to read, and then the content.
"""

import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from hotloop.core.files import LABEL_BYTES, make_label, open_private, publish, read_label

_SIGNATURE = b"HOTLOOPF" + struct.pack("<I", 2)  # the magic and the format's version
_HEADER_BYTES = len(_SIGNATURE) + 16


class CacheFile(NamedTuple):
    """The place where one derived value is cached. A stale or damaged file counts as absent."""

    path: Path
    key: bytes = b""  # all that the content depends on; it enters the checksum, so another key finds nothing

    def read(self) -> bytes | None:
        """Returns the content, or None if it must be derived again."""
        with suppress(OSError), open_private(self.path) as file:
            header, label, content = file.read(_HEADER_BYTES), file.read(LABEL_BYTES), file.read()
            if header == self._header(label, content):
                return content
        return None

    def write(self, content: bytes, description: str) -> None:
        """Stores the content, unless the cache cannot be written or another process is writing this file."""
        label = make_label(description)
        with suppress(OSError):
            publish(self.path, self._header(label, content) + label + content, timeout=0)

    def _header(self, label: bytes, content: bytes) -> bytes:
        checksum = xxhash.xxh3_128(self.key + label)
        checksum.update(content)
        return _SIGNATURE + checksum.digest()


def label_of(file: BinaryIO) -> str:
    """Returns the label of a `CacheFile`, or an empty string for any other file."""
    return read_label(file, _SIGNATURE, _HEADER_BYTES)
