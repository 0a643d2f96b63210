"""Ends a choice's reasoning at its budget, by making the model write the marker that closes it."""

from hotloop.chat.reasoning import Reasoning, ReasoningTracker
from hotloop.tokenizer.tokenizer import Tokenizer


class ThinkingBudget:
    """Counts one choice's reasoning tokens, and forces the closing marker once `budget` of them have come."""

    def __init__(self, reasoning: Reasoning, budget: int, tokenizer: Tokenizer) -> None:
        self._tracker, self._left = ReasoningTracker(reasoning), budget
        single = tokenizer.token_id(close := reasoning.format.close)
        self._close = tokenizer.encode(close, add_special_tokens=False) if single is None else [single]
        self._written = 0  # tokens of the marker

    @property
    def forced(self) -> int | None:
        """The token that must come next, if any."""
        return self._close[self._written] if self._tracker.is_thinking and not self._left else None

    @property
    def free_tokens(self) -> int | None:
        """How many more tokens can come before one may be forced. None is any number."""
        return None if self._tracker.is_over else max(self._left - 1, 0)

    def push(self, token: int, text: str) -> None:
        """Takes the choice's next token, with its text even if it is a special token."""
        self._written = (self._written + 1) % len(self._close) if token == self.forced else 0
        if self._tracker.is_thinking and self._left:
            self._left -= 1
        self._tracker.push(text)
