"""Alternates hotloop, ONNX Runtime, OpenVINO and llama.cpp on an embedding model that pools by the mean.

    python benchmarks/embeddings.py --text wiki.test.raw --peers PYTHON --llama-server PROGRAM --gguf FILE...

PYTHON needs onnx, onnxruntime, openvino and sentence-transformers. The GGUF files hold the same model. Each peer first
tries its settings, and then keeps the fastest. All times include tokenising, and llama.cpp's include its HTTP server.
"""

import argparse
import base64
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
from clients import serving
from peers import next_line, running

from hotloop import LLM

QUERY, TRIAL_TEXTS = "How do I reset my password?", 48
Run = Callable[[list[str], int], tuple[float, np.ndarray]]  # the median seconds of so many repeats, and the vectors


def passages(text: Path, count: int) -> list[str]:
    """Returns runs of 3 to 100 words."""
    words, draw = text.read_text().split(), random.Random(0)
    starts = [draw.randrange(len(words) - 100) for _ in range(count)]
    return [" ".join(words[start : start + draw.randint(3, 100)]) for start in starts]


def timed(embed: Callable[[list[str]], np.ndarray], texts: list[str], repeats: int) -> tuple[float, np.ndarray]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        vectors = embed(texts)
        times.append(time.perf_counter() - start)
    return median(times), vectors


def in_python(llm: LLM, texts: list[str]) -> np.ndarray:
    return np.array([result.outputs.data for result in llm.embed(texts, use_tqdm=False)])


def over_http(port: int, texts: list[str]) -> np.ndarray:
    body = json.dumps({"input": texts, "encoding_format": "base64"})
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
    return np.array([np.frombuffer(base64.b64decode(own["embedding"]), np.float32) for own in answer["data"]])


@contextmanager
def onnx_peers(python: Path, model: str) -> Iterator[tuple[dict[str, dict[str, Run]], Run]]:
    """Yields each peer's settings, and the reference."""
    folder = Path(__file__).parent.parent / "build" / "embeddings" / model.replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    with running(python, Path(__file__).with_name("in_onnx.py"), model, folder) as process:

        def run(name: str, kind: str, size: int, texts: list[str], repeats: int) -> tuple[float, np.ndarray]:
            print(json.dumps([name, kind, size, texts, repeats]), file=process.stdin, flush=True)
            return float(next_line(process, "answer ").split()[1]), np.load(folder / "vectors.npy")

        kinds = json.loads(next_line(process, "answer ").partition(" ")[2])
        peers = {
            name: {f"{kind.lower()}, {n} at once": partial(run, name, kind, n) for kind, n in product(own, (1, 4, 16))}
            for name, own in kinds.items()
        }
        yield peers, partial(run, "", "", 0)


def llama_cpp(stack: ExitStack, program: Path, files: list[Path]) -> dict[str, Run]:
    settings, threads = {}, len(os.sched_getaffinity(0))
    for file, slots, flash in product(files, (1, 4), ("on", "off")):
        flags = ["--embedding", "--pooling", "mean", "-t", threads, "-np", slots, "-c", 512 * slots, "-fa", flash]
        port = stack.enter_context(serving([program, "-m", file, *flags, "--cache-ram", 0]))
        settings[f"{file.stem}, {slots} at once, flash attention {flash}"] = partial(timed, partial(over_http, port))
    return settings


def fastest(settings: dict[str, Run], texts: list[str], repeats: int) -> str:
    for run in settings.values():
        run(texts[:4], 1)
    return min(settings, key=lambda name: settings[name](texts, repeats)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--texts", type=int, default=256, help="how many texts each round embeds")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    texts = passages(flags.text, flags.texts)
    with ExitStack() as stack:
        llm, rough = (stack.enter_context(LLM(flags.model, quantization=format)) for format in (None, "q4"))
        port = stack.enter_context(serving([sys.executable, "-m", "hotloop", "serve", flags.model]))
        peers, reference = stack.enter_context(onnx_peers(flags.peers, flags.model))
        exact, tokens = reference(texts, 1)[1], sum(len(own.prompt_token_ids) for own in llm.embed(texts))
        own = {"hotloop": partial(in_python, llm), "hotloop over HTTP": partial(over_http, port)}
        own["hotloop with q4"] = partial(in_python, rough)
        engines = {name: {"default": partial(timed, embed)} for name, embed in own.items()} | peers
        if flags.gguf:
            engines["llama.cpp"] = llama_cpp(stack, flags.llama_server, flags.gguf)
        trial = texts[: max(16, min(TRIAL_TEXTS, len(texts) // 3))]
        best = {name: (fastest(own, trial, 1), fastest(own, [QUERY], 9)) for name, own in engines.items()}
        rates, waits, cosines = ({name: [] for name in engines} for _ in range(3))
        for _, (name, (for_many, for_one)) in product(range(flags.rounds), best.items()):
            time.sleep(0.3)  # The last engine's threads stop spinning.
            seconds, vectors = engines[name][for_many](texts, 1)
            rates[name].append(tokens / seconds)
            cosines[name].append(((vectors * exact).sum(1) / np.linalg.norm(vectors, axis=1)).min())
            time.sleep(0.3 * (for_one != for_many))
            waits[name].append(1000 * engines[name][for_one]([QUERY], 21)[0])

    print(f"{flags.model}: {len(texts)} texts, {tokens} tokens, {flags.rounds} rounds\n")
    print("| Engine | Tokens/s | hotloop's lead | Its range | One query, ms | Lowest cosine | Best setting |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name, own in rates.items():
        leads = [ours / theirs for ours, theirs in zip(rates["hotloop"], own, strict=True)]
        speed = f"{median(own):,.0f} | {median(leads):.2f} | {min(leads):.2f} to {max(leads):.2f}"
        print(f"| {name} | {speed} | {median(waits[name]):.2f} | {min(cosines[name]):.5f} | {best[name][0]} |")


if __name__ == "__main__":
    main()
