import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from hotloop.core.errors import DeviceError, InputError, KernelError
from hotloop.device.cpu.device import CpuDevice
from hotloop.device.cpu.host import Host, interleave, map_zeros, runs_here
from hotloop.device.plan import Call, HostFlag, Rows
from hotloop.device.select import open_device
from hotloop.lang.target import TARGETS as ALL_TARGETS
from hotloop.lang.values import i32, i64

from support.harness import download, upload
from support.serving import eventually
from support.targets import TARGETS


@dataclass(frozen=True)
class Tally:
    """Counts its tasks. Fails if any earlier call's task is missing from the count, or a later one's is in it."""

    def trace(self, k):
        before, after = k.scalar("before"), k.scalar("after")
        seen = k.output("count", i64, 1).atomic_add(1)
        k.output("tasks", i64, 1).atomic_add(k.program_id * k.program_id)
        k.exit_if((seen < before) | (seen >= after), 7)


@dataclass(frozen=True)
class Store:
    def trace(self, k):
        k.output("out", i32, 1)[0] = k.scalar("value")


@dataclass(frozen=True)
class Mark:
    def trace(self, k):
        k.output("out", i32, per_row=1)[k.program_id] = k.rows


@dataclass(frozen=True)
class Dawdle:
    def trace(self, k):
        count = k.output("count", i64, 1)
        with k.range(100_000):
            count.atomic_add(1)


def tallies(device, sizes):
    count, tasks, starts = device.allocate(8), device.allocate(8), np.cumsum([0, *sizes]).tolist()
    bounds = pairwise(starts)
    return (
        count,
        tasks,
        [Call(Tally(), {"count": count, "tasks": tasks, "before": a, "after": b}, b - a) for a, b in bounds],
    )


def check_barriers(device, runs):
    sizes = np.random.default_rng(0).integers(0, max(12, 2 * device.properties.threads), 300).tolist()
    count, tasks, calls = tallies(device, sizes)
    plan = device.plan(calls)
    for run in range(runs):
        device.fill(count, 0)
        plan.run()
        if run % 50 == 0:
            time.sleep(0.001)  # lets the workers fall asleep
    assert download(device, count, np.int64)[0] == sum(sizes)
    assert download(device, tasks, np.int64)[0] == runs * sum(task**2 for size in sizes for task in range(size))


@pytest.mark.parametrize("threads", [1, 2, 3, 9, 70])
def test_every_task_runs_once_and_no_barrier_is_passed_early(kernels, threads):
    with CpuDevice(kernels, TARGETS[0], threads) as device:
        check_barriers(device, 200 if threads < 70 else 10)  # The tree of 70 has three levels.


@pytest.mark.long
@pytest.mark.parametrize("threads", [2, 11])
def test_millions_of_barriers(kernels, threads):
    with CpuDevice(kernels, TARGETS[0], threads) as device:
        check_barriers(device, 20_000)


def test_devices_work_side_by_side_and_from_any_thread(kernels, cpu):
    with CpuDevice(kernels, TARGETS[-1], 2) as other, ThreadPoolExecutor(4) as pool:
        list(pool.map(check_barriers, [cpu, other, cpu, other], [20] * 4))
        with pytest.raises(DeviceError, match="another device"):
            other.launch(Call(Store(), {"out": cpu.allocate(4), "value": 1}))


def test_a_call_takes_its_size_from_an_earlier_call(cpu):
    count, out = cpu.allocate(4), cpu.allocate(40)

    def marks(rows, **bounds):
        cpu.fill(out, 0)
        cpu.plan(
            [Call(Store(), {"out": count, "value": rows}), Call(Mark(), {"out": out}, 1, Rows(count, 10, **bounds))]
        ).run()
        return [mark for mark in download(cpu, out, np.int32) if mark]

    assert marks(7, block=3) == [7, 7, 7]
    assert marks(0) == marks(-4) == marks(2, min_rows=3) == marks(6, max_rows=5) == []
    with pytest.raises(KernelError, match=r"mark.*more rows"):
        marks(11)


def test_a_failing_kernel_is_named_and_stops_the_plan(cpu):
    count, _, calls = tallies(cpu, [4, 4, 4])
    with pytest.raises(KernelError, match=r"tally \(call 1\) failed with status 7"):
        cpu.plan([calls[0], calls[2], calls[1]]).run()
    assert download(cpu, count, np.int64)[0] == 8
    check_barriers(cpu, 1)


def test_a_plan_waits_for_a_host_flag(cpu):
    flag, first, second = HostFlag(), cpu.allocate(4), cpu.allocate(4)
    plan = cpu.plan([Call(Store(), {"out": first, "value": 1}), Call(Store(), {"out": second, "value": 2}, after=flag)])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(plan.run)
        while not download(cpu, first).any():
            time.sleep(0.001)
        assert not download(cpu, second).any() and not running.done()
        flag.set()
        running.result()
    assert download(cpu, second, np.int32)[0] == 2
    flag.clear()
    flag.deadline = 0.05
    with pytest.raises(KernelError, match="never set"):
        plan.run()


@pytest.mark.parametrize("how", ["abort", "interrupt", "close"])
def test_a_long_plan_can_be_stopped(cpu, how):
    count = cpu.allocate(8)
    plan = cpu.plan([Call(Dawdle(), {"count": count}, 8)] * 10_000)  # minutes of work
    stop = {"abort": plan.abort, "interrupt": lambda: os.kill(os.getpid(), signal.SIGINT), "close": cpu.close}[how]

    def stop_once_started():
        while not download(cpu, count).any():
            time.sleep(0.001)
        stop()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    stopper = threading.Thread(target=stop_once_started)
    with pytest.raises(KeyboardInterrupt if how == "interrupt" else KernelError):
        stopper.start()
        plan.run()
    stopper.join()
    signal.signal(signal.SIGINT, previous)
    if how != "close":
        assert download(cpu, count, np.int64)[0] % 800_000 == 0  # it stopped at a barrier
        check_barriers(cpu, 1)


