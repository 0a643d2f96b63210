"""The scheduler over a fake runner, whose tokens follow from the KV that it finds in the pages."""

import struct
from dataclasses import replace

import pytest
from fake_pages import PROMPTS, SEEDED, FakePages, kv_after, kv_of
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from hotloop import SamplingParams
from hotloop.abi.batch import NO_STATE, Capacity, KVCacheSpec, Sampled
from hotloop.abi.batch import PAGE_TOKENS as PAGE
from hotloop.engine.output_processor import OutputProcessor
from hotloop.engine.request import Request
from hotloop.engine.scheduler import Scheduler
from hotloop.kv.block_pool import Tier
from hotloop.kv.manager import Layout
from hotloop.offload.kv_cache import KVCache
from hotloop.spec_decode.policy import Speculation

VOCABULARY, OWNER, WINDOW = 50, (0, 0), KVCacheSpec(window=40)
EVEN_KEYS = 2560  # as for SmolLM2-360M


class Letters:
    def decode(self, ids, skip_special_tokens=True):
        return "".join(map(self.piece, ids))

    def piece(self, token):
        return chr(65 + token)


def draw(kv, choice):
    return hash((kv, *struct.unpack("<2i", choice[-8:]))) % VOCABULARY


class Oracle(Speculation):
    """Always guesses, and is right but for every seventh position."""

    def __init__(self):
        super().__init__(self, even_keys=1000)
        self.token_seconds = 0.0

    def lengths(self, sequences, room):
        counts = {sequence: min(5, sequence.max_draft_tokens, room // len(sequences)) for sequence in sequences}
        return {sequence: count for sequence, count in counts.items() if count}

    def propose(self, counts):
        draft_tokens = {}
        for sequence, count in counts.items():
            tokens = list(sequence.blocks.tokens)
            for _ in range(count):
                right = draw(hash(tuple(kv_of(tokens))), sequence.choice)
                tokens.append((right + (len(tokens) % 7 == 0)) % VOCABULARY)
            draft_tokens[sequence] = tokens[-count:]
        return draft_tokens

    def forget(self, sequence):
        pass

    reset = forget


class Rig:
    def __init__(self, pages=64, slow=0, tokens=64, max_num_seqs=8, caching=True, guessing=False, states=0, windows=0):
        groups = {KVCacheSpec(): pages} | {WINDOW: windows} | {KVCacheSpec(recurrent=True): states}
        self.groups, pools = zip(*((group, size) for group, size in groups.items() if size), strict=True)
        paged = pools[: 1 + bool(windows)]
        self.capacity = Capacity(
            tokens, min(max_num_seqs, tokens), min(tokens, 16), 2**14, paged, VOCABULARY, states=states
        )
        self.pages, self.batches, self.requests, self.interrupting = FakePages(), [], [], False
        layout = Layout(pools, (slow,) * len(pools), groups=self.groups, chunk=tokens)
        cache = KVCache(
            layout, b"root" if caching else None, {(n, 0): self.pages.of((n, 0)) for n in range(len(pools))}
        )
        self.scheduler = Scheduler(
            self.capacity, Letters(), self.run, cache, speculation=Oracle() if guessing else None, even_keys=EVEN_KEYS
        )

    def _follow(self, batch, record, seen, start):
        """The other kinds of layer must find what the first did, and are given the same."""
        table = batch.sequences[3 * record + 2]
        if WINDOW in self.groups:
            for slot in range(max(0, start + 1 - WINDOW.window), len(seen)):
                page = self.pages.page((1, 0), batch.tables[1][table + slot // PAGE])
                assert slot >= start or page[slot % PAGE] == seen[slot]
                page[slot % PAGE] = seen[slot]
        if self.capacity.states:
            (row, source), home = batch.resumes[2 * record : 2 * record + 2], (len(self.groups) - 1, 0)
            assert self.pages.page(home, source)[0] == seen[start - 1] if start else source == NO_STATE
            for kv, slot in zip(seen[start:], batch.saves[row:], strict=False):
                self.pages.page(home, slot)[0] = kv

    def run(self, batch):
        rows, tokens = [], iter(batch.tokens)
        for group in range(len(self.groups)):
            written = list(batch.written_pages(group))
            assert len(set(written)) == len(written), "two sequences write to one page"
        for record in range(batch.sequence_count):
            start, count, table = batch.sequences[3 * record : 3 * record + 3]
            pages = [
                self.pages.page(OWNER, page) for page in batch.tables[0][table : table - (-(start + count) // PAGE)]
            ]
            seen = [kv for page in pages for kv in page][:start]
            for slot in range(start, start + count):
                seen.append(kv_after(seen[-1] if seen else 0, next(tokens)))
                pages[slot // PAGE][slot % PAGE] = seen[-1]
                rows.append(hash(tuple(seen)))
            self._follow(batch, record, seen, start)
        if self.interrupting:
            raise KeyboardInterrupt
        self.batches.append(list(batch.sequences[1::3]))
        records = [bytes(batch.samples[64 * n : 64 * n + 64]) for n in range(batch.sample_count)]
        samples = [(*struct.unpack_from("<2i", record), record) for record in records]
        return [
            Sampled(draw(rows[row], record) if target < 0 else target, rows[row]) for row, target, record in samples
        ]

    def add(self, tokens, length=1, n=1, priority=0, scored=False, salt=b"", tenant=b""):
        params = SamplingParams(n=n, prompt_logprobs=0 if scored else None)
        scores = [None] if scored else None
        request = Request(
            None, list(tokens), params, length, frozenset([0]), len(self.requests), scores, n, priority, salt
        )
        request.tenant = tenant
        self.requests.append(request)
        self.scheduler.add(request)
        return request

    def finish(self):
        """Returns the requests in the order that they ended."""
        ended, open_ = [], [request for request in self.requests if request.unfinished]
        work = sum((len(r.tokens) + r.max_tokens) * r.params.n for r in open_)
        for _ in range(20 * work + 1):
            if len(ended) == len(open_):
                break
            self.scheduler.step()
            ended += [request for request in open_ if not request.unfinished and request not in ended]
        assert len(ended) == len(open_), "a request never ends"
        assert not self.scheduler.queues.tenants and not self.scheduler._requests
        assert [self.scheduler.cache.manager.usage(tier).held for tier in Tier] == [0, 0]
        for request in self.requests:
            self.check(request)
        return ended

    def check(self, request):
        def row(tokens):
            return hash(tuple(kv_of(tokens)))

        result = request.result()
        for output in result.outputs:
            tokens, choice = request.tokens.copy(), OutputProcessor(request, output.index, Letters()).choice
            for token in output.token_ids:
                assert token == draw(row(tokens), choice)
                tokens.append(token)
            if output.finish_reason == "error":
                assert len(tokens) > self.capacity.pages[0] * PAGE and "cannot hold" in output.stop_reason
                return
            assert output.token_ids[-1] == 0 or len(output.token_ids) == request.max_tokens
        if result.prompt_logprobs:
            scores = [
                entry[token].logprob
                for entry, token in zip(result.prompt_logprobs[1:], request.tokens[1:], strict=True)
            ]
            assert scores == [row(request.tokens[:end]) for end in range(1, len(request.tokens))]

    @property
    def computed(self):
        return sum(map(sum, self.batches))


class SchedulerMachine(RuleBasedStateMachine):
    rig = None

    @initialize(
        pages=st.sampled_from([6, 4, 9, 30]),
        slow=st.sampled_from([20, 3, 0]),
        tokens=st.sampled_from([64, 7, 300]),
        max_num_seqs=st.sampled_from([4, 1, 16]),
        caching=st.booleans(),
        guessing=st.booleans(),
        states=st.sampled_from([0, 8, 0, 20]),
        windows=st.sampled_from([0, 0, 14]),
        prompts=st.lists(PROMPTS, min_size=2, max_size=2),
        losing=st.sampled_from([False, True, False]),
    )
    def start(self, prompts, losing, **options):
        self.rig = Rig(**options)
        self.rig.pages.losing = losing
        self.preempted, preempt = [], self.rig.scheduler._preempt  # which may be back within the same step
        self.rig.scheduler._preempt = lambda sequence: self.preempted.append(sequence) or preempt(sequence)
        for tokens in prompts:  # so that few steps are spent idle
            self.rig.add(tokens, length=50, n=2)
        self.step(3)

    @rule(
        tokens=PROMPTS,
        length=st.sampled_from([40, 1, 3, 70]),
        n=st.sampled_from([1, 1, 2, 5]),
        priority=st.sampled_from([0, 0, -1, 1]),
        scored=st.sampled_from([False, False, True]),
        salt=st.sampled_from([b"", b"", b"salt"]),
        tenant=st.sampled_from([b"", b"", b"second", b"third"]),
    )
    def add(self, **options):
        self.rig.add(**options)

    @rule(steps=st.sampled_from([1, 3, 35]))
    def step(self, steps):
        scheduler = self.rig.scheduler
        for _ in range(steps):
            running = scheduler.queues.running
            decoding = {s: len(s.blocks.tokens) for s in running if s.wanted == 1 and s.cache_limit is None}
            self.preempted.clear()
            scheduler.step()
            assert all(len(s.blocks.tokens) > length or s in self.preempted for s, length in decoding.items())

    @rule(pick=st.integers(0, 20))
    def abort(self, pick):
        if self.rig.requests:
            self.rig.scheduler.abort([self.rig.requests.pop(pick % len(self.rig.requests))])

    @rule(pick=st.integers(0, 20), losing=st.booleans(), slow_disk=st.booleans())
    def spoil(self, pick, losing, slow_disk):
        self.rig.pages.damage(pick)
        self.rig.pages.losing, self.rig.pages.page_seconds = losing, 1e9 * slow_disk

    @rule(torn=st.sampled_from([False, False, True]))
    def interrupt(self, torn):
        self.rig.interrupting = True
        try:
            self.rig.scheduler.step()
        except KeyboardInterrupt:
            self.rig.scheduler._torn = torn
        self.rig.interrupting = False
        self.rig.scheduler.abort([])

    @rule(tenant=st.sampled_from([None, b"", b"second"]))
    def reset(self, tenant):
        self.rig.scheduler.reset_cache(tenant)

    @invariant()
    def only_live_sequences_hold_blocks(self):
        scheduler = self.rig.scheduler
        assert scheduler.queues.num_running <= self.rig.capacity.sequences
        for tier, sequences in (Tier.FAST, scheduler.queues.running), (Tier.SLOW, scheduler.queues.waiting):
            blocks = {block for s in sequences for table in s.blocks.tables[:1] for block in table.blocks}
            assert scheduler.cache.manager.usage(tier, group=0).held == len(blocks)
        for queue in scheduler.queues.tenants.values():
            assert all(own == sorted(own, key=lambda s: s.sort_key) for own in (queue.running, queue.waiting))
            assert sorted(queue.shortest, key=lambda s: s.sort_key) == queue.waiting

    def teardown(self):
        if self.rig:
            self.rig.finish()


@pytest.mark.parametrize("examples", [60, pytest.param(2500, marks=pytest.mark.long)])
def test_every_request_ends_right_and_no_block_leaks(examples):
    run_state_machine_as_test(
        SchedulerMachine, settings=settings(SEEDED, max_examples=examples, stateful_step_count=30)
    )


def prompt(length, start=1):
    return [1 + (start + n) % 49 for n in range(length)]


def endless(rig, *arguments, **options):
    request = rig.add(*arguments, **options)
    request.stop_tokens = frozenset()
    return request


def test_a_long_prompt_goes_in_chunks_beside_those_that_decode():
    rig = Rig(tokens=16)
    endless(rig, prompt(3), 30)
    rig.scheduler.step()
    rig.add(prompt(50, 2), priority=-1)
    rig.finish()
    assert rig.batches[:6] == [[3], [1, 15], [1, 15], [1, 15], [1, 5], [1]]


def test_first_come_first_served_within_a_priority():
    rig = Rig(max_num_seqs=1)
    requests = [endless(rig, prompt(5, n), 3, priority=priority) for n, priority in enumerate([0, 1, 0, -1, 1])]
    assert rig.finish() == [requests[n] for n in (3, 0, 2, 1, 4)]


@pytest.mark.parametrize("limit", [{"seats": 1}, {"pages": 3}], ids=str)
def test_a_higher_priority_takes_the_seat_or_the_pages(limit):
    rig = Rig(**limit)
    slow = endless(rig, prompt(40), 20)
    rig.scheduler.step()
    equal, urgent = endless(rig, prompt(40, 2), 2), endless(rig, prompt(40, 3), 2, priority=-1)
    assert rig.finish() == [urgent, slow, equal]


def test_requests_that_arrive_together_compute_their_prefix_once():
    rig = Rig(tokens=100)
    shared = [rig.add(prompt(4 * PAGE) + prompt(5, n)) for n in range(5)]
    rig.add(prompt(9, 7))
    rig.finish()
    assert rig.computed == 4 * PAGE + 5 * 5 + 9
    assert [request.cached_tokens for request in shared] == [0] + [4 * PAGE] * 4
    assert rig.batches[0][0] == 9  # the last did not wait behind them


@pytest.mark.parametrize("seats", [1, 2, 8])
@pytest.mark.parametrize("length", [1, 4])
def test_choices_fork_their_prompt_even_with_no_cache(max_num_seqs, length):
    rig = Rig(max_num_seqs=max_num_seqs, caching=False)
    endless(rig, prompt(100), length, n=6)
    rig.finish()
    assert rig.computed == 99 + 6 * length


@pytest.mark.parametrize(
    ("slow", "page_seconds", "swaps"), [(20, 0.0, True), (20, 1e9, False), (1, 0.0, False), (0, 0.0, False)]
)
def test_preemption_swaps_if_that_is_cheaper_and_there_is_room(slow, page_seconds, swaps):
    rig = Rig(pages=5, slow=slow, caching=False)
    rig.pages.page_seconds = page_seconds
    for start in range(2):
        endless(rig, prompt(60, start), 30)
    rig.finish()
    assert (rig.scheduler.swaps, rig.scheduler.recomputations) == (swaps, not swaps)
    assert (rig.computed == 2 * 89) == swaps


def test_an_abort_in_any_state_frees_its_blocks_at_once():
    rig = Rig(pages=9, slow=9, max_num_seqs=2)
    swapped = endless(rig, prompt(40), 50, priority=1)
    decoding = endless(rig, prompt(9, 2), 50, n=3)
    rig.scheduler.step()
    rig.scheduler.step()
    prefilling, queued = endless(rig, prompt(200, 3), priority=-1), endless(rig, prompt(5, 4), priority=2)
    rig.scheduler.step()
    assert {s.blocks.tier for s in rig.scheduler.queues.waiting} == {Tier.SLOW, None} and not prefilling.pieces
    rig.scheduler.abort([swapped, decoding, prefilling, queued])
    rig.requests = [replace(queued)]
    rig.scheduler.add(*rig.requests)
    rig.finish()
    assert rig.batches[3:] == [[5]]


HYBRIDS = pytest.mark.parametrize("kinds", [{"states": 8}, {"windows": 9}, {"states": 8, "windows": 9}], ids=str)


def turn(rig, tokens, length=45, **options):
    """Returns the text with its answer, and how many of its tokens were cached."""
    request = endless(rig, tokens, length, **options)
    rig.finish()
    rig.requests.clear()
    return tokens + request.result().outputs[0].token_ids, request.cached_tokens


@HYBRIDS
@pytest.mark.parametrize("guessing", [False, True])
def test_each_turn_computes_its_new_tokens_and_at_most_a_block(kinds, guessing):
    rig, text = Rig(guessing=guessing, **kinds), []
    for number in range(10):
        known, (text, cached) = len(text), turn(rig, text + prompt(3 + 11 * number, number), 1 + 17 * number)
        assert known - PAGE <= cached <= known


@HYBRIDS
def test_an_edit_and_dropped_reasoning_resume_from_the_nearest_snapshot(kinds):
    rig = Rig(slow=50, **kinds)
    first, _ = turn(rig, prompt(100), 200)
    asked = first + prompt(70, 2)
    second, _ = turn(rig, asked, 200)
    assert turn(rig, first + prompt(70, 3))[1] == len(first) // PAGE * PAGE
    assert turn(rig, asked + second[-20:] + prompt(9, 4))[1] == len(asked) // PAGE * PAGE


def test_an_answer_leaves_one_snapshot_and_a_long_text_one_now_and_then():
    rig = Rig(pages=400, states=20, tokens=500)
    text, _ = turn(rig, prompt(9000), 300)
    assert rig.scheduler.cache.manager.usage(Tier.FAST, group=1).cached == 4
    assert [turn(rig, [*text[:length], 0], 1)[1] for length in (8990, 8000)] == [8192, 4096]


def test_a_shared_prefix_gets_a_snapshot_where_texts_part():
    rig = Rig(tokens=100, states=20)
    shared = [rig.add(prompt(4 * PAGE) + prompt(40, n)) for n in range(5)]
    rig.finish()
    assert [request.cached_tokens for request in shared] == [0, 0] + [4 * PAGE] * 3


@HYBRIDS
def test_choices_fork_a_window_and_a_state(kinds):
    rig = Rig(caching=False, **kinds)
    endless(rig, prompt(100), 4, n=3)
    rig.finish()
    assert rig.computed == 99 + 3 * 4


@HYBRIDS
@pytest.mark.parametrize("length", [1, 65])
def test_choices_fork_also_if_a_hit_leaves_only_the_last_token(kinds, length):
    rig = Rig(**kinds)
    turn(rig, prompt(length))
    rig.batches.clear()
    turn(rig, prompt(length), 9, n=3)
    assert rig.batches == [[1] * 3] * 9


@HYBRIDS
def test_choices_that_found_no_seat_start_when_one_is_free(kinds):
    rig = Rig(max_num_seqs=2, **kinds)
    endless(rig, prompt(5), 4)
    turn(rig, prompt(40, 2), 50, n=2)
    assert len(rig.batches) < 60


@pytest.mark.parametrize("slow", [0, 12])
def test_a_long_text_passes_through_a_window_without_evicting_other_texts(slow):
    rig = Rig(pages=200, windows=12, slow=slow)
    text, _ = turn(rig, prompt(200))
    turn(rig, prompt(3000, 2))
    assert turn(rig, text + prompt(5))[1] == 224


def test_a_prompt_waits_until_its_whole_window_fits():
    rig = Rig(tokens=32, windows=4, caching=False)
    endless(rig, prompt(70), 20)
    turn(rig, prompt(300, 2), 1)
    assert rig.scheduler.recomputations == 0


def test_guesses_shrink_to_the_states_that_are_free():
    rig = Rig(states=5, guessing=True)
    turn(rig, prompt(40), 100)
    assert len(rig.batches) < 50 and turn(rig, prompt(40), 1)[1] == PAGE
