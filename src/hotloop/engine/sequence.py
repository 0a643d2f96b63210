"""One choice of a request as the scheduler sees it: what it adds to a step, and what it takes from one."""

from array import array
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

from hotloop.abi.batch import Batch, Failure, Sampled
from hotloop.config import SCORED_ROWS
from hotloop.engine.logit_adjustments import LogitAdjustments, forcing
from hotloop.engine.output_processor import OutputProcessor, logprob_entry
from hotloop.engine.request import Request
from hotloop.kv.manager import KVCacheManager
from hotloop.outputs import CompletionOutput
from hotloop.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from hotloop.structured_output.matcher import GrammarMatcher

MIN_TURN_TOKENS = 64  # that a sequence generates before it yields to a tenant that has nothing running

DAMAGED = "the model's logits are NaN or infinite; its weights or config may be damaged"
_FAILURES: dict[int, str] = {
    Failure.NOT_FINITE: DAMAGED,
    Failure.NOTHING_ALLOWED: "logit_bias and min_tokens leave no token to choose",
}


class Sequence:
    def __init__(
        self,
        request: Request,
        index: int,
        arrival: int,
        tokenizer: Tokenizer,
        manager: KVCacheManager,
        matcher: "Callable[[Request], GrammarMatcher] | None",
        short_context: int | None,
    ) -> None:
        self.request, self.index, self._tokenizer = request, index, tokenizer
        self.sort_key = request.priority, arrival, index
        earlier = [piece.token_ids[0] for piece in request.pieces if piece.index == index]  # after a restart
        self._allocator, self.short_context = manager, short_context
        self.renew_blocks(array("i", request.tokens + earlier))
        self._scores = request.prompt_logprobs if index == 0 else None
        self.matcher = matcher(request) if matcher and request.grammar else None
        self._rules = rules if (rules := request.token_rules) and rules.varies else None
        self.finished = False
        self.uncached_tokens = 0  # that it expects to compute, while it waits
        self._turn_end = 0
        self.num_lookahead_tokens = int(self.matcher is not None)  # a token whose mask comes late is computed again
        # Unless all KV is kept, its other choices can fork only while it waits before its prompt's last token.
        self._pause = len(request.tokens) - 1 if index + 1 < request.params.n and not manager.keeps_all else -1

    def renew_blocks(self, tokens: "array[int]") -> None:
        """Long RoPE gives the same tokens other KV in a long sequence, so such a one has blocks of its own."""
        self.long_rope = self.short_context is not None and len(tokens) > self.short_context
        salt = self.request.salt + (b"long RoPE" if self.long_rope else b"")
        self.blocks = self._allocator.new_sequence(tokens, salt, self.request.tenant)

    @property
    def has_outgrown_rope(self) -> bool:
        return self.short_context is not None and not self.long_rope and len(self.blocks.tokens) > self.short_context

    @cached_property
    def _output(self) -> OutputProcessor:
        """Made late, so that a sequence costs little while it waits."""
        answer = OutputProcessor(self.request, self.index, self._tokenizer)
        for token in self.blocks.tokens[len(self.request.tokens) :]:
            answer.push(Sampled(token))
        return answer

    @property
    def cache_limit(self) -> int | None:
        """While prompt logprobs are due, the first row whose logits they need. It must be computed, cached or not."""
        scores = self._scores
        return None if scores is None or len(scores) == len(self.request.tokens) else len(scores) - 1

    @property
    def wanted(self) -> int:
        """The most tokens that it could add to a step."""
        count = len(self.blocks.tokens) - self.blocks.num_computed_tokens
        return count if self._scores is None or self.cache_limit is None else min(count, SCORED_ROWS)

    @property
    def is_paused(self) -> bool:
        return self.blocks.num_computed_tokens == self._pause

    @property
    def is_decoding(self) -> bool:
        return self.blocks.num_computed_tokens + 1 == len(self.blocks.tokens)

    def begin_turn(self, tokens: int | None = None) -> None:
        """By default, a turn lasts about as long as it would take to compute the sequence again."""
        length = len(self.blocks.tokens)
        self._turn_end = length + (max(MIN_TURN_TOKENS, length // 8) if tokens is None else tokens)

    @property
    def turn_left(self) -> int:
        return self._turn_end - len(self.blocks.tokens)

    @property
    def max_draft_tokens(self) -> int:
        """Guesses stop short of the answer's last token, of a change of RoPE, and of any token that may be forced."""
        left, budget = self.request.max_tokens - self._output.generated - 1, self._output.budget
        if self.short_context and not self.long_rope:
            left = min(left, self.short_context - len(self.blocks.tokens))
        return left if not budget or budget.free_tokens is None else min(left, budget.free_tokens)

    @property
    def choice(self) -> bytes:
        return self._output.choice

    def join(self, batch: Batch, most: int, draft_tokens: list[int]) -> tuple[int, list[int]]:
        """Adds up to `most` of its uncomputed tokens, and then the guesses. Returns how many, and which guesses.

        The caller has seen to slots, tokens and samples for the guesses.
        """
        seq_blocks, answer, params, matcher = self.blocks, self._output, self.request.params, self.matcher
        tokens, start = seq_blocks.tokens, seq_blocks.num_computed_tokens
        unscored = None if self._scores is None else self.cache_limit
        sample_room = batch.capacity.samples - batch.sample_count
        count = min(most, len(tokens) - start, seq_blocks.reserved - start, batch.capacity.tokens - len(batch.tokens))
        if start < self._pause:
            count = min(count, self._pause - start)
        if unscored is not None:
            count = min(count, sample_room, SCORED_ROWS)
        if matcher and start + count == len(tokens):
            if not matcher.prepare(tokens, len(self.request.tokens), draft_tokens, params.min_tokens):
                count -= 1  # its last token waits for a later step
            draft_tokens = matcher.allowed_drafts(draft_tokens)
        entries = self._entries(answer.adjustments, ())
        if answer.budget and (forced := answer.budget.forced) is not None:
            entries = forcing(forced)
        if not (count > 0 and sample_room) or (entries and len(entries) > batch.adjustment_room):
            return 0, []

        end, each = start + count, [entries]
        added = tokens[start:end]
        if draft_tokens:
            each += self._adjustments_after(draft_tokens, batch.adjustment_room - len(entries))
            added.extend(draft_tokens := draft_tokens[: len(each) - 1])
        row = seq_blocks.join(batch, added, start, self.num_lookahead_tokens + len(draft_tokens))
        if self.long_rope:
            batch.use_long_rope(row)
        if unscored is not None:
            for position in range(max(start, unscored), min(end, len(tokens) - 1)):
                batch.add_sample(
                    row + position - start, logprobs=params.prompt_logprobs or 0, target=tokens[position + 1]
                )
        for ahead, entries in enumerate(each if end == len(tokens) else ()):
            mask = len(batch.masks) if matcher else -1
            batch.add_sample(row + count - 1 + ahead, end + ahead, answer.choice, answer.logprobs, entries, -1, mask)
            if matcher:
                batch.masks.append(partial(matcher.collect, ahead))
        return count, draft_tokens

    def _entries(self, adjustments: LogitAdjustments, draft_tokens: Collection[int]) -> "array[int]":
        """Returns the changes to the logits of the draw that follows the sequence's tokens and these guesses."""
        length = self._output.generated + len(draft_tokens)
        if self._rules and (
            biases := self._rules.after(self.blocks.tokens + array("i", draft_tokens), is_first=not length)
        ):
            adjustments = adjustments.with_biases(biases)
        return adjustments.entries(ban_stops=length < self.request.params.min_tokens and not self.matcher)

    def _adjustments_after(self, draft_tokens: list[int], room: int) -> "Iterator[array[int]]":
        """For the draw after each guess, as far as there is room."""
        adjustments = self._output.adjustments
        for length, guess in enumerate(draft_tokens, 1):
            adjustments = adjustments.after(guess)
            entries = self._entries(adjustments, draft_tokens[:length])
            if (room := room - len(entries)) < 0:
                return
            yield entries

    def advance(self, samples: list[Sampled]) -> None:
        """Takes its samples from a step, once the step's tokens are committed."""
        tokens = self.blocks.tokens
        drawn = samples.pop() if self.blocks.num_computed_tokens == len(tokens) else None
        for sample in samples:
            if sample.token < 0:
                drawn = sample
            elif self._scores is not None:
                self._scores.append(logprob_entry(sample, self._tokenizer))
        if drawn is None:
            return
        if drawn.token < 0:
            self.fail((self.matcher and self.matcher.fault) or _FAILURES[drawn.token])
        else:
            piece = self._output.push(drawn)
            tokens.append(drawn.token)
            self.finished = piece.finish_reason is not None
            self.request.pieces.append(piece)

    def fail(self, cause: str) -> None:
        logprobs = self.request.params.logprobs
        self.request.pieces.append(
            CompletionOutput(self.index, "", [], None if logprobs is None else [], "error", cause)
        )
        self.finished = True
