"""Times the engine as users meet it, Python included, and works out what the hardware would allow at best."""

import random
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from hotloop.core.batch import PAGE_TOKENS
from hotloop.core.sampling import SamplingParams
from hotloop.engine.engine import Engine
from hotloop.graph import ops
from hotloop.kernels.cpu.peak import peak_multiply_adds
from hotloop.kernels.formats import Matrix


@dataclass(frozen=True)
class Work:
    """Prompts of `prompt` tokens, then `steps` of decoding, or none to time the prefill."""

    prompt: int
    steps: int = 0
    sequences: int = 1

    def __str__(self) -> str:
        if not self.steps:
            return f"prefill {self.prompt:,}"
        if self.sequences > 1:
            return f"decode, {self.sequences} sequences of {self.prompt:,}"
        return "decode" if self.prompt == 1 else f"decode after {self.prompt:,}"


def _answer_tokens(engine: Engine, work: Work) -> int:
    """Prompts that finish early start decoding, so each gets spare tokens to last until all have been timed."""
    spare = work.sequences * work.prompt // engine.runner.capacity.tokens + 1 if work.sequences > 1 else 0
    return work.steps + 1 + spare


def tokens_per_second(engine: Engine, work: Work) -> float:
    params = SamplingParams(max_tokens=_answer_tokens(engine, work), temperature=0, ignore_eos=True)
    prompts = [random.choices(range(engine.checkpoint.vocabulary), k=work.prompt) for _ in range(work.sequences)]
    requests = [engine.intake.request({"prompt_token_ids": prompt}, params) for prompt in prompts]
    with engine.submitted(requests):
        last = engine.pieces(requests[-1])
        start = time.perf_counter()
        next(last)
        if not work.steps:
            return work.sequences * work.prompt / (time.perf_counter() - start)
        start = time.perf_counter()
        for _ in range(work.steps):
            next(last)
        return work.sequences * work.steps / (time.perf_counter() - start)


def python_seconds(engine: Engine) -> tuple[float, float]:
    """The median time of a streamed decode step outside its plan, and in all."""
    plan, params = engine.runner.plan, SamplingParams(max_tokens=65, temperature=0, ignore_eos=True)
    moments = [(time.perf_counter(), plan.seconds_running)]
    for _ in engine.stream(engine.intake.request({"prompt_token_ids": [0]}, params)):
        moments.append((time.perf_counter(), plan.seconds_running))
    steps = [(end - start, after - before) for (start, before), (end, after) in pairwise(moments)]
    return median(whole - native for whole, native in steps), median(whole for whole, _ in steps)


def fits(engine: Engine, work: Work) -> bool:
    capacity = engine.runner.capacity
    length = work.prompt + _answer_tokens(engine, work)
    room = work.sequences * (length // PAGE_TOKENS + 1) <= capacity.pages
    return room and length <= capacity.context and work.sequences <= capacity.sequences


class Limits:
    """A step can be no quicker than reading its weights and KV, nor than doing its multiply-adds."""

    def __init__(self, engine: Engine) -> None:
        device, checkpoint = engine.device, engine.checkpoint
        packed = {entry.parameter: entry.matrix for entry in checkpoint.entries if entry.matrix}
        tensors = ops.in_order(checkpoint.graph)
        self._matrices: list[tuple[Matrix, str]] = [
            (packed[weight], t.rows) for t in tensors if isinstance(t.op, ops.Compute) for weight in t.op.weights
        ]
        self._heads = [tensor.op.heads for tensor in tensors if isinstance(tensor.op, ops.Attend)]
        examples = {matrix.format: matrix for matrix, _ in self._matrices}
        self.multiply_adds = {format: peak_multiply_adds(device, matrix) for format, matrix in examples.items()}
        self.bandwidth, self.flops = device.peak_bandwidth(), device.peak_flops()

    def best(self, work: Work) -> tuple[float, str]:
        """Tokens per second, and which limit sets that."""
        rows = {"tokens": work.sequences * (1 if work.steps else work.prompt), "samples": work.sequences}
        keys = work.prompt + work.steps / 2 if work.steps else work.prompt / 2
        read = sum(matrix.size for matrix, _ in self._matrices)
        read += int(work.sequences * keys * sum(heads.page_bytes for heads in self._heads) / PAGE_TOKENS)
        computing = sum(rows[kind] * m.outputs * m.inputs / self.multiply_adds[m.format] for m, kind in self._matrices)
        computing += rows["tokens"] * keys * sum(4 * heads.queries * heads.size for heads in self._heads) / self.flops
        seconds, cause = max((read / self.bandwidth, "memory"), (computing, "multiply-adds"))
        return rows["tokens"] / seconds, cause
