"""One rank of exchange.py's peer. It runs in an environment with torch, and prints its seconds as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable

folder, (width, top_k, counts), rank, cpus = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
if cpus:
    os.sched_setaffinity(0, map(int, cpus))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import torch  # noqa: E402
import torch.distributed as ranks  # noqa: E402


def seconds(call: Callable[[], object], repeats: int = 300) -> float:
    for _ in range(repeats // 10):
        call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def expert_exchange(tokens: int) -> Callable[[], None]:
    """Rank 0 routes the rows, as in hotloop, and half of their choices are the other rank's."""
    message = torch.zeros(tokens * (4 * top_k + width * 9 // 8), dtype=torch.uint8)  # routes, and rows as int8
    results, sums = torch.zeros(tokens * top_k // 2, width), torch.zeros(tokens, width)

    def exchange() -> None:
        ranks.broadcast(message, 0)
        ranks.broadcast(results, 1)
        ranks.broadcast(sums, 0)

    return exchange


torch.set_num_threads(1)
ranks.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
found = {"barrier": seconds(ranks.barrier)}
for count in counts:
    found[f"expert exchange of {count}"] = seconds(expert_exchange(count))
print(json.dumps(found))
ranks.destroy_process_group()
