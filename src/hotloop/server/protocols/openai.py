"""What OpenAI's chat completions and completions share, with vLLM's additions to both."""

from typing import Any, ClassVar, TypeVar

from msgspec import Struct

from hotloop.core.errors import InputError
from hotloop.server.protocols.base import Protocol, sse_data
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.generation import GenerationBody
from hotloop.server.protocols.logprobs import ScoredText


class StreamOptions(Struct):
    """Which chunks of a stream report usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def choices_of(n: int, best_of: int | None) -> int:
    """Returns the number of choices, and refuses a `best_of` that asks for more."""
    if best_of not in (None, n):
        raise InputError("best_of is not supported unless it equals n; leave it out", "best_of")
    return n


B = TypeVar("B", bound=GenerationBody)


class OpenAIProtocol(Protocol[B]):
    """A protocol whose answers hold a list of choices, and whose streams have unnamed events and end in `[DONE]`."""

    kinds: ClassVar[tuple[str, str]]  # These are the `object` of a whole answer and of a chunk.
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stream_options = getattr(self.body, "stream_options", None) or StreamOptions()
        self._scores: dict[int, ScoredText] = {}  # These are keyed by choice, if logprobs are asked for.

    @classmethod
    def encode_event(cls, event: Json) -> bytes:
        return sse_data(event)

    def add_scores(self, position: int, index: int) -> ScoredText:
        """Takes the logprobs of a choice's latest delta, and returns all that the choice has yet to send."""
        if index not in self._scores:
            self._scores[index] = ScoredText(self.model.tokenizer, self.requests[position])
        self._scores[index].add(self.choices[index].last)
        return self._scores[index]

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
        return self.with_usage([choice]) if self._stream_options.continuous_usage_stats else self._wrapped([choice])

    def closing(self) -> list[Json]:
        return [self.with_usage([])] if self._stream_options.include_usage else []
