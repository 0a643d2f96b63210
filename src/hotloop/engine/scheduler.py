"""Decides what each step computes, and which sequences make room when pages run out.

A tenant's sequences are served by rank: priority, then arrival, then choice. The first of them is never preempted for
another of that tenant, nor for other tenants for long, so every request ends.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, TypeAlias

from hotloop.abi.batch import PAGE_TOKENS, Batch, Capacity, Sampled
from hotloop.core.sizes import round_up
from hotloop.engine.chunking import Chunker, is_short
from hotloop.engine.queues import Queues, TenantQueue
from hotloop.engine.request import Request
from hotloop.engine.sequence import Sequence
from hotloop.kv.block_pool import Tier
from hotloop.kv.block_table import SequenceBlocks
from hotloop.kv.manager import Admission
from hotloop.offload.kv_cache import KVCache
from hotloop.spec_decode.policy import Speculation
from hotloop.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from hotloop.structured_output.matcher import GrammarMatcher

# A sequence's part in a step: its tokens, its guesses, and where its own samples start and stop. Those of the guesses
# follow. A plain tuple, since Python's turn runs on cold caches, where every call shows.
_Member: TypeAlias = tuple[Sequence, int, list[int], int, int]


@dataclass(slots=True)
class _Choices:
    """A request's choices. Those that are yet to start wait for one that has started to fork them."""

    arrival: int
    started: list[Sequence] = field(default_factory=list)
    unstarted: deque[int] = field(default_factory=deque)

    def start(self, sequence: Sequence) -> Sequence:
        self.unstarted.remove(sequence.index)
        self.started.append(sequence)
        return sequence


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        tokenizer: Tokenizer,
        run: Callable[[Batch], list[Sampled]],
        cache: KVCache,
        matcher: "Callable[[Request], GrammarMatcher] | None" = None,
        speculation: Speculation | None = None,
        even_keys: float = math.inf,
    ) -> None:
        self._capacity, self._tokenizer, self._run, self.cache = capacity, tokenizer, run, cache
        self._matcher, self.speculation = matcher, speculation
        self._requests: dict[Request, _Choices] = {}  # unfinished, in order of arrival
        self._arrivals = count()
        self.queues, self._chunker = Queues(), Chunker(capacity.tokens, even_keys)
        self.stepped: list[Sequence] = []  # those that the latest step computed or failed
        self.steps = self.swaps = self.recomputations = self.prompt_tokens_computed = 0
        self._token_seconds = math.inf  # the least that a step has taken per token
        # Ctrl-C can land on any line. Rather than guard each, start afresh after a change that did not end.
        self._torn = False
        self._in_step: list[_Member] = []  # if a step has overwritten recurrent states, and is not committed

    def add(self, request: Request) -> None:
        """Adding it again does no harm."""
        self._begin()
        if request not in self._requests:
            self._requests[request] = _Choices(next(self._arrivals))
            self._enqueue(request)
        self._torn = False

    def abort(self, requests: Iterable[Request]) -> None:
        self._begin()
        for request in requests:
            if choices := self._requests.pop(request, None):
                for sequence in choices.started:
                    self._remove(sequence)
        self.cache.flush()
        self._torn = False

    def reset_cache(self, tenant: bytes | None = None) -> bool:
        """Forgets the cached blocks of one tenant, or of all."""
        self._begin()
        if (done := self.cache.reset(tenant)) and self.speculation:
            self.speculation.proposer.reset(tenant)
        self._torn = False
        return done

    def close(self) -> None:
        try:
            if not self._torn:
                self.abort(list(self._requests))
        finally:
            self.cache.close(consistent=not self._torn)

    def step(self) -> None:
        self._begin()
        self.stepped = []
        self._grow()
        if self.queues.num_waiting:
            self._admit()
            if paused := [sequence for sequence in self.queues.running if sequence.is_paused]:  # by a hit, with no step
                for sequence in paused:
                    self._follow(sequence)
                self._grow()
        draft_tokens = self._propose(self.speculation) if self.speculation else {}
        self.cache.flush()
        batch, members = self._fill(draft_tokens)
        if members:
            self.cache.before_step(batch)
            self._in_step = members if self._capacity.states else []
            self._torn = False  # a step that is cut short has written only to those, and to reserved slots
            start = time.perf_counter()
            samples = self._run(batch)
            seconds = time.perf_counter() - start
            self._torn, self._in_step = True, []
            self._timed(seconds, len(batch.tokens), members)
            self._advance(members, samples)
        elif self.queues.num_running:
            time.sleep(1e-3)  # all are waiting for masks
        self.steps += 1
        self._torn = False

    def _timed(self, seconds: float, total: int, members: list[_Member]) -> None:
        self._token_seconds = min(self._token_seconds, seconds / total)
        drafted = keys = 0
        for sequence, tokens, taken, _, _ in members:
            drafted += len(taken)
            keys += (tokens + len(taken)) * sequence.blocks.num_computed_tokens
        if total > len(members) + drafted:
            self._chunker.timed(seconds, self._chunker.work(keys // total, total))
        if self.speculation:
            self.speculation.timed(seconds, total, keys, drafted, len(members))

    def _begin(self) -> None:
        """After a torn change, forgets all but the requests and what they were given. The rest is computed again."""
        if self._torn:
            self.cache.restart()
            self._forget(None)
            self.queues, self._in_step = Queues(), []
            for request in list(self._requests):
                self._enqueue(request)
        self._torn = True
        while self._in_step:
            self._remove(sequence := self._in_step.pop()[0])
            self._wait(sequence)

    def _enqueue(self, request: Request) -> None:
        choices, ended = self._requests[request], {piece.index for piece in request.pieces if piece.finish_reason}
        choices.started, choices.unstarted = [], deque(n for n in range(request.params.n) if n not in ended)
        request.unfinished = len(choices.unstarted)
        if request.unfinished:
            self._wait(choices.start(self._next_choice(request, choices)))
        else:
            del self._requests[request]

    def _next_choice(self, request: Request, choices: _Choices) -> Sequence:
        index, manager = choices.unstarted[0], self.cache.manager
        return Sequence(
            request, index, choices.arrival, self._tokenizer, manager, self._matcher, self._capacity.short_context
        )

    def _wait(self, sequence: Sequence) -> None:
        seq_blocks = sequence.blocks
        known = (
            self.cache.manager.lookup(seq_blocks, sequence.cache_limit)
            if seq_blocks.tier is None
            else seq_blocks.num_computed_tokens
        )
        self.queues.wait(sequence, len(seq_blocks.tokens) - known)

    def _remove(self, sequence: Sequence) -> None:
        self.queues.remove(sequence)
        self.cache.manager.release(sequence.blocks)
        self._forget(sequence)

    def _forget(self, sequence: Sequence | None) -> None:
        if self.speculation:
            self.speculation.proposer.forget(sequence)

    def _grow(self) -> None:
        """Gives each running sequence slots to write, at the cost of the last ones."""
        for queue in self.queues.tenants.values():
            for sequence in queue.running:  # which only ever loses its end
                seq_blocks = sequence.blocks
                while (seq_blocks.reserved < len(seq_blocks.tokens) or seq_blocks.states) and not self._reserve(
                    sequence
                ):
                    self._preempt(victim := self.queues.victim())
                    if victim is sequence:
                        break

    def _reserve(self, sequence: Sequence, draft_tokens: int = 0) -> bool:
        """To the end of a page, so that most steps need not ask."""
        seq_blocks, end = sequence.blocks, round_up(len(sequence.blocks.tokens) + draft_tokens, PAGE_TOKENS)
        return self.cache.manager.reserve(
            seq_blocks, end - seq_blocks.num_computed_tokens, sequence.num_lookahead_tokens + draft_tokens
        )

    def _preempt(self, sequence: Sequence) -> None:
        manager = self.cache.manager
        if self._swap_is_cheaper(sequence.blocks) and manager.swap_out(sequence.blocks):
            self.swaps += 1
        else:
            manager.release(sequence.blocks)
            self.recomputations += 1
        self._forget(sequence)
        self._wait(sequence)

    def _swap_is_cheaper(self, seq_blocks: SequenceBlocks) -> bool:
        return self.cache.swap_seconds(seq_blocks) < seq_blocks.num_computed_tokens * self._token_seconds

    def _admit(self) -> None:
        """Starts waiting sequences one by one, each from the tenant that has the fewest running."""
        turns = {queue: self._admit_from(queue) for queue in self.queues.tenants.values() if queue.waiting}
        ceiling = self._capacity.sequences + 1
        while turns and len((queue := min(turns, key=lambda own: len(own.running))).running) < ceiling:
            answer = next(turns[queue], None)
            if answer is Admission.LATER and not queue.running:
                return  # Whatever is freed from now on is kept for that tenant.
            if answer is Admission.LATER and self.queues.num_running < self._capacity.sequences:
                ceiling = len(queue.running) + 1  # It lacks pages, and would at once take back any that others got.
            if answer in (None, Admission.LATER):
                del turns[queue]

    def _admit_from(self, queue: TenantQueue) -> Iterator[Admission]:
        """Tries a tenant's waiting sequences in order until they fill a step, and then those that are short."""
        max_num_seqs, manager, first = self._capacity.sequences, self.cache.manager, queue.waiting[0]
        if self.queues.num_running >= max_num_seqs and not self.queues.victim_for(first):
            yield Admission.LATER
        ahead = [other for other in queue.running if other.request.priority <= first.request.priority]
        budget = self._capacity.tokens - sum(other.wanted if other.sort_key < first.sort_key else 1 for other in ahead)
        coming = {block_hash for other in ahead for block_hash in manager.coming(other.blocks)}

        def candidates(waiting: list[Sequence]) -> Iterator[Sequence]:
            """One whose next block is about to be computed keeps its turn, and will then find that block cached."""
            passed = 0
            while passed < min(len(waiting), max(1, max_num_seqs - len(queue.running))):
                sequence = waiting[passed]
                if coming and not coming.isdisjoint(manager.misses(sequence.blocks, sequence.cache_limit)):
                    passed += 1
                else:
                    yield sequence
                    if sequence.blocks.tier is Tier.FAST:
                        coming.update(manager.coming(sequence.blocks))

        for sequence in candidates(queue.waiting):
            if budget <= 0:
                break
            yield self._start(sequence)
            # Loading holds up the step too, and a block takes about as long as a token.
            budget -= sequence.wanted + sequence.blocks.num_cached_tokens[Tier.SLOW] // PAGE_TOKENS
        for sequence in candidates(queue.shortest):
            if not self._may_pass(sequence, queue.running) or self._start(sequence) is Admission.LATER:
                return
            yield Admission.NOW

    def _may_pass(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """A short prompt may start beside long ones, unless shorter ones already fill their half of a step."""
        tokens, priority = sequence.uncached_tokens, sequence.request.priority
        prompts = [other for other in running if not other.is_decoding]
        if not prompts or prompts[0].request.priority < priority:
            return False
        wanted = [other.wanted for other in prompts]
        return is_short(tokens, max(wanted)) and 2 * sum(n for n in wanted if n <= tokens) < self._capacity.tokens

    def _start(self, sequence: Sequence) -> Admission:
        """Lets a waiting sequence run, preempting others if it has the right to."""
        while True:
            seated = self.queues.num_running < self._capacity.sequences
            answer = self._bring_in(sequence) if seated else Admission.LATER
            if answer is Admission.NOW:
                sequence.begin_turn()
                self.queues.run(sequence)
            elif answer is Admission.NEVER:
                sequence.fail("the KV cache cannot hold this sequence; raise kv_cache_tokens")
                self.stepped.append(sequence)
                self._follow(sequence)
            elif victim := self.queues.victim_for(sequence):
                self._preempt(victim)
                continue
            return answer

    def _bring_in(self, sequence: Sequence) -> Admission:
        manager, seq_blocks = self.cache.manager, sequence.blocks
        while True:
            # Some pages are left for the others to grow into, or the newcomer would be preempted at once.
            answer = manager.admit(
                seq_blocks, sequence.cache_limit, self.queues.num_running // 4, sequence.num_lookahead_tokens
            )
            if answer is Admission.NEVER and seq_blocks.tier is not None:  # afresh, it needs no copy of a shared tail
                manager.release(seq_blocks)
            elif answer is not Admission.NOW:
                return answer
            elif failed := self.cache.flush():
                manager.fail(seq_blocks, failed)
            else:
                if sequence.request.cached_tokens is None:
                    sequence.request.cached_tokens = sum(seq_blocks.num_cached_tokens)
                return answer

    def _propose(self, speculation: Speculation) -> dict[Sequence, list[int]]:
        """Only with tokens and pages that no prompt and no other sequence needs."""
        running = self.queues.running
        wanted = len(running) < self._capacity.sequences and self.queues.num_waiting
        if wanted or not running or not all(sequence.is_decoding for sequence in running):
            return {}
        counts = speculation.lengths(running, self._capacity.samples - len(running))
        counts = {sequence: room for sequence, count in counts.items() if (room := self._make_room(sequence, count))}
        return speculation.proposer.propose(counts) if counts else {}

    def _make_room(self, sequence: Sequence, draft_tokens: int) -> int:
        """For as many of them as can be. Their states may push out no more than half of the snapshots."""
        if states := (seq_blocks := sequence.blocks).states:
            slots = self.cache.manager.usage(Tier.FAST, group=-1)
            room = slots.free + max(slots.cached - 2, 0) // 2  # two of them are its own
            while (
                draft_tokens
                and states.lacking(round_up(len(seq_blocks.tokens) + draft_tokens, PAGE_TOKENS), draft_tokens) > room
            ):
                draft_tokens -= 1
        while draft_tokens and not self._reserve(sequence, draft_tokens):
            draft_tokens //= 2
        return draft_tokens

    def _fill(self, draft_tokens: dict[Sequence, list[int]]) -> tuple[Batch, list[_Member]]:
        """Those that decode go first, so no prompt can starve them. There are never more seats than tokens."""
        batch, members = Batch(self._capacity), []
        queues = list(self.queues.tenants.values())
        if (
            len(queues) > 1
        ):  # Room for samples and their adjustments can run out, so the tenants take turns to be first.
            queues = queues[self.steps % len(queues) :] + queues[: self.steps % len(queues)]
        chunks: dict[Sequence, int] = {}
        prompts: dict[TenantQueue, list[Sequence]] = {}
        for queue in queues:
            for sequence in queue.running:
                if sequence.blocks.num_computed_tokens + 1 < len(sequence.blocks.tokens):
                    prompts.setdefault(queue, []).append(sequence)
                else:
                    chunks[sequence] = 1
        if prompts:
            chunks |= self._chunker.chunks(list(prompts.values()), list(chunks))
        for sequence, most in chunks.items():
            first = batch.sample_count
            tokens, taken = sequence.join(batch, most, draft_tokens.get(sequence, []))
            if tokens:
                members.append((sequence, tokens, taken, first, batch.sample_count - len(taken)))
        return batch, members

    def _advance(self, members: list[_Member], samples: list[Sampled]) -> None:
        manager = self.cache.manager
        for sequence, tokens, draft_tokens, first, stop in members:
            if sequence.matcher and sequence.matcher.was_missed():  # the draws are void; the token is computed again
                tokens, draft_tokens, stop = tokens - 1, [], stop - 1
            self.stepped.append(sequence)
            if (unread := len(sequence.request.tokens) - sequence.blocks.num_computed_tokens) > 0:
                self.prompt_tokens_computed += min(tokens, unread)
            manager.commit(sequence.blocks, tokens)
            sequence.advance(samples[first:stop])
            if draft_tokens:
                self._verify(sequence, draft_tokens, samples[stop : stop + len(draft_tokens)])
            if tokens > 1:
                manager.save(sequence.blocks)
        for sequence, _, _, _, _ in members:
            if sequence.finished or sequence.request.params.n > 1:
                self._follow(sequence)
            if sequence.short_context and sequence.has_outgrown_rope and not sequence.finished:
                self._remove(sequence)  # As in transformers, all of it is computed again with the long frequencies.
                sequence.renew_blocks(sequence.blocks.tokens)
                self._wait(sequence)
        self.cache.flush()

    def _verify(self, sequence: Sequence, draft_tokens: list[int], samples: list[Sampled]) -> None:
        """A guess that equals the token just drawn has that token's KV, and the sample after it is the next one."""
        assert self.speculation
        self.speculation.drafts += 1
        self.speculation.drafted += len(draft_tokens)
        for guess, sample in zip(draft_tokens, samples, strict=True):
            if sequence.finished or guess != sequence.blocks.tokens[-1] or sample.token < 0:
                break
            self.cache.manager.commit(sequence.blocks, 1)
            sequence.advance([sample])
            self.speculation.accepted += 1

    def _follow(self, sequence: Sequence) -> None:
        """Starts the choices that have been waiting for this sequence, and retires it if it has ended."""
        request = sequence.request
        choices = self._requests[request]
        shared = min(sequence.blocks.num_computed_tokens, len(request.tokens) - 1)
        same_rope = not sequence.long_rope or len(request.tokens) > (sequence.short_context or 0)
        if choices.unstarted and same_rope and self.cache.manager.can_fork(sequence.blocks, shared):
            self._fork(sequence, choices, shared)
        elif choices.unstarted and (sequence.finished or self._can_start_afresh(sequence, choices)):
            self._wait(choices.start(self._next_choice(request, choices)))
        if sequence.finished:
            self._remove(sequence)
            choices.started.remove(sequence)
            request.unfinished -= 1
            if not request.unfinished:
                del self._requests[request]

    def _can_start_afresh(self, sequence: Sequence, choices: _Choices) -> bool:
        """Once a seat is free, if the choices that have started are all too far on to fork."""
        seated = self.queues.num_running < self._capacity.sequences and not self.queues.of(sequence).waiting
        return seated and all(
            other.blocks.num_computed_tokens >= len(sequence.request.tokens) for other in choices.started
        )

    def _fork(self, parent: Sequence, choices: _Choices, shared: int) -> None:
        """Each child computes the prompt's last token itself, to draw from it.

        If the parent has ended, the first child inherits its seat and pages, so the prompt is never computed again.
        """
        request, manager, heir = parent.request, self.cache.manager, parent.finished
        while choices.unstarted:
            seated = self.queues.num_running - parent.finished < self._capacity.sequences
            if not heir and not (seated and self.queues.is_next(parent) and shared == len(request.tokens) - 1):
                return
            child = self._next_choice(request, choices)
            manager.roll_back(parent.blocks)
            manager.fork(parent.blocks, child.blocks, shared)
            if not heir and not self._reserve(child):
                manager.release(child.blocks)
                return
            child.begin_turn(parent.turn_left)
            self.queues.run(choices.start(child))
            heir = False
