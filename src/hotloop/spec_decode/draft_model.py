"""Speculative decoding with a smaller draft model."""

import time
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat

from hotloop.abi.batch import Batch
from hotloop.executor.kv_cache import layout_for
from hotloop.executor.model_runner import ModelRunner
from hotloop.kv.block_table import SequenceBlocks
from hotloop.kv.manager import Admission, KVCacheManager
from hotloop.kv.transfers import Copy
from hotloop.spec_decode.proposer import DraftTarget, Target

_PRIOR, _PRIOR_WEIGHT, _MEMORY = 0.7, 3.0, 0.97


@dataclass
class _Follower:
    """A sequence in the draft model's own KV cache. It catches up only when a draft is wanted."""

    seq: SequenceBlocks
    draft_tokens: list[int] = field(default_factory=list)  # This latest draft follows its tokens.
    right: float = 0.0
    tried: float = 0.0


class DraftModel:
    """Drafts with a sequence's own random numbers, so it agrees about as often in sampling as in greedy decoding."""

    def __init__(self, runner: ModelRunner, vocabulary: int, caching: bool) -> None:
        """`vocabulary` is the main model's, which may be padded differently."""
        self._runner, self._vocabulary = runner, min(vocabulary, runner.capacity.vocabulary)
        self._root = b"draft" if caching else None
        self.token_seconds = self._latest_seconds = 0.0
        self.forget(None)

    def forget(self, sequence: DraftTarget | None) -> None:
        if sequence is None:
            self.manager = KVCacheManager(layout_for(self._runner.program, [0] * len(self._runner.caches)), self._root)
            self._followers: dict[DraftTarget, _Follower] = {}
        elif follower := self._followers.pop(sequence, None):
            self.manager.release(follower.seq)

    def learn(self, sequence: DraftTarget) -> None:
        """Its own prefix cache is all that it keeps."""

    def reset(self, tenant: bytes | None) -> None:
        self.manager.reset(tenant)

    def acceptance_rates(self, sequence: DraftTarget) -> Iterator[float]:
        follower = self._followers.get(sequence)
        if follower is None:
            seq = self.manager.new_sequence(array("i"), sequence.blocks.salt, sequence.blocks.tenant)
            follower = self._followers[sequence] = _Follower(seq)
        self._learn(follower, sequence.tokens[len(follower.seq.tokens) :])
        chance = (follower.right + _PRIOR * _PRIOR_WEIGHT) / (follower.tried + _PRIOR_WEIGHT)
        return repeat(chance, max(0, self._runner.capacity.context - len(sequence.tokens)))

    def _learn(self, follower: _Follower, new: "array[int]") -> None:
        """Scores the latest draft. The record fades also while nothing is drafted, so that drafting is tried again."""
        seq, right = follower.seq, 0
        while right < min(len(new), len(follower.draft_tokens)) and new[right] == follower.draft_tokens[right]:
            right += 1
        follower.right = follower.right * _MEMORY + right
        follower.tried = follower.tried * _MEMORY + min(right + 1, len(follower.draft_tokens), len(new))
        seq.tokens.extend(token if token < self._vocabulary else 0 for token in new)
        seq.prompt = seq.prompt or len(seq.tokens)
        # The last draft token was never computed, and the last token must be, to draw from it.
        if follower.draft_tokens:
            self.manager.commit(seq, max(0, min(right, len(follower.draft_tokens) - 1, len(new) - 1)))
        follower.draft_tokens = []

    def propose(self, lengths: Mapping[Target, int]) -> dict[Target, list[int]]:
        admitted = [s for s in lengths if self._make_room(self._followers[s].seq, lengths[s])]
        drafting = self._catch_up(admitted[: self._runner.capacity.sequences])
        while drafting := [s for s in drafting if 0 < len(self._followers[s].draft_tokens) < lengths[s]]:
            batch = Batch(self._runner.capacity)
            for sequence in drafting:
                follower = self._followers[sequence]
                position = len(follower.seq.tokens) + len(follower.draft_tokens)
                latest = array("i", follower.draft_tokens[-1:])
                row = follower.seq.join(batch, latest, position - 1, num_lookahead_tokens=1)
                if sequence.long_rope:
                    batch.use_long_rope(row)
                batch.add_sample(row, position, sequence.choice)
            drafting = self._draw(batch, drafting)
        return {sequence: self._followers[sequence].draft_tokens for sequence in admitted}

    def _make_room(self, seq: SequenceBlocks, count: int) -> bool:
        held = seq.tier is not None or self.manager.admit(seq) is Admission.NOW
        fits = held and self.manager.reserve(seq, len(seq.tokens) - seq.num_computed_tokens + count - 1, count - 1)
        for copy in self.manager.take_transfers():  # With one tier, there are no other transfers.
            assert isinstance(copy, Copy)
            cache, size = self._runner.caches[copy.owner.group], self._runner.program.page_bytes[copy.owner.group]
            self._runner.device.copy(cache.slice(copy.page * size, size), cache.slice(copy.source * size, size))
        return fits

    def _catch_up(self, sequences: list[Target]) -> list[Target]:
        """Computes a step's worth of the sequences. Returns those that reached their ends, and drew a draft token."""
        batch, computed, ready = Batch(self._runner.capacity), [], []
        for sequence in sequences:
            seq = self._followers[sequence].seq
            room = batch.capacity.tokens - len(batch.tokens)
            if tokens := seq.tokens[seq.num_computed_tokens : seq.reserved][:room]:
                row = seq.join(batch, tokens, seq.num_computed_tokens)
                if sequence.long_rope:
                    batch.use_long_rope(row)
                computed.append((seq, len(tokens)))
                if seq.num_computed_tokens + len(tokens) == len(seq.tokens):
                    batch.add_sample(row + len(tokens) - 1, len(seq.tokens), sequence.choice)
                    ready.append(sequence)
        ready = self._draw(batch, ready) if computed else []
        for seq, count in computed:
            self.manager.commit(seq, count)
        return ready

    def _draw(self, batch: Batch, sequences: list[Target]) -> list[Target]:
        """Runs a step, and returns the sequences that got a draft token from it."""
        start, drawn = time.perf_counter(), []
        for sequence, sample in zip(sequences, self._runner.run(batch), strict=True):
            if 0 <= sample.token < self._vocabulary:
                self._followers[sequence].draft_tokens.append(sample.token)
                drawn.append(sequence)
        if len(batch.tokens) <= 2 * len(sequences):
            seconds = (time.perf_counter() - start) / len(sequences)
            self.token_seconds, self._latest_seconds = min(self._latest_seconds, seconds), seconds
        return drawn
