"""What a long prompt does to a running stream, and to a short request that arrives while it is read.

python benchmarks/long_prompt.py
"""

import argparse
import random
import time
from contextlib import closing
from statistics import median

from hotloop import SamplingParams
from hotloop.config import EngineOptions
from hotloop.engine.engine import Engine
from hotloop.engine.request import RequestState
from hotloop.frontend.frontend import Frontend


def add(engine: Engine, prompt_tokens: int, max_tokens: int) -> RequestState:
    prompt = {"prompt_token_ids": random.choices(range(1000, 20_000), k=prompt_tokens)}
    request = Frontend.of(engine).inputs.request(
        prompt, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    )
    engine.core.add(state := RequestState(request))
    return state


def steps_until_first_token(engine: Engine, request: RequestState) -> list[float]:
    seconds = []
    while not request.deltas:
        start = time.perf_counter()
        engine.core.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def one_round(engine: Engine, tokens: int) -> dict[str, float]:
    alone = sum(steps_until_first_token(engine, add(engine, tokens, 1)))
    stream = add(engine, 16, 4000)
    steps_until_first_token(engine, stream)
    gaps = steps_until_first_token(engine, add(engine, tokens, 1))  # The stream gets a token from every step.
    long = add(engine, tokens, 1)
    for _ in range(20):
        engine.core.step()
    short = steps_until_first_token(engine, add(engine, 3, 1))
    engine.core.abort([stream, long])
    return {
        "The prompt alone, in seconds": alone,
        "The prompt beside a stream, in seconds": sum(gaps),
        "The stream's worst gap, in seconds": max(gaps),
        "The prompt's time alone over that gap": alone / max(gaps),
        "Steps until a short request's first token": len(short),
        "The same in seconds": sum(short),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="q4")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with closing(Engine(flags.model, EngineOptions(quantization=flags.quantization))) as engine:
        rounds = [one_round(engine, flags.tokens) for _ in range(flags.rounds)]
    print("| Figure | Median | Range |", "|---|--:|--:|", sep="\n")
    for name in rounds[0]:
        values = sorted(figures[name] for figures in rounds)
        print(f"| {name} | {median(values):.3g} | {values[0]:.3g} to {values[-1]:.3g} |")


if __name__ == "__main__":
    main()
