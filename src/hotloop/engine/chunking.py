"""Chunked prefill: how many tokens of each prompt go into a step.

A step's time is bounded through its work. One unit of work is a token with no history. A token costs more the longer
its history is, because it attends to all of it.
"""

import math

from hotloop.engine.sequence import Sequence

# While someone waits for the step's tokens, prompts add 128 units of work to it. A slow machine goes down to 32 to
# stay near a quarter of a second, and a fast one goes up for as long as the step is too quick to be noticed.
_SHARED_WORK, _SHARED_SECONDS, _UNNOTICED_SECONDS = (32, 128), 0.25, 0.02
_SHARED_MIN_TOKENS = 16
# Otherwise only a chunk with a very long history is cut, so that a request that arrives meanwhile can start soon.
_ALONE_WORK_PER_TOKEN, _ALONE_SECONDS, _ALONE_MIN_TOKENS = 4, 2.0, 128


def is_short(tokens: int, longest: int) -> bool:
    """Tells whether a prompt with so many tokens left may pass one that has `longest` left."""
    return 2 * tokens <= longest


class Chunker:
    """Cuts prompts into chunks, so that no step holds up a stream for long."""

    def __init__(self, max_tokens: int, even_keys: float = math.inf) -> None:
        """After a history of `even_keys` tokens, a token's attention takes as long as its matmuls."""
        self._max_tokens, self._even_keys = max_tokens, even_keys
        self._unit_seconds = math.inf  # No unit of work has taken less than this.

    def work(self, position: int, tokens: int) -> float:
        return tokens * (1 + (position + tokens / 2) / self._even_keys)

    def timed(self, seconds: float, work: float) -> None:
        self._unit_seconds = min(self._unit_seconds, max(seconds, 1e-9) / work)

    def chunks(self, prompts: list[list[Sequence]], decoding: list[Sequence]) -> dict[Sequence, int]:
        """Shares out what the decoding sequences leave of a step. `prompts` has a list for each tenant, in order."""
        room, listed = self._max_tokens - len(decoding), [sequence for own in prompts for sequence in own]
        if room <= 0:
            return {}
        work, min_tokens = self._bound(listed, decoding)
        # The budget is counted in the tokens that fit. One whose work is above its share of the bound counts as more.
        prices = {}
        for sequence in listed:
            each = self.work(sequence.blocks.num_computed_tokens, tokens := min(sequence.wanted, room)) / tokens
            prices[sequence] = max(1.0, room * min(each / work, 1 / min_tokens))

        chunks: dict[Sequence, int] = {}
        budget, by_need = float(room), sorted(prompts, key=lambda own: sum(s.wanted * prices[s] for s in own))
        for served, own in enumerate(by_need):  # What a tenant does not need of its equal share goes to the others.
            share = budget / (len(by_need) - served)
            peers = [sequence for sequence in own if sequence.request.priority == own[0].request.priority]
            longest = max(sequence.wanted for sequence in peers)
            short = sorted((s for s in peers if is_short(s.wanted, longest)), key=lambda s: s.wanted)
            spent = _spend(share / 2, short, prices, chunks)
            spent += _spend(max(share - spent, prices[own[0]]), own, prices, chunks)
            budget -= spent
        return chunks

    def _bound(self, prompts: list[Sequence], decoding: list[Sequence]) -> tuple[float, int]:
        """Returns the work that prompts may add to the step, and how many tokens they get whatever those cost."""
        min_work, max_work = _SHARED_WORK
        everyone = decoding + prompts
        if len(everyone) > 1 and any(s.state.interactive and s.wanted <= max_work for s in everyone):
            work = min(max(min_work, _SHARED_SECONDS / self._unit_seconds), max_work)
            decode = sum(self.work(sequence.blocks.num_computed_tokens, 1) for sequence in decoding)
            return max(work, decode, _UNNOTICED_SECONDS / self._unit_seconds), _SHARED_MIN_TOKENS
        return max(_ALONE_WORK_PER_TOKEN * self._max_tokens, _ALONE_SECONDS / self._unit_seconds), _ALONE_MIN_TOKENS


def _spend(budget: float, prompts: list[Sequence], prices: dict[Sequence, float], chunks: dict[Sequence, int]) -> float:
    """Lengthens the prompts' chunks in order, for as long as the budget lasts. Returns what that has cost."""
    left = budget
    for sequence in prompts:
        if count := min(sequence.wanted - chunks.get(sequence, 0), int(max(left, 0) / prices[sequence])):
            chunks[sequence] = chunks.get(sequence, 0) + count
            left -= count * prices[sequence]
    return budget - left
