"""The allocator against a model that knows only what each page holds."""

from array import array
from collections import Counter
from contextlib import contextmanager
from itertools import chain

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from hotloop.abi.batch import NO_STATE, KVCacheSpec
from hotloop.abi.batch import PAGE_TOKENS as PAGE
from hotloop.core.sizes import ceil_div
from hotloop.kv.block_pool import ABSENT, Tier
from hotloop.kv.block_table import SequenceBlocks
from hotloop.kv.hashes import tenant_mark
from hotloop.kv.manager import Admission, KVCacheManager, Layout
from hotloop.kv.recurrent import States
from hotloop.kv.tiers import Tiers
from hotloop.kv.transfers import Copy, Load, Store

from support.fake_pages import PROMPTS, SEEDED, FakePages, kv_of

FAST, SLOW = Tier
PICKS = st.integers(0, 11)
SENDERS = [(b"", b"")] * 4 + [(b"same", b""), (b"", b"same")]  # a salt and a tenant
FULL, WINDOW, STATE = KVCacheSpec(), KVCacheSpec(window=40), KVCacheSpec(recurrent=True)
PLAIN = [{FULL: 6}, {FULL: 3}, {FULL: 10}]
MIXED = [{FULL: 9, STATE: 6}, {FULL: 8, WINDOW: 5, STATE: 12}, {FULL: 5, WINDOW: 7}, {KVCacheSpec(window=33): 4}]


def swap_cost(seq):
    """How many blocks a swap would move, to whichever tier the sequence is not in."""
    other, tables = FAST if seq.tier is SLOW else SLOW, [table.within(seq.num_computed_tokens) for table in seq.tables]
    return sum(block.pages[other] == ABSENT for blocks in tables for block in blocks)


