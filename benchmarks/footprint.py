"""Start-up time, peak memory and Python's share of a step, and what surplus threads cost.

    python benchmarks/footprint.py

Run it from an ordinary install: an editable one may compile Python source at each start.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from statistics import median

# Whether the answer goes on after its first sentence is nearly a tie, which the weight format decides.
COMMAND = [
    sys.executable,
    "-m",
    "hotloop",
    "run",
    "What is the capital of France?",
    "--temperature=0",
    "--max-tokens=8",
]


def timed_run(model: str, quantization: str, cache: str) -> tuple[float, int]:
    """Seconds from launch to exit, and peak resident bytes."""
    command = [*COMMAND, f"--model={model}", f"--quantization={quantization}"]
    start, quiet = time.perf_counter(), dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    process = subprocess.Popen(command, env=os.environ | {"HOTLOOP_CACHE_DIR": cache}, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def starts(model: str, quantization: str) -> tuple[str, int]:
    first, later = [], []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            first.append(timed_run(model, quantization, cache))
            later += [timed_run(model, quantization, cache) for _ in range(3)]
    times = " | ".join(f"{median(seconds for seconds, _ in runs):.2f} s" for runs in (first, later))
    return times, max(peak for _, peak in first + later)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    # Before this process grows, since a child's peak starts from its parent's.
    measured = {quantization: starts(model, quantization) for quantization in ("none", "q8", "q4")}

    from hotloop.config import EngineOptions
    from hotloop.engine.engine import Engine
    from hotloop.profiling.benchmark import Work, python_seconds, tokens_per_second

    print("| Weights | First run | Later run | Packed | Peak beyond that | Python in a step | Decode on 4x threads |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for quantization, (times, peak) in measured.items():
        with closing(Engine(model, EngineOptions(quantization=quantization, speculative="none"))) as engine:
            packed, threads = engine.model.compiled.packed_bytes, 4 * engine.model.device.properties.threads
            share = median(python / step for python, step in (python_seconds(engine) for _ in range(7)))
            with closing(
                Engine(model, EngineOptions(quantization=quantization, speculative="none", threads=threads))
            ) as crowded:
                work = Work(1, 64)
                kept = median(tokens_per_second(crowded, work) / tokens_per_second(engine, work) for _ in range(5))
        memory = f"{packed / 1e6:.0f} MB | {(peak - packed) / 1e6:.0f} MB"
        print(f"| {quantization} | {times} | {memory} | {share:.1%} | {kept:.2f}x |")


if __name__ == "__main__":
    main()
