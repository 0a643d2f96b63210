"""Guesses with a smaller model. It draws with the sequence's own noise, so it agrees about as often when sampling."""

import time
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat

from hotloop.abi.batch import Batch
from hotloop.engine.sequence import Sequence
from hotloop.executor.kv_cache import layout_for
from hotloop.executor.model_runner import ModelRunner
from hotloop.kv.block_table import SequenceBlocks
from hotloop.kv.manager import Admission, KVCacheManager
from hotloop.kv.transfers import Copy

_PRIOR, _PRIOR_WEIGHT, _MEMORY = 0.7, 3.0, 0.97


@dataclass
class _Follower:
    """A sequence in the draft model's own KV cache. It catches up only when guesses are wanted."""

    seq_blocks: SequenceBlocks
    draft_tokens: list[int] = field(default_factory=list)  # the latest, which follow the lease's tokens
    right: float = 0.0
    tried: float = 0.0


class DraftModel:
    def __init__(self, runner: ModelRunner, vocabulary: int, caching: bool) -> None:
        """`vocabulary` is the main model's, which may be padded differently."""
        self._runner, self._vocabulary = runner, min(vocabulary, runner.capacity.vocabulary)
        self._root = b"draft" if caching else None
        self.token_seconds = self._latest_seconds = 0.0
        self.forget(None)

    def forget(self, sequence: Sequence | None) -> None:
        if sequence is None:
            self.manager = KVCacheManager(layout_for(self._runner.program, [0] * len(self._runner.caches)), self._root)
            self._followers: dict[Sequence, _Follower] = {}
        elif follower := self._followers.pop(sequence, None):
            self.manager.release(follower.seq_blocks)

    def reset(self, tenant: bytes | None) -> None:
        self.manager.reset(tenant)

    def acceptance_rates(self, sequence: Sequence) -> Iterator[float]:
        follower = self._followers.get(sequence)
        if follower is None:
            seq_blocks = self.manager.new_sequence(array("i"), sequence.blocks.salt, sequence.request.tenant)
            follower = self._followers[sequence] = _Follower(seq_blocks)
        self._learn(follower, sequence.blocks.tokens[len(follower.seq_blocks.tokens) :])
        chance = (follower.right + _PRIOR * _PRIOR_WEIGHT) / (follower.tried + _PRIOR_WEIGHT)
        return repeat(chance, max(0, self._runner.capacity.context - len(sequence.blocks.tokens)))

    def _learn(self, follower: _Follower, new: "array[int]") -> None:
        """The record fades also while nothing is guessed, so that guessing is tried again."""
        seq_blocks, right = follower.seq_blocks, 0
        while right < min(len(new), len(follower.draft_tokens)) and new[right] == follower.draft_tokens[right]:
            right += 1
        follower.right = follower.right * _MEMORY + right
        follower.tried = follower.tried * _MEMORY + min(right + 1, len(follower.draft_tokens), len(new))
        seq_blocks.tokens.extend(token if token < self._vocabulary else 0 for token in new)
        seq_blocks.prompt = seq_blocks.prompt or len(seq_blocks.tokens)
        if follower.draft_tokens:  # The last guess was never computed, and the last token must be, to draw from it.
            self.manager.commit(seq_blocks, max(0, min(right, len(follower.draft_tokens) - 1, len(new) - 1)))
        follower.draft_tokens = []

    def propose(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        seated = [s for s in counts if self._make_room(self._followers[s].seq_blocks, counts[s])]
        guessing = self._catch_up(seated[: self._runner.capacity.sequences])
        while guessing := [s for s in guessing if 0 < len(self._followers[s].draft_tokens) < counts[s]]:
            batch = Batch(self._runner.capacity)
            for sequence in guessing:
                follower = self._followers[sequence]
                position = len(follower.seq_blocks.tokens) + len(follower.draft_tokens)
                row = follower.seq_blocks.join(
                    batch, array("i", follower.draft_tokens[-1:]), position - 1, num_lookahead_tokens=1
                )
                if sequence.long_rope:
                    batch.use_long_rope(row)
                batch.add_sample(row, position, sequence.choice)
            guessing = self._draw(batch, guessing)
        return {sequence: self._followers[sequence].draft_tokens for sequence in seated}

    def _make_room(self, seq_blocks: SequenceBlocks, count: int) -> bool:
        held = seq_blocks.tier is not None or self.manager.admit(seq_blocks) is Admission.NOW
        fits = held and self.manager.reserve(
            seq_blocks, len(seq_blocks.tokens) - seq_blocks.num_computed_tokens + count - 1, count - 1
        )
        for copy in self.manager.take_transfers():  # with one tier, there are no others
            assert isinstance(copy, Copy)
            cache, size = self._runner.caches[copy.owner.group], self._runner.program.page_bytes[copy.owner.group]
            self._runner.device.copy(cache.slice(copy.page * size, size), cache.slice(copy.source * size, size))
        return fits

    def _catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """By one step's worth of tokens. Those that get to their ends make a first guess, and are returned."""
        batch, computed, ready = Batch(self._runner.capacity), [], []
        for sequence in sequences:
            seq_blocks = self._followers[sequence].seq_blocks
            if tokens := seq_blocks.tokens[seq_blocks.num_computed_tokens : seq_blocks.reserved][
                : batch.capacity.tokens - len(batch.tokens)
            ]:
                row = seq_blocks.join(batch, tokens, seq_blocks.num_computed_tokens)
                if sequence.long_rope:
                    batch.use_long_rope(row)
                computed.append((seq_blocks, len(tokens)))
                if seq_blocks.num_computed_tokens + len(tokens) == len(seq_blocks.tokens):
                    batch.add_sample(row + len(tokens) - 1, len(seq_blocks.tokens), sequence.choice)
                    ready.append(sequence)
        ready = self._draw(batch, ready) if computed else []
        for seq_blocks, count in computed:
            self.manager.commit(seq_blocks, count)
        return ready

    def _draw(self, batch: Batch, sequences: list[Sequence]) -> list[Sequence]:
        """Returns those that got a guess."""
        start, lucky = time.perf_counter(), []
        for sequence, sample in zip(sequences, self._runner.run(batch), strict=True):
            if 0 <= sample.token < self._vocabulary:
                self._followers[sequence].draft_tokens.append(sample.token)
                lucky.append(sequence)
        if len(batch.tokens) <= 2 * len(sequences):
            seconds = (time.perf_counter() - start) / len(sequences)
            self.token_seconds, self._latest_seconds = min(self._latest_seconds, seconds), seconds
        return lucky
