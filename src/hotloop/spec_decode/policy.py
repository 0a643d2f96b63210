"""Decides how many tokens to guess for each sequence: as many as raise the tokens per second that can be expected."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from hotloop.config import MAX_DRAFT_TOKENS
from hotloop.engine.sequence import Sequence

_CHEAP_TOKENS = 4  # about as many are computed while the weights are read, and each adds half of its time
_WITH_LOGITS = 1.2  # a draft costs more than a prompt's token, which gets none
_SUREST = 0.9  # if only a surer guess could pay, none is looked for
_FADING = 0.995  # of a drafter's cost in each step without it, so that one slow moment cannot rule it out for good


def _weight(tokens: int) -> float:
    """What a step's tokens add to its time, in the time of one among many."""
    return tokens - min(tokens, _CHEAP_TOKENS) / 2


class Proposer(Protocol):
    token_seconds: float  # its own cost for each guess

    def acceptance_rates(self, sequence: Sequence) -> Iterator[float]:
        """For each further guess, that it is right if those before it are."""

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Follows `chances`. It may give fewer."""

    def forget(self, sequence: Sequence | None) -> None:
        """None is all of them."""

    def reset(self, tenant: bytes | None) -> None:
        """Forgets what it has cached of a tenant that has nothing running, or of all tenants."""


class Speculation:
    def __init__(self, proposer: Proposer, even_keys: float, read: Callable[[int], float] = lambda tokens: 1) -> None:
        """After `even_keys` tokens, a token's attention takes as long as its matmuls.

        `read` tells how the weights that a step reads grow with its tokens.
        """
        self.proposer, self._even_keys, self._read = proposer, even_keys, read
        self.drafts = self.drafted = self.accepted = 0
        self._shallow_seconds = self._token_seconds = math.inf  # of one token among many: with no history, and now
        self._plain_seconds = 0.0  # of a step with the present sequences and no drafts
        self._sequences = 0

    def timed(self, seconds: float, tokens: int, keys: int, drafted: int, decoding: int) -> None:
        """Takes note of a step, whose tokens saw that many earlier keys in all."""
        depth = 1 + keys / tokens / self._even_keys
        self._shallow_seconds = min(self._shallow_seconds, seconds / max(tokens, _CHEAP_TOKENS) * _WITH_LOGITS / depth)
        self._token_seconds = self._shallow_seconds * depth
        if not drafted:
            self.proposer.token_seconds *= _FADING
        if tokens == decoding + drafted:
            draft_tokens = (_weight(tokens) - _weight(decoding)) * self._token_seconds
            plain = max(
                (seconds - draft_tokens) * self._read(decoding) / self._read(tokens), seconds * decoding / tokens
            )
            fresh = decoding != self._sequences
            self._plain_seconds += (plain - self._plain_seconds) * (1 if fresh else 0.25)
            self._sequences = decoding

    def _cost(self, tokens: int) -> float:
        """Of one more guess in a step of that many tokens."""
        reading = (self._read(tokens + 1) - self._read(tokens)) / self._read(self._sequences) * self._plain_seconds
        return (_weight(tokens + 1) - _weight(tokens)) * self._token_seconds + reading + self.proposer.token_seconds

    def lengths(self, sequences: list[Sequence], room: int) -> dict[Sequence, int]:
        """For a step in which all of these decode. The likeliest guesses are taken first, for as long as they pay."""
        if len(sequences) != self._sequences:
            return {}
        expected, seconds = float(len(sequences)), self._plain_seconds
        if self._cost(len(sequences)) * expected > _SUREST * seconds:
            return {}
        counts: dict[Sequence, int] = {}
        chances = [self.proposer.acceptance_rates(sequence) for sequence in sequences]
        likeliest = sorted((-next(own, 0.0) * (sequences[n].max_draft_tokens > 0), n) for n, own in enumerate(chances))
        for tokens in range(len(sequences), len(sequences) + room):
            chance, index, cost = -likeliest[0][0], likeliest[0][1], self._cost(tokens)
            if chance * seconds <= cost * expected:
                break
            sequence = sequences[index]
            expected, seconds = expected + chance, seconds + cost
            counts[sequence] = counts.get(sequence, 0) + 1
            more = counts[sequence] < min(MAX_DRAFT_TOKENS, sequence.max_draft_tokens)
            heapq.heapreplace(likeliest, (-chance * next(chances[index], 0.0) if more else 0.0, index))
        return counts
