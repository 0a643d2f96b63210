"""Follows a choice through its grammar, and works out on other threads which tokens may come next."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from hotloop.core.errors import CheckpointError, reason
from hotloop.core.json_config import Folder
from hotloop.core.sizes import ceil_div
from hotloop.structured_output.guard import Violation
from hotloop.structured_output.guard_masks import Cursors, GuardedSchema, GuardMasks, Vocabulary, with_probes
from hotloop.structured_output.lark import GUARDED
from hotloop.structured_output.trial import PARSER_LIMITS, TRIAL_STACK_BYTES, StackedPool, summary
from hotloop.tokenizer.tokenizer import read_tokenizer

MAX_DIGITS = 32  # in a row, in a JSON number: even one between 0 and 1 could go on for ever
SLOW_SECONDS = 2e-3
_DIGITS = b"0123456789"
_SPECIAL = b"\xff"  # llguidance puts this before a special token that a grammar asks for.
_NO_WAY_ON = "no value is left that keeps its uniqueItems, minProperties or multipleOf; loosen that keyword"


class _Compiled(NamedTuple):
    matcher: LLMatcher
    guarded: list[GuardedSchema]


class _Position(NamedTuple):
    """What a matcher knows of the answer so far, beyond what llguidance does."""

    digits: int = 0  # that the answer ends in
    cursors: Cursors = ()


class GrammarBackend:
    """Compiles grammars for one model's tokenizer with llguidance, and makes a matcher for each choice."""

    def __init__(self, folder: Folder, vocabulary: int, tokenizer_size: int, end_tokens: Collection[int]) -> None:
        """`tokenizer_size` may exceed `vocabulary`, since some tokenizers have ids that their model cannot write."""
        try:
            if not end_tokens:
                raise ValueError("it has no end token")
            text = read_tokenizer(folder)[1].lstrip()
            self.tokenizer = LLTokenizer(text, n_vocab=max(vocabulary, tokenizer_size), eos_token=sorted(end_tokens))
        except ValueError as error:
            raise CheckpointError(f"this model's tokenizer allows no structured output: {reason(error)}") from error
        self.mask_bytes = 4 * ceil_div(vocabulary, 32)
        self.ends = sum(1 << token for token in end_tokens)
        pieces = [self.tokenizer.decode_bytes([token]) for token in range(vocabulary)]
        self.digits = sum(1 << token for token, piece in enumerate(pieces) if piece.isdigit())
        self.letter = self.tokenizer.tokenize_str("x")
        self._workers: dict[bytes, _Workers] = defaultdict(lambda: _Workers(self._compile))
        self._size = vocabulary

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self._size)

    def _compile(self, source: str) -> _Compiled:
        source, guarded = with_probes(source, self.vocabulary) if GUARDED in source else (source, [])
        return _Compiled(LLMatcher(self.tokenizer, source, log_level=0, limits=PARSER_LIMITS), guarded)

    def spelling_mask(self, forced: bytes) -> int:
        """Returns the mask that starts a forced text, or 0 if llguidance's own is right.

        llguidance allows only the tokenizer's ids for that text. Those stand for something else if it spells a special
        token, or if the tokenizer normalises it. Then a shorter piece goes first.
        """
        piece = text = forced.partition(_SPECIAL)[0]
        while piece:
            tokens = self.tokenizer.tokenize_bytes(piece)
            if self.tokenizer.decode_bytes(tokens) == piece and not any(map(self.tokenizer.is_special_token, tokens)):
                return 0 if piece == text else 1 << tokens[0]
            piece = piece[: len(piece) // 2]
        return 0

    def matcher(
        self, source: str, thought_limit: tuple[int, int] | None, prefix: str = "", tenant: bytes = b""
    ) -> "GrammarMatcher":
        """Returns a matcher for the grammar `source`, which reads `prefix` before the answer."""
        pieces = re.split(r"(?<=[<\[])", prefix)  # Cut after its brackets, the prefix can spell no marker.
        tokens = [token for piece in pieces if piece for token in self.tokenizer.tokenize_str(piece)]
        workers = self._workers[tenant]
        return GrammarMatcher(self, workers.masks, workers.compiled(source), "%json" in source, thought_limit, tokens)


class _Workers:
    """One tenant's threads and compiled grammars. Others neither wait for these, nor can tell what they have done."""

    def __init__(self, compile_: Callable[[str], _Compiled]) -> None:
        # Threads start only when all are busy, so there is always one for a quick mask beside slow ones.
        self.masks = StackedPool(16, "hotloop-mask", 4 * TRIAL_STACK_BYTES)
        compiler = StackedPool(4, "hotloop-grammar", 4 * TRIAL_STACK_BYTES)
        self.compiled = lru_cache(32)(lambda source: compiler.submit(compile_, source))


@dataclass(eq=False)
class GrammarMatcher:
    """Follows one choice through its grammar, and computes the mask of allowed tokens while the step runs."""

    _backend: GrammarBackend
    _threads: StackedPool
    _compiled: Future[_Compiled]
    _is_json: bool
    _thought_limit: tuple[int, int] | None  # After so many tokens, this one is forced if the grammar allows it.
    _prefix: list[int]

    def __post_init__(self) -> None:
        self._matcher: LLMatcher | None = None
        self._masks: Future[list[int]] = Future()
        self._draft_tokens: list[int] = []
        self._read = -1  # tokens of the answer that the first mask follows
        self._guard: GuardMasks | None = None
        self._position, self._slow, self._missed = _Position(), False, False
        self.error: str | None = None

    def prepare(self, tokens: Sequence[int], start: int, draft_tokens: list[int], min_tokens: int) -> bool:
        """Starts to compute the masks after `tokens[start:]` and after each draft token.

        Returns whether a step can expect them in time.
        """
        if not self._compiled.done():
            return False
        if len(tokens) - start != self._read:
            new = [*self._prefix, *tokens[start:]] if self._read < 0 else list(tokens[start + self._read :])
            self._read = len(tokens) - start
            self._draft_tokens = draft_tokens.copy()
            self._masks = self._threads.submit(self._compute, new, min_tokens)
        return self._masks.done() or not self._slow

    def allowed_drafts(self, draft_tokens: list[int]) -> list[int]:
        """Returns the draft tokens that will have masks.

        A sequence that has skipped a step may have come back with other drafts.
        """
        return draft_tokens if self._compiled.done() and draft_tokens == self._draft_tokens else []

    def collect(self, ahead: int, deadline: float) -> bytes:
        """Returns the mask after `ahead` draft tokens.

        One that is not ready by the deadline allows nothing, and its sample is discarded.
        """
        try:
            masks = self._masks.result(max(0.0, deadline - time.monotonic()))
        except TimeoutError:
            masks, self._missed, self._slow = [], True, True
        return (masks[ahead] if ahead < len(masks) else 0).to_bytes(self._backend.mask_bytes, "little")

    def was_missed(self) -> bool:
        """Returns whether a step has given up on the mask since the last call."""
        missed, self._missed = self._missed, False
        return missed

    def _compute(self, tokens: list[int], min_tokens: int) -> list[int]:
        start = time.thread_time()
        if self._matcher is None:
            fresh, guarded = self._compiled.result()
            self._matcher = fresh.deep_copy()
            self._guard = GuardMasks(self._backend.vocabulary, guarded) if guarded else None
        matcher = self._matcher
        mask, position = self._advance(matcher, tokens, self._position, self._read, min_tokens)
        masks, self._position = [mask], position
        if matcher.is_error():
            self.error = f"the output format could not be followed: {summary(matcher.get_error())}"
        elif self._guard and not mask:
            self.error = f"the output format could not be followed: {_NO_WAY_ON}"
        self._slow = time.thread_time() - start > SLOW_SECONDS
        if self._draft_tokens and not self._slow:
            matcher = matcher.deep_copy()  # a draft must not be able to spoil the real one
            for length, draft in enumerate(self._draft_tokens, self._read + 1):
                if not mask >> draft & 1:
                    break
                mask, position = self._advance(matcher, [draft], position, length, min_tokens)
                masks.append(mask)
        return masks

    def _advance(
        self, matcher: LLMatcher, tokens: list[int], position: _Position, length: int, min_tokens: int
    ) -> tuple[int, _Position]:
        """Reads the tokens that bring the answer to `length`.

        Returns the next mask, and the position after those tokens.
        """
        backend, (digits, cursors) = self._backend, position
        if self._guard:
            try:
                for token in tokens:
                    cursors = self._guard.after(cursors, matcher, token)
                    matcher.consume_token(token)
            except Violation:
                return 0, position
        else:
            matcher.consume_tokens(tokens)
        allowed = int.from_bytes(matcher.compute_bitmask()[: backend.mask_bytes], "little")
        allowed = backend.spelling_mask(matcher.compute_ff_bytes()) or allowed
        if self._guard:
            allowed = self._guard.narrowed(cursors, allowed)
        text = backend.tokenizer.decode_bytes(tokens)
        before_digits = len(text.rstrip(_DIGITS))
        digits = len(text) - before_digits + (0 if before_digits else digits)
        if self._is_json and digits >= MAX_DIGITS and not matcher.validate_tokens(backend.letter):
            allowed = allowed & ~backend.digits or allowed
        # Where the answer could end, its reasoning is over, and the token would only start another message.
        if self._thought_limit and length >= self._thought_limit[0] and not allowed & backend.ends:
            allowed = allowed & 1 << self._thought_limit[1] or allowed
        if length < min_tokens:  # which gives way to a grammar that has ended
            allowed = allowed & ~backend.ends or allowed
        return 0 if matcher.is_error() else allowed, _Position(digits, cursors)
