"""What a server and its engine's process tell each other: MessagePack, each message after its length."""

from dataclasses import dataclass
from typing import TypeAlias

import msgspec
from msgspec import Struct

from hotloop.abi.batch import Capacity
from hotloop.config import EngineOptions
from hotloop.engine.request import Request
from hotloop.kv.block_pool import Usage
from hotloop.outputs import CompletionOutput, Logprobs
from hotloop.sampling_params import ServedParams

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


class SchedulerStats(Struct, array_like=True):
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
    load: SchedulerStats


class Heartbeat(Struct, tag=True):
    """Sent every `HEARTBEAT_SECONDS` in which the engine has made progress, or had nothing to do."""


class WasReset(Struct, tag=True):
    done: bool


Command: TypeAlias = Start | Add | Abort | Reset
Reply: TypeAlias = Ready | Failed | Report | Heartbeat | WasReset
COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
