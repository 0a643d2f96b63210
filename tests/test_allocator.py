"""The allocator against a model that knows only what each page holds."""

from array import array
from collections import Counter
from contextlib import contextmanager
from itertools import chain

import pytest
from fake_pages import PROMPTS, SEEDED, FakePages, kv_of
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from hotloop.abi.batch import NO_STATE, Group
from hotloop.abi.batch import PAGE_TOKENS as PAGE
from hotloop.core.sizes import ceil_div
from hotloop.kv.block_pool import ABSENT, Tier
from hotloop.kv.block_table import Lease
from hotloop.kv.manager import Admission, Allocator, Layout
from hotloop.kv.recurrent import States
from hotloop.kv.tags import tenant_mark
from hotloop.kv.tiers import Tiers
from hotloop.kv.transfers import Copy, Load, Store

FAST, SLOW = Tier
PICKS = st.integers(0, 11)
SENDERS = [(b"", b"")] * 4 + [(b"same", b""), (b"", b"same")]  # a salt and a tenant
FULL, WINDOW, STATE = Group(), Group(window=40), Group(recurrent=True)
PLAIN = [{FULL: 6}, {FULL: 3}, {FULL: 10}]
MIXED = [{FULL: 9, STATE: 6}, {FULL: 8, WINDOW: 5, STATE: 12}, {FULL: 5, WINDOW: 7}, {Group(window=33): 4}]


