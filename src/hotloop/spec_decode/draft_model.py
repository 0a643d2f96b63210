"""Guesses with a smaller model. It draws with the sequence's own noise, so it agrees about as often when sampling."""

import time
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat

from hotloop.abi.batch import Batch
from hotloop.engine.sequence import Sequence
from hotloop.executor.kv_cache import layout_for
from hotloop.executor.model_runner import Runner
from hotloop.kv.block_table import Lease
from hotloop.kv.manager import Admission, Allocator
from hotloop.kv.transfers import Copy

_PRIOR, _PRIOR_WEIGHT, _MEMORY = 0.7, 3.0, 0.97


@dataclass
class _Follower:
    """A sequence in the draft model's own KV cache. It catches up only when guesses are wanted."""

    lease: Lease
    guesses: list[int] = field(default_factory=list)  # the latest, which follow the lease's tokens
    right: float = 0.0
    tried: float = 0.0


class DraftModel:
    def __init__(self, runner: Runner, vocabulary: int, caching: bool) -> None:
        """`vocabulary` is the main model's, which may be padded differently."""
        self._runner, self._vocabulary = runner, min(vocabulary, runner.capacity.vocabulary)
        self._root = b"draft" if caching else None
        self.token_seconds = self._latest_seconds = 0.0
        self.forget(None)

    def forget(self, sequence: Sequence | None) -> None:
        if sequence is None:
            self.allocator = Allocator(layout_for(self._runner.program, [0] * len(self._runner.caches)), self._root)
            self._followers: dict[Sequence, _Follower] = {}
        elif follower := self._followers.pop(sequence, None):
            self.allocator.release(follower.lease)

    def reset(self, tenant: bytes | None) -> None:
        self.allocator.reset(tenant)

    def chances(self, sequence: Sequence) -> Iterator[float]:
        follower = self._followers.get(sequence)
        if follower is None:
            lease = self.allocator.lease(array("i"), sequence.lease.salt, sequence.request.tenant)
            follower = self._followers[sequence] = _Follower(lease)
        self._learn(follower, sequence.lease.tokens[len(follower.lease.tokens) :])
        chance = (follower.right + _PRIOR * _PRIOR_WEIGHT) / (follower.tried + _PRIOR_WEIGHT)
        return repeat(chance, max(0, self._runner.capacity.context - len(sequence.lease.tokens)))

    def _learn(self, follower: _Follower, new: "array[int]") -> None:
        """The record fades also while nothing is guessed, so that guessing is tried again."""
        lease, right = follower.lease, 0
        while right < min(len(new), len(follower.guesses)) and new[right] == follower.guesses[right]:
            right += 1
        follower.right = follower.right * _MEMORY + right
        follower.tried = follower.tried * _MEMORY + min(right + 1, len(follower.guesses), len(new))
        lease.tokens.extend(token if token < self._vocabulary else 0 for token in new)
        lease.prompt = lease.prompt or len(lease.tokens)
        if follower.guesses:  # The last guess was never computed, and the last token must be, to draw from it.
            self.allocator.commit(lease, max(0, min(right, len(follower.guesses) - 1, len(new) - 1)))
        follower.guesses = []

    def guess(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        seated = [s for s in counts if self._make_room(self._followers[s].lease, counts[s])]
        guessing = self._catch_up(seated[: self._runner.capacity.sequences])
        while guessing := [s for s in guessing if 0 < len(self._followers[s].guesses) < counts[s]]:
            batch = Batch(self._runner.capacity)
            for sequence in guessing:
                follower = self._followers[sequence]
                position = len(follower.lease.tokens) + len(follower.guesses)
                row = follower.lease.join(batch, array("i", follower.guesses[-1:]), position - 1, undoable=1)
                if sequence.long_rope:
                    batch.use_long_rope(row)
                batch.add_sample(row, position, sequence.choice)
            guessing = self._draw(batch, guessing)
        return {sequence: self._followers[sequence].guesses for sequence in seated}

    def _make_room(self, lease: Lease, count: int) -> bool:
        held = lease.tier is not None or self.allocator.admit(lease) is Admission.NOW
        fits = held and self.allocator.reserve(lease, len(lease.tokens) - lease.computed + count - 1, count - 1)
        for copy in self.allocator.take_transfers():  # with one tier, there are no others
            assert isinstance(copy, Copy)
            cache, size = self._runner.caches[copy.owner.group], self._runner.program.page_bytes[copy.owner.group]
            self._runner.device.copy(cache.slice(copy.page * size, size), cache.slice(copy.source * size, size))
        return fits

    def _catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """By one step's worth of tokens. Those that get to their ends make a first guess, and are returned."""
        batch, computed, ready = Batch(self._runner.capacity), [], []
        for sequence in sequences:
            lease = self._followers[sequence].lease
            if tokens := lease.tokens[lease.computed : lease.reserved][: batch.capacity.tokens - len(batch.tokens)]:
                row = lease.join(batch, tokens, lease.computed)
                if sequence.long_rope:
                    batch.use_long_rope(row)
                computed.append((lease, len(tokens)))
                if lease.computed + len(tokens) == len(lease.tokens):
                    batch.add_sample(row + len(tokens) - 1, len(lease.tokens), sequence.choice)
                    ready.append(sequence)
        ready = self._draw(batch, ready) if computed else []
        for lease, count in computed:
            self.allocator.commit(lease, count)
        return ready

    def _draw(self, batch: Batch, sequences: list[Sequence]) -> list[Sequence]:
        """Returns those that got a guess."""
        start, lucky = time.perf_counter(), []
        for sequence, sample in zip(sequences, self._runner.run(batch), strict=True):
            if 0 <= sample.token < self._vocabulary:
                self._followers[sequence].guesses.append(sample.token)
                lucky.append(sequence)
        if len(batch.tokens) <= 2 * len(sequences):
            seconds = (time.perf_counter() - start) / len(sequences)
            self.token_seconds, self._latest_seconds = min(self._latest_seconds, seconds), seconds
        return lucky
