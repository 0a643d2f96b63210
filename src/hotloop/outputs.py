"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """Taken from the model's own logits, before any bias, penalty, filter or temperature. The likeliest has rank 1."""

    logprob: float
    rank: int
    decoded_token: str


Logprobs: TypeAlias = dict[int, Logprob]  # for one position: the actual token first, then the likeliest


@dataclass(slots=True)
class CompletionOutput:
    """One choice of a request. From `LLM.stream`, it holds only what is new since that choice's previous piece."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop string or stop token, or what the error was

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True))


@dataclass(slots=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int = field(default=0, compare=False)  # the same request gives an equal result, cached or not
