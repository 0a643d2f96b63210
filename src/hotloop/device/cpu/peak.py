"""Measures what this processor can do at best, to judge the real kernels by."""

import time
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from operator import add, xor

from hotloop.device.device import Device
from hotloop.device.plan import Call
from hotloop.lang.primitives import fma, prefetch
from hotloop.lang.tracer import CACHE_LINE, Tracer
from hotloop.lang.values import f32, u8, u32

_CHAINS, _ROUNDS = 12, 200_000  # enough independent sums to hide the latency of two FMA units
_STRIP, _STREAMS = 1 << 20, 4


@dataclass(frozen=True)
class MultiplyAdds:
    """Keeps the FMA units busy with operands that stay in registers."""

    def trace(self, k: Tracer) -> None:
        sink = k.workspace(f32, k.target.lanes)
        half = k.program_id.to(f32).splat(k.target.lanes) * 0.0 + 0.5  # unknown to the compiler
        sums = [k.variable(half.type, float(chain + 2)) for chain in range(_CHAINS)]
        with k.range(_ROUNDS):
            for chain in sums:
                chain.set(fma(k, chain, half, half))
        sink.store(reduce(add, [chain.get() for chain in sums]))


@dataclass(frozen=True)
class ReadMemory:
    """Reads memory in four unbroken streams per thread, which is how weights are read."""

    def trace(self, k: Tracer) -> None:
        strip, plane = k.input("memory", u8) + k.program_id * (_STRIP // _STREAMS), k.scalar("plane")
        seen = k.variable(u32[16], 0)
        with k.range(0, _STRIP // _STREAMS, CACHE_LINE) as offset:
            lines = [strip + offset + stream * plane for stream in range(_STREAMS)]
            for line in lines:
                prefetch(k, line + 1024)
            seen.set(reduce(xor, [line.view(u32).load(16) for line in lines], seen.get()))
        k.workspace(u32, 16).store(seen)


def best_seconds(device: Device, call: Call) -> float:
    times = []
    with closing(device.plan([call])) as plan:
        for _ in range(7):
            start = time.perf_counter()
            plan.run()
            times.append(time.perf_counter() - start)
    return min(times)


def measure_flops(device: Device) -> float:
    tasks = 32 * device.properties.threads
    operations = 2 * tasks * _ROUNDS * _CHAINS * device.properties.target.lanes
    return operations / best_seconds(device, Call(MultiplyAdds(), {}, tasks))


def measure_bandwidth(device: Device) -> float:
    strips = max(1, min(1 << 30, device.free_memory() // 4) // _STRIP)  # far more than any cache holds
    with device.temporary(strips * _STRIP, "measuring bandwidth") as memory:
        device.fill(memory, 1)
        plane = memory.size // _STREAMS - 1088  # not a power of two, at which the streams would share cache sets
        return memory.size / best_seconds(device, Call(ReadMemory(), {"memory": memory, "plane": plane}, strips))
