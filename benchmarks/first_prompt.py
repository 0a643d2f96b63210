"""How the first 512-token prompt after a start compares with later ones.

    python benchmarks/first_prompt.py

Each round is a new process with warm caches. The prompt comes the moment that the engine is ready, or after a pause.
"""

import argparse
import subprocess
import sys
from statistics import median

PROGRAM = """
import random, statistics, sys, time
from hotloop import LLM, SamplingParams

def seconds():
    prompt, start = {"prompt_token_ids": random.choices(range(30_000), k=512)}, time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    return time.perf_counter() - start

with LLM(sys.argv[1], quantization=sys.argv[2], kv_swap_gb=0) as llm:
    time.sleep(float(sys.argv[3]))
    first, *later = (seconds() for _ in range(6))
print(statistics.median(later) / first)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="q4")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    print("| Pause | Speed of the first prompt | Range |", "|--:|--:|--:|", sep="\n")
    for pause in "0", "1":
        command = [sys.executable, "-c", PROGRAM, flags.model, flags.quantization, pause]
        shares = sorted(float(subprocess.check_output(command)) for _ in range(flags.rounds))
        print(f"| {pause} s | {median(shares):.0%} | {shares[0]:.0%} to {shares[-1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
