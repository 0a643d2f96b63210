"""The KV cache keeps secrets: its files are encrypted, its blocks expire, and its tenants are kept apart."""

import os
import struct
import subprocess
import sys
import threading
import time
from array import array
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest

from hotloop import LLM
from hotloop.core.files import try_lock
from hotloop.kv import expiry
from hotloop.kv.block_pool import Tier
from hotloop.kv.hashes import make_tag, tenant_mark
from hotloop.kv.manager import KVCacheManager, Layout
from hotloop.kv.transfers import Owner, Store
from hotloop.offload import sweeper
from hotloop.offload.page_file import PageFile, open_existing

from support.checkpoints import REAL, TOKENS, write_family
from support.disk_cache import PAGE_BYTES, PARAMS, ask, once
from support.emulator.install import gpu_for_tests
from support.harness import totals
from support.ranks import split
from support.serving import eventually

long = pytest.mark.long
ALICE, BOB = b"alice's key, after scrypt.......", b""
DIGITS = "4111111111111111902731640058273946"
DAY = 24 * 3600


def kv_cache(llm):
    return llm._engine.core.scheduler.cache


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def in_memory(llm):
    """Yields the bytes of each cached block and snapshot, with its identity."""
    for home in chain(*kv_cache(llm).manager.tiers):
        connector = kv_cache(llm).connectors[home.owner]
        assert home.fast.cached
        for block in home.fast.cached:
            page = connector._page(block.pages[Tier.FAST])
            llm._engine.model.device.read(page, data := bytearray(page.size))
            yield bytes(data), block.secret


