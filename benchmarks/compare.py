"""Alternates hotloop and its peers on this machine, and writes the performance page with its chart.

    python benchmarks/compare.py --llama-cpp BIN COMMIT --ik-llama-cpp BIN COMMIT --gguf FOLDER \\
        --openvino PYTHON FOLDER --text wiki.test.raw

The page's own section on the method says what these hold. A run that was stopped resumes from build/compare.
"""

import argparse
import hashlib
import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from divergence import CHUNKS
from page import Row, write_page
from peers import MAX_ROUNDS, Hotloop, IkLlamaCpp, LlamaCpp, Model, OpenVino, Peer

from hotloop.core.digest import source_digest
from hotloop.device.cpu.host import Host, host_targets
from hotloop.profiling.benchmark import Work

ROOT = Path(__file__).parent.parent
SMALL, LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
IN_PLAY = 0.7, 0.9  # of a peer's best setting, after one round and after two; one below that is not tried again
MIN_ROUNDS = 3  # after which each peer keeps only its best setting


class Run(NamedTuple):
    model: Model
    work: Work
    rows: dict[str, Work]  # by the field of `Speeds` that each shows


def runs_of(model: Model, long: bool = False) -> list[Run]:
    prefill, decode, many, deep = Work(512), Work(1, 64), Work(128, 32, 16), Work(4096, 64)
    runs = [Run(model, prefill, {"prefill": prefill}), Run(model, decode, {"decode": decode})]
    return runs + [Run(model, many, {"decode": many}), Run(model, deep, {"prefill": Work(4096), "decode": deep})] * long


RUNS = [*runs_of(Model(SMALL, "q4"), long=True), *runs_of(Model(SMALL, "q8")), *runs_of(Model(LARGE, "q4"))]


def alternate(peers: list[Peer], run: Run, seconds: float) -> dict[str, dict[str, tuple[str, list[float]]]]:
    """For each row and peer, its best setting and that setting's speed in each round.

    After the first `MIN_ROUNDS`, it goes on for about so many seconds.
    """
    running = {peer.name: {s: peer.rounds(run.model, run.work, s) for s in peer.settings} for peer in peers}
    timed: dict[tuple[str, str, str], list[float]] = defaultdict(list)

    def best(field: str, name: str) -> str:
        return max(running[name], key=lambda setting: median(timed[field, name, setting]))

    def in_play(field: str, name: str, setting: str) -> bool:
        own = timed[field, name, setting]
        if len(own) > len(IN_PLAY):
            return setting == best(field, name)
        return max(own) > IN_PLAY[len(own) - 1] * median(timed[field, name, best(field, name)])

    deadline = math.inf
    for number in range(1, MAX_ROUNDS + 1):
        for name, settings in running.items():
            for setting, rounds in settings.items():
                speeds = next(rounds)
                print(*run.model, run.work, name, setting, *(f"{speed:.1f}" for speed in speeds), file=sys.stderr)
                for field in run.rows:
                    timed[field, name, setting].append(getattr(speeds, field))
            for setting in [s for s in settings if not any(in_play(field, name, s) for field in run.rows)]:
                settings.pop(setting).close()
        if number == MIN_ROUNDS:
            deadline = time.monotonic() + seconds
        if time.monotonic() > deadline:
            break
    return {f: {name: (best(f, name), timed[f, name, best(f, name)]) for name in running} for f in run.rows}


def kept_for(*conditions: object) -> Path:
    return ROOT / "build/compare" / hashlib.sha256(repr(conditions).encode()).hexdigest()[:16]


def remembered(conditions: object, measure: Callable[..., Any], *arguments: object) -> Any:
    if not (path := kept_for(conditions)).exists():
        path.write_text(json.dumps(measure(*arguments)))
    return json.loads(path.read_text())


def saved_logits(llama: LlamaCpp, model: Model, text: Path, chunks: int = CHUNKS) -> Path:
    if not (base := kept_for(model.hub_id, text.read_bytes(), chunks)).exists():
        llama.save_logits(model, text, partial := base.with_suffix(".partial"), chunks)
        partial.replace(base)
    return base


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for fork in "--llama-cpp", "--ik-llama-cpp":
        parser.add_argument(fork, nargs=2, required=True, metavar=("BIN", "COMMIT"))
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--openvino", type=Path, nargs=2, required=True, metavar=("PYTHON", "FOLDER"))
    parser.add_argument("--text", type=Path, required=True, help="for KL divergence: at least 4,096 tokens")
    parser.add_argument("--seconds", type=float, default=30, help="of further rounds for each row")
    flags, host = parser.parse_args(), Host()
    kept_for().parent.mkdir(parents=True, exist_ok=True)
    threads = host.default_threads()
    machine = f"{host.processor_name()}, on the `{host_targets()[0].name}` target with {threads} threads"
    llama, fork = (
        kind(Path(programs), flags.gguf, threads, commit)
        for kind, (programs, commit) in [(LlamaCpp, flags.llama_cpp), (IkLlamaCpp, flags.ik_llama_cpp)]
    )

    rows = []
    with Hotloop(flags.gguf) as ours:
        peers: list[Peer] = [ours, llama, fork, OpenVino(*flags.openvino, threads)]
        versions = {peer.name: peer.version() for peer in peers}
        builds = versions | {
            ours.name: versions[ours.name] + source_digest("hotloop", "hotloop.graph.backends.cpu").hex()
        }
        for run in RUNS:
            model = run.model
            base = saved_logits(llama, model, flags.text)
            accuracy = {
                p.name: remembered((machine, builds[p.name], model, base), p.divergence, model, base) for p in peers
            }
            # In the middle of a round, hotloop is as near as can be in time to each of the others.
            order = [llama, ours, *peers[2:]]
            timed = remembered((machine, builds, run, flags.seconds), alternate, order, run, flags.seconds)
            rows += [Row(*model, str(work), timed[field], accuracy) for field, work in run.rows.items()]
    write_page(ROOT / "docs/performance.md", rows, versions, machine)


if __name__ == "__main__":
    main()
