"""The engines that are compared. Each gives its accuracy, and stays loaded to give its speeds round after round."""

import json
import re
import signal
import subprocess
from array import array
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from divergence import CHUNK_TOKENS, mean_divergence

from hotloop.abi.batch import PAGE_TOKENS, Batch
from hotloop.config import QUANTIZATIONS, EngineOptions
from hotloop.core.files import cache_folder
from hotloop.device.cpu.device import describe_cpu
from hotloop.device.cpu.host import host_targets
from hotloop.device.tuning import Tuning
from hotloop.engine.engine import Engine
from hotloop.executor.model_runner import ModelRunner
from hotloop.profiling.benchmark import Speeds, Work, speeds

MAX_ROUNDS = 15


class Model(NamedTuple):
    hub_id: str
    format: str

    @property
    def stem(self) -> str:
        return self.hub_id.rpartition("/")[2]

    def file(self, folder: Path) -> Path:
        return folder / f"{self.stem}-{ {'q4': 'Q4_0', 'q8': 'Q8_0'}.get(self.format, self.format) }.gguf"


Rounds: TypeAlias = Generator[Speeds, None, None]


class Peer(Protocol):
    name: str
    settings: tuple[str, ...]

    def rounds(self, model: Model, work: Work, setting: str) -> Rounds:
        """Runs the work once more whenever asked, and leaves the processor alone in between."""

    def divergence(self, model: Model, base: Path) -> float: ...

    def version(self) -> str: ...


def _output(*command: object) -> str:
    words = [str(part) for part in command]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}")
    return done.stdout


@contextmanager
def running(*command: object) -> Iterator[subprocess.Popen[str]]:
    words, pipe = [str(part) for part in command], subprocess.PIPE
    with subprocess.Popen(
        words, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(process: subprocess.Popen[str], pattern: str) -> str:
    skipped = ""
    for line in process.stdout:
        if re.match(pattern, line):
            return line
        skipped += line
    raise SystemExit(f"{' '.join(process.args)} failed:\n{skipped[-2000:]}")


def logits_of(runner: ModelRunner, tokens: np.ndarray, first: int) -> np.ndarray:
    batch = Batch(runner.capacity)
    batch.add_sequence(array("i", tokens), 0, array("i", range(CHUNK_TOKENS // PAGE_TOKENS)))
    for row in range(first, len(tokens)):
        batch.add_sample(row)
    runner.run(batch)
    return runner.output(len(tokens) - first, runner.capacity.vocabulary)


class Hotloop(ExitStack):
    """Its defaults, untuned unless this machine's cache has a tuning table. It keeps the latest model open."""

    name, settings = "hotloop", ("",)
    _model: Model | None = None

    def __init__(self, gguf: Path) -> None:
        super().__init__()
        self._gguf = gguf

    def engine(self, model: Model) -> Engine:
        """In a format that is not its own, it runs the very file that the others do."""
        if model != self._model:
            self.close()
            name, format = model if model.format in QUANTIZATIONS else (str(model.file(self._gguf)), None)
            options = EngineOptions(quantization=format, kv_swap_gb=0, speculative="none")
            self._engine, self._model = self.enter_context(closing(Engine(name, options))), model
            speeds(self._engine, Work(512, 8))  # the peers warm up too
        return self._engine

    def rounds(self, model: Model, work: Work, setting: str) -> Rounds:
        while True:
            yield speeds(self.engine(model), work)

    def divergence(self, model: Model, base: Path) -> float:
        return mean_divergence(partial(logits_of, self.engine(model).model.runner), base)

    def version(self) -> str:
        table = Tuning(cache_folder() / "tuning", describe_cpu(host_targets()[0], None).identity)
        return f"as of this page, {'tuned' if table.tilings else 'untuned'}"


class LlamaCpp:
    name, settings = "llama.cpp", ("-fa on", "-fa off", "-fa off -ctk q8_0", "-fa on -ctk q8_0 -ctv q8_0")
    always: tuple[str, ...] = "--load-mode", "none"  # it decodes faster without mmap

    def __init__(self, programs: Path, gguf: Path, threads: int, commit: str = "") -> None:
        self._programs, self._gguf, self._threads, self._commit = programs, gguf, threads, commit

    def _command(self, program: str, model: Model, *flags: object) -> tuple[object, ...]:
        return self._programs / program, "-m", model.file(self._gguf), "-t", self._threads, *self.always, *flags

    def _run(self, program: str, model: Model, *flags: object) -> str:
        return _output(*self._command(program, model, *flags))

    def rounds(self, model: Model, work: Work, setting: str) -> Rounds:
        """Its benchmark cannot wait, so it is suspended. That falls in a short run, which also serves as a warm-up."""
        context = work.sequences * (work.prompt + work.steps + 256)
        prompts = ",".join([f"16,{work.prompt}"] * MAX_ROUNDS)
        sizes = "-c", context, "-npp", prompts, "-ntg", max(1, work.steps), "-npl", work.sequences
        with running(*self._command("llama-batched-bench", model, *sizes, *setting.split())) as process:
            while True:
                cells = next_line(process, rf"\| *{work.prompt} \|").split("|")
                process.send_signal(signal.SIGSTOP)
                yield Speeds(float(cells[6]), float(cells[8]))
                process.send_signal(signal.SIGCONT)

    def save_logits(self, model: Model, text: Path, base: Path, chunks: int) -> None:
        sizes = "-c", CHUNK_TOKENS, "--chunks", chunks
        self._run("llama-perplexity", model._replace(format="f16"), "-f", text, *sizes, "--kl-divergence-base", base)

    def divergence(self, model: Model, base: Path) -> float:
        report = self._run(
            "llama-perplexity", model, "-c", CHUNK_TOKENS, "--kl-divergence-base", base, "--kl-divergence"
        )
        return float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", report)[0])

    def version(self) -> str:
        return self._commit


class IkLlamaCpp(LlamaCpp):
    name, settings = (
        "ik_llama.cpp",
        ("-fa on", "-fa on -ub 128", "-fa off", "-fa on -ctk q8_0", "-fa on -ctk q8_0 -ctv q8_0"),
    )
    always = ("-rtr",)


class OpenVino:
    name, settings = "OpenVINO", ("paged", "paged, 16-bit KV", "stateful")

    def __init__(self, python: Path, exports: Path, threads: int) -> None:
        self._command, self._exports, self._threads = (
            (python, Path(__file__).with_name("in_openvino.py")),
            exports,
            threads,
        )

    def _asking(self, action: str, model: Model, *arguments: object) -> tuple[object, ...]:
        return *self._command, action, self._exports / f"{model.stem}-{model.format}", self._threads, *arguments

    def rounds(self, model: Model, work: Work, setting: str) -> Rounds:
        with running(*self._asking("speeds", model, setting, work.sequences, work.prompt, work.steps)) as process:
            while True:
                print(file=process.stdin, flush=True)
                yield Speeds(*json.loads(next_line(process, r"\[\d")))

    def divergence(self, model: Model, base: Path) -> float:
        return float(_output(*self._asking("divergence", model, base)).splitlines()[-1])

    def version(self) -> str:
        return _output(*self._command, "version").strip().partition("-")[0]
