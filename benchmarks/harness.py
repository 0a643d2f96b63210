"""Runs lm-eval on local tasks, through the server and through float32 transformers, and compares the scores.

    pip install "lm-eval[api,hf]"    # in an environment of its own, since it brings torch
    python benchmarks/harness.py --lm-eval THAT/bin/lm-eval --text wiki.test.raw

The tasks are made from the text: its perplexity, picking a sentence's true ending, and writing its next word.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from clients import hotloop_command, serving

TASKS = {
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{start}} {{ends[0]}}"},
    "ending": {"output_type": "multiple_choice", "doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": 0},
    "next_word": {
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": " {{ends[0].split()[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 1, "do_sample": False},
    },
}


def write_tasks(text: str, folder: Path) -> None:
    sentences = [words for sentence in text.split(" . ") if 16 <= len(words := sentence.split()) <= 40][:100]
    ends = [" ".join(words[-4:]) for words in sentences]
    rows = [{"start": " ".join(words[:-4]), "ends": (ends * 2)[n : n + 4]} for n, words in enumerate(sentences)]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}}}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test", **data, **task}))


def scores(program: Path, folder: Path, kind: str, arguments: str) -> dict[str, float]:
    command = [program, "--model", kind, "--model_args", arguments, "--batch_size", "8", "--device", "cpu"]
    command += ["--include_path", folder, "--tasks", ",".join(TASKS), "--output_path", folder / kind]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"HF_DATASETS_OFFLINE": "1"})
    results = json.loads(next((folder / kind).rglob("results*.json")).read_text())["results"]
    return {
        f"{task}: {metric.removesuffix(',none')}": value
        for task, metrics in results.items()
        for metric, value in metrics.items()
        if metric.endswith(",none") and "stderr" not in metric
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lm-eval", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_tasks(flags.text.read_text(), folder := Path(scratch))
        with serving([*hotloop_command(flags.model), "--quantization=none"]) as port:
            address = f"model={flags.model},base_url=http://127.0.0.1:{port}/v1/completions"
            ours = scores(flags.lm_eval, folder, "local-completions", address)
        theirs = scores(flags.lm_eval, folder, "hf", f"pretrained={flags.model},dtype=float32")
    print("| Score | hotloop | transformers |", "|---|--:|--:|", sep="\n")
    for name, score in theirs.items():
        print(f"| {name} | {ours[name]:.4f} | {score:.4f} |")
    if any(abs(ours[name] - score) > 1e-3 * score for name, score in theirs.items()):
        raise SystemExit("the scores differ by more than a thousandth")


if __name__ == "__main__":
    main()
