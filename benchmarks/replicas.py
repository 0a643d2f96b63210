"""Replicas on two Ray nodes on loopback: what routing does for the cache, and what the router costs.

    python benchmarks/replicas.py

Costs are in CPU time, which other work on the machine disturbs less than it does the clock.
"""

import argparse
import http.client
import json
import os
import random
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import psutil
from clients import WORDS, hotloop_command, serving, text
from prometheus_client.parser import text_string_to_metric_families

from hotloop.cluster.balancer import Balancer
from hotloop.cluster.prefix_hash import prefix_hashes
from hotloop.cluster.session import SETTINGS, LocalRay
from hotloop.server.protocols.chat import ChatProtocol

CHAT = "/v1/chat/completions"
CLIENTS, TURNS = 8, 6
PARTS = {
    "web server": "-m hotloop serve",
    "replicas": "cluster.replica",
    "actors": "ray::ReplicaActor",
}


@contextmanager
def two_nodes() -> Iterator[str]:
    """Yields the head's address."""
    os.environ.update(SETTINGS, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    # A local Ray has a home folder of its own, where replicas would not find the models that are downloaded.
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    with closing(LocalRay(1, with_gpus=False)) as head:
        address = head.wait_for_address()
        command = [sys.executable, Path(__file__).parents[1] / "tests/support/ray_node.py", address]
        environment = os.environ | {"RAY_TMPDIR": head.folder}
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            yield address


def fetch(port: int, path: str, body: object = None) -> list[bytes]:
    """The answer, in the writes that it came in."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        if (response := connection.getresponse()).status != 200:
            raise SystemExit(f"an answer went wrong: {response.read()[-500:]}")
        return list(iter(lambda: response.read1(1 << 20), b""))


def per_replica(port: int, name: str) -> list[float]:
    families = text_string_to_metric_families(b"".join(fetch(port, "/metrics")).decode())
    return [sample.value for family in families for sample in family.samples if sample.name == name]


def converse(port: int, seed: int) -> None:
    chance, messages = random.Random(seed), [{"role": "system", "content": " ".join(WORDS * 8)}]
    for _ in range(TURNS):
        messages.append({"role": "user", "content": " ".join(chance.choices(WORDS, k=chance.randint(20, 140)))})
        body = {"messages": messages, "max_tokens": chance.randint(16, 48), "temperature": 0}
        messages.append(json.loads(b"".join(fetch(port, CHAT, body)))["choices"][0]["message"])


def report_hit_rates(command: list[object], conversations: int) -> None:
    print("| Routing | Hit rate | Of one replica's | Prompt tokens computed | Busiest replica's share of prompts |")
    print("|---|--:|--:|--:|--:|")
    rates = []
    for name, flags in {
        "One replica": ["--replicas=1"],
        "Two, by prefix": ["--replicas=2"],
        "Two, round-robin": ["--replicas=2", "--routing=round-robin"],
    }.items():
        with serving([*command, *flags]) as port, ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(converse, [port] * conversations, range(conversations)))
            hits, asked = (per_replica(port, f"vllm:prefix_cache_{kind}_total") for kind in ("hits", "queries"))
        rates.append(rate := sum(hits) / sum(asked))
        cells = (
            f"{rate:.1%}",
            f"{rate / rates[0]:.1%}",
            f"{sum(asked) - sum(hits):,.0f}",
            f"{max(asked) / sum(asked):.0%}",
        )
        print("|", " | ".join([name, *cells]), "|", flush=True)


def cpu_seconds() -> list[float]:
    """Of each part. Engines are processes of their own, and so are left out."""
    processes = [(" ".join(process.cmdline()), process) for process in psutil.Process().children(recursive=True)]
    return [sum(sum(p.cpu_times()[:2]) for line, p in processes if words in line) for words in PARTS.values()]


def spent(work: Callable[[], float], idle: list[float]) -> list[float]:
    """Milliseconds for each unit of the work, which returns how many it did, beyond what idling costs a second."""
    before, start = cpu_seconds(), time.monotonic()
    units, seconds = work(), time.monotonic() - start
    return [
        (1000 * (now - then) - rate * seconds) / units
        for now, then, rate in zip(cpu_seconds(), before, idle, strict=True)
    ]


def costs(port: int) -> dict[str, list[float]]:
    prompt, events = [{"role": "user", "content": text(1000)}], []

    def together(count: int, path: str, body: object = None) -> list[list[bytes]]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            return list(pool.map(lambda _: fetch(port, path, body), range(count)))

    def requests() -> float:
        return len(together(300, CHAT, {"messages": prompt, "max_tokens": 1, "stream": True}))

    def writes() -> float:
        body = {"prompt": "Once", "max_tokens": 600, "ignore_eos": True, "stream": True}
        answers = together(CLIENTS, "/v1/completions", body)
        events.append(sum(b"".join(answer).count(b"data: {") for answer in answers) / sum(map(len, answers)))
        return sum(map(len, answers))

    requests()  # to fill the caches
    idle = spent(lambda: time.sleep(10) or 10, [0] * len(PARTS))
    works = {
        "request": requests,
        "write to a stream": writes,
        "scrape": lambda: len(together(200, "/metrics")),
    }
    found = {
        name: list(map(median, zip(*(spent(work, idle) for _ in range(3)), strict=True)))
        for name, work in works.items()
    }
    print(f"A write held {median(events):.1f} events.")
    return found | {"idle second": idle}


def report_costs(plain: list[object], on_ray: list[object]) -> None:
    with serving(plain) as port:
        alone = costs(port)
    with serving([*on_ray, "--replicas=2"]) as port:
        replicated = costs(port)
    print("\n| CPU ms for each | Plain server | With two replicas:", " | ".join(PARTS), "|\n|---|--:|--:|--:|--:|")
    for name, values in replicated.items():
        print(f"| {name} |", " | ".join(f"{value:.2f}" for value in [alone[name][0], *values]), "|")


def report_choosing() -> None:
    """The balancer alone, with names in place of replicas."""
    system = {"role": "system", "content": text(500)}
    requests = [
        prefix_hashes(ChatProtocol, {"messages": [system, {"role": "user", "content": text(500)}]}) for _ in range(2000)
    ]
    for count in 2, 100:
        balancer, replicas, start = Balancer(), [str(n) for n in range(count)], time.process_time()
        for hashes in requests:
            with balancer.route(replicas, hashes):
                pass
        print(f"Choosing among {count} replicas takes {1000 * (time.process_time() - start) / len(requests):.2f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=24)
    parser.add_argument("--only", choices=["hits", "costs"])
    flags = parser.parse_args()
    # With no cache on disk, one run cannot help the next.
    plain = [*hotloop_command(flags.model), "--threads=1", "--kv-swap-gb=0"]
    with two_nodes() as address:
        on_ray = [*plain, f"--ray-address={address}"]
        if flags.only != "costs":
            report_hit_rates(on_ray, flags.conversations)
        if flags.only != "hits":
            report_costs(plain, on_ray)
            report_choosing()


if __name__ == "__main__":
    main()
