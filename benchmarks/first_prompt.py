"""How the first 512-token prompt after a start compares with later ones.

    python benchmarks/first_prompt.py

Each round is a new process that finds its weights packed. The prompt comes the moment that the engine is ready.
"""

import argparse
import subprocess
import sys
from statistics import median

from first_token import drop_from_page_cache

from hotloop.core.files import cache_folder

PROGRAM = """
import random, statistics, sys, time
from hotloop import LLM, SamplingParams

def seconds():
    prompt, start = {"prompt_token_ids": random.choices(range(30_000), k=512)}, time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    return time.perf_counter() - start

with LLM(sys.argv[1], quantization=sys.argv[2], kv_swap_gb=0) as llm:
    first, *later = (seconds() for _ in range(6))
print(statistics.median(later) / first)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="q4")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    command = [sys.executable, "-c", PROGRAM, flags.model, flags.quantization]
    subprocess.check_output(command)
    print("| The weights' file | Speed of the first prompt | Range |", "|---|--:|--:|", sep="\n")
    for case, is_dropped in ("in memory", False), ("not in memory", True):
        shares = []
        for _ in range(flags.rounds):
            if is_dropped:
                drop_from_page_cache(cache_folder() / "weights")
            shares.append(float(subprocess.check_output(command)))
        print(f"| {case} | {median(shares):.0%} | {min(shares):.0%} to {max(shares):.0%} |", flush=True)


if __name__ == "__main__":
    main()
