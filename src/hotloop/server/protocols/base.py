"""What every HTTP protocol does with one request: read its body, and write its answer whole or as events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from hotloop.core import checks
from hotloop.core.errors import HotloopError, InputError
from hotloop.engine.request import EngineOutput
from hotloop.frontend.output_parser import PartDelta
from hotloop.frontend.request import GenerateRequest
from hotloop.outputs import DAMAGED, CompletionOutput
from hotloop.sampling_params import ServedParams, checked_stops
from hotloop.server.model import ServedModel
from hotloop.server.protocols.body import read_body
from hotloop.server.protocols.errors import Json, StatusError, error_body
from hotloop.server.protocols.fields import in_clients_words
from hotloop.server.protocols.generation import SAMPLING_FIELDS, GenerationBody

B = TypeVar("B", bound=GenerationBody)


class Protocol(ABC, Generic[B]):
    """One request in one API's terms. A subclass says how its body is read, and how its answers and errors look."""

    body_type: type[B]
    id_prefix: ClassVar[str]
    # By default a stream is made of server-sent events, each named after its type.
    stream_headers: ClassVar[Sequence[tuple[bytes, bytes]]] = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"
    end_of_stream: ClassVar[bytes] = b""
    num_opening_events: ClassVar[int] = 0  # This many come from `opening`, before there is any token.

    def __init__(self, model: ServedModel, given: object, tenant: bytes = b"", unique: str | None = None) -> None:
        """Checks and tokenises the request, which can take a while. Its grammar has yet to be tried out."""
        self.model, self.id, self.created = model, self.id_prefix + (unique or secrets.token_hex(16)), int(time.time())
        self.tenant = tenant
        try:
            self.body = body = read_body(given, self.body_type)
            model.check_name(body.model)
            self.complete(body)
            request, self.params = self.read(body), self._params()
            request = replace(request, params=self.params, priority=body.priority, cache_salt=body.cache_salt)
            self._check_size(request)
            self.generation = model.frontend.prepare_untried(replace(request, tenant=tenant))
            self._check_size(request, self.generation.num_prompt_tokens)
        except InputError as error:
            raise in_clients_words(error, given) from None
        self.requests, self.choices = self.generation.requests, self.generation.choices
        self.prompt_tokens, self.generated_tokens = self.generation.num_prompt_tokens, 0

    def _params(self) -> ServedParams:
        body, limits = self.body, self.model.limits
        fields = {name: getattr(body, name) for name in SAMPLING_FIELDS} | self.sampling_fields()
        fields["stop"] = checked_stops(body.stop or None, limits.max_stops)
        fields["stop_token_ids"] = list(dict.fromkeys(body.stop_token_ids or ()))
        fields["thinking_token_budget"] = getattr(body, "thinking_token_budget", None)
        checks.integer("n", fields.get("n", 1), 1, limits.max_n)
        defaults, asked = self.model.frontend.inputs.defaults, fields["max_tokens"]
        if limit := defaults.served_limit:
            fields["max_tokens"] = min(
                (defaults.sampling.get("max_tokens") or limit) if asked is None else asked, limit
            )
        return ServedParams(**fields)

    def _check_size(self, request: GenerateRequest, tokens: int = 0) -> None:
        """Refuses a request whose prompts, choices and settings multiply to too much memory, by a rough estimate."""
        params, limits, prompts = self.params, self.model.limits, len(request.prompts or request.infills) or 1
        if prompts > limits.max_prompts and not request.conversation:
            raise InputError(f"prompt holds {prompts} prompts, and the limit is {limits.max_prompts}", "prompt")
        if params.n * prompts == 1:
            return
        settings = len(params.logit_bias or ()) + len(params.stop_token_ids or ())
        texts = len(str(params.stop)) + len(str(request.output_format)) + 100 * len(str(params.bad_words or ""))
        if allowed := params.allowed_token_ids:  # Each prompt gets a mask, and has the list checked.
            texts += 4 * self.model.capacity.mask_words + 8 * len(allowed)
        token_bytes = 4 if self.repeats_prompt else 0
        if params.prompt_logprobs is not None:
            token_bytes = 32 * (params.prompt_logprobs + 2)
        megabytes = (prompts * (texts + params.n * (4096 + 64 * settings)) + params.n * tokens * token_bytes) / 2**20
        if megabytes > (limit := limits.max_request_mb):
            message = f"the choices of this request would need about {megabytes:.0f} MiB, and the limit is {limit:g}"
            raise InputError(f"{message}; split it into several", "n" if params.n > 1 else "prompt")

    def take(self, position: int, output: EngineOutput) -> Iterator[Json]:
        """Takes an output of the request at that position, and yields the events for it if the answer is a stream."""
        for delta in self.generation.receive(output, position):
            if delta.finish_reason == "error":
                cause = str(delta.stop_reason)
                raise StatusError(500, cause) if cause == DAMAGED else InputError(cause)
            delta, index = self.adjusted(delta), position * self.params.n + delta.index
            self.generated_tokens += len(delta.token_ids)
            yield from self.events(position, index, self.choices[index].push(delta))

    @property
    def repeats_prompt(self) -> bool:
        """Whether each choice holds its prompt."""
        return False

    def complete(self, body: B) -> None:
        """Adds to the body what it only refers to."""

    @classmethod
    @abstractmethod
    def read(cls, body: B) -> GenerateRequest:
        """Returns what the body asks for, apart from its sampling settings."""

    def sampling_fields(self) -> dict[str, Any]:
        """Returns those fields of `SamplingParams` that this protocol spells in its own way."""
        return {}

    def adjusted(self, delta: CompletionOutput) -> CompletionOutput:
        """Returns the delta as the client should get it."""
        return delta

    @abstractmethod
    def events(self, position: int, index: int, deltas: list[PartDelta]) -> list[Json]:
        """Returns the events for the latest token of the choice `index`, whose prompt is at `position`."""

    @abstractmethod
    def response(self) -> Json:
        """Returns the whole answer, once every output has been taken."""

    def opening(self) -> list[Json]:
        """Returns the events that start a stream."""
        return []

    def heartbeat(self) -> list[Json]:
        """Returns the events that break a long silence, for clients that take no notice of comments."""
        return []

    def closing(self) -> list[Json]:
        """Returns the events that end a stream."""
        return []

    @classmethod
    def failure(cls, error: HotloopError, opening: Sequence[Json], num_events: int) -> list[Json]:
        """Returns the events that end a stream in place of `closing`, after `num_events` that began with `opening`.

        It needs no instance, so that a proxy can end a stream whose replica has died.
        """
        return [cls.encode_error(error)]

    @classmethod
    def encode_error(cls, error: HotloopError) -> Json:
        """Returns the body of an error response."""
        return error_body(error)

    @classmethod
    def encode_event(cls, event: Json) -> bytes:
        """Returns an event as it is sent in a stream."""
        return b"event: %b\n%b" % (event["type"].encode(), sse_data(event))


def sse_data(event: Json) -> bytes:
    """Returns the data line of a server-sent event, and the blank line that ends the event."""
    data = msgspec.json.encode(event)
    if not data.isascii():
        for character in "\x85\u2028\u2029":  # JSON allows these in strings, but some clients split lines at them.
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: %b\n\n" % data
