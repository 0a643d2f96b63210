"""Engines whose ranks are real processes."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from hotloop import LLM, HotloopError
from hotloop.core.errors import InputError
from hotloop.kv.block_pool import Tier

from support.checkpoints import FAMILIES, GRANITE_MOE, REAL, TOKENS, write_family
from support.drafts import eager
from support.harness import totals
from support.ranks import answers, check_same_bits, split
from support.same_bits import GREEDY
from support.serving import CHAT, COMPLETIONS, Server, eventually, is_running, user

long = pytest.mark.long
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="inspects processes")
ENDLESS = replace(GREEDY, max_tokens=30_000)


def rank_pids(llm):
    return [rank.process.pid for rank in llm._engine.model.workers._ranks]


@long
@pytest.mark.parametrize("layout", [(2, 1), (2, 2), (3, 1), (4, 1), (1, 2), (1, 3), (1, 4)], ids=str)
def test_the_real_model_gives_the_same_bits(reference, no_saved_kv, layout):
    check_same_bits(REAL, reference["tokens"], split(*layout))


@long
@pytest.mark.parametrize("layout", [(2, 1, True), (3, 1, True), (4, 1, True), (3, 1, False)], ids=str)
def test_real_experts_give_the_same_bits(reference, no_saved_kv, layout):
    check_same_bits(GRANITE_MOE, reference["tokens"], split(*layout), quantization="q4")


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("granitemoe", (3, 1, True), {"quantization": "q4"}),
        *(pytest.param(name, (2, 2, True), {"kv_cache_dtype": "int8"}, marks=long) for name in FAMILIES),
        *(pytest.param(name, (4, 1), {"quantization": "none", "fusion": False}, marks=long) for name in FAMILIES),
        pytest.param("granitemoe", (3, 1, True), {"quantization": "q16"}, marks=long),
        pytest.param("mixtral", (8, 4, True), {}, marks=long),
    ],
    ids=str,
)
def test_tiny_families_give_the_same_bits(tmp_path, no_saved_kv, name, layout, options):
    check_same_bits(write_family(name, tmp_path), TOKENS, split(*layout), **options)


@pytest.mark.parametrize("layout", [(1, 3), (3, 2)], ids=str)
@long
def test_a_context_outgrows_one_ranks_pool_and_outlasts_a_restart(chatty, no_saved_kv, layout):
    """Its steps take up to three strips, and with three tensor ranks one has no heads."""
    prompt, other = ({"prompt_token_ids": (TOKENS * 12)[start:3400]} for start in (0, 1))
    with LLM(chatty, kv_swap_gb=0) as llm:
        expected = answers(llm.generate(prompt, GREEDY))
    options = split(*layout) | {"kv_cache_tokens": 3840 // layout[1], "max_num_batched_tokens": 97}
    with LLM(chatty, **options) as llm:
        assert 3584 <= llm.max_model_len <= 3840 and answers(llm.generate(prompt, GREEDY)) == expected
        llm.generate(other, GREEDY)
        (returned,) = llm.generate(prompt, GREEDY)
        assert returned.num_cached_tokens == 3392 and totals(llm).slow_hits > 2000
        assert answers([returned]) == expected and all(
            llm._engine.core.scheduler.cache.manager.usage(Tier.FAST, rank).cached for rank in range(layout[1])
        )
    with LLM(chatty, **options) as llm:
        (restarted,) = llm.generate(prompt, GREEDY)
        assert restarted.num_cached_tokens == 3392 and answers([restarted]) == expected
    next(no_saved_kv.glob("*01-0.kv")).unlink()  # that rank has the second part
    with LLM(chatty, **options) as llm:
        (shortened,) = llm.generate(prompt, GREEDY)
        assert shortened.num_cached_tokens == 256 and answers([shortened]) == expected


@long
def test_a_draft_model_proposes_for_ranks(tiny):
    prompt, params = {"prompt_token_ids": TOKENS[:9]}, replace(GREEDY, max_tokens=20)
    with LLM(tiny) as alone, LLM(tiny, speculative=tiny, **split(2)) as llm:
        drafts = eager(llm._engine)
        assert llm.generate(prompt, params) == alone.generate(prompt, params) and drafts.accepted > 10


def symmetric_memory_of(pid):
    return [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "hotloop-symmetric" in line]


@on_linux
@pytest.mark.parametrize(
    ("rank", "number", "cause"),
    [
        (1, signal.SIGKILL, "was killed"),
        pytest.param(0, signal.SIGSTOP, "has been stopped", marks=long),
        pytest.param(0, signal.SIGKILL, "was killed", marks=long),
        pytest.param(1, signal.SIGSTOP, "has been stopped", marks=long),
        pytest.param(1, signal.SIGSEGV, "ended with signal 11", marks=long),
    ],
)
def test_a_lost_rank_is_named_and_leaves_nothing(chatty, rank, number, cause):
    names, descriptors = set(os.listdir("/dev/shm")), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with LLM(chatty, kv_swap_gb=0, **split(2)) as llm:
        pids = rank_pids(llm)
        assert all(len(symmetric_memory_of(pid)) == 2 for pid in pids) and not symmetric_memory_of("self")
        assert not any(".weights" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
        if len(os.sched_getaffinity(0)) > 1:
            assert os.sched_getaffinity(pids[0]).isdisjoint(os.sched_getaffinity(pids[1]))
        threading.Timer(0.2, os.kill, [pids[rank], number]).start()
        start = time.monotonic()
        for _ in range(2):
            with pytest.raises(HotloopError, match=rf"rank {rank} \(process {pids[rank]}\) {cause}"):
                llm.generate("Hi", ENDLESS)
        assert time.monotonic() - start < 10 and not any(Path(f"/proc/{pid}").exists() for pid in pids)
    assert {path.name for path in Path("/dev/shm").iterdir()} <= names
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208


@on_linux
def test_ranks_end_with_their_parent_even_if_one_is_stopped_and_it_has_forked(chatty):
    script = f"""
