"""How texts are prepared for an embedder, a reranker or a classifier, and what is done to the results."""

from dataclasses import dataclass
from typing import Literal

from hotloop.core import checks
from hotloop.core.arguments import checks_arguments
from hotloop.core.errors import InputError

_MAX_INSTRUCTION_CHARS = 1 << 14  # It is tokenised again with every text.


@checks_arguments()
@dataclass(kw_only=True)
class PoolingParams:
    """The settings of `embed`, `score` and `classify`. Where one is None, the model's own files decide."""

    dimensions: int | None = None  # A vector is cut to so many, before it is normalised.
    use_activation: bool | None = None  # This normalises vectors, and turns scores into probabilities.
    truncate_prompt_tokens: int | None = None  # A longer text is cut to so many. -1 is the model's limit.
    truncation_side: Literal["left", "right"] = "right"  # The text loses its tokens at this end.
    prompt_name: str | None = None  # This picks one of the prompts that the model's files list.
    instruction: str | None = None  # This is a prompt of the caller's own.

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
        if self.use_activation is not None:
            checks.flag("use_activation", self.use_activation)
        if self.truncate_prompt_tokens is not None:
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, -1)
        checks.choice("truncation_side", self.truncation_side, ("left", "right"))
        for name in "prompt_name", "instruction":
            if getattr(self, name) is not None:
                checks.text(name, getattr(self, name))
        if len(self.instruction or "") > _MAX_INSTRUCTION_CHARS:
            raise InputError(f"instruction has over {_MAX_INSTRUCTION_CHARS} characters; shorten it", "instruction")
        if self.prompt_name is not None and self.instruction is not None:
            raise InputError("prompt_name and instruction both choose the prompt; keep one", "instruction")
