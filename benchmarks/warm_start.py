"""How long a warm start takes, from launch to the first token, beside another version of hotloop.

    git worktree add ../other COMMIT
    python benchmarks/warm_start.py --baseline ../other/src

The two versions take turns, each with its own cache. A first start of each, which packs and compiles, is not counted.
This environment must have the dependencies of both.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

PROMPT = "The capital of France is"
PROGRAM = """
import sys
from hotloop import LLM, SamplingParams
llm = LLM(sys.argv[1], quantization=sys.argv[2])
print(llm.generate(sys.argv[3], SamplingParams(max_tokens=1, temperature=0))[0].outputs[0].text, flush=True)
"""
Environment = dict[str, str]


def launch(arguments: list[str], environment: Environment) -> subprocess.Popen[bytes]:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, *arguments], env=environment, **streams)


def until_output(arguments: list[str], environment: Environment) -> float:
    start = time.perf_counter()
    with launch(arguments, environment) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode:
        raise SystemExit(f"{' '.join(process.args)} failed")
    return seconds


def through_run(model: str, quantization: str, environment: Environment) -> float:
    flags = [f"--model={model}", f"--quantization={quantization}", "--raw", "--temperature=0", "--max-tokens=1"]
    return until_output(["-m", "hotloop", "run", PROMPT, *flags], environment)


def through_python(model: str, quantization: str, environment: Environment) -> float:
    return until_output(["-c", PROGRAM, model, quantization, PROMPT], environment)


def through_serve(model: str, quantization: str, environment: Environment) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    body, start = json.dumps({"prompt": PROMPT, "max_tokens": 1, "temperature": 0}), time.perf_counter()
    with launch(
        ["-m", "hotloop", "serve", model, f"--quantization={quantization}", f"--port={port}"], environment
    ) as server:
        try:
            while server.poll() is None:
                connection = HTTPConnection("127.0.0.1", port)
                try:  # Once the server listens, it holds a request until the model has loaded.
                    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
                except ConnectionRefusedError:
                    time.sleep(0.02)
                    continue
                with suppress(ConnectionResetError):  # The server has ended.
                    if connection.getresponse().status == 200:
                        return time.perf_counter() - start
                break
        finally:
            server.terminate()
    raise SystemExit(f"{' '.join(server.args)} failed")


WAYS: dict[str, Callable[[str, str, Environment], float]] = {
    "run": through_run,
    "python": through_python,
    "serve": through_serve,
}


def environment_of(source: Path, scratch: Path) -> Environment:
    """Bytecode is cached, as it is in an ordinary install."""
    own = {"PYTHONPATH": source.resolve(), "HOTLOOP_CACHE_DIR": scratch, "PYTHONPYCACHEPREFIX": scratch / "bytecode"}
    return os.environ | {name: str(path) for name, path in own.items()} | {"PYTHONDONTWRITEBYTECODE": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, help="the src folder of the other version")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", nargs="+", default=["q8", "q4"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    print("| Weights | Through | Baseline | This version | Change |", "|---|---|--:|--:|--:|", sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"baseline": flags.baseline, "this": Path(__file__).parents[1] / "src"}
        versions = [environment_of(source, Path(scratch, name)) for name, source in sources.items()]
        for quantization in flags.quantization:
            for way in flags.ways:
                _, *pairs = (
                    [WAYS[way](flags.model, quantization, version) for version in versions]
                    for _ in range(1 + flags.rounds)
                )
                times = " | ".join(f"{median(seconds):.2f} s" for seconds in zip(*pairs, strict=True))
                change = median(ours / theirs for theirs, ours in pairs) - 1
                print(f"| {quantization} | {way} | {times} | {change:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
