"""The rows of the performance page, as ratios to another version of hotloop.

    git worktree add ../other COMMIT
    python benchmarks/regression.py --baseline ../other/src

Both versions stay loaded, each in a process with its own cache, and take turns. HOTLOOP_TARGET applies to both.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import astuple
from itertools import groupby
from pathlib import Path
from statistics import median

from compare import ROOT, RUNS, Run, runs_of
from peers import Model

# It uses only the public API, which every version has. The second call finds all but its prompts' new last tokens
# cached, so it only decodes.
PROGRAM = """
import json, random, sys, time
from hotloop import LLM, SamplingParams

def seconds(prompts, max_tokens):
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - start

llm = LLM(sys.argv[1], quantization=sys.argv[2], kv_swap_gb=0, speculative="none")
for line in sys.stdin:
    length, steps, sequences = json.loads(line)
    prompts = [{"prompt_token_ids": random.choices(range(30_000), k=length)} for _ in range(sequences)]
    prefill = sequences * length / seconds(prompts, 1)
    for prompt in prompts:
        prompt["prompt_token_ids"].append(1)
    print(json.dumps({"prefill": prefill, "decode": steps and sequences * steps / seconds(prompts, steps)}), flush=True)
"""


def start(source: Path, cache: str, model: str, quantization: str) -> subprocess.Popen[str]:
    variables = {"PYTHONPATH": str(source.resolve()), "HOTLOOP_CACHE_DIR": str(ROOT / "build/regression" / cache)}
    command = [sys.executable, "-c", PROGRAM, model, quantization]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | variables
    )


def timed(engine: subprocess.Popen[str], run: Run) -> dict[str, float]:
    print(json.dumps(astuple(run.work)), file=engine.stdin, flush=True)
    return json.loads(engine.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, help="the other version's src folder")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--model", nargs=2, metavar=("NAME", "FORMAT"), help="in place of the page's models")
    parser.add_argument(
        "--long", action="store_true", help="with --model, add the rows of 16 sequences and 4,096 tokens"
    )
    flags = parser.parse_args()
    chosen = runs_of(Model(*flags.model), flags.long) if flags.model else RUNS
    print("| Model | Work | This version | Baseline | Ratio | Range |", "|---|---|--:|--:|--:|--:|", sep="\n")
    for model, runs in groupby(chosen, key=lambda run: run.model):
        with ExitStack() as stack:
            ours = stack.enter_context(start(ROOT / "src", "ours", *model))
            theirs = stack.enter_context(start(flags.baseline, "baseline", *model))
            for run in runs:
                orders = [(ours, theirs) if turn % 2 else (theirs, ours) for turn in range(flags.rounds + 1)]
                rounds = [{engine: timed(engine, run) for engine in order} for order in orders][1:]
                for field, work in run.rows.items():
                    speeds = " | ".join(f"{median(r[engine][field] for r in rounds):.1f}" for engine in (ours, theirs))
                    ratios = sorted(r[ours][field] / r[theirs][field] for r in rounds)
                    spread = f"{median(ratios):.3f} | {ratios[0]:.2f} to {ratios[-1]:.2f}"
                    print(f"| {model.stem} {model.format} | {work} | {speeds} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
