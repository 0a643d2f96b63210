"""Alternates hotloop and llama.cpp on this machine, and prints their ratios with KL divergence beside them.

    python benchmarks/compare.py --llama-cpp BIN --gguf FOLDER --text wiki.test.raw

FOLDER holds NAME-f16.gguf, NAME-Q8_0.gguf and NAME-Q4_0.gguf, where NAME is the last part of the model's id.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from divergence import mean_divergence
from llama_cpp import LlamaCpp

from hotloop.core.settings import EngineOptions
from hotloop.device.cpu.host import Host
from hotloop.engine.engine import Engine
from hotloop.engine.measure import Work, tokens_per_second

PEER_FORMATS = {"q4": "Q4_0", "q8": "Q8_0"}
WORKS = Work(512), Work(1, 128)


def alternate(engine: Engine, peer: LlamaCpp, gguf: Path, work: Work, rounds: int) -> str:
    """Each round times the peer in both settings, with hotloop between them. The peer's better setting counts."""
    tokens_per_second(engine, work)  # llama-bench warms up too
    timed = []
    for _ in range(rounds):
        timed.append((peer.speed(gguf, work, "on"), tokens_per_second(engine, work), peer.speed(gguf, work, "off")))
        print(gguf.stem, work, *(f"{speed:.1f}" for speed in timed[-1]), file=sys.stderr)
    flash, ours, plain = zip(*timed, strict=True)
    theirs = max(flash, plain, key=median)
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{median(ours):.1f} | {median(theirs):.1f} | **{median(ratios):.2f}x** | {spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama-bench and llama-perplexity")
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="for KL divergence: at least 4,096 tokens")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    stem, host = flags.model.rpartition("/")[2], Host()
    peer = LlamaCpp(flags.llama_cpp, host.default_threads())

    speeds = ["| Weights | Work | hotloop | llama.cpp | Ratio | Range |", "|---|---|--:|--:|--:|--:|"]
    accuracy = ["| Weights | KL, hotloop | KL, llama.cpp | Size, hotloop | Size, llama.cpp |", "|---|--:|--:|--:|--:|"]
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch, "logits")
        peer.save_logits(flags.gguf / f"{stem}-f16.gguf", flags.text, base)
        for ours, theirs in PEER_FORMATS.items():
            gguf, formats = flags.gguf / f"{stem}-{theirs}.gguf", f"{ours} against {theirs}"
            with closing(Engine(flags.model, EngineOptions(quantization=ours))) as engine:
                speeds += [f"| {formats} | {w} | {alternate(engine, peer, gguf, w, flags.rounds)} |" for w in WORKS]
                divergences = f"{mean_divergence(engine.runner, base):.4f} | {peer.divergence(gguf, base):.4f}"
                sizes = f"{engine.checkpoint.packed_bytes / 1e6:.1f} MB | {gguf.stat().st_size / 1e6:.1f} MB"
                accuracy.append(f"| {formats} | {divergences} | {sizes} |")
                target = engine.device.properties.target.name
    print(f"{stem} on {host.processor_name()}, {target}, {peer.threads} threads; tokens per second\n")
    print(*speeds, "", *accuracy, sep="\n")


if __name__ == "__main__":
    main()