import os, time
from hotloop import LLM, SamplingParams
llm = LLM({str(chatty)!r}, tensor_parallel_size=2, kv_swap_gb=0)
if not (child := os.fork()):
    time.sleep(60)
    os._exit(0)
print(child, *(rank.process.pid for rank in llm._engine.model.workers._ranks), flush=True)
llm.generate("Hi", SamplingParams(max_tokens=30000, ignore_eos=True))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child, *pids = map(int, parent.stdout.readline().split())
        os.kill(pids[1], signal.SIGSTOP)
        time.sleep(0.1)
        parent.kill()
        try:
            eventually(lambda: not any(map(is_running, pids)), 10)
        finally:
            os.kill(child, signal.SIGKILL)


def test_a_program_that_forks_closes_stdin_and_sets_a_socket_timeout(tiny, no_saved_kv):
    script = f"""
import os, pathlib, socket, sys
from hotloop import LLM, HotloopError, SamplingParams
os.close(0), socket.setdefaulttimeout(30), sys.path.append(pathlib.Path("."))
llm = LLM({str(tiny)!r}, tensor_parallel_size=2)
if not (child := os.fork()):
    try:
        llm.generate("Hi")
    except HotloopError as error:
        sys.exit(str(error))
os.waitpid(child, 0)
llm.generate({{"prompt_token_ids": {TOKENS[:70]}}}, SamplingParams(max_tokens=1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "make another LLM after a fork" in done.stderr
    with LLM(tiny, **split(2)) as llm:
        assert llm.generate({"prompt_token_ids": TOKENS[:70]}, GREEDY)[0].num_cached_tokens == 64
        os.kill(rank_pids(llm)[1], signal.SIGSTOP)
        for delay in 0.2, 0.4:
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate("Hi", GREEDY)
        assert "KeyboardInterrupt cut a step short" in llm._engine.model.workers.error


def test_ctrl_c_loses_no_rank_and_closing_ends_a_step(chatty):
    with LLM(chatty, kv_swap_gb=0, **split(2)) as llm:
        expected = llm.generate("Hi", GREEDY)
        for delay in 0.01, 0.03, 0.05:
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                llm.generate("Hello", ENDLESS)
            assert llm.generate("Hi", GREEDY) == expected
        (closer := threading.Timer(0.05, llm.close)).start()
        with pytest.raises(HotloopError, match=r"closed|aborted"):
            llm.generate("Hello", ENDLESS)
        closer.join()
        assert not any(map(is_running, rank_pids(llm)))


@on_linux
def test_too_little_shared_memory_is_reported_with_the_size(tiny):
    def limit():  # which the file of symmetric memory is held to
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    command = [sys.executable, "-m", "hotloop", "run", "--raw", "Hi", "-m", tiny, "--tensor-parallel-size=2"]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert 500 < float(re.search(r"too little shared memory: each rank needs ([\d.]+) kB", done.stderr)[1]) < 1000


@long
def test_with_no_cache_folder_the_weights_are_packed_once(tiny, tmp_path, monkeypatch, capfd):
    with LLM(tiny) as llm:
        expected = llm.generate("Hi", GREEDY)
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOTLOOP_CACHE_DIR", str(tmp_path / "file/cache"))
    with LLM(tiny, **split(2)) as llm:
        assert llm.generate("Hi", GREEDY) == expected
    assert "packed weights" not in capfd.readouterr().err  # which is where a rank's warning would go


@pytest.mark.parametrize("options", [split(0), split(1, 33), split(8, 5), split(2.0), split(2, 1, 1)], ids=str)
def test_bad_counts_are_refused(tiny, options):
    with pytest.raises(InputError, match="parallel"):
        LLM(tiny, **options)


@on_linux
def test_a_server_obeys_a_grammar_and_tells_its_streams_of_a_lost_rank(chatty):
    with Server(chatty, "--tensor-parallel-size=2", "--served-model-name=*") as server:
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
        (choice,) = server.ask(CHAT, messages=user("hello"), response_format=schema)["choices"]
        assert json.loads(choice["message"]["content"]) in ("yes", "no")
        pids = list(map(int, Path(f"/proc/{server.engine_pid}/task/{server.engine_pid}/children").read_text().split()))
        threading.Timer(0.3, os.kill, [pids[1], signal.SIGKILL]).start()
        events = server.ask(COMPLETIONS, prompt="Hi", max_tokens=30_000, ignore_eos=True, stream=True)
        assert f"rank 1 (process {pids[1]}) was killed" in events[-1]["error"]["message"]
        assert server.process.wait(10) == 1 and not any(map(is_running, pids))
