"""Messages between hotloop's processes: MessagePack, each message after its length."""

import struct
from io import RawIOBase
from typing import BinaryIO

import msgspec
from msgspec import Struct

LENGTH = struct.Struct("<Q")


def framed(message: Struct) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data


def read_frame(file: BinaryIO | RawIOBase) -> bytes:
    """Reads no further than the message. Empty once the other side has gone."""
    try:
        return _read(file, LENGTH.unpack(_read(file, LENGTH.size))[0])
    except (EOFError, ConnectionError):
        return b""


def _read(file: BinaryIO | RawIOBase, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := file.read(size - len(data))):
            raise EOFError
        data += piece
    return bytes(data)
