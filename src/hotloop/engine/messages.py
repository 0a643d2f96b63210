"""What a server and its engine's process tell each other: MessagePack, each message after its length."""

import struct
from dataclasses import dataclass
from io import RawIOBase
from typing import BinaryIO, TypeAlias

import msgspec
from msgspec import Struct

from hotloop.abi.batch import Capacity
from hotloop.config import EngineOptions
from hotloop.engine.request import Request
from hotloop.kv.block_pool import Usage
from hotloop.outputs import CompletionOutput, Logprobs
from hotloop.sampling_params import ServedParams

LENGTH = struct.Struct("<Q")
HEARTBEAT_SECONDS = 1.0


@dataclass(eq=False)
class _SentRequest(Request):
    params: ServedParams


class Start(Struct, tag=True):
    model: bytes  # a path need not be valid Unicode
    options: EngineOptions


class Add(Struct, tag=True):
    number: int
    request: _SentRequest


class Abort(Struct, tag=True):
    numbers: list[int]


class Reset(Struct, tag=True):
    tenant: bytes | None  # None is all of them


class Ready(Struct, tag=True):
    folder: bytes
    capacity: Capacity
    generation_config: str
    fingerprint: str
    grammar_fault: str | None  # why there can be no structured output


class Failed(Struct, tag=True):
    cause: str


class Beginning(Struct, array_like=True):
    """Comes with a request's first piece."""

    cached_tokens: int
    prompt_logprobs: list[Logprobs | None] | None
    queued_seconds: float


class Update(Struct, array_like=True):
    number: int
    pieces: list[CompletionOutput]
    beginning: Beginning | None


class Load(Struct, array_like=True):
    running: int
    waiting: int
    tiers: tuple[Usage, Usage]
    fullness: float  # of the fullest pool
    hits: tuple[int, int, int]  # tokens: asked for, then found in each tier
    preemptions: int
    speculation: tuple[int, int, int]  # drafts, their tokens, and those that were accepted
    prompt_tokens_computed: int


class Report(Struct, tag=True):
    updates: list[Update]
    load: Load


class Heartbeat(Struct, tag=True):
    """Sent every `HEARTBEAT_SECONDS` in which the engine has made progress, or had nothing to do."""


class WasReset(Struct, tag=True):
    done: bool


Order: TypeAlias = Start | Add | Abort | Reset
News: TypeAlias = Ready | Failed | Report | Heartbeat | WasReset
ORDERS: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)
NEWS: msgspec.msgpack.Decoder[News] = msgspec.msgpack.Decoder(News)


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
