"""The prefix cache on disk: across restarts, kills, damage, full disks and other processes."""

import os
import resource
import shutil
import stat
import subprocess
import sys
import threading
import time
from itertools import product

import pytest

from hotloop import LLM
from hotloop.loader import weights
from hotloop.offload import disk, disk_store
from hotloop.offload.page_file import PageFile

from support.checkpoints import REAL, TOKENS, write_checkpoint
from support.disk_cache import PAGE_BYTES, PARAMS, ask, once


@pytest.fixture
def folder(no_saved_kv):
    return no_saved_kv


def script(model, body, **options):
    opening = f"from hotloop import *\nllm = LLM({str(model)!r}, kv_cache_tokens=320, threads=1)\nP = {PARAMS!r}\n"
    opening += f"def ask(start): return llm.generate({{'prompt_token_ids': {TOKENS}[start:]}}, P)[0]\n"
    return subprocess.Popen([sys.executable, "-c", opening + body], stdout=subprocess.PIPE, text=True, **options)


def test_a_long_prompt_is_served_from_disk_after_a_restart(reference, folder):
    def run():
        command = [sys.executable, "-m", "hotloop", "run", "--temperature=0", "--max-tokens=8", "--model", REAL]
        return subprocess.run(command, input="Snow is cold. " * 100, capture_output=True, text=True, check=True)

    first, second = run(), run()
    assert first.stdout == second.stdout and "cached" not in first.stderr and "(416 cached)" in second.stderr
    assert f"of the prefix cache on disk, in {folder}" in first.stderr
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_an_llm_that_is_never_closed_saves_its_blocks_at_exit(tiny, folder):
    assert script(tiny, "ask(0)").wait() == 0
    assert once(tiny).num_cached_tokens == 288


def test_blocks_reach_the_disk_without_a_stop(tiny, folder):
    with script(tiny, "ask(0); print(flush=True); input()", stdin=subprocess.PIPE) as process:
        process.stdout.readline()
        deadline = time.monotonic() + 60
        while next(folder.iterdir()).stat().st_size < 9 * PAGE_BYTES + 8192 and time.monotonic() < deadline:
            time.sleep(0.01)
        process.kill()
    assert once(tiny).num_cached_tokens in (256, 288)  # the last record may not have followed its page yet


def test_kills_amid_writes_cost_at_most_cached_blocks(tiny, folder):
    with LLM(tiny, enable_prefix_caching=False) as llm:
        expected = [ask(llm, TOKENS[start:]) for start in range(12)]
    for rounds in 1, 4, 9:
        with script(tiny, "for n in range(200): ask(n); print(flush=True)") as process:
            for _ in range(rounds):
                process.stdout.readline()
            process.kill()
    with LLM(tiny) as llm:
        results = [ask(llm, TOKENS[start:]) for start in range(12)]
    assert results == expected and results[0].num_cached_tokens


def flip(offset):
    def harm(path):
        with path.open("r+b") as file:
            byte = os.pread(file.fileno(), 1, offset)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)

    return harm


def swap_two_pages(path):
    data, (a, b, c) = path.read_bytes(), (8192 + n * PAGE_BYTES for n in (1, 2, 3))
    path.write_bytes(data[:a] + data[b:c] + data[a:b] + data[c:])


HARMS = {
    "a page": (flip(8192 + 4 * PAGE_BYTES + 77), 128),
    "a time": (flip(4096 + 1 * 80 + 4), 32),
    "a tag": (flip(4096 + 2 * 80 + 20), 64),
    "a nonce": (flip(4096 + 3 * 80 + 50), 96),
    "a MAC": (flip(4096 + 5 * 80 + 70), 160),
    "the version": (flip(8), 0),
    "misplaced pages": (swap_two_pages, 32),
    "cut short": (lambda path: os.truncate(path, 8192 + 6 * PAGE_BYTES - 1), 160),
    "noise": (lambda path: path.write_bytes(path.read_bytes()[:4096] + os.urandom(200_000)), 0),
    "readable by others": (lambda path: path.chmod(0o644), 0),
}


