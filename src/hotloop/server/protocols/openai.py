"""What OpenAI's chat completions and completions share, with vLLM's additions to both."""

from typing import Any, ClassVar, TypeVar

from msgspec import Struct

from hotloop.core.errors import InputError
from hotloop.outputs import Logprobs
from hotloop.server.protocols.base import sse_data
from hotloop.server.protocols.errors import Json
from hotloop.server.protocols.generating import GeneratingProtocol
from hotloop.server.protocols.generation import GenerationBody
from hotloop.server.protocols.logprobs import Scored, ScoredText, likeliest


class StreamOptions(Struct):
    """Which chunks of a stream report usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def shared_fields(body: Any) -> Json:
    """Checks the fields that chat completions and completions share, and returns them as sampling settings."""
    if body.best_of not in (None, body.n):
        raise InputError("best_of is not supported unless it equals n; leave it out", "best_of")
    if body.stream and body.prompt_logprobs is not None:
        raise InputError("a stream has no place for prompt_logprobs; leave one of them out", "prompt_logprobs")
    return {"n": body.n, "prompt_logprobs": body.prompt_logprobs}


B = TypeVar("B", bound=GenerationBody)


class OpenAIProtocol(GeneratingProtocol[B]):
    """A protocol whose answers hold a list of choices, and whose streams have unnamed events and end in `[DONE]`."""

    kinds: ClassVar[tuple[str, str]]  # These are the `object` of a whole answer and of a chunk.
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stream_options = getattr(self.body, "stream_options", None) or StreamOptions()
        self._scores: dict[int, ScoredText] = {}  # These are keyed by choice, if logprobs are asked for.
        self.returns_ids: bool = getattr(self.body, "return_token_ids", False)

    @classmethod
    def encode_event(cls, event: Json) -> bytes:
        return sse_data(event)

    def add_scores(self, position: int, index: int) -> ScoredText:
        """Takes the logprobs of a choice's latest delta, and returns all that the choice has yet to send."""
        if index not in self._scores:
            self._scores[index] = ScoredText(self.model.tokenizer, self.requests[position])
        self._scores[index].add(self.choices[index].last)
        return self._scores[index]

    def token_name(self, token: int, text: str) -> str:
        """Returns what stands for a token in logprobs."""
        return f"token_id:{token}" if getattr(self.body, "return_tokens_as_token_ids", False) else text

    def token_logprob(self, scored: Scored) -> Json:
        """Returns a token's logprobs in the form of chat completions."""
        share, entry = scored
        assert entry

        def described(token: int, text: str, data: bytes) -> Json:
            return {
                "id": token,
                "token": self.token_name(token, text),
                "logprob": entry[token].logprob,
                "bytes": [*data],
            }

        own = described(share.token, share.text, share.data)
        top = [
            own if token == share.token else described(token, value.decoded_token, self._bytes_of(token))
            for token, value in likeliest(entry)[: self.params.logprobs]
        ]
        return own | {"top_logprobs": top}

    def _bytes_of(self, token: int) -> bytes:
        return self.model.tokenizer.token_bytes(token)

    def prompt_details(self, position: int) -> Json:
        """Returns a prompt's ids and logprobs in vLLM's form, as far as they were asked for."""
        details: Json = {"prompt_token_ids": self.requests[position].tokens} if self.returns_ids else {}
        if (count := getattr(self.body, "prompt_logprobs", None)) is not None:
            entries, tokens = self.generation.prompts[position].logprobs or [], self.requests[position].tokens
            details["prompt_logprobs"] = [
                own and _top(own, token, count) for own, token in zip(entries, tokens, strict=True)
            ]
        return details

    def timings(self) -> Json:
        """Returns llama-server's figures for the choices that have ended. The wait in the queue is left out."""
        metrics, cached = self.generation.metrics.values(), self.generation.num_cached_tokens
        first = min(own.first_token_ts for own in metrics)
        stages = {
            "prompt": (self.prompt_tokens - cached, first - min(own.scheduled_ts for own in metrics), 0),
            # A choice's first token comes with its prompt.
            "predicted": (self.generated_tokens, max(own.last_token_ts for own in metrics) - first, len(self.choices)),
        }
        timings: Json = {"cache_n": cached}
        for stage, (count, seconds, untimed) in stages.items():
            speed = max(count - untimed, 0) / seconds if seconds > 0 else 0.0
            figures = {"n": count, "ms": 1000 * seconds, "per_token_ms": speed and 1000 / speed, "per_second": speed}
            timings |= {f"{stage}_{name}": round(figure, 3) for name, figure in figures.items()}
        return timings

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
            "completion_tokens_details": {"reasoning_tokens": sum(c.reasoning_tokens for c in self.choices.values())},
        }
        return self._wrapped(choices) | {"usage": usage}

    def whole(self, choices: list[Json]) -> Json:
        return self.with_usage(choices) | {"timings": self.timings()}

    def chunk(self, choice: Json) -> Json:
        chunk = self.with_usage([choice]) if self._stream_options.continuous_usage_stats else self._wrapped([choice])
        return chunk | {"timings": self.timings()} if choice["finish_reason"] and self.generation.metrics else chunk

    def closing(self) -> list[Json]:
        return [self.whole([])] if self._stream_options.include_usage else []


def _top(entry: Logprobs, actual: int, count: int) -> Logprobs:
    return {actual: entry[actual]} | dict(likeliest(entry)[:count])
