"""What sixteen sequences gain from a common prefix, and what sampling costs them over greedy decoding.

    python benchmarks/batches.py
    python benchmarks/batches.py --model NAME --only sampling

Each pair of workloads alternates in one engine, and a ratio is the median of the rounds' own.
"""

import argparse
import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

from hotloop import LLM, SamplingParams

SEQUENCES, PREFIX, STEPS = 16, 2048, 32
GREEDY = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True)
SAMPLED = {
    "top-k, top-p and penalties": {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.5},
    "top-p": {"top_p": 0.9},
    "temperature alone": {},
}


def random_tokens(count: int) -> list[int]:
    return random.choices(range(30_000), k=count)


def speed(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> float:
    """Each prompt gets a new last token after its whole blocks. Those are cached after one run, so this is decoding."""
    asked = [{"prompt_token_ids": prompt + random_tokens(1)} for prompt in prompts]
    start = time.perf_counter()
    llm.generate(asked, params, use_tqdm=False)
    return len(prompts) * STEPS / (time.perf_counter() - start)


def print_ratio(name: str, one: Callable[[], float], other: Callable[[], float], rounds: int) -> None:
    _, *pairs = [(one(), other()) for _ in range(1 + rounds)]
    ratios = sorted(first / second for first, second in pairs)
    speeds = " | ".join(f"{median(own):.1f}" for own in zip(*pairs, strict=True))
    print(f"| {name} | {speeds} | {median(ratios):.3f} | {ratios[0]:.2f} to {ratios[-1]:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="q4")
    parser.add_argument("--only", choices=("prefix", "sampling"))
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    print("| Comparison | First | Second | Ratio | Range |", "|---|--:|--:|--:|--:|", sep="\n")
    with LLM(flags.model, quantization=flags.quantization, kv_swap_gb=0, speculative="none") as llm:
        if flags.only != "sampling":
            prefixes = [random_tokens(PREFIX) for _ in range(SEQUENCES)]
            shared, apart = (partial(speed, llm, own, GREEDY) for own in (prefixes[:1] * SEQUENCES, prefixes))
            print_ratio(f"One prefix of {PREFIX:,} tokens against {SEQUENCES}", shared, apart, flags.rounds)
        if flags.only != "prefix":
            decode = partial(speed, llm, [random_tokens(128) for _ in range(SEQUENCES)])
            for name, settings in SAMPLED.items():
                sampled = partial(decode, replace(GREEDY, temperature=0.8, **settings))
                print_ratio(f"Greedy against {name}", partial(decode, GREEDY), sampled, flags.rounds)


if __name__ == "__main__":
    main()
