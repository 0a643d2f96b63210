"""Computes the checksum of a large file on other threads, while start-up goes on."""

import mmap
import os
import threading
from contextlib import suppress
from typing import BinaryIO

import xxhash

# A thread needs the GIL before each part, and loading a tokenizer can hold it for much of a start. So parts are
# large: hashing one takes about as long as the rest of a start. Changing this size changes the checksums.
PART_BYTES = 2 << 30


class Checksum:
    """The XXH3 hash of the hashes of equal parts of a file, from byte `start` on. The work begins at once."""

    def __init__(self, file: BinaryIO, start: int) -> None:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # After a reboot, this read decides the size of the cached pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        view = memoryview(memory)[start:]
        count = len(view) // PART_BYTES + 1
        parts = [(n, view[len(view) * n // count : len(view) * (n + 1) // count]) for n in range(count)]
        self._hashes = [xxhash.xxh3_128() for _ in parts]
        threads = min(count, os.cpu_count() or 1)
        self._threads = [
            threading.Thread(target=self._hash, args=[parts[n::threads]], name="hotloop-checksum", daemon=True)
            for n in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def _hash(self, parts: list[tuple[int, memoryview]]) -> None:
        for number, part in parts:
            self._hashes[number].update(part)  # This releases the GIL.

    def result(self) -> bytes:
        """Waits for the threads, and returns the checksum."""
        for thread in self._threads:
            thread.join()
        return xxhash.xxh3_128_digest(b"".join(part.digest() for part in self._hashes))
