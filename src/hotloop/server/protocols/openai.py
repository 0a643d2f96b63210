"""What OpenAI's chat completions and completions share, with vLLM's additions to both."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from msgspec import Struct

from hotloop.core.errors import InputError
from hotloop.core.nesting import check_nesting
from hotloop.core.outputs import Logprob, Logprobs
from hotloop.core.settings import Limits
from hotloop.server.call import Call
from hotloop.server.errors import Json
from hotloop.server.job import Body
from hotloop.text.grammar import Shape

ANY_OBJECT = {"type": "object"}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # where the Responses API and llama-server have it

    def shape(self, param: str) -> Shape | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if self.type == "json_schema" and schema is None:
            raise InputError(f"{param} of type json_schema needs a schema", param)
        return None if self.type == "text" else Shape("json", ANY_OBJECT if schema is None else schema, param)


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: None = None
    whitespace_pattern: None = None
    structural_tag: None = None


class CompletionsBody(Body, kw_only=True):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int = 1
    best_of: int | None = None
    stop: str | list[str] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def __post_init__(self) -> None:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported; leave it out")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def shape(self) -> Shape | None:
        new, name = self.structured_outputs or StructuredOutputs(), "structured_outputs"
        asked = [
            self.response_format and self.response_format.shape("response_format"),
            *(_json(*given) for given in [(new.json, name), (self.guided_json, "guided_json")]),
            _json(ANY_OBJECT if new.json_object else None, name),
            *(_regex(*given) for given in [(new.regex, name), (self.guided_regex, "guided_regex")]),
            *(_choice(*given) for given in [(new.choice, name), (self.guided_choice, "guided_choice")]),
        ]
        shapes = [shape for shape in asked if shape]
        if len(shapes) > 1:
            raise InputError("the request asks for more than one output format; keep one", shapes[0].param)
        return shapes[0] if shapes else None


def _json(schema: Json | str | None, param: str) -> Shape | None:
    try:
        if isinstance(schema, str):
            check_nesting(schema.encode(), Limits.max_json_depth)
        value = json.loads(schema) if isinstance(schema, str) else schema
    except ValueError:
        value = None
    if schema is not None and not isinstance(value, dict):
        raise InputError(f"{param} must hold a JSON schema, as an object or as its text", param)
    return None if schema is None else Shape("json", value, param)


def _regex(pattern: str | None, param: str) -> Shape | None:
    if pattern == "":
        raise InputError(f"{param} holds an empty regex", param)
    return Shape("regex", pattern, param) if pattern else None


def _choice(texts: list[str] | None, param: str) -> Shape | None:
    if texts is not None and not (texts and all(texts)):
        raise InputError(f"{param} needs at least one choice, and no empty one", param)
    return Shape("choice", texts, param) if texts else None


B = TypeVar("B", bound=CompletionsBody)


class CompletionsCall(Call[B]):
    kinds: ClassVar[tuple[str, str]]  # the object's, plain and streamed
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        "suffix": [""],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "use_beam_search": [False],
        "bad_words": [[]],
        "return_token_ids": [False],
        "return_tokens_as_token_ids": [False],
        **dict.fromkeys(["audio", "web_search_options", "prompt_logprobs", "chat_template", "prompt_embeds"], ()),
        **dict.fromkeys(
            ["grammar", "json_schema", "guided_grammar", "guided_whitespace_pattern", "structural_tag"], ()
        ),
        **dict.fromkeys(["allowed_token_ids", "truncate_prompt_tokens"], ()),
    }

    def _wrapped(self, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.kinds[self.body.stream],
            "created": self.created,
            "model": self.name,
            "system_fingerprint": self.model.fingerprint,
            "choices": choices,
        }

    def with_usage(self, choices: list[Json]) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        return self._wrapped(choices) | {"usage": usage}

    def chunk(self, choice: Json) -> Json:
        options = self.body.stream_options
        return self.with_usage([choice]) if options and options.continuous_usage_stats else self._wrapped([choice])

    def closing(self) -> list[Json]:
        options = self.body.stream_options
        return [self.with_usage([])] if options and options.include_usage else []


def likeliest(entry: Logprobs) -> list[Logprob]:
    return sorted(entry.values(), key=lambda value: value.rank)
