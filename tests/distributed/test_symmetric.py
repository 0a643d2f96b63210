"""Symmetric memory, the barrier and all-reduce. test_sharding.py covers gathers and the exchange between experts."""

import shutil
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from hotloop.core.errors import DeviceError, KernelError, RankError
from hotloop.device.plan import Call, Repeat, Rows
from hotloop.distributed.all_reduce import AllReduce
from hotloop.lang.primitives import pause
from hotloop.lang.values import i64, u64
from hotloop.lang.vectors import where

from support.harness import Guarded, download, task_rows, upload
from support.rank_threads import on_all, workers
from support.symmetric import barrier, check_loops, signal, wait


@dataclass(frozen=True)
class Announce:
    """Waits, mostly for under a microsecond and sometimes far longer, then stores the round on every rank."""

    ranks: int

    def trace(self, k):
        state, peers = k.output("state", i64, 2), k.input("peers", i64, self.ranks)
        state[0], state[1] = state[0] + 1, state[1] * 6364136223846793005 + 1442695040888963407
        noise = (state[1].view(u64) >> 33).view(i64)
        with k.range(where(noise % 1024 == 0, noise >> 10 & 4095, noise >> 10 & 15)):
            pause(k)
        own = k.output("rounds", i64, 2 * self.ranks) + (state[0] % 2 * self.ranks + k.scalar("rank"))
        for rank in range(self.ranks):
            own.moved(peers[rank])[0] = state[0]


@dataclass(frozen=True)
class Verify:
    ranks: int

    def trace(self, k):
        current, rounds = k.input("state", i64, 1)[0], k.input("rounds", i64, 2 * self.ranks)
        for rank in range(self.ranks):
            k.exit_if(rounds[current % 2 * self.ranks + rank] != current, 99)


def race(memory, rounds, between):
    device, ranks = memory.device, memory.ranks
    given = {"state": upload(device, np.int64([0, memory.rank])), "rounds": memory.own(0, 16 * ranks)}
    calls = [Call(Announce(ranks), given | {"peers": memory.peers, "rank": memory.rank}), *between]
    last = Call(Verify(ranks), given, repeat=Repeat(upload(device, np.int32([rounds])), len(calls) + 1))
    device.plan([*calls, last]).run()
    return download(device, given["state"], np.int64)[0]


@pytest.mark.parametrize(
    ("ranks", "rounds"), [(5, 10_000), (32, 300), pytest.param(5, 1_000_000, marks=pytest.mark.long)]
)
def test_barriers_under_random_delays_never_pass_early_or_hang(kernels, ranks, rounds):
    def work(memory):
        apart = [signal(memory), *(wait(memory, peer) for peer in range(ranks))]
        return race(memory, rounds, apart if memory.rank % 2 else [barrier(memory)])

    with workers(kernels, ranks, 16 * ranks) as members:
        assert on_all(members, work) == [rounds] * ranks


def test_that_race_notices_a_missing_wait(kernels):
    with workers(kernels, 3, 48) as members, pytest.raises(KernelError, match="status 99"):
        on_all(members, lambda memory: race(memory, 10_000, [signal(memory)]))


@pytest.mark.skipif(not (shutil.which("spin") and shutil.which("gcc")), reason="needs spin and gcc")
@pytest.mark.parametrize(
    ("ranks", "mistake", "verdict"),
    [
        (2, "NONE", "errors: 0"),
        (2, "EXACT", "invalid end state"),
        (2, "ONE_SLOT", "assertion violated"),
        (2, "EARLY", "assertion violated"),
        pytest.param(3, "NONE", "errors: 0", marks=pytest.mark.long),
    ],
)
def test_the_protocol_by_model_checking(tmp_path, ranks, mistake, verdict):
    shutil.copy(Path(__file__).with_name("barrier.pml"), tmp_path)
    subprocess.run(
        ["spin", f"-DRANKS={ranks}", "-DROUNDS=4", f"-D{mistake}", "-a", "barrier.pml"], cwd=tmp_path, check=True
    )
    subprocess.run(["gcc", "-DSAFETY", "-o", "pan", "pan.c"], cwd=tmp_path, check=True)
    report = subprocess.run(["./pan"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert verdict in report.partition("Full statespace")[0] + report.rpartition("depth reached")[2]
    assert ("Search not completed" in report) == (mistake != "NONE")


def test_a_wait_runs_out_and_names_the_missing_rank_but_not_if_it_is_for_another(kernels):
    with workers(kernels, 3, 0, deadline=0.2) as (first, second, _):
        second.device.launch(signal(second))
        first.device.plan([signal(first), wait(first, 1)]).run()
        with pytest.raises(RankError, match=r"rank 2 kept rank 0 waiting for 0\.2 s"), first.together():
            first.device.launch(wait(first))
        with pytest.raises(KernelError, match="aborted"):
            second.device.launch(wait(second))


def test_any_rank_can_abort_a_wait(kernels):
    with workers(kernels, 2, 0) as (first, second):
        threading.Timer(0.05, second.abort).start()
        with pytest.raises(KernelError, match="aborted"):
            first.device.launch(barrier(first))


def test_buffers_are_addressed_within_bounds(kernels):
    with workers(kernels, 2, 100) as (first, second):
        first.device.write(first.at(1, 96, 4), b"abcd")
        assert download(second.device, second.own(96, 4)).tobytes() == b"abcd"
        assert not download(first.device, first.own(0, 100)).any()
        for place in (2, 0, 1), (-1, 0, 1), (0, 97, 4), (1, -1, 1), (0, 0, -1):
            with pytest.raises(DeviceError):
                first.at(*place)
        with pytest.raises(DeviceError, match="no rank 2"):
            first.at(2, 0, 0)


@pytest.mark.parametrize("ranks", [1, 3, 32])
def test_all_reduce_adds_in_the_order_of_the_ranks(kernels, ranks):
    rows, width = 11, 64 * ranks
    values = np.random.default_rng(0).normal(size=(ranks, rows, width)).astype(np.float32) ** 9

    def work(memory):
        device, x = memory.device, memory.own(0, values[0].nbytes)
        device.write(x, values[memory.rank].tobytes())
        out, count = Guarded(device, x.size), Rows(upload(device, np.int32([rows])), rows, task_rows(device))
        arguments = {"x": x, "sources": memory.peers, "out0": out.buffer}
        device.plan([barrier(memory), Call(AllReduce(width, tuple(range(ranks))), arguments, 1, count)]).run()
        return out.read(np.float32).reshape(rows, -1)

    with workers(kernels, ranks, values[0].nbytes, threads=2 if ranks < 4 else 1) as members:
        for reduced in on_all(members, work):
            assert np.array_equal(reduced, sum(values[1:], values[0]))


def test_a_plan_repeats_its_loops(cpu):
    check_loops(cpu)
