"""The fields that every protocol's generating route takes beyond the sampling ones: limits and output formats."""

import secrets
from typing import Any, Literal

from msgspec import Struct

from hotloop.chat.grammar import OutputFormat
from hotloop.core.errors import InputError
from hotloop.frontend.constraints import only_format, output_formats
from hotloop.sampling_params import StructuredOutputsParams
from hotloop.server.protocols.body import Body

_LLAMA_RANDOM_SEED = 2**32 - 1  # -1 as llama-server stores and reports it, so its clients send it back


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where the Responses API and llama-server have it

    def structured(self, param: str) -> StructuredOutputsParams:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise InputError(f"{param} of type json_schema needs a schema", param)
        if self.type == "text":
            return StructuredOutputsParams()
        return StructuredOutputsParams(json=schema, json_object=schema is None)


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
    structured_outputs: StructuredOutputsParams | None = None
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

    def asked_format(self) -> OutputFormat | None:
        """Returns the output format, in whichever of its many spellings it was asked for."""
        formats = {
            "response_format": self.response_format,
            "text": self.text.format if isinstance(self.text, TextOptions) else None,
            "output_config": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        asked = {param: format.structured(param) for param, format in formats.items() if format} | {
            "structured_outputs": self.structured_outputs or StructuredOutputsParams(),
            "guided_json": StructuredOutputsParams(json=self.guided_json),
            "json_schema": StructuredOutputsParams(json=self.json_schema),
            "guided_regex": StructuredOutputsParams(regex=self.guided_regex),
            "regex": StructuredOutputsParams(regex=self.regex),
            "guided_choice": StructuredOutputsParams(choice=self.guided_choice),
        }
        return only_format([format for param, own in asked.items() for format in output_formats(own, param)])
