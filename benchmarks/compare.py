"""Alternates hotloop and llama.cpp on this machine, and prints their ratios with KL divergence beside them.

    python benchmarks/compare.py --llama-cpp BIN --gguf FOLDER --text wiki.test.raw

FOLDER holds NAME-f16.gguf, NAME-Q8_0.gguf and NAME-Q4_0.gguf, where NAME is the last part of the model's id.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from divergence import mean_divergence
from llama_cpp import SETTINGS, LlamaCpp

from hotloop.core.settings import EngineOptions
from hotloop.device.cpu.host import Host
from hotloop.engine.engine import Engine
from hotloop.engine.measure import Work, tokens_per_second

PEER_FORMATS = {"q4": "Q4_0", "q8": "Q8_0"}
SHORT = Work(512), Work(1, 128)
LONG = Work(128, 32, 16), Work(4096, 32)  # timed for q4, in both KV formats
HOPELESS = 0.6  # of the best setting's speed; one below that is not tried again


def alternate(engines: dict[str, Engine], peer: LlamaCpp, gguf: Path, work: Work, rounds: int) -> Iterator[str]:
    """Each round times the peer in each setting, and each engine. Its best setting counts. Yields a row per engine."""
    settings, timed = SETTINGS, defaultdict(list)
    for engine in engines.values():
        tokens_per_second(engine, SHORT[0])  # llama-bench warms up too
    for _ in range(rounds):
        speeds = {setting: peer.speed(gguf, work, setting) for setting in settings}
        settings = [setting for setting in settings if speeds[setting] > HOPELESS * max(speeds.values())]
        speeds |= {label: tokens_per_second(engine, work) for label, engine in engines.items()}
        print(gguf.stem, work, {name: round(speed, 1) for name, speed in speeds.items()}, file=sys.stderr)
        for name, speed in speeds.items():
            timed[name].append(speed)
    best = max(settings, key=lambda setting: median(timed[setting]))
    for label in engines:
        ours, theirs = timed[label], timed[best]
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        figures = f"{median(ours):.1f} | {median(theirs):.1f} | **{median(ratios):.2f}x**"
        yield f"| {label} | {work} | {figures} | {min(ratios):.2f} to {max(ratios):.2f} | `{best}` |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="for KL divergence: at least 4,096 tokens")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    stem, host = flags.model.rpartition("/")[2], Host()
    peer = LlamaCpp(flags.llama_cpp, host.default_threads())

    speeds = [
        "| Weights | Work | hotloop | llama.cpp | Ratio | Range | Its setting |",
        "|---|---|--:|--:|--:|--:|---|",
    ]
    accuracy = ["| Weights | KL, hotloop | KL, llama.cpp | Size, hotloop | Size, llama.cpp |", "|---|--:|--:|--:|--:|"]
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "logits")
        peer.save_logits(flags.gguf / f"{stem}-f16.gguf", flags.text, base)
        for ours, theirs in PEER_FORMATS.items():
            gguf = flags.gguf / f"{stem}-{theirs}.gguf"
            with ExitStack() as stack:
                engines = {}
                for label, kv in {ours: "auto", f"{ours}, int8 KV": "int8"}.items():
                    options = EngineOptions(quantization=ours, kv_cache_dtype=kv, kv_swap_gb=0)
                    engines[label] = engine = stack.enter_context(closing(Engine(flags.model, options)))
                for work in SHORT:
                    speeds += alternate({ours: engines[ours]}, peer, gguf, work, flags.rounds)
                for work in LONG if ours == "q4" else ():
                    speeds += alternate(engines, peer, gguf, work, flags.rounds)
                sizes = f"{engine.checkpoint.packed_bytes / 1e6:.1f} MB | {gguf.stat().st_size / 1e6:.1f} MB"
                rest = f"{peer.divergence(gguf, base):.4f} | {sizes}"
                for label, engine in engines.items():
                    accuracy.append(f"| {label} | {mean_divergence(engine.runner, base):.4f} | {rest} |")
                target = engine.device.properties.target.name
    print(f"{stem} on {host.processor_name()}, {target}, {peer.threads} threads; tokens per second\n")
    print(*speeds, "", *accuracy, sep="\n")


if __name__ == "__main__":
    main()
