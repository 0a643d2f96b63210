"""One request body on its way to an answer. Streamed and plain answers are both made from the same parts."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

import msgspec

from hotloop.chat.messages import Conversation
from hotloop.chat.parser import Parser
from hotloop.chat.parser_config import ParserConfig
from hotloop.config import RequestLimits
from hotloop.core.errors import HotloopError, InputError
from hotloop.engine.request import Request
from hotloop.engine.sequence import DAMAGED
from hotloop.outputs import CompletionOutput
from hotloop.server.model import ServedModel
from hotloop.server.protocols.body import Body, GenerateRequest, read_body
from hotloop.server.protocols.errors import Json, StatusError, error_body
from hotloop.server.protocols.fields import in_clients_words
from hotloop.structured_output.strict import enforceable

B = TypeVar("B", bound=Body)


@dataclass(eq=False)
class Part:
    kind: Literal["reasoning", "text", "call"]
    index: int  # in its choice
    name: str = ""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.texts)


class Delta(NamedTuple):
    part: Part
    text: str
    opens: bool


class Choice:
    def __init__(self, style: ParserConfig, include_reasoning: bool = True) -> None:
        self._parser, self._include_reasoning = Parser(style), include_reasoning
        self.parts: list[Part] = []
        self.pieces = self.reasoning_tokens = 0
        self.last = CompletionOutput(0)

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def push(self, piece: CompletionOutput) -> list[Delta]:
        """At most one for each part."""
        self.last, self.pieces = piece, self.pieces + 1
        deltas: list[Delta] = []
        for kind, text in self._parser.push(piece.text, last=piece.finish_reason is not None):
            if kind == "reasoning":
                self.reasoning_tokens = self.pieces
                if not self._include_reasoning:
                    continue
            if kind == "call":
                self.parts.append(Part(kind, len(self.parts), name=text))
                deltas.append(Delta(self.parts[-1], "", True))
                continue
            opens = False
            if kind != "arguments" and (opens := not self.parts or self.parts[-1].kind != kind):
                self.parts.append(Part(kind, len(self.parts)))
            if deltas and deltas[-1].part is self.parts[-1]:
                opens = deltas.pop().opens
            self.parts[-1].texts.append(text)
            deltas.append(Delta(self.parts[-1], text, opens))
        return deltas


class Protocol(ABC, Generic[B]):
    body_type: type[B]
    unsupported: ClassVar[Mapping[str, Sequence[object]]]
    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = False  # whether each event of a stream is named after its type

    def __init__(self, model: ServedModel, given: object, unique: str | None = None) -> None:
        """Checks and tokenises, which can take a while."""
        self.model, self.id, self.created = model, self.id_prefix + (unique or secrets.token_hex(16)), int(time.time())
        try:
            self.body = read_body(given, self.body_type, self.unsupported)
            model.check_name(self.body.model)
            self.job = _with_enforceable_schema(checked_job(model, self.read(self.body)), model.limits)
            prepared = model.prepare(self.job, self.body)
        except InputError as error:
            raise in_clients_words(error, given) from None
        self.requests, self.untried, self.style = prepared.requests, prepared.untried, prepared.style
        self.choices: dict[int, Choice] = defaultdict(lambda: Choice(prepared.style, self.job.include_reasoning))
        self.prompt_tokens = sum(len(request.tokens) for request in self.requests)
        self.generated_tokens = 0

    @property
    def name(self) -> str:
        return self.model.names[0]

    @property
    def cached_tokens(self) -> int:
        return sum(request.cached_tokens or 0 for request in self.requests)

    def take(self, position: int, piece: CompletionOutput) -> Iterable[Json]:
        """Takes a piece of the request at that position. Returns events, if this is a stream."""
        if piece.finish_reason == "error":
            cause = str(piece.stop_reason)
            raise StatusError(500, cause) if cause == DAMAGED else InputError(cause)
        self.generated_tokens += len(piece.token_ids)
        index = position * self.job.n + piece.index
        return self.events(self.requests[position], index, self.choices[index].push(piece))

    @classmethod
    @abstractmethod
    def read(cls, body: B) -> GenerateRequest: ...

    @abstractmethod
    def events(self, request: Request, index: int, deltas: list[Delta]) -> list[Json]:
        """For the latest piece of a choice."""

    @abstractmethod
    def response(self) -> Json:
        """The plain answer, once every piece is taken."""

    def opening(self) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return []

    def failure(self, error: HotloopError) -> list[Json]:
        """Ends a stream in place of `closing`."""
        return [error_body(error)]


def checked_job(model: ServedModel, job: GenerateRequest) -> GenerateRequest:
    """Refuses calls whose arguments could not fit in a prompt, before those are parsed for the template."""
    messages = job.given.messages if isinstance(job.given, Conversation) else ()
    arguments = (call["function"]["arguments"] for message in messages for call in message.get("tool_calls") or ())
    if sum(len(text) for text in arguments if isinstance(text, str)) > (most := model.limits.max_prompt_chars):
        raise model.input_processor.too_long(f"more than {most} characters, the limit of --max-prompt-chars")
    return job


def _with_enforceable_schema(job: GenerateRequest, limits: RequestLimits) -> GenerateRequest:
    """Sizes are checked first, since rewriting a schema takes time."""
    shape, tools = job.shape, job.given.tools if isinstance(job.given, Conversation) else ()
    strict = [tool.parameters for tool in tools if tool.strict and job.tool_choice.mode != "none"]
    for param, schemas in ("tools", strict), *([(shape.param, shape.value)] if shape else []):
        if schemas and (size := len(msgspec.json.encode(schemas).decode())) > (most := limits.max_schema_chars):
            raise InputError(f"{param} holds schemas of {size} characters, and the limit is {most}", param)
    if not (shape and shape.kind == "json"):
        return job
    return replace(job, shape=replace(shape, value=enforceable(shape.value, shape.param)))
