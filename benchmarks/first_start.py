"""Measures the first start, the warm start, the peak memory and the packed size of each model.

    python benchmarks/first_start.py [MODEL ...]

Each time is for a whole `hotloop run` that generates eight tokens. A first start has an empty cache folder, so it packs
the weights and compiles the kernels. The download is not timed. The peak is the largest resident size of any run.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

from footprint import timed_run

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
WARM_STARTS = 3  # after each first start


def measure(model: str, quantization: str, rounds: int) -> list[str]:
    """Returns the figures of one row of the table."""
    first, warm = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            first.append(timed_run(model, quantization, cache))
            warm += [timed_run(model, quantization, cache) for _ in range(WARM_STARTS)]
            packed = sum(path.stat().st_size for path in Path(cache, "weights").iterdir())
    times = [f"{median(seconds for seconds, _ in runs):.1f} s" for runs in (first, warm)]
    peak = max(resident for _, resident in first + warm)
    return [*times, f"{peak / 1e9:.2f} GB", f"{packed / 1e9:.2f} GB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--quantization", nargs="+", default=["q8", "q4"])
    parser.add_argument("--rounds", type=int, default=1, help="how many first starts to take the median of")
    flags = parser.parse_args()
    print("| Model | Weights | First start | Warm start | Peak memory | Packed |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as bytecode:
        # Python's bytecode is cached, as it is in an ordinary install.
        os.environ |= {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for model in flags.models:
            with tempfile.TemporaryDirectory() as cache:
                timed_run(model, "q8", cache)  # This downloads the model, and reads it into the page cache.
            for quantization in flags.quantization:
                cells = [Path(model).name, quantization, *measure(model, quantization, flags.rounds)]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
