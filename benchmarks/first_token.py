"""How soon a long prompt's first token comes: cold, repeated, and repeated after a restart.

    python benchmarks/first_token.py

A restart is a new process. Its first token is timed once the engine is ready.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from hotloop import LLM, SamplingParams


def first_tokens(model: str, prompt: list[int], times: int) -> list[float]:
    seconds, params = [], SamplingParams(max_tokens=1, temperature=0)
    with LLM(model, quantization="q4", speculative="none") as llm:
        for _ in range(times):
            start = time.perf_counter()
            llm.generate({"prompt_token_ids": prompt}, params)
            seconds.append(time.perf_counter() - start)
    return seconds


def in_new_process(model: str, prompt: list[int], times: int = 1) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_tokens, model, prompt, times).result()


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    flags, rounds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOTLOOP_CACHE_DIR"] = scratch
        for _ in range(flags.rounds):
            prompt = random.choices(range(1000, 20_000), k=flags.tokens)
            seconds = in_new_process(flags.model, prompt, 2) + in_new_process(flags.model, prompt)
            drop_from_page_cache(Path(scratch, "kv"))
            rounds.append(seconds + in_new_process(flags.model, prompt))
    print("| Prompt | First token | Sooner than cold |", "|---|--:|--:|", sep="\n")
    for column, case in enumerate(["cold", "repeated", "after a restart", "the same, with the file not in memory"]):
        seconds, ratio = median(row[column] for row in rounds), median(row[0] / row[column] for row in rounds)
        print(f"| {case} | {seconds:.3f} s | {ratio:.0f}x |")


if __name__ == "__main__":
    main()
