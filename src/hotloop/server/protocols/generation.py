"""The fields that every protocol's generating route takes beyond the sampling ones: limits and output formats."""

import secrets
from typing import Any, Literal

import msgspec
from msgspec import Struct

from hotloop.chat.grammar import OutputFormat
from hotloop.config import RequestLimits
from hotloop.core.errors import InputError
from hotloop.core.nesting import check_nesting
from hotloop.server.protocols.body import Body
from hotloop.server.protocols.errors import Json

ANY_OBJECT = {"type": "object"}
_MAX_SCHEMA_TEXT = 1 << 22  # that is parsed at all; --max-schema-chars applies after that
_LLAMA_RANDOM_SEED = 2**32 - 1  # -1 as llama-server stores and reports it, so its clients send it back


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where the Responses API and llama-server have it

    def shape(self, param: str) -> OutputFormat | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise InputError(f"{param} of type json_schema needs a schema", param)
        return None if self.type == "text" else OutputFormat("json", ANY_OBJECT if schema is None else schema, param)


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None


class TextOptions(Struct):
    format: ResponseFormat | None = None


class OutputConfig(Struct):
    format: ResponseFormat | None = None
    effort: str | None = None


class GenerationBody(Body, kw_only=True):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    cache_prompt: bool = True
    repeat_last_n: int = -1
    response_format: ResponseFormat | None = None
    text: TextOptions | str | None = None  # as a string, it is the prompt of SGLang's own route
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None

    def settle(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.seed == _LLAMA_RANDOM_SEED:
            self.seed = None
        if not self.cache_prompt:  # nothing is cached under a new salt
            self.cache_salt = secrets.token_hex(16)
        penalised = self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        if penalised and self.repeat_last_n != -1:
            fault = f"repeat_last_n of {self.repeat_last_n} is not supported, since penalties have no window"
            raise InputError(f"{fault}; leave it out, or set it to -1", "repeat_last_n")

    def shape(self) -> OutputFormat | None:
        new, name = self.structured_outputs or StructuredOutputs(), "structured_outputs"
        formats = {
            "response_format": self.response_format,
            "text": self.text.format if isinstance(self.text, TextOptions) else None,
            "output_config": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        schemas = [(new.json, name), (self.guided_json, "guided_json"), (self.json_schema, "json_schema")]
        asked = [
            *(format.shape(param) for param, format in formats.items() if format),
            *(_json(*given) for given in [*schemas, (ANY_OBJECT if new.json_object else None, name)]),
            *(
                _regex(*given)
                for given in [(new.regex, name), (self.guided_regex, "guided_regex"), (self.regex, "regex")]
            ),
            *(_choice(*given) for given in [(new.choice, name), (self.guided_choice, "guided_choice")]),
        ]
        shapes = [shape for shape in asked if shape]
        if any((shape.kind, shape.value) != (shapes[0].kind, shapes[0].value) for shape in shapes):
            raise InputError("the request asks for more than one output format; keep one", shapes[0].param)
        return shapes[0] if shapes else None


def _json(schema: Json | str | None, param: str) -> OutputFormat | None:
    if isinstance(schema, str) and len(schema) > _MAX_SCHEMA_TEXT:
        raise InputError(f"{param} holds {len(schema)} characters, and the limit is {_MAX_SCHEMA_TEXT}", param)
    try:
        if isinstance(schema, str):
            check_nesting(schema.encode(), RequestLimits.max_json_depth)
        value = msgspec.json.decode(schema) if isinstance(schema, str) else schema
    except ValueError:
        value = None
    if schema is not None and not isinstance(value, dict):
        raise InputError(f"{param} must hold a JSON schema, as an object or as its text", param)
    return None if schema is None else OutputFormat("json", value, param)


def _regex(pattern: str | None, param: str) -> OutputFormat | None:
    if pattern == "":
        raise InputError(f"{param} holds an empty regex", param)
    return OutputFormat("regex", pattern, param) if pattern else None


def _choice(texts: list[str] | None, param: str) -> OutputFormat | None:
    if texts is not None and not (texts and all(texts)):
        raise InputError(f"{param} needs at least one choice, and no empty one", param)
    return OutputFormat("choice", texts, param) if texts else None
