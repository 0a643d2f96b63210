"""What OpenAI's chat completions and completions share, with vLLM's additions to both."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar, TypeVar

from msgspec import Struct

from hotloop.core.errors import InputError
from hotloop.server.protocols.base import Protocol, sse_data
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.generation import GenerationBody
from hotloop.server.protocols.logprobs import ScoredText


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def choices_of(n: int, best_of: int | None) -> int:
    if best_of not in (None, n):
        raise InputError("best_of is not supported unless it equals n; leave it out", "best_of")
    return n


B = TypeVar("B", bound=GenerationBody)


class OpenAIProtocol(Protocol[B]):
    kinds: ClassVar[tuple[str, str]]  # the object's, plain and streamed
    end_of_stream = b"data: [DONE]\n\n"

    @classmethod
    def encode_event(cls, event: Json) -> bytes:
        return sse_data(event)

    @property
    @abstractmethod
    def stream_options(self) -> StreamOptions | None: ...

    @cached_property
    def scored(self) -> dict[int, ScoredText]:
        """By choice, if logprobs are asked for."""
        return {}

    def add_scores(self, position: int, index: int) -> ScoredText:
        """Takes the logprobs of a choice's latest piece."""
        if index not in self.scored:
            self.scored[index] = ScoredText(self.model.tokenizer, self.requests[position])
        self.scored[index].add(self.choices[index].last)
        return self.scored[index]

    def _wrapped(self, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": self.kinds[self.body.stream],
            "created": self.created,
            "model": self.model.name,
            "system_fingerprint": self.model.fingerprint,
            "choices": choices,
        }

    def with_usage(self, choices: list[Json]) -> Json:
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self.generation.num_cached_tokens},
        }
        return self._wrapped(choices) | {"usage": usage}

    def chunk(self, choice: Json) -> Json:
        options = self.stream_options
        return self.with_usage([choice]) if options and options.continuous_usage_stats else self._wrapped([choice])

    def closing(self) -> list[Json]:
        options = self.stream_options
        return [self.with_usage([])] if options and options.include_usage else []
