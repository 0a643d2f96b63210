"""A request to generate, in the one form that Python, the command line and every HTTP protocol bring it to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from hotloop.sampling_params import SamplingParams

if TYPE_CHECKING:  # Jinja and llguidance are slow to import, and a plain prompt needs neither.
    from hotloop.chat.grammar import OutputFormat
    from hotloop.chat.messages import Conversation

Prompt: TypeAlias = str | Mapping[str, Any]


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call a tool, which one, and whether it may call several at once."""

    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    parallel: bool = True


@dataclass(frozen=True)
class GenerateRequest:
    """Either a conversation to answer or prompts to continue, and all that decides the answers."""

    conversation: "Conversation | None" = None
    prompts: Sequence[Prompt] = ()
    params: SamplingParams = field(default_factory=SamplingParams)
    output_format: "OutputFormat | None" = None
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    add_special_tokens: bool = True  # This applies to prompts. A chat template writes its own.
    include_reasoning: bool = True
    thinking_budget: int | None = None  # This limits the tokens of reasoning. With 0, it ends as soon as it begins.
    priority: int = 0
    cache_salt: str | None = None
    tenant: bytes = b""
