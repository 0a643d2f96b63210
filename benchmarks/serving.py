"""Throughput against latency under Poisson arrivals, for hotloop and llama-server.

    python benchmarks/serving.py --llama-cpp BIN --gguf FOLDER --plot serving.png

FOLDER holds NAME-Q4_0.gguf, where NAME is the last part of the model's id.
"""

import argparse
import os
import random
import sys
import tempfile
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from clients import Question, ask, hotloop_command, serving, text

from hotloop.device.cpu.host import Host

PEER_SETTINGS = "-np 16 -fa on", "-np 16 -fa off -ctk q8_0", "-np 4 -fa off", "-np 4 -fa off -ctk q8_0"
SLOT_TOKENS = 2304
LOADS = 0.35, 0.55, 0.75, 0.95  # of each server's own capacity


class Mix(NamedTuple):
    name: str
    prefix: str
    prompt_tokens: tuple[int, int]
    answer_tokens: tuple[int, int]

    def questions(self, count: int, rate: float = float("inf")) -> list[Question]:
        """At `rate` generated tokens a second. Lengths and the pattern of arrivals are always the same; words never."""
        fixed, system = random.Random(0), [{"role": "system", "content": self.prefix}] * bool(self.prefix)
        sizes = [(fixed.randint(*self.prompt_tokens), fixed.randint(*self.answer_tokens)) for _ in range(count)]
        moments = list(accumulate(fixed.expovariate(1) for _ in range(count)))
        scale = sum(answer for _, answer in sizes) / rate / moments[-1]
        return [
            Question([*system, {"role": "user", "content": text(prompt)}], answer, moment * scale)
            for (prompt, answer), moment in zip(sizes, moments, strict=True)
        ]


class Point(NamedTuple):
    throughput: float
    median: float
    p99: float
    first_token: float


def capacity(port: int, mix: Mix) -> float:
    """Every slot is given the prefix first."""
    ask(port, mix.questions(1))
    ask(port, [question._replace(answer_tokens=4) for question in mix.questions(16)])
    return ask(port, mix.questions(16))[0]


def fastest_peer(command: list[object], mix: Mix, servers: ExitStack) -> tuple[float, int, str]:
    """Its capacity, port and setting."""
    tried = []
    for setting in PEER_SETTINGS:
        port = servers.enter_context(serving([*command, *setting.split(), "-c", SLOT_TOKENS * int(setting.split()[1])]))
        tried.append((capacity(port, mix), port, setting))
        print(mix.name, setting, f"{tried[-1][0]:.1f}", file=sys.stderr)
    return max(tried)


def measure(port: int, mix: Mix, rate: float, count: int) -> Point:
    throughput, timings = ask(port, mix.questions(count, rate))
    first, whole = zip(*timings, strict=True)
    return Point(throughput, *np.percentile(whole, [50, 99]), np.median(first))


def gains(ours: list[Point], theirs: list[Point], latency: str) -> str:
    """At each of the peer's points. Beyond hotloop's slowest point, that point's throughput counts."""
    latencies = np.maximum.accumulate([getattr(point, latency) for point in ours])
    throughputs = [point.throughput for point in ours]
    ratios = [np.interp(getattr(p, latency), latencies, throughputs, left=0) / p.throughput for p in theirs]
    return f"{min(ratios):.1f}x to {max(ratios):.1f}x, mean {mean(ratios):.1f}x"


def plot(curves: dict[str, dict[str, list[Point]]], path: Path) -> None:
    figure, panels = plt.subplots(1, len(curves), figsize=(10, 3.8), layout="constrained")
    for panel, (mix, servers) in zip(panels, curves.items(), strict=True):
        for (name, points), colour in zip(servers.items(), ["#c2410c", "#0e7490"], strict=True):
            throughputs, medians, tails, _ = zip(*points, strict=True)
            panel.plot(throughputs, medians, "o-", color=colour, label=f"{name}, median")
            panel.plot(throughputs, tails, "o--", color=colour, fillstyle="none", label=f"{name}, 99th percentile")
        panel.set(title=mix, xlabel="generated tokens per second", ylabel="seconds per request", xlim=0, ylim=0)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama-server")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--plot", type=Path, default="serving.png")
    parser.add_argument("--requests", type=int, default=48, help="for each point")
    flags, curves = parser.parse_args(), {}
    gguf = flags.gguf / f"{flags.model.rpartition('/')[2]}-Q4_0.gguf"
    peer = [flags.llama_cpp / "llama-server", "-m", gguf, "-t", Host().default_threads(), "--load-mode", "none"]

    for mix in Mix("chat", "", (20, 140), (32, 96)), Mix("agents", text(2000), (20, 80), (16, 48)):
        with ExitStack() as servers:
            os.environ["HOTLOOP_CACHE_DIR"] = servers.enter_context(tempfile.TemporaryDirectory())
            *theirs, setting = fastest_peer(peer, mix, servers)
            port = servers.enter_context(serving(hotloop_command(flags.model)))
            both = {"hotloop": (capacity(port, mix), port), "llama-server": theirs}
            curves[mix.name] = points = {name: [] for name in both}
            for load in LOADS:
                for name, (most, port) in both.items():
                    points[name].append(measure(port, mix, load * most, flags.requests))
                    print(mix.name, name, load, *(f"{value:.2f}" for value in points[name][-1]), file=sys.stderr)
        capacities = " | ".join(f"{most:.0f}" for most, _ in both.values())
        ratios = " | ".join(gains(*points.values(), latency) for latency in ("median", "p99"))
        print(f"| {mix.name} | {capacities} | {ratios} | `{setting}` |", flush=True)
    plot(curves, flags.plot)


if __name__ == "__main__":
    main()
