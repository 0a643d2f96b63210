"""Times the barrier and the expert exchange between two ranks, beside torch's gloo on loopback.

    python benchmarks/exchange.py --torch-python VENV/bin/python

hotloop's barrier runs in a native loop, as it does in a step, while gloo's is called from Python. hotloop's expert
exchange includes a call from Python. It also makes the rows, routes, sorts and sums them, and runs the matmul that
returns the results. gloo only moves bytes.
"""

import argparse
import json
import multiprocessing
import subprocess
import tempfile
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import synchronize
from multiprocessing.queues import Queue
from pathlib import Path
from statistics import median

from hotloop.abi.batch import Batch, Capacity
from hotloop.abi.parallel import Rank
from hotloop.core.processes import pin_to_cpus
from hotloop.device.buffer import Buffer
from hotloop.device.cpu.host import Host, nameless_file
from hotloop.device.device import Device
from hotloop.device.plan import Call, Repeat
from hotloop.device.select import open_device
from hotloop.distributed.barrier import Barrier
from hotloop.distributed.symmetric_memory import SymmetricMemory
from hotloop.graph.binding import Binding
from hotloop.graph.functions import Weights, embed
from hotloop.graph.lower import lower
from hotloop.graph.ops import parameters
from hotloop.graph.passes.fusion import fuse
from hotloop.graph.passes.sharding import shard
from hotloop.kernels.formats import Q8, Matrix
from hotloop.models.layers.mlp import Experts
from hotloop.weights.dummy import dummy_weights
from hotloop.weights.shards import WeightShard

WIDTH, EXPERTS, TOP_K, TOKENS = 1024, 32, 8, (1, 16)
_BARRIERS, _REPEATS = 200_000, 2000


def seconds(call: Callable[[], object], repeats: int = _REPEATS) -> float:
    for _ in range(1 + repeats // 10):
        call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def word(device: Device, value: int) -> Buffer:
    device.write(buffer := device.allocate(4), array("i", [value]))
    return buffer


def number(device: Device, buffer: Buffer) -> int:
    device.read(buffer, data := bytearray(4))
    return int.from_bytes(data, "little")


def expert_exchange(memory: SymmetricMemory, tokens: int) -> float:
    device, rank = memory.device, Rank(memory.rank, 2, 1, True)
    whole = fuse(Experts(32, "silu", EXPERTS, TOP_K)(embed(Weights("rows"), 64, WIDTH), Weights("mlp")))
    matrices = {p: Matrix(p.out_features, p.in_features, Q8) for p in parameters(whole)}
    share = WeightShard(parameters(graph := shard(whole, rank)), matrices)
    packed = {p: dummy_weights(device, replace(p, keep_float=True), matrices[p]) for p in matrices}
    program = lower(graph, share.matrices, Capacity(16, 1, 1, 32, (), 64), device.properties, rank=rank)
    binding, batch = Binding(program, device, share.load(device, device, packed), memory), Batch(program.capacity)
    batch.add_sequence(array("i", range(tokens)), 0)
    binding.load(batch)
    steps = [step for step in program.calls if not step.label.startswith("gate_proj")]
    taken = seconds(device.plan([binding.call(step) for step in steps]).run)
    counts = [binding.region(step.count.region).slice(4 * step.count.word, 4) for step in steps if step.mixture]
    if not any(number(device, count) for count in counts):
        raise SystemExit(f"no row reached rank {rank.number}")
    return taken


def time_rank(rank: int, descriptors: list[int], ready: synchronize.Barrier, results: Queue) -> None:
    pin_to_cpus(Host().partition_cpus(2)[rank])
    with open_device("cpu", threads=1) as device:
        memory = SymmetricMemory(device, rank, 4 << 20, descriptors[rank])
        ready.wait()
        memory.connect([str(descriptor).encode() for descriptor in descriptors], spin=True)
        arguments = {"header": memory.header, "peers": memory.peers, "first": 0, "stop": 2}
        loop = device.plan([Call(Barrier(), arguments, repeat=Repeat(word(device, _BARRIERS), 1))])
        found = {"barrier": seconds(loop.run, 1) / _BARRIERS}
        for tokens in TOKENS:
            found[f"expert exchange of {tokens}"] = expert_exchange(memory, tokens)
    if rank == 0:
        results.put(found)


def time_hotloop() -> dict[str, float]:
    context = multiprocessing.get_context("fork")
    shared = [nameless_file(), nameless_file()], context.Barrier(2), (results := context.Queue())
    ranks = [context.Process(target=time_rank, args=(rank, *shared)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    found = results.get(timeout=120)
    for process in ranks:
        process.join()
    return found


def time_gloo(python: Path, pinned: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        shape = json.dumps([WIDTH, TOP_K, TOKENS])
        command, cpus = [python, Path(__file__).with_name("in_gloo.py"), folder, shape], Host().partition_cpus(2)
        ranks = [
            subprocess.Popen([*command, *map(str, [n, *cpus[n] * pinned])], stdout=subprocess.PIPE) for n in (0, 1)
        ]
        first, _ = (process.communicate()[0] for process in ranks)
    return json.loads(first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    rounds = [[time_hotloop(), *(time_gloo(flags.torch_python, p) for p in (False, True))] for _ in range(flags.rounds)]
    print("| Operation, and tokens | hotloop, µs | gloo, µs | Ratio |", "|---|--:|--:|--:|", sep="\n")
    for name in rounds[0][0]:
        ours, *theirs = (median(own[name] for own in column) for column in zip(*rounds, strict=True))
        print(f"| {name} | {ours * 1e6:.2f} | {min(theirs) * 1e6:.0f} | {min(theirs) / ours:.0f}x |")


if __name__ == "__main__":
    main()