def check_hidden(blocks, stored):
    """Looks for pieces from all over each page, since a single token's values give that token away."""
    for page, identity in blocks:
        pieces = [page[start : start + 16] for start in range(0, len(page), len(page) // 256 * 16)]
        telling = [piece for piece in pieces if len(set(piece)) > 8]
        assert telling and len(identity) == 32
        assert not any(piece in stored for piece in [*telling, identity[:16], identity[16:]])


def settle(llm):
    for connector in kv_cache(llm).connectors.values():
        connector.contents()


def tags_in(path):
    """Reads all records, whether or not they have expired."""
    with path.open("rb") as file:
        return [record.tag for _, record in open_existing(file)._records()]


@contextmanager
def as_tenant(tenant):
    real = KVCacheManager.new_sequence
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            KVCacheManager, "new_sequence", lambda self, tokens, salt=b"", *_, **__: real(self, tokens, salt, tenant)
        )
        yield


def hit(llm, tenant, tokens=TOKENS):
    with as_tenant(tenant):
        return ask(llm, tokens).num_cached_tokens


@pytest.fixture
def wait_days(monkeypatch):
    clock = SimpleNamespace(offset=0, time=lambda: time.time() + clock.offset)
    monkeypatch.setattr(expiry, "time", clock)
    return lambda days: setattr(clock, "offset", clock.offset + days * DAY)


# Encryption


@long
def test_the_digits_of_a_raw_prompt_are_not_in_the_file(reference, no_saved_kv):
    command = [sys.executable, "-m", "hotloop", "run", "--raw", "--max-tokens=1", "--model", REAL]
    subprocess.run(command, input=DIGITS, capture_output=True, text=True, check=True)
    stored = on_disk(no_saved_kv)
    with LLM(REAL) as llm:
        (result,) = llm.generate(DIGITS, PARAMS)
        assert (len(result.prompt_token_ids), result.num_cached_tokens) == (34, 32)
        check_hidden(in_memory(llm), stored)


@pytest.mark.parametrize("name", [None, pytest.param("qwen3_5", marks=long), pytest.param("gemma4", marks=long)])
def test_files_hold_no_block_no_snapshot_no_identity_and_no_tenant(tiny, tmp_path, no_saved_kv, name):
    model = write_family(name, tmp_path) if name else tiny
    with LLM(model) as llm, as_tenant(ALICE):
        expected, blocks = ask(llm), list(in_memory(llm))
    stored = on_disk(no_saved_kv)
    assert len(stored) > sum(len(page) for page, _ in blocks) and ALICE[:8] not in stored
    check_hidden(blocks, stored)
    with as_tenant(ALICE):
        result = once(model)
    assert (result, result.num_cached_tokens) == (expected, 288)


@pytest.mark.parametrize("caching", [True, False])
def test_a_swapped_block_with_no_identity_has_a_random_key(tiny, no_saved_kv, monkeypatch, caching):
    written, write = [], PageFile.write

    def spy(self, store, order, page):
        write(self, store, order, page)
        if store.block_index is None:
            written.append((bytes(page), store.secret, os.pread(self.file.fileno(), 1 << 22, 0)))

    monkeypatch.setattr(PageFile, "write", spy)
    # The second runs out of pages while the third's last block is partly full.
    prompts = [{"prompt_token_ids": TOKENS[start:end]} for start, end in enumerate([94, 90, 72])]
    with LLM(tiny, kv_cache_tokens=320, enable_prefix_caching=caching, speculative="none") as llm:
        llm._engine.core.scheduler._swap_is_cheaper = lambda seq_blocks: True
        llm.generate(prompts, replace(PARAMS, max_tokens=40))
    assert written and len({secret for _, secret, _ in written}) == len(written)
    for page, secret, stored in written:
        check_hidden([(page, secret)], stored)


def test_only_its_secret_opens_a_page_and_no_two_writes_are_alike(tmp_path):
    page, into, secret = bytearray(os.urandom(999)), bytearray(999), os.urandom(32)
    tag = make_tag(secret, tenant_mark(BOB))
    with (tmp_path / "file").open("w+b", buffering=0) as file:
        pages, other_group = PageFile(file, bytes(32), 999), PageFile(file, b"r" * 32, 999)
        for slot in range(2):
            pages.write(Store(Owner(0, 0), 0, slot, tag, 0, secret, expiry.now()), 1, page)
        first, second = (os.pread(file.fileno(), 999, 8192 + slot * 999) for slot in range(2))
        assert sum(a == b for a, b in zip(first, second, strict=True)) < 50
        assert not pages.read(0, tag, tag, into) and not other_group.read(0, tag, secret, into)
        assert pages.read(0, tag, secret, into) and into == page


# Old and unused files


@pytest.mark.parametrize("options", [{}, {"kv_swap_gb": 0}, pytest.param(split(2), marks=long)], ids=str)
def test_any_start_wipes_unencrypted_files_and_deletes_unreadable_ones(tiny, tmp_path, no_saved_kv, options):
    no_saved_kv.mkdir()
    idle, busy, noise, newer, new, link = (no_saved_kv / f"{n:014}00-0.kv" for n in range(6))
    mine, unencrypted = no_saved_kv / "mine.kv", struct.pack("<8sI32sQ", b"HOTLOOPC", 1, bytes(32), 64) + b"KV" * 9999
    for path in idle, busy, mine:
        path.write_bytes(unencrypted)
    noise.write_bytes(b"noise")
    newer.write_bytes(unencrypted.replace(b"C\1", b"C\3"))
    new.touch()
    link.symlink_to(mine)
    with busy.open("r+b") as file:
        assert try_lock(file)
        with LLM(tiny, **options):
            assert not file.read() and set(no_saved_kv.glob("0000000000*")) == {new, link}
    assert mine.read_bytes() == unencrypted


@pytest.mark.parametrize("name", [None, pytest.param("qwen3_5", marks=long), pytest.param("gemma4", marks=long)])
def test_blocks_go_seven_days_after_their_last_hit_in_either_tier(tiny, tmp_path, no_saved_kv, wait_days, name):
    model = write_family(name, tmp_path) if name else tiny
    with LLM(model) as llm:
        expected = ask(llm)
        ask(llm, TOKENS[1:])
        wait_days(6.9)
        assert ask(llm).num_cached_tokens == 288 and not totals(llm).slow_hits
    wait_days(6.9)
    with LLM(model) as llm:
        assert [ask(llm, TOKENS[start:]).num_cached_tokens for start in (0, 1)] == [288, 0]
    wait_days(6.9)
    with LLM(model) as llm:
        result = ask(llm)
        assert (result, result.num_cached_tokens) == (expected, 288)
        wait_days(0.2)  # the other prompt was still fresh at this engine's start
        assert ask(llm, TOKENS[1:]).num_cached_tokens == 0
        wait_days(7)
        assert ask(llm).num_cached_tokens == 0


@long
def test_a_hit_in_memory_renews_the_files_of_all_ranks(tiny, no_saved_kv, wait_days):
    """The ranks' own clocks cannot be moved, so the blocks are made in the past."""
    wait_days(-6)
    with LLM(tiny, **split(2)) as llm:
        ask(llm)
        ask(llm, TOKENS[1:])
        wait_days(6)
        ask(llm)
    wait_days(2)
    with LLM(tiny, **split(2)) as llm:
        assert [len(tags_in(path)) for path in no_saved_kv.iterdir()] == [9, 9]
        assert [ask(llm, TOKENS[start:]).num_cached_tokens for start in (0, 1)] == [288, 0]


def test_an_idle_engine_sweeps_its_own_file_and_those_of_other_models(tiny, no_saved_kv, wait_days, monkeypatch):
    monkeypatch.setattr(sweeper, "SWEEP_SECONDS", 0.02)
    with LLM(tiny) as llm:
        (own,) = no_saved_kv.iterdir()
        ask(llm)
        ask(llm, TOKENS[1:])
        settle(llm)
        (other := no_saved_kv / f"{0:016}-0.kv").write_bytes(own.read_bytes())
        wait_days(4)
        ask(llm)
        settle(llm)
        wait_days(4)
        eventually(lambda: not other.exists() and own.stat().st_size == 8192 + 9 * PAGE_BYTES)
        assert len(tags_in(own)) == 9
        wait_days(4)
        eventually(lambda: own.stat().st_size == 4096)
    assert own.stat().st_size == 4096  # the stop did not store what had expired in memory


# Tenants


def test_a_tenant_and_a_salt_cannot_stand_in_for_each_other():
    manager, tokens = KVCacheManager(Layout((1,), (0,)), b"root"), array("i", range(32))
    senders = [(b"", b""), (b"ab", b""), (b"a", b"b"), (b"b", b"a"), (b"", b"ab"), (b"\0", b""), (b"", b"\0")]
    assert len({manager.new_sequence(tokens, *sender).block_hash(0) for sender in senders}) == len(senders)


TENANT_CASES = [
    pytest.param(None, {}, id="plain"),
    pytest.param("qwen3_5", {}, id="recurrent", marks=long),
    pytest.param("gemma4", {}, id="windows", marks=long),
    pytest.param(None, split(2), id="tensor ranks", marks=long),
    pytest.param(None, split(1, 2), id="context ranks", marks=long),
]


@pytest.mark.parametrize(("name", "options"), TENANT_CASES)
def test_a_reset_forgets_one_tenant_in_memory_and_in_every_file(tiny, tmp_path, no_saved_kv, name, options):
    model = write_family(name, tmp_path) if name else tiny
    with LLM(model, **options) as first, LLM(model, **options) as second:
        assert [hit(first, tenant) for tenant in (ALICE, BOB, ALICE, BOB)] == [0, 0, 288, 288]
        assert [hit(second, tenant, TOKENS[1:]) for tenant in (ALICE, BOB)] == [0, 0]
        settle(second)
        assert kv_cache(first).reset(ALICE)
        marks = {tag[-8:] for path in no_saved_kv.iterdir() for tag in tags_in(path)}
        assert marks == {tenant_mark(BOB)} and [hit(first, tenant) for tenant in (ALICE, BOB)] == [0, 288]
    with LLM(model, **options) as llm:
        assert [hit(llm, BOB, TOKENS[start:]) for start in (0, 1)] == [288, 288]
        assert kv_cache(llm).reset(BOB)
        kv_cache(llm).restart()  # as after Ctrl-C
        assert [hit(llm, ALICE), hit(llm, BOB), hit(llm, BOB, TOKENS[1:])] == [288, 0, 0]


def test_only_a_tenants_own_requests_keep_it_from_a_reset(tiny, no_saved_kv):
    with LLM(tiny) as llm:
        expected = ask(llm)
        with as_tenant(ALICE):
            pieces = llm.stream(TOKENS, PARAMS)
            tokens = list(next(pieces).token_ids)
        assert not kv_cache(llm).reset(ALICE) and not kv_cache(llm).reset() and kv_cache(llm).reset(BOB)
        assert tokens + [token for piece in pieces for token in piece.token_ids] == expected.outputs[0].token_ids
        assert [hit(llm, ALICE), hit(llm, BOB)] == [288, 0]


def test_a_reset_drops_its_tenants_queued_stores_and_does_not_wait_for_others(tiny, no_saved_kv, monkeypatch):
    turns, write = threading.Semaphore(0), PageFile.write
    monkeypatch.setattr(PageFile, "write", lambda *given: turns.acquire() and write(*given))
    with LLM(tiny) as llm:
        try:
            hit(llm, ALICE)
            hit(llm, BOB)
            resetting = threading.Thread(target=kv_cache(llm).reset, args=[ALICE])
            resetting.start()
            eventually(lambda: kv_cache(llm).connectors[0, 0]._urgent or not resetting.is_alive())
            turns.release()  # for the one store that was under way
            resetting.join(60)
            assert not resetting.is_alive()
        finally:
            turns.release(99)
    assert [tag[-8:] for tag in tags_in(*no_saved_kv.iterdir())] == [tenant_mark(BOB)] * 9


@long
def test_a_reset_forgets_one_tenant_in_a_gpus_pinned_tier(tiny, no_saved_kv, wait_days):
    with gpu_for_tests(), LLM(tiny, device="cuda", kv_cache_tokens=96) as llm:
        prompt, cache = TOKENS[:70], kv_cache(llm)
        assert [hit(llm, tenant, prompt) for tenant in (ALICE, BOB)] == [0, 0]
        wait_days(1)
        assert hit(llm, ALICE, prompt) == 64 and llm._engine.core.scheduler.totals[b""].slow_hits and cache.reset(ALICE)
        assert {tag[-8:] for tag in cache.connectors[0, 0].contents()[0]} == {tenant_mark(BOB)}
        assert [hit(llm, tenant, prompt) for tenant in (BOB, ALICE)] == [64, 0]
        wait_days(7)
        assert hit(llm, BOB, prompt) == 0 and not no_saved_kv.exists()
