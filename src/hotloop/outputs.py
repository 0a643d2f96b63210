"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "error"]
DAMAGED = "the model's logits are NaN or infinite; its weights or config may be damaged"


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability under the model's own logits, before any bias, penalty, filter or temperature."""

    logprob: float
    rank: int  # The likeliest token has rank 1.
    decoded_token: str


Logprobs: TypeAlias = dict[int, Logprob]  # For one position, this holds the actual token and then the likeliest ones.


@dataclass(frozen=True, slots=True)
class FunctionCall:
    """The function that a model calls, with its arguments as JSON text."""

    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call in OpenAI's form. It can go back into the `tool_calls` of an assistant message as it is."""

    id: str = field(compare=False)
    function: FunctionCall
    type: Literal["function"] = "function"


@dataclass(slots=True)
class CompletionOutput:
    """One choice of a request. In a stream, it holds only what is new since that choice's previous piece.

    `text` is what the model wrote. In a chat, `content`, `reasoning` and `tool_calls` are parsed from that.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # This is the stop string, the stop token or the cause of the error.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True))


@dataclass(slots=True)
class RequestMetrics:
    """When a request reached each stage. The fields that end in `_ts` are readings of `time.monotonic`."""

    arrival_time: float  # This is a reading of `time.time`.
    queued_ts: float
    scheduled_ts: float
    first_token_ts: float
    last_token_ts: float
    num_generation_tokens: int

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts - self.queued_ts


@dataclass(slots=True)
class RequestOutput:
    """The result of one prompt, with an entry in `outputs` for each choice."""

    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    # A request gives an equal result whenever it runs, and whether or not its prompt was cached.
    num_cached_tokens: int = field(default=0, compare=False)
    request_id: str = field(default="", compare=False)
    metrics: RequestMetrics | None = field(default=None, compare=False)
    finished: bool = True