def test_profile_gives_a_time_per_call(cpu):
    timings = cpu.plan(tallies(cpu, [3, 1, 5])[2]).profile()
    assert len(timings) == 3 and all(0 < busy <= seconds < 60 for seconds, busy in timings)


def test_memory_and_files_are_spread_over_several_nodes(kernels, tmp_path, monkeypatch):
    """The system leaves out a node that does not exist, so one is enough."""
    if not (Path("/proc/self/numa_maps").exists() and interleave(map_zeros(4096), [0])):
        pytest.skip("this system has no memory policies")
    monkeypatch.setattr(Host, "memory_nodes", lambda _: [0, 1])
    (tmp_path / "file").write_bytes(data := os.urandom(10_000))
    with CpuDevice(kernels, TARGETS[0], 1) as device, (tmp_path / "file").open("rb") as file:
        large, mapped = device.allocate(4 << 20), device.map_file(file)
        lines = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
        for buffer in large, mapped:
            assert [policy for start, policy, *_ in lines if int(start, 16) <= buffer.address][-1].startswith(
                "interleave"
            )
        assert download(device, mapped).tobytes() == data and not mapped.allocation.writable


def test_a_forbidden_memory_policy_is_reported_once(kernels, monkeypatch, caplog):
    monkeypatch.setattr(Host, "memory_nodes", lambda _: [0, 1])
    monkeypatch.setattr("hotloop.device.cpu.host.interleave", lambda *_: False)
    with CpuDevice(kernels, TARGETS[0], 1) as device:
        device.allocate(4 << 20), device.allocate(4 << 20)
    assert caplog.text.count("cannot be spread over the 2 NUMA nodes") == 1


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_the_pool_s_threads_are_pinned_and_the_caller_is_not(kernels, monkeypatch):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(Host, "cores_to_pin", lambda *_: [[min(allowed)], [max(allowed)]])
    with CpuDevice(kernels, TARGETS[0], 2) as device:
        (thread,) = device._pool._threads
        eventually(lambda: os.sched_getaffinity(thread.native_id) == {max(allowed)})
        check_barriers(device, 2)
    assert os.sched_getaffinity(0) == allowed


def test_launch_checks_its_arguments(cpu, tmp_path):
    buffer = cpu.allocate(8)
    (tmp_path / "file").write_bytes(bytes(8))
    with (tmp_path / "file").open("rb") as file:
        mapped = cpu.map_file(file)
    faults = {
        "takes": {"out": buffer},
        "must be a buffer": {"out": 1, "value": 1},
        "must be an integer": {"out": buffer, "value": buffer},
        "needs 4 bytes, but has 2": {"out": buffer.slice(0, 2), "value": 1},
        "aligned": {"out": buffer.slice(1), "value": 1},
        "read-only": {"out": mapped, "value": 1},
    }
    for message, arguments in faults.items():
        with pytest.raises(DeviceError, match=message):
            cpu.launch(Call(Store(), arguments))
    plan = cpu.plan([Call(Store(), {"out": buffer, "value": 1})])
    cpu.free(buffer)
    with pytest.raises(DeviceError, match="freed"):
        plan.run()


def test_memory_is_copied_counted_and_checked(cpu):
    first, second = upload(cpu, np.arange(100, dtype=np.uint8)), cpu.allocate(3_000_001)
    cpu.fill(second.slice(0, 3), 9)
    cpu.copy(second.slice(2), first.slice(10, 5), blocking=False)
    cpu.synchronize()
    assert list(download(cpu, second.slice(0, 8))) == [9, 9, 10, 11, 12, 13, 14, 0]
    with pytest.raises(DeviceError, match=r"3000001 bytes.*100 bytes"):
        cpu.copy(first, second)
    with pytest.raises(DeviceError, match="101 bytes"):
        cpu.read(first, bytearray(101))
    with pytest.raises(DeviceError, match="outside"):
        first.slice(99, 2)
    with pytest.raises(DeviceError, match=r"needs 1000\.0 TB, and .* is free"):
        cpu.allocate(10**15)
    cpu.free(second)
    with pytest.raises(DeviceError, match="3000001 bytes was already freed"):
        cpu.free(second)
    assert (cpu.live_bytes, cpu.peak_bytes) == (100, 3_000_101)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_closing_frees_threads_code_and_memory(kernels):
    def footprint():
        code = [
            line for line in Path("/proc/self/maps").read_text().splitlines() if line.split()[1:5:3] == ["r-xp", "0"]
        ]
        spans = [line.split()[0].split("-") for line in code]
        return threading.active_count(), sum(int(end, 16) - int(start, 16) for start, end in spans)

    before = footprint()
    with CpuDevice(kernels, TARGETS[0], 4) as device:
        check_barriers(device, 1)
        assert footprint()[0] == before[0] + 3 and footprint()[1] > before[1]
    assert footprint() == before and device.live_bytes == 0
    with pytest.raises(DeviceError, match="closed"):
        device.allocate(1)


def test_choosing_a_device_and_a_target(monkeypatch):
    monkeypatch.setenv("HOTLOOP_TARGET", "portable")
    with open_device() as device:
        assert device.properties.target.name == "portable"
        assert 0 < device.free_memory() <= device.properties.total_memory
    with pytest.raises(InputError, match="target must be one of"):
        open_device(target="avx3")
    for target in ALL_TARGETS.values():
        if not runs_here(target):
            with pytest.raises(DeviceError, match="cannot run"):
                open_device(target=target.name)
