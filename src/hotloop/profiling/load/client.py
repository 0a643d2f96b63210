"""Sends streamed requests to an OpenAI-compatible server, and times their answers."""

import http.client
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from hotloop.core.errors import HotloopError, InputError, brief, reason
from hotloop.profiling.load.options import CHAT, LoadOptions

_MAX_BYTES = 1 << 22  # of one event, or of a body that is not a stream
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)=([^\0\r\n]*)", re.ASCII)


class RequestError(HotloopError):
    """The server could not be reached, refused a request, or did not complete its answer."""


@dataclass
class Answer:
    """The outcome of one request. Times are those of `time.perf_counter`, and counts are the server's own."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the events that held output
    finished: float = 0.0  # when its finish reason came, since the last tokens may have had no text
    ended: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # Not every server tells.
    error: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        """Reasoning and tool calls count. An event with only the role does not, as it may come before any token."""
        return bool(self.text) or any(value for name, value in (self.delta or {}).items() if name != "role")


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class Client:
    """Talks to one server, with a connection for each request. It follows no redirect and uses no proxy."""

    def __init__(self, options: LoadOptions) -> None:
        self._options, host = options, None
        with suppress(ValueError):
            parts = urlsplit(options.url)
            host, self._port = parts.hostname, parts.port
        if not host or parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query:
            raise InputError("--url must be like http://HOST:PORT, with no user name or query", "url")
        self._host, self._tls = host, ssl.create_default_context() if parts.scheme == "https" else None
        self._root = quote(parts.path.rstrip("/").removesuffix("/v1"), "/%", errors="surrogateescape")
        self._headers = {"content-type": b"application/json"}
        bearer = [f"Authorization=Bearer {options.api_key.strip()}"] if options.api_key else []
        for header in *bearer, *options.header:
            if not (match := _HEADER.fullmatch(header)):
                raise InputError("--header takes NAME=VALUE, and neither it nor the API key may hold a line break")
            self._headers[match[1].lower()] = match[2].encode(errors="surrogateescape")

    def first_model(self) -> str:
        with self._response("GET", "/v1/models") as response:
            data = response.read(_MAX_BYTES)
        with suppress(msgspec.DecodeError, LookupError, TypeError, RecursionError):
            return str(msgspec.json.decode(data)["data"][0]["id"])
        raise RequestError("/v1/models lists no model; give --served-model-name")

    def ask(self, model: str, prompt: str, max_tokens: int) -> Answer:
        """Returns once the answer is complete or has failed."""
        options = self._options
        body: dict[str, Any] = {"model": model, "max_tokens": max_tokens}
        body |= {"messages": [{"role": "user", "content": prompt}]} if options.endpoint == CHAT else {"prompt": prompt}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"ignore_eos": True} if options.ignore_eos else {}
        body |= {} if options.temperature is None else {"temperature": options.temperature}
        data = msgspec.json.encode(body | (options.extra_body or {}))
        answer = Answer(time.perf_counter())
        try:
            with self._response("POST", options.endpoint, data) as response:
                _read_stream(response, answer)
        except RequestError as error:
            answer.error = str(error)
        answer.ended = time.perf_counter()
        return answer

    @contextmanager
    def _response(self, method: str, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        seconds = self._options.timeout_seconds
        try:
            connection = (
                http.client.HTTPSConnection(self._host, self._port or 443, timeout=seconds, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(self._host, self._port or 80, timeout=seconds)
            )
            with closing(connection):
                connection.request(method, self._root + path, body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise RequestError(f"status {response.status}: {_message_in(response.read(_MAX_BYTES))}")
                    yield response
        except TimeoutError as error:
            raise RequestError(f"the server was silent for {seconds:g} s; raise --timeout-seconds") from error
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise RequestError(f"the connection failed: {reason(error)}") from error


def _read_stream(response: http.client.HTTPResponse, answer: Answer) -> None:
    """One event may hold several tokens or none, so only the server's `usage` can count them."""
    usage, finished = None, 0.0
    while line := response.readline(_MAX_BYTES):
        now, (name, _, data) = time.perf_counter(), line.partition(b":")
        if name != b"data":
            continue
        if data.strip() == b"[DONE]":
            break
        try:
            event = msgspec.json.decode(data, type=_Event)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(f"an event is not in OpenAI's format: {reason(error)}") from error
        if event.error:
            raise RequestError(f"the stream failed: {_message_in(data)}")
        usage = event.usage or usage
        if any(choice.has_output for choice in event.choices or ()):
            answer.arrivals.append(now)
        if any(choice.finish_reason for choice in event.choices or ()):
            finished = now
    if not finished:
        raise RequestError("the response is not a stream, or ended before its answer did")
    if not usage:
        raise RequestError(
            "the stream has no usage, so its tokens cannot be counted; the server must support include_usage"
        )
    answer.arrivals = answer.arrivals or [finished]
    answer.finished = finished
    answer.input_tokens, answer.output_tokens = usage.prompt_tokens, usage.completion_tokens
    answer.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None


def _message_in(body: bytes) -> str:
    with suppress(msgspec.DecodeError, LookupError, TypeError, RecursionError):
        return brief(msgspec.json.decode(body)["error"]["message"], 300)
    return brief(body.decode(errors="replace").strip(), 300)
