"""Structured output: from what a request asks for to a grammar that the engine can safely follow."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from hotloop.chat.grammar import Constraint, OutputFormat, shaped_start
from hotloop.chat.parser import ParserConfig
from hotloop.chat.tools import Tool
from hotloop.config import RequestLimits
from hotloop.core.errors import InputError
from hotloop.core.nesting import check_nesting
from hotloop.engine.request import EngineRequest
from hotloop.frontend.input_processor import InputProcessor
from hotloop.frontend.request import GenerateRequest
from hotloop.frontend.sandbox import SandboxPool
from hotloop.sampling_params import StructuredOutputsParams
from hotloop.structured_output.strict import enforceable
from hotloop.structured_output.trial import try_out

ANY_OBJECT = {"type": "object"}
_MAX_SCHEMA_TEXT = 1 << 22  # No longer text is even parsed. The limit of `max_schema_chars` applies after that.
_REMEMBERED_GRAMMARS = 4096


def json_format(schema: object, param: str) -> OutputFormat:
    """Reads a JSON schema, which may be given as its text."""
    if isinstance(schema, str) and len(schema) > _MAX_SCHEMA_TEXT:
        raise InputError(f"{param} holds {len(schema)} characters, and the limit is {_MAX_SCHEMA_TEXT}", param)
    try:
        if isinstance(schema, str):
            check_nesting(schema.encode(), RequestLimits.max_json_depth)
            schema = msgspec.json.decode(schema)
    except ValueError:
        schema = None
    if not isinstance(schema, dict):
        raise InputError(f"{param} must hold a JSON schema, as an object or as its text", param)
    return OutputFormat("json", schema, param)


def output_formats(asked: StructuredOutputsParams, param: str) -> list[OutputFormat]:
    """Returns a format for each field that is set."""
    if "" in (asked.regex, asked.grammar):
        raise InputError(f"{param} holds an empty {'regex' if asked.regex == '' else 'grammar'}", param)
    if asked.choice is not None and not (asked.choice and all(asked.choice)):
        raise InputError(f"{param} needs at least one choice, and no empty one", param)
    schemas = asked.json, ANY_OBJECT if asked.json_object else None
    others = [OutputFormat(kind, getattr(asked, kind), param) for kind in ("regex", "choice", "grammar")]
    return [json_format(own, param) for own in schemas if own is not None] + [own for own in others if own.value]


def only_format(formats: Sequence[OutputFormat]) -> OutputFormat | None:
    if any((other.kind, other.value) != (formats[0].kind, formats[0].value) for other in formats):
        raise InputError("the request asks for more than one output format; keep one", formats[0].param)
    return formats[0] if formats else None


def with_enforceable_schema(request: GenerateRequest, max_chars: int) -> GenerateRequest:
    """Rewrites the request's schema for the grammar. Sizes are checked first, since rewriting takes time."""
    output, tools = request.output_format, request.conversation.tools if request.conversation else ()
    if strict := [tool.parameters for tool in tools if tool.strict and request.tool_choice.mode != "none"]:
        _check_size(len(msgspec.json.encode(strict).decode()), max_chars, "tools")
    if output:
        _check_size(len(msgspec.json.encode(output.value).decode()), max_chars, output.param)
    if output and output.kind == "json":
        return replace(request, output_format=replace(output, value=enforceable(output.value, output.param)))
    return request


def _check_size(size: int, max_chars: int, param: str) -> None:
    if size > max_chars:
        raise InputError(f"{param} holds schemas of {size} characters, and the limit is {max_chars}", param)


class Trial(NamedTuple):
    """A grammar that must be tried out before the engine may see it."""

    grammar: str
    prefix: str  # The grammar must be able to start with this text.
    param: str  # It came from this field of the request.
    tenant: bytes

    @property
    def digest(self) -> bytes:
        """This covers the tenant, or the time saved by an earlier trial would tell what another has asked for."""
        return hashlib.sha256(ascii(self).encode()).digest()


class Constraints:
    """Writes the grammars of requests, and tries each out in a sandbox, since a schema can crash its compiler."""

    def __init__(self, inputs: InputProcessor, sandbox: SandboxPool, max_chars: int) -> None:
        self._inputs, self._sandbox, self._max_chars = inputs, sandbox, max_chars
        self._tried: set[bytes] = set()

    def applied(
        self, request: GenerateRequest, config: ParserConfig, tools: Sequence[Tool], requests: list[EngineRequest]
    ) -> tuple[list[EngineRequest], Trial | None]:
        """Returns the engine's requests with their grammar, and the trial that it has yet to pass."""
        output, must_call, prefix = request.output_format, request.tool_choice.mode == "required", ""
        if request.conversation and request.conversation.continue_last:
            if must_call and config.format.has_call(request.conversation.last_text):
                problem = "a forced call cannot continue a message that already begins a call"
                raise InputError(f"{problem}; leave that text out, or do not force a call", "tool_choice")
            if output and not must_call:
                prefix = shaped_start(request.conversation.last_text, config, output)
        # Reasoning must leave half of the tokens for the answer. Unless one token ends it, the grammar has to count
        # characters, which can take four tokens each. Few different counts mean few different grammars.
        markers, half = config.markers(self._inputs.tokenizer), requests[0].max_tokens // 2
        close = None if config.thinking == "never" else markers.get(config.reasoning_format.close)
        thought_chars = 1 << max(half.bit_length() - 3, 0) if close is None else None
        constraint = Constraint(config, output, tools, must_call, thought_chars)
        param = output.param if output and not must_call else "tools"
        _check_size(constraint.size(), self._max_chars, param)

        # Whatever the sampling settings, an answer must be able to go on, and to end.
        biases = {token: max(bias, -1e30) for token, bias in (requests[0].params.logit_bias or {}).items()}
        grammar, limit = constraint.grammar(markers), None if close is None else (half, close)
        constrained = []
        for own in requests:
            own.params.logit_bias, stops = biases, own.stop_tokens | self._inputs.defaults.end_tokens
            with_grammar = replace(own, grammar=grammar, grammar_prefix=prefix, thought_limit=limit, stop_tokens=stops)
            constrained.append(with_grammar)
        trial = Trial(constraint.grammar({}), prefix, param, request.tenant)
        return constrained, None if trial.digest in self._tried else trial

    def try_out(self, trial: Trial) -> None:
        """Raises if the grammar is invalid, too large or too slow. This can take seconds."""
        if trial.digest not in self._tried:
            self._sandbox.call(try_out, trial.grammar, trial.prefix, param=trial.param)
            if len(self._tried) >= _REMEMBERED_GRAMMARS:
                self._tried.clear()
            self._tried.add(trial.digest)
