"""Alternates hotloop and both forks of llama.cpp on a mixture of experts and on a GGUF file, and prints a table.

    python benchmarks/models.py --llama-cpp BIN --ik-llama-cpp BIN --gguf FOLDER --text wiki.test.raw

The flags are those of compare.py. FOLDER holds the f16 and Q4_0 files of Granite, and the f16 and Q4_K_M of SmolLM2.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from compare import LARGE, alternate, kept_for, remembered, runs_of, saved_logits
from divergence import CHUNKS
from page import Row, table
from peers import Hotloop, IkLlamaCpp, LlamaCpp, Model

from hotloop.device.cpu.host import Host, host_targets

MODELS = Model("ibm-granite/granite-3.1-1b-a400m-instruct", "q4"), Model(LARGE, "Q4_K_M")
_STARTS = 7


def second_starts(commands: list[list[object]]) -> list[float]:
    """The median seconds of each, from launching Python to the first token. They alternate."""

    def seconds(flags: list[object]) -> float:
        command = [sys.executable, "-m", "hotloop", "run", "--raw", "Hi", "--max-tokens", "1", *map(str, flags)]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
        return time.perf_counter() - start

    _, *rounds = [[seconds(flags) for flags in commands] for _ in range(1 + _STARTS)]
    return [median(own) for own in zip(*rounds, strict=True)]


def read_flags(description: str, *paths: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in "--llama-cpp", "--ik-llama-cpp", "--gguf", "--text", *paths:
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=30, help="of further rounds for each row")
    return parser.parse_args()


def forks(flags: argparse.Namespace) -> tuple[LlamaCpp, IkLlamaCpp]:
    """Both forks of llama.cpp, with all the settings that may be their best."""
    threads = Host().default_threads()
    llama, fork = LlamaCpp(flags.llama_cpp, flags.gguf, threads), IkLlamaCpp(flags.ik_llama_cpp, flags.gguf, threads)
    # The fork can merge tensors too, and prefills K-quants faster if it does not repack them.
    repacked = *fork.settings, "-fa on -ub 64", "-fa on -mqkv -muge", "-fa on -ctk q8_0 -ctv q8_0 -mqkv -muge"
    fork.settings, fork.always = (*(f"-rtr {setting}" for setting in repacked), "-fa on"), ()
    return llama, fork


def print_comparison(
    models: Sequence[Model], flags: argparse.Namespace, llama: LlamaCpp, fork: IkLlamaCpp, chunks: int = CHUNKS
) -> None:
    host, rows = Host(), []
    kept_for().parent.mkdir(parents=True, exist_ok=True)
    with Hotloop(flags.gguf) as ours:
        for model in models:
            base = saved_logits(llama, model, flags.text, chunks)
            accuracy = {ours.name: ours.divergence(model, base)}
            for peer, programs in (llama, flags.llama_cpp), (fork, flags.ik_llama_cpp):
                built = (programs / "llama-perplexity").stat().st_mtime
                accuracy[peer.name] = remembered((peer.name, built, model, base), peer.divergence, model, base)
            for run in runs_of(model):
                timed = alternate([llama, ours, fork], run, flags.seconds)
                rows += [Row(*model, str(work), timed[field], accuracy) for field, work in run.rows.items()]
    print(f"{host.processor_name()}, on the `{host_targets()[0].name}` target with {host.default_threads()} threads\n")
    print(table(rows, [ours.name, llama.name, fork.name]))


def main() -> None:
    llama, fork = forks(flags := read_flags(__doc__))
    llama.settings = tuple(setting for setting in llama.settings if "-ctv" not in setting)  # It aborts on Granite.
    print_comparison(MODELS, flags, llama, fork)
    file, checkpoint = second_starts(
        [["--model", MODELS[1].file(flags.gguf)], ["--model", LARGE, "--quantization", "q4"]]
    )
    print(
        f"\nSecond start of {MODELS[1].stem}: {file:.2f} s from the GGUF file, {checkpoint:.2f} s from the checkpoint"
    )


if __name__ == "__main__":
    main()