class ManagerMachine(RuleBasedStateMachine):
    admitted_tokens = 0
    kinds = PLAIN

    @initialize(
        kind=PICKS,
        slow=st.sampled_from([5, 2, 12, 0]),
        ranks=st.sampled_from([2, 1, 3]),
        stripe=st.sampled_from([1, 2]),
        root=st.sampled_from([b"root", b"root", None]),
        prompts=st.lists(PROMPTS, min_size=3, max_size=3),
    )
    def start(self, kind, slow, ranks, stripe, root, prompts):
        sizes = self.kinds[kind % len(self.kinds)]
        fast = tuple(size if group.recurrent else ceil_div(size, ranks) for group, size in sizes.items())
        self.layout, self.root = Layout(fast, (slow,) * len(fast), ranks, stripe, tuple(sizes), chunk=64), root
        self.groups = list(enumerate(sizes))
        self.manager, self.pages, self.sequences = KVCacheManager(self.layout, root), FakePages(), []
        self.filled = set()  # the last KV of each block that was computed since the latest reset
        for tokens in prompts:  # so that few steps are spent on an empty allocator
            self.arrive(tokens, SENDERS[0], 999)

    def owner(self, group, depth):
        return group, 0 if self.layout.groups[group].recurrent else depth // self.layout.stripe % self.layout.ranks

    def all_tiers(self):
        return chain(*self.manager.tiers)

    def chosen(self, pick, *tiers):
        sequences = [seq for seq in self.sequences if seq.tier in tiers]
        return sequences[pick % len(sequences)] if sequences else None

    def blocks(self, seq):
        for group, table in enumerate(seq.tables):
            for depth, block in enumerate(
                table.blocks, self.layout.groups[group].block_indices(seq.num_computed_tokens).start
            ):
                yield self.owner(group, depth), depth, block

    def slots(self, seq):
        """All that it holds."""
        yield from ((owner, block) for owner, _, block in self.blocks(seq))
        if seq.states:
            others = {*seq.states.spares, *seq.states.written.values()} - {*seq.tables[-1].blocks}
            yield from (((len(self.groups) - 1, 0), block) for block in others)

    def state(self):
        pools = [(p.usage(), [(b.tag, *b.pages) for b in p.cached]) for tiers in self.all_tiers() for p in tiers.pools]
        tables = [[(*block.pages, *block.ref_count) for *_, block in self.blocks(seq)] for seq in self.sequences]
        return (
            pools,
            tables,
            [(seq.tier, seq.num_computed_tokens, seq.reserved) for seq in self.sequences],
        )

    @contextmanager
    def changing_nothing(self):
        before = self.state()
        yield
        assert self.state() == before and not self.manager.take_transfers()

    def attempt(self, call, *arguments, success=True):
        before = self.state()
        if (answer := call(*arguments)) is not success:
            assert self.state() == before and not self.manager.take_transfers()
        return answer

    def flush(self):
        assert not self.pages.move(self.manager.take_transfers()) and not self.manager.take_transfers()

    def kept(self, tier):
        """By their contents, the full blocks in pages that are not free. A spoiled one is known by its tag alone."""
        blocks = [(tiers.owner, block) for tiers in self.all_tiers() for block in tiers.pools[tier].cached]
        blocks += [(o, b) for seq in self.sequences if seq.tier is tier for o, _, b in self.blocks(seq) if b.has_hash]
        if tier is FAST:
            return {(owner, self.pages.page(owner, block.pages[FAST])[-1]) for owner, block in blocks}
        stored = [(owner, self.pages.slow.get((owner, block.pages[SLOW])), block.tag) for owner, block in blocks]
        stored += [(entry[0].owner, entry, tag) for tag, entry in self.pages.elsewhere.items()]
        return {(owner, entry[1][-1]) for owner, entry, tag in stored if entry and entry[0].tag == tag}

    def check_lookup(self, seq):
        ends = kv_of(seq.tokens, seq.salt, seq.tenant)[PAGE - 1 :: PAGE]
        kept = self.kept(FAST) | self.kept(SLOW)

        def longest(is_cached):
            def resumes(position):
                needed = [(n, depth) for n, group in self.groups for depth in group.block_indices(position)]
                is_stop = position % PAGE == 0 or STATE not in self.layout.groups
                return is_stop and all(depth < len(ends) and is_cached(n, depth) for n, depth in needed)

            last = len(seq.tokens) - 1
            return max(filter(resumes, [*range(0, last, PAGE), min(last, len(ends) * PAGE)])) if self.root else 0

        least = longest(lambda group, depth: (self.owner(group, depth), ends[depth]) in kept)
        most = longest(lambda _, depth: ends[depth] in self.filled)
        with self.changing_nothing():
            found = self.manager.lookup(seq)
        assert least <= found <= (most if self.pages.spoiled else least) and found <= most
        return found

    def admit(self, seq, limit=None):
        manager, fresh = self.manager, seq.tier is None
        found, computed = self.check_lookup(seq) if fresh else 0, seq.num_computed_tokens
        depths = range(ceil_div(len(seq.tokens), PAGE))  # which is too many for a window, and for a state
        needs = Counter(
            self.owner(n, depth) for n, group in self.groups for depth in (range(5) if group.recurrent else depths)
        )
        room = {(group, rank): manager.usage(FAST, rank, group) for group, rank in needs}
        cost = swap_cost(seq)
        self.admitted_tokens += len(seq.tokens)
        answer = self.attempt(manager.admit, seq, limit, success=Admission.NOW)
        too_long = [
            self.layout.groups[group] for (group, rank), count in needs.items() if count > room[group, rank].total
        ]
        if fresh and too_long in ([], [FULL] * len(too_long)):
            assert (answer is Admission.NEVER) == bool(too_long)
        if all(count + (not fresh) <= room[owner].total - room[owner].held for owner, count in needs.items()):
            assert answer is Admission.NOW
        if answer is Admission.NOW:
            transfers = manager.take_transfers()
            if fresh:
                most = found if limit is None else min(found, limit)
                assert seq.num_computed_tokens in (most, most // PAGE * PAGE) or (
                    limit is not None and not manager.keeps_all
                )
                assert sum(seq.num_cached_tokens) == seq.num_computed_tokens <= most
            else:
                assert seq.num_computed_tokens == computed and cost == sum(isinstance(t, Load) for t in transfers)
            assert seq.reserved == self.reach(seq, len(seq.tokens))
            if failed := self.pages.move(transfers):
                manager.fail(seq, failed)
                self.flush()
                assert seq.tier is None

    def reach(self, seq, end):
        step = (seq.num_computed_tokens + self.layout.chunk) // PAGE * PAGE
        return end if self.manager.keeps_all or len(seq.tokens) <= step else min(end, step)

    @rule(tokens=PROMPTS, sender=st.sampled_from(SENDERS), steps=st.sampled_from([999, 999, 0, 40]))
    def arrive(self, tokens, sender, steps):
        self.sequences.append(seq := self.manager.new_sequence(array("i", tokens), *sender))
        self.admit(seq)
        if seq.tier is FAST:
            self.write(seq, steps)
            while seq.num_computed_tokens < min(steps, len(tokens)) and self.attempt(
                self.manager.reserve, seq, len(tokens) - seq.num_computed_tokens
            ):
                self.flush()
                self.write(seq, steps)

    @rule(pick=PICKS, limit=st.sampled_from([None, None, 0, 40]))
    def come_back(self, pick, limit):
        if seq := self.chosen(pick, SLOW) or self.chosen(pick, None):
            self.admit(seq, limit)

    def write(self, seq, count, num_lookahead_tokens=0, undone=0):
        start = seq.num_computed_tokens
        end, kv = (
            min(start + count, seq.reserved, len(seq.tokens)),
            kv_of(seq.tokens, seq.salt, seq.tenant),
        )
        for group, table in enumerate(seq.tables[: len(self.groups) - bool(seq.states)]):
            for slot in range(start, seq.reserved):  # a slot that is only reserved may get anything
                page = self.pages.page(self.owner(group, slot // PAGE), table.pages[slot // PAGE])
                page[slot % PAGE] = kv[slot] if slot < end else "draft"
        kept, tiers = max(start, end - min(undone, num_lookahead_tokens)), (len(self.groups) - 1, 0)
        if seq.states and end > start:
            source, saves = seq.states.route(start, end, num_lookahead_tokens)
            assert self.pages.page(tiers, source)[-1] == kv[start - 1] if start else source == NO_STATE
            for position, slot in saves.items():
                self.pages.page(tiers, slot)[:] = [kv[position - 1] if position <= kept else "draft"] * PAGE
        self.manager.commit(seq, kept - start)
        self.flush()
        self.filled.update(kv[PAGE - 1 : kept : PAGE])
        if seq.states and self.root:
            last = [(length - 1) // PAGE * PAGE for length in (seq.prompt, len(seq.tokens) + (kept == len(seq.tokens)))]
            assert all((tiers, kv[position - 1]) in self.kept(FAST) for position in last if start < position <= kept)

    @rule(
        pick=PICKS,
        slots=st.sampled_from([1, 31, 40]),
        tokens=st.sampled_from([1, 0, 27, 32]),
        token=st.integers(0, 1),
        num_lookahead_tokens=st.sampled_from([0, 0, 1, 3]),
        undone=st.integers(0, 3),
    )
    def extend(self, pick, slots, tokens, token, num_lookahead_tokens, undone):
        if seq := self.chosen(pick, FAST):
            seq.tokens.extend([token] * tokens)
            if self.attempt(self.manager.reserve, seq, slots, num_lookahead_tokens):
                assert seq.reserved >= self.reach(seq, seq.num_computed_tokens + slots)
                self.flush()
                self.write(seq, slots, num_lookahead_tokens, undone)

    @rule(pick=PICKS)
    def roll_back(self, pick):
        if seq := self.chosen(pick, FAST):
            self.manager.roll_back(seq)
            assert len(seq.tables[0].pages) == ceil_div(seq.num_computed_tokens, PAGE)

    @rule(pick=PICKS, less=st.sampled_from([0, 1, 33]))
    def fork(self, pick, less):
        if parent := self.chosen(pick, FAST):
            self.manager.roll_back(parent)
            child, length = (
                self.manager.new_sequence(parent.tokens[:], parent.salt, parent.tenant),
                max(0, parent.num_computed_tokens - less),
            )
            if not self.manager.can_fork(parent, length):
                assert length < parent.num_computed_tokens and not self.manager.keeps_all
                return
            held = [tiers.fast.held for tiers in self.all_tiers()]
            self.manager.fork(parent, child, length)
            self.sequences.append(child)
            assert held == [tiers.fast.held for tiers in self.all_tiers()]
            assert min(parent.num_computed_tokens, child.num_computed_tokens) // PAGE == (blocks := length // PAGE)
            for group in range(len(self.manager._paged)):
                assert child.tables[group].pages[:blocks] == parent.tables[group].pages[:blocks]

    @rule(pick=PICKS)
    def swap_out(self, pick):
        if seq := self.chosen(pick, FAST):
            cost, before = swap_cost(seq), seq.num_computed_tokens
            roomy = all(
                tiers.slow.available >= max(len(table.blocks) for table in seq.tables) for tiers in self.all_tiers()
            )
            if self.attempt(self.manager.swap_out, seq):
                transfers = self.manager.take_transfers()
                assert len(transfers) - cost in ((0, 1) if STATE in self.layout.groups else (0,))  # its latest snapshot
                assert (seq.tier, seq.num_computed_tokens) == (SLOW, before)
                self.pages.move(transfers)
            else:
                assert not roomy

    @rule(pick=PICKS, times=st.sampled_from([1, 1, 9]))
    def release(self, pick, times):
        for _ in range(times):
            if seq := self.chosen(pick, FAST, SLOW):
                before = self.kept(FAST)
                self.manager.release(seq)
                self.flush()
                assert self.kept(FAST) == before

    @rule(pick=PICKS)
    def save(self, pick):
        if seq := self.chosen(pick, FAST):
            self.manager.save(seq)
            self.flush()

    @rule(pick=PICKS, losing=st.booleans())
    def spoil(self, pick, losing):
        self.pages.losing = losing and pick % 2
        self.pages.damage(pick)

    @rule(pick=PICKS, swap=st.booleans(), damage=st.lists(PICKS, max_size=3))
    def leave_and_come_back(self, pick, swap, damage):
        """Meanwhile a stranger takes the fast tier's pages, so that the way back is through loads."""
        if seq := self.chosen(pick, FAST):
            if not (swap and self.manager.swap_out(seq)):
                self.manager.release(seq)
            self.manager.admit(stranger := self.manager.new_sequence(array("i", [99])))
            while stranger.tier is FAST and self.manager.reserve(stranger, stranger.reserved + PAGE):
                pass
            self.manager.release(stranger)
            self.flush()
            for slot in damage:
                self.pages.damage(slot)
            self.admit(seq)

    @rule()
    def reset(self):
        idle = not any(block for seq in self.sequences for block in self.slots(seq))
        assert self.attempt(self.manager.reset) == idle
        if idle:
            self.filled.clear()
            self.pages.erase()
            assert all(pool.free == pool.capacity for tiers in self.all_tiers() for pool in tiers.pools)
            assert not any(self.manager.lookup(seq) for seq in self.sequences)

    @rule(tenant=st.sampled_from([b"", b"same"]), release=st.booleans())
    def reset_a_tenant(self, tenant, release):
        own, others = ([seq for seq in self.sequences if (seq.tenant == tenant) is mine] for mine in (True, False))
        for seq in own * release:
            self.manager.release(seq)
        self.flush()
        before, idle = (
            [self.manager.lookup(seq) for seq in others],
            all(seq.tier is None for seq in own),
        )
        assert self.attempt(self.manager.reset, tenant) == idle
        if idle:
            self.pages.erase(tenant_mark(tenant))
            assert not any(self.manager.lookup(seq) for seq in own)
        assert [self.manager.lookup(seq) for seq in others] == before

    @precondition(lambda self: self.admitted_tokens > 10 * PAGE)
    @rule(clean=st.booleans(), same_file=st.booleans())
    def restart(self, clean, same_file):
        if clean:
            self.release(0, len(self.sequences))
            self.manager.save_cached()
            self.flush()
        self.manager, self.pages.fast = KVCacheManager(self.layout, self.root), {}
        self.sequences = [self.manager.new_sequence(seq.tokens, seq.salt, seq.tenant) for seq in self.sequences]
        if not same_file and len(self.layout.fast) == 1:
            self.pages.elsewhere = {e[0].tag: e for e in self.pages.slow.values() if e[0].block_index is not None}
            self.pages.slow = {}
        for tiers in self.all_tiers():
            elsewhere = [tag for tag, (store, _) in self.pages.elsewhere.items() if store.owner == tiers.owner]
            tiers.restore(self.pages.listed(tiers.owner), elsewhere)

    @rule(pick=PICKS)
    def misuse(self, pick):
        if seq := self.chosen(pick, FAST, SLOW, None):
            manager, stranger = (
                self.manager,
                self.manager.new_sequence(array("i", [99] * 999), seq.salt, seq.tenant),
            )
            calls = [(manager.commit, seq.reserved - seq.num_computed_tokens + 1), (manager.commit, -1)]
            calls += [
                (manager.fork, stranger, max(1, seq.num_computed_tokens)),
                (manager.fork, seq, seq.num_computed_tokens + 1),
            ]
            calls += [(manager.admit,)] if seq.tier is FAST else [(manager.reserve, 1), (manager.swap_out,)]
            for call, *arguments in calls:
                with self.changing_nothing(), pytest.raises(ValueError):
                    call(seq, *arguments)

    @invariant()
    def every_sequence_reads_its_own_kv(self):
        for seq in self.sequences:
            kv = kv_of(seq.tokens[: seq.num_computed_tokens], seq.salt, seq.tenant)
            assert seq.tier is None or len(seq.tables) == len(self.layout.fast)
            for (_, group), table in zip(self.groups, seq.tables, strict=False):
                stop = ceil_div(seq.num_computed_tokens if group.recurrent else seq.reserved, PAGE)
                assert [block.block_index for block in table.blocks] == [
                    *range(group.block_indices(seq.num_computed_tokens).start, stop)
                ]
            for owner, depth, block in self.blocks(seq):
                is_state = self.layout.groups[owner[0]].recurrent
                expected = kv[-1:] if is_state else kv[depth * PAGE : (depth + 1) * PAGE]
                if seq.tier is FAST:
                    page = block.pages[FAST] if is_state else seq.tables[owner[0]].pages[depth]
                    assert self.pages.page(owner, page)[: len(expected)] == expected
                elif block.tag not in self.pages.spoiled:
                    _, stored = self.pages.slow.get((owner, block.pages[SLOW]), (None, []))
                    assert stored[: len(expected)] == expected
                if seq.num_computed_tokens < seq.reserved and depth >= seq.num_computed_tokens // PAGE and not is_state:
                    assert not block.has_hash and sum(block.ref_count) == 1

    @invariant()
    def every_page_is_free_cached_or_held(self):
        for tier in Tier:
            holds = Counter(held for seq in self.sequences if seq.tier is tier for held in self.slots(seq))
            assert all(block.ref_count[tier] == count for (_, block), count in holds.items())
            for tiers in self.all_tiers():
                held, usage = [b for owner, b in holds if owner == tiers.owner], tiers.pools[tier].usage()
                pages = [block.pages[tier] for block in (*held, *tiers.pools[tier].cached)]
                assert len(set(pages)) == len(pages) and all(0 <= page < usage.total for page in pages)
                assert usage.held == len(held) and usage.free + usage.cached + usage.held == usage.total

    @invariant()
    def equal_blocks_have_merged(self):
        named = {(o, b) for seq in self.sequences if seq.tier is FAST for o, _, b in self.blocks(seq) if b.has_hash}
        assert len(self.kept(FAST)) == len(named) + sum(len(tiers.fast.cached) for tiers in self.all_tiers())


class MixedMachine(ManagerMachine):
    """With windows and recurrent states."""

    kinds = MIXED


MACHINES = pytest.mark.parametrize("machine", [ManagerMachine, MixedMachine])


def run_machine(machine, **changes):
    run_state_machine_as_test(machine, settings=settings(SEEDED, **{"max_examples": 300} | changes))


@MACHINES
def test_the_manager_against_its_model(machine):
    run_machine(machine, max_examples=100)


@pytest.mark.long
@MACHINES
def test_the_manager_against_its_model_at_length(machine):
    run_machine(machine, max_examples=2000, stateful_step_count=80)


def _hashes_survive_a_reset(patch):
    patch(Tiers, "clear", lambda real, self: hasattr(self, "pools") or real(self))


def _blocks_freed_before_their_prefill_count_as_computed(patch):
    def release(real, self, seq):
        self.commit(seq, min(seq.reserved, len(seq.tokens)) - seq.num_computed_tokens)
        real(self, seq)

    patch(KVCacheManager, "release", release)


def _a_swap_frees_before_it_allocates(patch):
    def admit(real, self, seq, *arguments):
        if seq.tier is SLOW:
            self._let_go(seq)
            patch(KVCacheManager, "_let_go", lambda real, self, other: other is seq or real(self, other))
        return real(self, seq, *arguments)

    patch(KVCacheManager, "admit", admit)


def _lookups_are_blind_to_the_slow_tier(patch):
    patch(Tiers, "find", lambda real, *args: block if (block := real(*args)) and block.pages[FAST] != ABSENT else None)


def _a_fork_serves_one_rank(patch):
    def fork(real, self, parent, child, length):
        real(self, parent, child, length)
        for tiers, blocks in self._by_tiers(table.blocks for table in child.tables).items():
            for block in blocks if tiers.owner.rank else ():
                tiers.fast.release(block)

    patch(KVCacheManager, "fork", fork)


def _a_swap_serves_one_rank(patch):
    def swap_out(real, self, seq):
        done = real(self, seq)
        self._transfers[:] = [t._replace(owner=t.owner._replace(rank=0)) for t in self._transfers]
        return done

    patch(KVCacheManager, "swap_out", swap_out)


def _the_hash_ignores_order(patch):
    patch(
        SequenceBlocks,
        "block_hash",
        lambda _, self, depth: b"%d %d" % (depth, sum(self.tokens[: (depth + 1) * PAGE])) + self.salt,
    )


def _the_hash_ignores_the_parent(patch):
    patch(
        SequenceBlocks,
        "block_hash",
        lambda _, self, depth: self.tokens[depth * PAGE : (depth + 1) * PAGE].tobytes() + self.salt,
    )


def _a_shared_state_is_overwritten(patch):
    patch(States, "_is_own", lambda _, self: bool(self._blocks) and not self._blocks[0].has_hash)


def _a_rejected_draft_stays_in_the_state(patch):
    patch(States, "advance", lambda real, self, position: real(self, max(self.written)))


def _a_window_keeps_what_has_left_it(patch):
    patch(KVCacheManager, "_slide", lambda *_: None)


def _the_hash_ignores_the_tenant(patch):
    patch(
        SequenceBlocks,
        "__init__",
        lambda real, self, *given: real(self, *given[:-1], b"") or setattr(self, "tenant", given[-1]),
    )


# Each fault has a short history that brings it out: the machine's layout, the blocks of three prompts, and some rules.
HISTORIES = {
    _hashes_survive_a_reset: (ManagerMachine, (2, 2, 2), "a. ba. .", ("release", 1, 9), ("reset",)),
    _blocks_freed_before_their_prefill_count_as_computed: (
        ManagerMachine,
        (0, 2, 2),
        "a a. .",
        ("arrive", 0, (b"", b"same"), 0),
        ("release", 1, 9),
    ),
    _a_swap_frees_before_it_allocates: (ManagerMachine, (2, 2, 1), "b. a. a.", ("swap_out", 0), ("come_back", 1, None)),
    _lookups_are_blind_to_the_slow_tier: (ManagerMachine, (1, 2, 1), "aa. a a", ("leave_and_come_back", 0, True, [])),
    _a_fork_serves_one_rank: (ManagerMachine, (1, 2, 2), "ab. ba. .", ("fork", 1, 1)),
    _a_swap_serves_one_rank: (ManagerMachine, (1, 2, 2), "aa. . a", ("leave_and_come_back", 1, True, [])),
    _the_hash_ignores_order: (ManagerMachine, (2, 2, 1), "aa. b. a."),
    _the_hash_ignores_the_parent: (ManagerMachine, (0, 5, 1), "aa. a a"),
    _the_hash_ignores_the_tenant: (ManagerMachine, (2, 5, 1), "a. a. ba.", ("arrive", 2, (b"", b"same"), 999)),
    _a_shared_state_is_overwritten: (
        MixedMachine,
        (1, 2, 1),
        "ba. b. a.",
        ("release", 0, 9),
        ("arrive", 2, (b"", b""), 999),
        ("fork", 1, 0),
        ("extend", 0, 1, 32, 0, 0, 1),
    ),
    _a_rejected_draft_stays_in_the_state: (MixedMachine, (0, 5, 2), "ab. b. a.", ("extend", 2, 40, 32, 0, 1, 1)),
    _a_window_keeps_what_has_left_it: (MixedMachine, (1, 2, 2), "aa. aa. ab.", ("extend", 1, 40, 32, 0, 0, 1)),
}


def replay(machine, layout, prompts, *rules):
    blocks = {"a": list(range(PAGE)), "b": list(range(PAGE))[::-1], ".": [1]}
    state, prompts = machine(), [[token for letter in prompt for token in blocks[letter]] for prompt in prompts.split()]
    for name, *arguments in ("start", *layout, 1, b"root", prompts), *rules:
        if name == "arrive":
            arguments[0] = prompts[arguments[0]]
        getattr(state, name)(*arguments)
        state.every_sequence_reads_its_own_kv()
        state.every_page_is_free_cached_or_held()
        state.equal_blocks_have_merged()


@pytest.mark.parametrize("fault", HISTORIES)
def test_the_model_notices_a_known_fault(fault, monkeypatch):
    def patch(kind, name, faulty):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *arguments: faulty(real, *arguments))

    replay(*HISTORIES[fault])
    fault(patch)
    with pytest.raises(AssertionError):
        replay(*HISTORIES[fault])


def computed(manager, blocks, release=True):
    """Each block is one token, repeated."""
    seq = manager.new_sequence(array("i", [token for token in blocks for _ in range(PAGE)]))
    assert manager.admit(seq) is Admission.NOW
    manager.commit(seq, len(seq.tokens) - seq.num_computed_tokens)
    if release:
        manager.release(seq)
    return seq


def cached_blocks(manager, blocks):
    return manager.lookup(manager.new_sequence(array("i", [t for t in blocks for _ in range(PAGE)] + [0]))) // PAGE


def test_eviction_takes_the_least_recently_used_deepest_first():
    manager = KVCacheManager(Layout((7,), (0,)), b"root")
    for blocks in [1, 2, 3], [4, 5, 6], [1, 2]:
        computed(manager, blocks)
    left = []
    for token in range(10, 17):
        computed(manager, [token], release=False)
        left.append((cached_blocks(manager, [1, 2, 3]), cached_blocks(manager, [4, 5, 6])))
    assert left == [(3, 3), (2, 3), (2, 2), (2, 1), (2, 0), (1, 0), (0, 0)]


def test_an_evicted_block_is_demoted_and_hits_are_counted_by_tier():
    manager = KVCacheManager(Layout((4,), (1,)), b"root")
    computed(manager, [1, 2])  # the slow tier has room for the first block alone
    assert [transfer.block_index for transfer in manager.take_transfers()] == [0]
    other = computed(manager, [3, 4, 5], release=False)
    assert [transfer.block_index for transfer in manager.take_transfers()] == [1]
    manager._let_go(other)
    assert computed(manager, [1, 2, 6]).num_cached_tokens == (PAGE, PAGE)


def test_a_full_hit_copies_its_last_block_computes_one_token_and_merges():
    manager = KVCacheManager(Layout((3,), (0,)), b"root")
    first = computed(manager, [1, 2], release=False)
    again = manager.new_sequence(first.tokens[:])
    manager.admit(again)
    assert again.num_computed_tokens == 2 * PAGE - 1 and manager.take_transfers() == [Copy((0, 0), 1, 2)]
    manager.commit(again, 1)
    assert again.tables[0].pages == first.tables[0].pages and manager.usage(FAST) == (1, 0, 2, 3)


def test_a_swap_skips_blocks_that_are_already_there():
    manager = KVCacheManager(Layout((4,), (4,)), b"root")
    seq = computed(manager, [1, 2], release=False)
    manager.save(seq)
    manager.take_transfers()
    seq.tokens.append(3)
    assert manager.reserve(seq, 1)
    manager.commit(seq, 1)
    assert swap_cost(seq) == 1 and manager.swap_out(seq)
    assert swap_cost(seq) == 1 and manager.admit(seq) is Admission.NOW
    assert [type(transfer) for transfer in manager.take_transfers()] == [Store, Load]


def test_a_sequence_is_dealt_to_the_ranks_in_whole_parts():
    manager = KVCacheManager(Layout((16,), (0,), ranks=32), b"root")
    computed(manager, range(8 * 33 + 1), release=False)
    assert [manager.usage(FAST, rank).held for rank in range(32)] == [16, 9] + [8] * 30


def test_a_damaged_block_is_still_found_in_the_file_of_another_process():
    machine, tokens = ManagerMachine(), [*range(PAGE + 1)]
    machine.start(kind=0, slow=5, ranks=1, stripe=1, root=b"root", prompts=[tokens])
    machine.restart(clean=True, same_file=False)
    machine.come_back(pick=0, limit=None)
    machine.leave_and_come_back(pick=0, swap=False, damage=[0])
    assert machine.sequences[0].tier is None
    machine.come_back(pick=0, limit=None)
    assert machine.sequences[0].num_cached_tokens == (0, PAGE)
