"""Times two ranks of one core each beside one process with two threads. They alternate.

python benchmarks/ranks.py
"""

import argparse
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median

from hotloop.config import EngineOptions
from hotloop.engine.engine import Engine
from hotloop.profiling.benchmark import Work, tokens_per_second

ALONE = EngineOptions(device="cpu", threads=2, quantization="q4", kv_swap_gb=0, speculative="none", max_model_len=8192)
MODES = {
    "tensor": replace(ALONE, threads=1, tensor_parallel_size=2),
    "context": replace(ALONE, threads=1, context_parallel_size=2),
    "expert": replace(ALONE, threads=1, tensor_parallel_size=2, enable_expert_parallel=True),
}
MODELS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ["tensor"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["tensor", "context"],
    "ibm-granite/granite-3.1-1b-a400m-instruct": ["expert", "tensor"],
}
WORKS = Work(512), Work(1, 64), Work(32, 16, sequences=16), Work(2048, 32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of a model's name")
    flags = parser.parse_args()
    print(f"| Model | Ranks | {' | '.join(map(str, WORKS))} |", "|---|---|" + "--:|" * len(WORKS), sep="\n")
    for model, modes in ((model, modes) for model, modes in MODELS.items() if flags.only in model):
        with ExitStack() as stack:
            engines = [stack.enter_context(closing(Engine(model, own))) for own in (ALONE, *map(MODES.get, modes))]
            for engine in engines:
                tokens_per_second(engine, WORKS[0])  # touches its memory
            timed = [[[tokens_per_second(e, work) for e in engines] for _ in range(flags.rounds)] for work in WORKS]
        name = model.partition("/")[2]
        print(f"| {name} | none, in tokens/s |", *(f"{median(r[0] for r in rounds):,.0f} |" for rounds in timed))
        for index, mode in enumerate(modes, 1):
            print(
                f"| | {mode} |", *(f"{median(r[index] / r[0] for r in rounds):.0%} |" for rounds in timed), flush=True
            )


if __name__ == "__main__":
    main()