class AllocatorMachine(RuleBasedStateMachine):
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
        self.allocator, self.pages, self.leases = Allocator(self.layout, root), FakePages(), []
        self.filled = set()  # the last KV of each block that was computed since the latest reset
        for tokens in prompts:  # so that few steps are spent on an empty allocator
            self.arrive(tokens, SENDERS[0], 999)

    def owner(self, group, depth):
        return group, 0 if self.layout.groups[group].recurrent else depth // self.layout.stripe % self.layout.ranks

    def homes(self):
        return chain(*self.allocator.tiers)

    def chosen(self, pick, *tiers):
        leases = [lease for lease in self.leases if lease.tier in tiers]
        return leases[pick % len(leases)] if leases else None

    def blocks(self, lease):
        for group, table in enumerate(lease.tables):
            for depth, block in enumerate(table.blocks, self.layout.groups[group].depths(lease.computed).start):
                yield self.owner(group, depth), depth, block

    def slots(self, lease):
        """All that it holds."""
        yield from ((owner, block) for owner, _, block in self.blocks(lease))
        if lease.states:
            others = {*lease.states.spares, *lease.states.written.values()} - {*lease.tables[-1].blocks}
            yield from (((len(self.groups) - 1, 0), block) for block in others)

    def state(self):
        pools = [(p.usage(), [(b.tag, *b.pages) for b in p.cached]) for home in self.homes() for p in home.pools]
        tables = [[(*block.pages, *block.holders) for *_, block in self.blocks(lease)] for lease in self.leases]
        return pools, tables, [(lease.tier, lease.computed, lease.reserved) for lease in self.leases]

    @contextmanager
    def changing_nothing(self):
        before = self.state()
        yield
        assert self.state() == before and not self.allocator.take_transfers()

    def attempt(self, call, *arguments, success=True):
        before = self.state()
        if (answer := call(*arguments)) is not success:
            assert self.state() == before and not self.allocator.take_transfers()
        return answer

    def flush(self):
        assert not self.pages.move(self.allocator.take_transfers()) and not self.allocator.take_transfers()

    def kept(self, tier):
        """By their contents, the full blocks in pages that are not free. A spoiled one is known by its tag alone."""
        blocks = [(home.owner, block) for home in self.homes() for block in home.pools[tier].cached]
        blocks += [
            (o, b) for lease in self.leases if lease.tier is tier for o, _, b in self.blocks(lease) if b.has_identity
        ]
        if tier is FAST:
            return {(owner, self.pages.page(owner, block.pages[FAST])[-1]) for owner, block in blocks}
        stored = [(owner, self.pages.slow.get((owner, block.pages[SLOW])), block.tag) for owner, block in blocks]
        stored += [(entry[0].owner, entry, tag) for tag, entry in self.pages.elsewhere.items()]
        return {(owner, entry[1][-1]) for owner, entry, tag in stored if entry and entry[0].tag == tag}

    def check_lookup(self, lease):
        ends = kv_of(lease.tokens, lease.salt, lease.tenant)[PAGE - 1 :: PAGE]
        kept = self.kept(FAST) | self.kept(SLOW)

        def longest(is_cached):
            def resumes(position):
                needed = [(n, depth) for n, group in self.groups for depth in group.depths(position)]
                is_stop = position % PAGE == 0 or STATE not in self.layout.groups
                return is_stop and all(depth < len(ends) and is_cached(n, depth) for n, depth in needed)

            last = len(lease.tokens) - 1
            return max(filter(resumes, [*range(0, last, PAGE), min(last, len(ends) * PAGE)])) if self.root else 0

        least = longest(lambda group, depth: (self.owner(group, depth), ends[depth]) in kept)
        most = longest(lambda _, depth: ends[depth] in self.filled)
        with self.changing_nothing():
            found = self.allocator.lookup(lease)
        assert least <= found <= (most if self.pages.spoiled else least) and found <= most
        return found

    def admit(self, lease, limit=None):
        allocator, fresh = self.allocator, lease.tier is None
        found, computed = self.check_lookup(lease) if fresh else 0, lease.computed
        depths = range(ceil_div(len(lease.tokens), PAGE))  # which is too many for a window, and for a state
        needs = Counter(
            self.owner(n, depth) for n, group in self.groups for depth in (range(5) if group.recurrent else depths)
        )
        room = {(group, rank): allocator.usage(FAST, rank, group) for group, rank in needs}
        cost = allocator.swap_cost(lease)
        answer = self.attempt(allocator.admit, lease, limit, success=Admission.NOW)
        too_long = [
            self.layout.groups[group] for (group, rank), count in needs.items() if count > room[group, rank].total
        ]
        if fresh and too_long in ([], [FULL] * len(too_long)):
            assert (answer is Admission.NEVER) == bool(too_long)
        if all(count + (not fresh) <= room[owner].total - room[owner].held for owner, count in needs.items()):
            assert answer is Admission.NOW
        if answer is Admission.NOW:
            transfers = allocator.take_transfers()
            if fresh:
                most = found if limit is None else min(found, limit)
                assert lease.computed in (most, most // PAGE * PAGE) or (limit is not None and not allocator.keeps_all)
                assert sum(lease.found) == lease.computed <= most
            else:
                assert lease.computed == computed and cost == sum(isinstance(t, Load) for t in transfers)
            assert lease.reserved == self.reach(lease, len(lease.tokens))
            if failed := self.pages.move(transfers):
                allocator.fail(lease, failed)
                self.flush()
                assert lease.tier is None

    def reach(self, lease, end):
        step = (lease.computed + self.layout.chunk) // PAGE * PAGE
        return end if self.allocator.keeps_all or len(lease.tokens) <= step else min(end, step)

    @rule(tokens=PROMPTS, sender=st.sampled_from(SENDERS), steps=st.sampled_from([999, 999, 0, 40]))
    def arrive(self, tokens, sender, steps):
        self.leases.append(lease := self.allocator.lease(array("i", tokens), *sender))
        self.admit(lease)
        if lease.tier is FAST:
            self.write(lease, steps)
            while lease.computed < min(steps, len(tokens)) and self.attempt(
                self.allocator.reserve, lease, len(tokens) - lease.computed
            ):
                self.flush()
                self.write(lease, steps)

    @rule(pick=PICKS, limit=st.sampled_from([None, None, 0, 40]))
    def come_back(self, pick, limit):
        if lease := self.chosen(pick, SLOW) or self.chosen(pick, None):
            self.admit(lease, limit)

    def write(self, lease, count, undoable=0, undone=0):
        start = lease.computed
        end, kv = min(start + count, lease.reserved, len(lease.tokens)), kv_of(lease.tokens, lease.salt, lease.tenant)
        for group, table in enumerate(lease.tables[: len(self.groups) - bool(lease.states)]):
            for slot in range(start, lease.reserved):  # a slot that is only reserved may get anything
                page = self.pages.page(self.owner(group, slot // PAGE), table.pages[slot // PAGE])
                page[slot % PAGE] = kv[slot] if slot < end else "draft"
        kept, home = max(start, end - min(undone, undoable)), (len(self.groups) - 1, 0)
        if lease.states and end > start:
            source, saves = lease.states.route(start, end, undoable)
            assert self.pages.page(home, source)[-1] == kv[start - 1] if start else source == NO_STATE
            for position, slot in saves.items():
                self.pages.page(home, slot)[:] = [kv[position - 1] if position <= kept else "draft"] * PAGE
        self.allocator.commit(lease, kept - start)
        self.flush()
        self.filled.update(kv[PAGE - 1 : kept : PAGE])
        if lease.states and self.root:
            last = [
                (length - 1) // PAGE * PAGE
                for length in (lease.prompt, len(lease.tokens) + (kept == len(lease.tokens)))
            ]
            assert all((home, kv[position - 1]) in self.kept(FAST) for position in last if start < position <= kept)

    @rule(
        pick=PICKS,
        slots=st.sampled_from([1, 31, 40]),
        tokens=st.sampled_from([1, 0, 27, 32]),
        token=st.integers(0, 1),
        undoable=st.sampled_from([0, 0, 1, 3]),
        undone=st.integers(0, 3),
    )
    def extend(self, pick, slots, tokens, token, undoable, undone):
        if lease := self.chosen(pick, FAST):
            lease.tokens.extend([token] * tokens)
            if self.attempt(self.allocator.reserve, lease, slots, undoable):
                assert lease.reserved >= self.reach(lease, lease.computed + slots)
                self.flush()
                self.write(lease, slots, undoable, undone)

    @rule(pick=PICKS)
    def roll_back(self, pick):
        if lease := self.chosen(pick, FAST):
            self.allocator.roll_back(lease)
            assert len(lease.tables[0].pages) == ceil_div(lease.computed, PAGE)

    @rule(pick=PICKS, less=st.sampled_from([0, 1, 33]))
    def fork(self, pick, less):
        if parent := self.chosen(pick, FAST):
            self.allocator.roll_back(parent)
            child, length = (
                self.allocator.lease(parent.tokens[:], parent.salt, parent.tenant),
                max(0, parent.computed - less),
            )
            if not self.allocator.can_fork(parent, length):
                assert length < parent.computed and not self.allocator.keeps_all
                return
            held = [home.fast.held for home in self.homes()]
            self.allocator.fork(parent, child, length)
            self.leases.append(child)
            assert held == [home.fast.held for home in self.homes()]
            assert self.allocator.common_prefix([parent, child]) == length // PAGE * PAGE

    @rule(pick=PICKS)
    def swap_out(self, pick):
        if lease := self.chosen(pick, FAST):
            cost, before = self.allocator.swap_cost(lease), lease.computed
            roomy = all(
                home.slow.available >= max(len(table.blocks) for table in lease.tables) for home in self.homes()
            )
            if self.attempt(self.allocator.swap_out, lease):
                transfers = self.allocator.take_transfers()
                assert len(transfers) - cost in ((0, 1) if STATE in self.layout.groups else (0,))  # its latest snapshot
                assert (lease.tier, lease.computed) == (SLOW, before)
                self.pages.move(transfers)
            else:
                assert not roomy

    @rule(pick=PICKS, times=st.sampled_from([1, 1, 9]))
    def release(self, pick, times):
        for _ in range(times):
            if lease := self.chosen(pick, FAST, SLOW):
                before = self.kept(FAST)
                self.allocator.release(lease)
                self.flush()
                assert self.kept(FAST) == before

    @rule(pick=PICKS)
    def save(self, pick):
        if lease := self.chosen(pick, FAST):
            self.allocator.save(lease)
            self.flush()

    @rule(pick=PICKS, losing=st.booleans())
    def spoil(self, pick, losing):
        self.pages.losing = losing and pick % 2
        self.pages.damage(pick)

    @rule(pick=PICKS, swap=st.booleans(), damage=st.lists(PICKS, max_size=3))
    def leave_and_come_back(self, pick, swap, damage):
        """Meanwhile a stranger takes the fast tier's pages, so that the way back is through loads."""
        if lease := self.chosen(pick, FAST):
            if not (swap and self.allocator.swap_out(lease)):
                self.allocator.release(lease)
            self.allocator.admit(stranger := self.allocator.lease(array("i", [99])))
            while stranger.tier is FAST and self.allocator.reserve(stranger, stranger.reserved + PAGE):
                pass
            self.allocator.release(stranger)
            self.flush()
            for slot in damage:
                self.pages.damage(slot)
            self.admit(lease)

    @rule()
    def reset(self):
        idle = not any(block for lease in self.leases for block in self.slots(lease))
        assert self.attempt(self.allocator.reset) == idle
        if idle:
            self.filled.clear()
            self.pages.erase()
            assert all(pool.free == pool.capacity for home in self.homes() for pool in home.pools)
            assert not any(self.allocator.lookup(lease) for lease in self.leases)

    @rule(tenant=st.sampled_from([b"", b"same"]), release=st.booleans())
    def reset_a_tenant(self, tenant, release):
        own, others = ([lease for lease in self.leases if (lease.tenant == tenant) is mine] for mine in (True, False))
        for lease in own * release:
            self.allocator.release(lease)
        self.flush()
        before, idle = [self.allocator.lookup(lease) for lease in others], all(lease.tier is None for lease in own)
        assert self.attempt(self.allocator.reset, tenant) == idle
        if idle:
            self.pages.erase(tenant_mark(tenant))
            assert not any(self.allocator.lookup(lease) for lease in own)
        assert [self.allocator.lookup(lease) for lease in others] == before

    @precondition(lambda self: self.allocator.hits.asked > 10 * PAGE)
    @rule(clean=st.booleans(), same_file=st.booleans())
    def restart(self, clean, same_file):
        if clean:
            self.release(0, len(self.leases))
            self.allocator.save_cached()
            self.flush()
        self.allocator, self.pages.fast = Allocator(self.layout, self.root), {}
        self.leases = [self.allocator.lease(lease.tokens, lease.salt, lease.tenant) for lease in self.leases]
        if not same_file and len(self.layout.fast) == 1:
            self.pages.elsewhere = {e[0].tag: e for e in self.pages.slow.values() if e[0].depth is not None}
            self.pages.slow = {}
        for home in self.homes():
            elsewhere = [tag for tag, (store, _) in self.pages.elsewhere.items() if store.owner == home.owner]
            home.restore(self.pages.listed(home.owner), elsewhere)

    @rule(pick=PICKS)
    def misuse(self, pick):
        if lease := self.chosen(pick, FAST, SLOW, None):
            allocator, stranger = self.allocator, self.allocator.lease(array("i", [99] * 999), lease.salt, lease.tenant)
            calls = [(allocator.commit, lease.reserved - lease.computed + 1), (allocator.commit, -1)]
            calls += [(allocator.fork, stranger, max(1, lease.computed)), (allocator.fork, lease, lease.computed + 1)]
            calls += [(allocator.admit,)] if lease.tier is FAST else [(allocator.reserve, 1), (allocator.swap_out,)]
            for call, *arguments in calls:
                with self.changing_nothing(), pytest.raises(ValueError):
                    call(lease, *arguments)

    @invariant()
    def every_lease_reads_its_own_kv(self):
        for lease in self.leases:
            kv = kv_of(lease.tokens[: lease.computed], lease.salt, lease.tenant)
            assert lease.tier is None or len(lease.tables) == len(self.layout.fast)
            for (_, group), table in zip(self.groups, lease.tables, strict=False):
                stop = ceil_div(lease.computed if group.recurrent else lease.reserved, PAGE)
                assert [block.depth for block in table.blocks] == [*range(group.depths(lease.computed).start, stop)]
            for owner, depth, block in self.blocks(lease):
                is_state = self.layout.groups[owner[0]].recurrent
                expected = kv[-1:] if is_state else kv[depth * PAGE : (depth + 1) * PAGE]
                if lease.tier is FAST:
                    page = block.pages[FAST] if is_state else lease.tables[owner[0]].pages[depth]
                    assert self.pages.page(owner, page)[: len(expected)] == expected
                elif block.tag not in self.pages.spoiled:
                    _, stored = self.pages.slow.get((owner, block.pages[SLOW]), (None, []))
                    assert stored[: len(expected)] == expected
                if lease.computed < lease.reserved and depth >= lease.computed // PAGE and not is_state:
                    assert not block.has_identity and sum(block.holders) == 1

    @invariant()
    def every_page_is_free_cached_or_held(self):
        for tier in Tier:
            holds = Counter(held for lease in self.leases if lease.tier is tier for held in self.slots(lease))
            assert all(block.holders[tier] == count for (_, block), count in holds.items())
            for home in self.homes():
                held, usage = [b for owner, b in holds if owner == home.owner], home.pools[tier].usage()
                pages = [block.pages[tier] for block in (*held, *home.pools[tier].cached)]
                assert len(set(pages)) == len(pages) and all(0 <= page < usage.total for page in pages)
                assert usage.held == len(held) and usage.free + usage.cached + usage.held == usage.total

    @invariant()
    def equal_blocks_have_merged(self):
        named = {
            (o, b) for lease in self.leases if lease.tier is FAST for o, _, b in self.blocks(lease) if b.has_identity
        }
        assert len(self.kept(FAST)) == len(named) + sum(len(home.fast.cached) for home in self.homes())


class MixedMachine(AllocatorMachine):
    """With windows and recurrent states."""

    kinds = MIXED


MACHINES = pytest.mark.parametrize("machine", [AllocatorMachine, MixedMachine])


def run_machine(machine, **changes):
    run_state_machine_as_test(machine, settings=settings(SEEDED, **{"max_examples": 300} | changes))


@MACHINES
def test_the_allocator_against_its_model(machine):
    run_machine(machine, max_examples=100)


@pytest.mark.long
@MACHINES
def test_the_allocator_against_its_model_at_length(machine):
    run_machine(machine, max_examples=2000, stateful_step_count=80)


def _identities_survive_a_reset(patch):
    patch(Tiers, "clear", lambda real, self: hasattr(self, "pools") or real(self))


def _blocks_freed_before_their_prefill_count_as_computed(patch):
    def release(real, self, lease):
        self.commit(lease, min(lease.reserved, len(lease.tokens)) - lease.computed)
        real(self, lease)

    patch(Allocator, "release", release)


def _a_swap_frees_before_it_allocates(patch):
    def admit(real, self, lease, *arguments):
        if lease.tier is SLOW:
            self._let_go(lease)
            patch(Allocator, "_let_go", lambda real, self, other: other is lease or real(self, other))
        return real(self, lease, *arguments)

    patch(Allocator, "admit", admit)


def _lookups_are_blind_to_the_slow_tier(patch):
    patch(Tiers, "find", lambda real, *args: block if (block := real(*args)) and block.pages[FAST] != ABSENT else None)


def _a_fork_serves_one_rank(patch):
    def fork(real, self, parent, child, length):
        real(self, parent, child, length)
        for home, blocks in self._by_home(table.blocks for table in child.tables).items():
            for block in blocks if home.owner.rank else ():
                home.fast.release(block)

    patch(Allocator, "fork", fork)


def _a_swap_serves_one_rank(patch):
    def swap_out(real, self, lease):
        done = real(self, lease)
        self._transfers[:] = [t._replace(owner=t.owner._replace(rank=0)) for t in self._transfers]
        return done

    patch(Allocator, "swap_out", swap_out)


def _the_hash_ignores_order(patch):
    patch(
        Lease, "identity", lambda _, self, depth: b"%d %d" % (depth, sum(self.tokens[: (depth + 1) * PAGE])) + self.salt
    )


def _the_hash_ignores_the_parent(patch):
    patch(
        Lease, "identity", lambda _, self, depth: self.tokens[depth * PAGE : (depth + 1) * PAGE].tobytes() + self.salt
    )


def _a_shared_state_is_overwritten(patch):
    patch(States, "_is_own", lambda _, self: bool(self._blocks) and not self._blocks[0].has_identity)


def _a_rejected_guess_stays_in_the_state(patch):
    patch(States, "advance", lambda real, self, position: real(self, max(self.written)))


def _a_window_keeps_what_has_left_it(patch):
    patch(Allocator, "_slide", lambda *_: None)


def _the_hash_ignores_the_tenant(patch):
    patch(
        Lease, "__init__", lambda real, self, *given: real(self, *given[:-1], b"") or setattr(self, "tenant", given[-1])
    )


MIXED_FAULTS = [_a_shared_state_is_overwritten, _a_rejected_guess_stays_in_the_state, _a_window_keeps_what_has_left_it]
FAULTS = [
    _identities_survive_a_reset,
    _blocks_freed_before_their_prefill_count_as_computed,
    _a_swap_frees_before_it_allocates,
    _lookups_are_blind_to_the_slow_tier,
    _a_fork_serves_one_rank,
    _a_swap_serves_one_rank,
    _the_hash_ignores_order,
    _the_hash_ignores_the_parent,
    _the_hash_ignores_the_tenant,
]


@pytest.mark.parametrize("fault", FAULTS + MIXED_FAULTS)
def test_the_model_notices_a_known_fault(fault, monkeypatch):
    def patch(kind, name, faulty):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *arguments: faulty(real, *arguments))

    fault(patch)
    with pytest.raises(AssertionError):
        run_machine(
            MixedMachine if fault in MIXED_FAULTS else AllocatorMachine,
            phases=[Phase.generate],
            report_multiple_bugs=False,
        )


def computed(allocator, blocks, release=True):
    """Each block is one token, repeated."""
    lease = allocator.lease(array("i", [token for token in blocks for _ in range(PAGE)]))
    assert allocator.admit(lease) is Admission.NOW
    allocator.commit(lease, len(lease.tokens) - lease.computed)
    if release:
        allocator.release(lease)
    return lease


def cached_blocks(allocator, blocks):
    return allocator.lookup(allocator.lease(array("i", [t for t in blocks for _ in range(PAGE)] + [0]))) // PAGE


def test_eviction_takes_the_least_recently_used_deepest_first():
    allocator = Allocator(Layout((7,), (0,)), b"root")
    for blocks in [1, 2, 3], [4, 5, 6], [1, 2]:
        computed(allocator, blocks)
    left = []
    for token in range(10, 17):
        computed(allocator, [token], release=False)
        left.append((cached_blocks(allocator, [1, 2, 3]), cached_blocks(allocator, [4, 5, 6])))
    assert left == [(3, 3), (2, 3), (2, 2), (2, 1), (2, 0), (1, 0), (0, 0)]


def test_an_evicted_block_is_demoted_and_hits_are_counted_by_tier():
    allocator = Allocator(Layout((4,), (1,)), b"root")
    computed(allocator, [1, 2])  # the slow tier has room for the first block alone
    assert [transfer.depth for transfer in allocator.take_transfers()] == [0]
    other = computed(allocator, [3, 4, 5], release=False)
    assert [transfer.depth for transfer in allocator.take_transfers()] == [1]
    allocator._let_go(other)
    assert computed(allocator, [1, 2, 6]).found == (PAGE, PAGE)
    assert (allocator.hits.rate(FAST), allocator.hits.rate(SLOW)) == (1 / 8, 1 / 8)


def test_a_preempted_lease_that_finds_its_own_blocks_is_no_hit():
    allocator = Allocator(Layout((4,), (0,)), b"root")
    lease = allocator.lease(array("i", range(2 * PAGE)))
    allocator.admit(lease)
    allocator.commit(lease, 2 * PAGE)
    allocator.release(lease)
    allocator.admit(lease)
    assert lease.computed and (allocator.hits.asked, allocator.hits.fast) == (2 * PAGE, 0)


def test_a_full_hit_copies_its_last_block_computes_one_token_and_merges():
    allocator = Allocator(Layout((3,), (0,)), b"root")
    first = computed(allocator, [1, 2], release=False)
    again = allocator.lease(first.tokens[:])
    allocator.admit(again)
    assert again.computed == 2 * PAGE - 1 and allocator.take_transfers() == [Copy((0, 0), 1, 2)]
    allocator.commit(again, 1)
    assert again.tables[0].pages == first.tables[0].pages and allocator.usage(FAST) == (1, 0, 2, 3)


def test_a_swap_skips_blocks_that_are_already_there():
    allocator = Allocator(Layout((4,), (4,)), b"root")
    lease = computed(allocator, [1, 2], release=False)
    allocator.save(lease)
    allocator.take_transfers()
    lease.tokens.append(3)
    assert allocator.reserve(lease, 1)
    allocator.commit(lease, 1)
    assert allocator.swap_cost(lease) == 1 and allocator.swap_out(lease)
    assert allocator.swap_cost(lease) == 1 and allocator.admit(lease) is Admission.NOW
    assert [type(transfer) for transfer in allocator.take_transfers()] == [Store, Load]


def test_a_sequence_is_dealt_to_the_ranks_in_whole_parts():
    allocator = Allocator(Layout((16,), (0,), ranks=32), b"root")
    computed(allocator, range(8 * 33 + 1), release=False)
    assert [allocator.usage(FAST, rank).held for rank in range(32)] == [16, 9] + [8] * 30
