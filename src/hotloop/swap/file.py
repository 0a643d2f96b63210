"""A file of KV pages.

After the header come segments: an index of `_SEGMENT` records, then their pages. So a slot's place does not depend on
the file's bound. Every read is checked against its record, and that makes any write safe to lose, tear or race with.
"""

import os
import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import xxhash

from hotloop.core.files import make_label, read_label

_MAGIC, _VERSION = b"HOTLOOPC", 1
_START = struct.Struct("<8sI32sQ")  # magic, version, root, bytes in a page; the label follows
_HEADER_BYTES = 4096
_RECORD = struct.Struct("<32s16sq8x")  # tag, checksum of the tag and the page, order of eviction
_SEGMENT = 64
_INDEX_BYTES = _SEGMENT * _RECORD.size
UNLISTED = 0  # the order of a page that is of no use to a later process


def slots_within(size: int, page_bytes: int) -> int:
    segments, rest = divmod(max(0, size - _HEADER_BYTES), _INDEX_BYTES + _SEGMENT * page_bytes)
    return segments * _SEGMENT + max(0, rest - _INDEX_BYTES) // page_bytes


def label_of(file: BinaryIO) -> str:
    return read_label(file, _MAGIC + struct.pack("<I", _VERSION), _START.size)


def empty(file: BinaryIO) -> None:
    """Its header stays, so an engine that has it open can go on."""
    file.truncate(_HEADER_BYTES)


def _checksum(tag: bytes, page: bytearray) -> bytes:
    digest = xxhash.xxh3_128(tag)
    digest.update(page)
    return digest.digest()


class PageFile:
    def __init__(self, file: BinaryIO, root: bytes, page_bytes: int) -> None:
        self.file, self._descriptor, self._page_bytes = file, file.fileno(), page_bytes
        self._start = _START.pack(_MAGIC, _VERSION, root, page_bytes)
        self._segment_bytes = _INDEX_BYTES + _SEGMENT * page_bytes

    def is_current(self) -> bool:
        return os.pread(self._descriptor, _START.size, 0) == self._start

    def prepare(self, slots: int, label: str) -> None:
        """Empties a stale file, and cuts one that holds more than `slots`."""
        if not self.is_current():
            os.ftruncate(self._descriptor, 0)
        self._write(self._start + make_label(label), 0)
        self.cut(slots)

    def cut(self, slots: int) -> None:
        end = self._offsets(slots - 1)[1] + self._page_bytes if slots else _HEADER_BYTES
        if os.fstat(self._descriptor).st_size > end:
            os.ftruncate(self._descriptor, end)

    def write(self, slot: int, tag: bytes, order: int, page: bytearray) -> None:
        record, start = self._offsets(slot)
        self._write(page, start)
        self._write(_RECORD.pack(tag, _checksum(tag, page), order), record)

    def read(self, slot: int, tag: bytes, into: bytearray) -> bool:
        record, start = self._offsets(slot)
        try:
            stored_tag, checksum, _ = _RECORD.unpack(os.pread(self._descriptor, _RECORD.size, record))
            whole = stored_tag == tag and os.preadv(self._descriptor, [into], start) == len(into)
        except (OSError, struct.error):
            return False
        return whole and _checksum(tag, into) == checksum

    def listed(self) -> dict[bytes, int]:
        """Each identity's slot, the first to be evicted first."""
        size = os.fstat(self._descriptor).st_size
        slots, entries = slots_within(size, self._page_bytes), []
        for first, records in self._indexes(slots):
            entries += [(order, tag, slot) for slot, (tag, _, order) in enumerate(records, first) if order != UNLISTED]
        return {tag: slot for _, tag, slot in sorted(entries) if slot < slots}

    def reorder(self, orders: Mapping[bytes, int]) -> None:
        """What `orders` leaves out becomes unlisted."""
        for first, old in self._indexes(slots_within(os.fstat(self._descriptor).st_size, self._page_bytes)):
            new = [(tag, checksum, orders.get(tag, UNLISTED)) for tag, checksum, _ in old]
            if new != old:
                self._write(b"".join(_RECORD.pack(*record) for record in new), self._offsets(first)[0])

    def _indexes(self, slots: int) -> Iterator[tuple[int, list[tuple[bytes, bytes, int]]]]:
        for first in range(0, slots, _SEGMENT):
            index = os.pread(self._descriptor, _INDEX_BYTES, self._offsets(first)[0])
            yield first, list(_RECORD.iter_unpack(index.ljust(_INDEX_BYTES, b"\0")))

    def _offsets(self, slot: int) -> tuple[int, int]:
        """Of the slot's record and its page."""
        segment, place = divmod(slot, _SEGMENT)
        start = _HEADER_BYTES + segment * self._segment_bytes
        return start + place * _RECORD.size, start + _INDEX_BYTES + place * self._page_bytes

    def _write(self, data: bytes | bytearray, offset: int) -> None:
        rest = memoryview(data)
        while rest:  # after a short write, the next one tells the cause
            rest = rest[os.pwrite(self._descriptor, rest, offset + len(data) - len(rest)) :]
