"""What drafting with an MTP head gains, and what a bad head costs.

    python benchmarks/mtp.py --trained FOLDER --text wiki.test.raw --random FOLDER

`--trained` has a real head: it is a released Qwen3.5, or the tiny one from train_mtp.py. Prompts come from the last
tenth of the text. `--random` is the checkpoint that hybrids.py writes, in the shape of Qwen3.5-0.8B. A folder is made
beside it that adds a random head, which gives the costs at a real size.

Two engines take turns every few tokens of the same answer, so that both meet the same neighbours on a shared host.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from hotloop import LLM, SamplingParams

TURN_TOKENS, DEPTHS = 16, (1, 2, 3)


def with_random_head(model: Path, folder: Path) -> Path:
    """Links to the model's files, and adds a head in the shape of its first attention layer."""
    if (index := folder / "model.safetensors.index.json").exists():
        return folder
    folder.mkdir(exist_ok=True)
    for file in model.iterdir():
        (folder / file.name.replace("model.safetensors", "main.safetensors")).symlink_to(file.resolve())
    with safe_open(model / "model.safetensors", "numpy") as stored:
        names = stored.keys()
        layer = [name for name in names if name.startswith("model.layers.3.")]
        shapes = {name.replace("model.layers.3", "layers.0"): stored.get_slice(name).get_shape() for name in layer}
    (width,) = shapes["layers.0.input_layernorm.weight"]
    shapes |= {f"{name}.weight": [width] for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["fc.weight"], random = [width, 2 * width], np.random.default_rng(0)
    head = {f"mtp.{name}": random.normal(0, 0.03, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    save_file(head, folder / "mtp.safetensors", {"format": "pt"})
    files = dict.fromkeys(names, "main.safetensors") | dict.fromkeys(head, "mtp.safetensors")
    index.write_text(json.dumps({"weight_map": files}))
    return folder


def sampling(temperature: float, tokens: int, allowed: list[int] | None = None) -> SamplingParams:
    return SamplingParams(
        temperature=temperature, seed=1, max_tokens=tokens, ignore_eos=True, allowed_token_ids=allowed
    )


def race(llms: list[LLM], task: str, prompts: list[str], params: SamplingParams) -> None:
    """Prints a row that compares the two engines."""
    counts, turns = llms[1]._engine.core.scheduler.totals[b""], []
    counts.drafted = counts.accepted = 0
    for prompt in prompts:
        streams = [llm.stream(prompt, params) for llm in llms]
        answers = [[next(stream)] for stream in streams]
        while not answers[0][-1].finish_reason:
            turns.append([])
            for answer, stream in zip(answers, streams, strict=True):
                start = time.perf_counter()
                answer += islice(stream, TURN_TOKENS)
                turns[-1].append(time.perf_counter() - start)
        if answers[0] != answers[1]:
            raise SystemExit("the answers differ")
    plain, drafting = len(prompts) * (params.max_tokens - 1) / np.sum(turns, 0)
    speeds = f"{plain:.1f} | {drafting:.1f} | **{drafting / plain:.3f}x** | {median(a / b for a, b in turns):.3f}x"
    print(f"| {task} | {params.temperature} | {speeds} | {counts.accepted} of {counts.drafted} |", flush=True)


@contextmanager
def replaced(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    setattr(owner, name, function)
    yield
    delattr(owner, name)


def generate_at(llm: LLM, depths: Iterator[int], prompts: list[str], params: SamplingParams) -> None:
    """Has the head draft as many tokens in each step as `depths` says, whether or not that pays."""
    speculation = llm._engine.core.scheduler.speculation

    def lengths(sequences: list[Any], room: int) -> dict[Any, int]:
        speculation.proposer.chosen[sequence := sequences[0]] = speculation.head
        return {sequence: depth} if (depth := min(next(depths), sequence.max_draft_tokens)) else {}

    with replaced(speculation, "lengths", lengths):
        for prompt in prompts:
            llm.generate(prompt, params)


def tokens_per_step(llm: LLM, depth: int, prompts: list[str], params: SamplingParams) -> float:
    counts = llm._engine.core.scheduler.totals[b""]
    counts.drafts = counts.accepted = 0
    generate_at(llm, cycle([depth]), prompts, params)
    return 1 + counts.accepted / counts.drafts


def step_seconds(llm: LLM, prompt: str, params: SamplingParams) -> dict[object, float]:
    """Returns the median time of a draft step, and of the model's steps by their tokens."""
    model, times = llm._engine.model, defaultdict(list)

    def timing(run: Callable[..., Any], label: str = "") -> Callable[..., Any]:
        def timed(batch: Any) -> Any:
            start, samples = time.perf_counter(), run(batch)
            times[label or len(batch.tokens)].append(time.perf_counter() - start)
            return samples

        return timed

    runner = model.executor.common_runner
    with replaced(model, "execute", timing(model.execute)), replaced(runner, "run", timing(runner.run, "draft")):
        generate_at(llm, cycle((0, *DEPTHS)), [prompt], params)
    return {label: median(own) for label, own in times.items()}


def prefill_ratio(llms: list[LLM]) -> float:
    ratios = []
    for first in range(5):
        seconds = []
        for llm in llms:
            start = time.perf_counter()
            llm.generate({"prompt_token_ids": list(range(first, first + 256))}, sampling(0, 1))
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[0] / seconds[1])
    return median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trained", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--random", type=Path, required=True)
    parser.add_argument("--quantization", default="q4")
    flags = parser.parse_args()
    text = flags.text.read_text()
    prompts = [text[start : start + 200] for start in range(len(text) * 9 // 10, len(text), len(text) // 80)][:8]
    options = {"quantization": flags.quantization, "enable_prefix_caching": False, "max_model_len": 1024}
    print("| Model | Temperature | Plain, tokens/s | With the head | Ratio | Median turn | Drafts accepted |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with LLM(flags.trained, speculative="none", **options) as plain:
        with LLM(flags.trained, speculative="mtp", **options) as llm:
            yields = {}
            for params in sampling(0, 129), sampling(0.7, 129):
                race([plain, llm], "Trained", prompts, params)
                yields[params.temperature] = [tokens_per_step(llm, depth, prompts, params) for depth in DEPTHS]
    folder = with_random_head(flags.random, flags.random.with_name(f"{flags.random.name}-mtp"))
    with LLM(folder, speculative="none", **options) as plain:
        with LLM(folder, speculative="mtp", **options) as llm:
            race([plain, llm], "Random, whose head is always wrong", prompts[:1], sampling(0, 513))
            common = list(range(llm._engine.model.compiled.common_tokens))  # as nearly all of English text is
            prefill, seconds = prefill_ratio([plain, llm]), step_seconds(llm, prompts[0], sampling(0, 100, common))
        with LLM(folder, speculative="mtp", **options) as llm:
            race([plain, llm], "Random, where the shared noise makes it right", prompts[:1], sampling(8, 257, common))
    print(f"\nAt the real size, prefill runs at {prefill:.3f}x. A step takes {1e3 * seconds[1]:.1f} ms,", end=" ")
    print(f"and a draft step {1e3 * seconds['draft']:.1f} ms.\n")
    print("| Draft tokens | Verifying them, ms | Temperature | The trained head's tokens per step | Implied gain |")
    print("|--:|--:|--:|--:|--:|")
    for temperature, own in yields.items():
        for depth, tokens in zip(DEPTHS, own, strict=True):
            gain = tokens * seconds[1] / (seconds[depth + 1] + depth * seconds["draft"])
            print(f"| {depth} | {1e3 * seconds[depth + 1]:.1f} | {temperature} | {tokens:.2f} | {gain:.2f}x |")


if __name__ == "__main__":
    main()