@pytest.mark.parametrize("name", HARMS)
def test_damage_costs_only_the_blocks_from_there_on_and_heals(tiny, folder, name):
    (harm, left), expected = HARMS[name], once(tiny)
    harm(*folder.iterdir())
    for hit in left, 288:
        result = once(tiny)
        assert (result, result.num_cached_tokens) == (expected, hit)


def test_a_full_disk_costs_one_warning(tiny, folder):
    expected = [once(tiny, TOKENS[start:], kv_swap_gb=0) for start in (0, 1, 0)]
    limit = (8192 + 3 * PAGE_BYTES + 100,) * 2
    process = script(
        tiny,
        "print([ask(0), ask(1), ask(0)])",
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )
    out, err = process.communicate()
    expected[2].num_cached_tokens = 96
    assert (process.returncode, err.count("warning: cannot store KV")) == (0, 1)
    assert out.partition("num_cached")[0] == repr(expected).partition("num_cached")[0]
    assert out.count(repr(expected[0].outputs)) == 2 and once(tiny).num_cached_tokens == 96


def test_the_file_stays_within_its_bound_and_keeps_the_newest_beginnings(tiny, folder):
    bound = 8192 + 12 * PAGE_BYTES + 999
    with LLM(tiny, kv_swap_gb=bound / 1e9) as llm:
        for start in 1, 2, 0, 1:
            ask(llm, TOKENS[start:])
    (path,) = folder.iterdir()
    assert path.stat().st_size <= bound
    with LLM(tiny, kv_swap_gb=bound / 1e9) as llm:
        ask(llm, TOKENS[3:70])  # two blocks, which push out the deepest of the least recent
    with LLM(tiny) as llm:
        assert [ask(llm, TOKENS[start:]).num_cached_tokens for start in (1, 0, 2)] == [288, 32, 0]
    once(tiny, kv_swap_gb=1e-4)
    assert path.stat().st_size <= 100_000


@pytest.mark.parametrize("options", [{"kv_swap_gb": 0}, {"enable_prefix_caching": False}], ids=str)
def test_nothing_stays_on_disk_when_that_is_off(tiny, folder, options):
    assert once(tiny, **options).num_cached_tokens == 0 and not list(folder.glob("*"))


def test_blocks_follow_the_content_of_a_checkpoint_and_all_else_that_decides_them(tmp_path, folder, monkeypatch):
    model = write_checkpoint(tmp_path / "a")
    expected = once(model)
    assert once(shutil.copytree(model, tmp_path / "copy"), threads=1).num_cached_tokens == 288
    for options in {"quantization": "q4"}, {"kv_cache_dtype": "int8"}, {"target": "portable"}:
        assert once(model, **options).num_cached_tokens == 0

    before = (model / "model.safetensors").stat()
    write_checkpoint(model, edit=lambda tensors: tensors["model.layers.0.input_layernorm.weight"].fill(2))
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    for changed in model, write_checkpoint(tmp_path / "b", rope_theta=50.0):
        result = once(changed)
        assert result.num_cached_tokens == 0 and result != expected

    files = set(folder.iterdir())
    monkeypatch.setattr(weights, "source_digest", lambda *_: b"another release")
    assert once(tmp_path / "copy").num_cached_tokens == 0 and set(folder.iterdir()) == files


def test_two_processes_read_each_other_and_keep_their_own(tiny, folder):
    expected = [once(tiny, TOKENS[start:], kv_swap_gb=0) for start in range(2)]
    once(tiny)
    body = "print(flush=True); input(); print(ask(0).num_cached_tokens, ask(1).outputs, ask(2).num_cached_tokens)"
    with script(tiny, body, stdin=subprocess.PIPE) as other:
        other.stdout.readline()
        with LLM(tiny) as llm:
            result = ask(llm)
            assert (result, result.num_cached_tokens) == (expected[0], 288)
            ask(llm, TOKENS[5:])
            assert other.communicate("\n")[0] == f"288 {expected[1].outputs} 0\n"
    with LLM(tiny) as llm:
        assert [ask(llm, TOKENS[start:]).num_cached_tokens for start in (1, 2, 5)] == [288] * 3
        assert len(list(folder.iterdir())) == 2 and llm.reset_prefix_cache()
    assert once(tiny, TOKENS[5:]).num_cached_tokens == 0


