"""Applies the fields of a generation config that ban or bias tokens, as transformers does."""

import math
from array import array
from dataclasses import dataclass
from typing import Any, Self

from hotloop.core.errors import brief
from hotloop.core.json_config import JsonConfig


@dataclass(frozen=True)
class TokenRules:
    """The bans and biases that a checkpoint puts on every request."""

    biases: list[tuple[list[int], float]]  # Each is for a sequence's last token, once the others have just come.
    banned_first: list[int]  # as an answer's first token
    unique_ngram: int  # No run of this many tokens may come twice. 0 is off.

    @classmethod
    def read(cls, config: JsonConfig, vocabulary: int, end_tokens: frozenset[int]) -> Self | None:
        """Returns the config's rules, or None if it has none."""

        def listed(name: str, given: Any) -> list[Any]:
            if not isinstance(given, list):
                config.fail(f"{name} must be a list, not {brief(given)}")
            return given

        def field(name: str) -> list[Any]:
            return listed(name, config.values[name]) if name in config else []

        def tokens(name: str, given: Any) -> list[int]:
            if not all(type(token) is int and token >= 0 for token in listed(name, given)):
                config.fail(f"{name} must hold token ids, not {brief(given)}")
            return list(given)

        biases = [([token], -math.inf) for token in tokens("suppress_tokens", field("suppress_tokens"))]
        words = [tokens("bad_words_ids", word) for word in field("bad_words_ids")]
        biases += [(word, -math.inf) for word in words if not (len(word) == 1 and word[0] in end_tokens)]
        for entry in field("sequence_bias"):
            if len(listed("sequence_bias", entry)) != 2 or type(entry[1]) not in (int, float) or math.isnan(entry[1]):
                config.fail(f"sequence_bias must hold pairs of token ids and a number, not {brief(entry)}")
            biases.append((tokens("sequence_bias", entry[0]), float(max(min(entry[1], 1e30), -math.inf))))
        first = tokens("begin_suppress_tokens", field("begin_suppress_tokens"))
        rules = cls(
            [(sequence, bias) for sequence, bias in biases if sequence and sequence[-1] < vocabulary],
            [token for token in first if token < vocabulary],
            config.get_int("no_repeat_ngram_size", 0, minimum=0),
        )
        return rules if rules.biases or rules.banned_first or rules.unique_ngram else None

    def constant(self) -> list[tuple[int, float]]:
        """Returns the biases that hold at every position."""
        return [(sequence[0], bias) for sequence, bias in self.biases if len(sequence) == 1]

    @property
    def varies(self) -> bool:
        """Whether any rule depends on the tokens so far."""
        return bool(self.banned_first or self.unique_ngram or any(len(sequence) > 1 for sequence, _ in self.biases))

    def after(self, tokens: "array[int]", is_first: bool) -> list[tuple[int, float]]:
        """Returns the biases that depend on the tokens so far, for the token that follows these."""
        banned = [*(self.banned_first if is_first else ()), *self._repeating(tokens)]
        longer = ((sequence, bias) for sequence, bias in self.biases if len(sequence) > 1)
        ending = [(own[-1], bias) for own, bias in longer if tokens[1 - len(own) :].tolist() == own[:-1]]
        return [(token, -math.inf) for token in banned] + ending

    def _repeating(self, tokens: "array[int]") -> set[int]:
        if not 0 < self.unique_ngram <= len(tokens):
            return set()
        start = tokens[len(tokens) + 1 - self.unique_ngram :]
        runs = range(len(tokens) - len(start))
        return {tokens[n + len(start)] for n in runs if tokens[n : n + len(start)] == start}
