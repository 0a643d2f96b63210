"""Measures what this GPU can do at best, to judge the real kernels by."""

from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from operator import add, xor

import numpy as np

from hotloop.abi.dtypes import DType
from hotloop.device.device import Device
from hotloop.device.plan import Call
from hotloop.lang import vectors
from hotloop.lang.gpu import WARP, WIDEST_ACCESS, gpu
from hotloop.lang.tracer import Tracer
from hotloop.lang.values import f32, u32
from hotloop.lang.warps import mma

_THREADS = 256
_CHAINS = 8  # independent sums, to hide the latency of the tensor cores
_OPERAND_WORDS = 4 + 2 * _CHAINS  # for each thread: one left operand, and a right operand for each chain
_MMA_OPERATIONS = 2 * 16 * 8 * 16
_LOADS = 8  # that a thread has in flight
_STRIP = _THREADS * _LOADS * WIDEST_ACCESS
_RUNS = 4


@dataclass(frozen=True)
class TensorProducts:
    """Keeps the tensor cores busy with operands that stay in registers."""

    def trace(self, k: Tracer) -> None:
        k = gpu(k)
        k.use_threads(_THREADS)
        words = k.output("operands", u32, _THREADS * _OPERAND_WORDS)
        own = [words[k.thread + n * _THREADS] for n in range(_OPERAND_WORDS)]
        chains = [[k.variable(f32, float(chain + 1)) for _ in range(4)] for chain in range(_CHAINS)]
        with k.range(k.scalar("rounds")):
            for n, chain in enumerate(chains):
                sums = mma(k, own[:4], own[4 + 2 * n : 6 + 2 * n], [variable.get() for variable in chain], DType.F16)
                for variable, value in zip(chain, sums, strict=True):
                    variable.set(value)
        with k.when(reduce(add, [variable.get() for chain in chains for variable in chain]) > 1e30):  # never
            words[k.thread] = 1


@dataclass(frozen=True)
class ReadStrips:
    """Reads global memory with the widest loads."""

    def trace(self, k: Tracer) -> None:
        k = gpu(k)
        k.use_threads(_THREADS)
        first = k.input("memory", f32) + k.program_id * (_STRIP // 4) + k.thread * 4
        pieces = [(first + load * _THREADS * 4).load(4).view(u32) for load in range(_LOADS)]
        with k.when(vectors.reduce(xor, reduce(xor, pieces)) != 0):  # never
            k.output("sink", u32, 1)[0] = 1


def _best_seconds(device: Device, call: Call) -> float:
    with closing(device.plan([call])) as plan:
        return min(plan.profile()[0].seconds for _ in range(_RUNS))


def measure_flops(device: Device) -> float:
    """Measures the tensor cores' operations per second. The work grows with the card, to about a millisecond.

    The operands are random, because a card multiplies zeros faster than it does real data.
    """
    values = np.random.default_rng(0).normal(size=2 * _THREADS * _OPERAND_WORDS).astype(np.float16)
    cores = device.properties.cores
    tasks, rounds = 4 * cores, min(cores**2, 4096)
    with device.temporary(values.nbytes) as operands:
        device.write(operands, values.tobytes())
        operations = tasks * (_THREADS // WARP) * rounds * _CHAINS * _MMA_OPERATIONS
        call = Call(TensorProducts(), {"operands": operands, "rounds": rounds}, tasks)
        return operations / _best_seconds(device, call)


def measure_bandwidth(device: Device) -> float:
    """Measures bytes read per second, over a buffer that is many times any real card's last-level cache."""
    size = min(device.properties.cores**3 << 16, 4 << 30, device.free_memory() // 4)
    strips = max(1, size // _STRIP)
    with device.temporary(strips * _STRIP, "measuring bandwidth") as memory:
        device.fill(memory, 1)
        call = Call(ReadStrips(), {"memory": memory, "sink": memory.slice(0, 4)}, strips)
        return memory.size / _best_seconds(device, call)