def test_clearing_the_cache_under_a_running_engine(tiny, folder):
    with LLM(tiny, kv_cache_tokens=320) as llm:
        expected = ask(llm)
        ask(llm, TOKENS[1:])
        llm._engine.core.scheduler.cache.connectors[0, 0].contents()
        subprocess.run([sys.executable, "-m", "hotloop", "cache", "clear", "kv"], check=True)
        result = ask(llm)
    assert (result, result.num_cached_tokens) == (expected, 0)
    assert [once(tiny, TOKENS[start:]).num_cached_tokens for start in (0, 1)] == [288, 0]


@pytest.mark.parametrize("options", [{}, {"kv_swap_gb": 0}, {"enable_prefix_caching": False}], ids=str)
def test_a_reset_reaches_files_that_other_engines_hold(tiny, folder, options):
    once(tiny)
    with LLM(tiny), LLM(tiny, **options) as llm:
        assert llm.reset_prefix_cache()
    assert once(tiny).num_cached_tokens == 0


def test_stores_that_failed_are_made_up_for_at_a_clean_stop(tiny, folder, monkeypatch):
    with LLM(tiny) as llm, monkeypatch.context() as patch:
        patch.setattr(PageFile, "write", lambda *_: os.close(-1))
        ask(llm)
        llm._engine.core.scheduler.cache.connectors[0, 0].contents()
    assert once(tiny).num_cached_tokens == 288


def test_the_default_bound_does_not_cut_a_larger_file(tiny, folder, monkeypatch):
    once(tiny, kv_swap_gb=1)
    monkeypatch.setattr(disk_store, "DEFAULT_BYTES", 50_000)
    assert once(tiny).num_cached_tokens == 288


@pytest.mark.parametrize(("aside_pages", "hits"), [(32, [288, 288]), (0, [0, 0])])
def test_steps_go_on_while_the_disk_is_stuck(tiny, folder, monkeypatch, aside_pages, hits):
    expected = [once(tiny, TOKENS[start:], kv_swap_gb=0) for start in (0, 1, 0, 1)]
    unstuck, write = threading.Event(), PageFile.write
    monkeypatch.setattr(PageFile, "write", lambda *arguments: unstuck.wait() and write(*arguments))
    monkeypatch.setattr(disk, "ASIDE_BYTES", 0)
    monkeypatch.setattr(disk, "ASIDE_PAGES", aside_pages)
    with LLM(tiny, kv_cache_tokens=320) as llm:
        try:
            results = [ask(llm, TOKENS[start:]) for start in (0, 1, 0, 1)]
        finally:
            unstuck.set()
    assert results == expected and [result.num_cached_tokens for result in results[2:]] == hits
    assert once(tiny) == expected[0]


def test_idle_files_of_other_models_are_deleted_oldest_first(tiny, folder, monkeypatch):
    monkeypatch.setattr(disk_store, "DEFAULT_BYTES", 2_500_000)
    with LLM(tiny, quantization="q4"):
        (busy,) = folder.iterdir()
        os.utime(busy, (0, 0))
        header = busy.read_bytes()
        for age, rank in product(range(1, 5), range(2)):
            (path := folder / f"{age:014}{rank:02}-0.kv").write_bytes(header.ljust(500_000, b"\0"))
            os.utime(path, (time.time() - 60 * age,) * 2)
        (folder / "mine.kv").write_bytes(bytes(9_000_000))
        os.utime(folder / "mine.kv", (0, 0))
        once(tiny)
    assert busy.exists() and (folder / "mine.kv").exists()
    assert sorted(int(path.name[:14]) for path in folder.glob("00000000*")) == [1, 1, 2, 2]
