"""Times the engine as users meet it, Python included."""

import random
import time
from array import array
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from hotloop.abi.batch import GREEDY, PAGE_TOKENS, Batch, Capacity
from hotloop.core.sizes import ceil_div
from hotloop.engine.engine import Engine
from hotloop.engine.request import PoolingRequest, State
from hotloop.frontend.frontend import Frontend
from hotloop.graph.binding import Binding
from hotloop.profiling.roofline import StepShape
from hotloop.sampling_params import SamplingParams


@dataclass(frozen=True)
class Work:
    """A workload: prompts of `prompt` tokens, then `steps` of decoding. With no steps, the prefill is timed."""

    prompt: int
    steps: int = 0
    sequences: int = 1

    def __str__(self) -> str:
        if not self.steps:
            return f"prefill {self.prompt:,}"
        if self.sequences > 1:
            return f"decode, {self.sequences} sequences of {self.prompt:,}"
        return "decode" if self.prompt == 1 else f"decode after {self.prompt:,}"

    @property
    def average_step(self) -> StepShape:
        if not self.steps:
            return StepShape(self.prompt, 0, self.sequences)
        return StepShape(1, self.prompt + self.steps // 2, self.sequences)


class Speeds(NamedTuple):
    """The throughput of prefill and of decode, in tokens per second."""

    prefill: float
    decode: float


def step_until(engine: Engine, state: State, num_tokens: int) -> None:
    """Runs steps until the request has so many tokens, or has ended."""
    while len(state.deltas) < num_tokens and state.unfinished:
        engine.step_for(state, len(state.deltas))


def speeds(engine: Engine, work: Work, sampling: SamplingParams | None = None) -> Speeds:
    """Runs a workload once and times it. Tokens are chosen greedily, unless `sampling` says otherwise."""
    sampling = sampling or SamplingParams(temperature=0)
    # However many steps the prompts take, no sequence should end before the last one has been timed.
    answer = engine.model.capacity.context if work.sequences > 1 else work.steps + 1
    params = replace(sampling, max_tokens=answer, ignore_eos=True)
    prompts = [random.choices(range(engine.model.checkpoint.vocabulary), k=work.prompt) for _ in range(work.sequences)]
    inputs = Frontend.of(engine).inputs
    with engine.submitted([inputs.request({"prompt_token_ids": prompt}, params) for prompt in prompts]) as states:
        start = time.perf_counter()
        for state in states:
            step_until(engine, state, 1)
        first, before = time.perf_counter(), [len(state.deltas) for state in states]
        step_until(engine, states[before.index(min(before))], 1 + work.steps)
        seconds = time.perf_counter() - first
        decode = (sum(len(state.deltas) for state in states) - sum(before)) / seconds if work.steps else 0.0
        return Speeds(work.sequences * work.prompt / (first - start), decode)


def tokens_per_second(engine: Engine, work: Work) -> float:
    prefill, decode = speeds(engine, work)
    return decode if work.steps else prefill


def pooled_tokens_per_second(engine: Engine, length: int, texts: int) -> float:
    """Times one request to embed or score so many texts of random tokens."""
    ids = range(engine.model.checkpoint.vocabulary)
    tokens = [array("i", random.choices(ids, k=length)).tobytes() for _ in range(texts)]
    start = time.perf_counter()
    list(engine.complete([PoolingRequest(tokens, [0] * texts, [0] * texts)]))
    return length * texts / (time.perf_counter() - start)


def pooled_shapes(engine: Engine, depth: int) -> list[StepShape]:
    """Returns typical steps of a model that does not generate: one query, many sentences, and long texts."""
    capacity, budget = engine.model.capacity, engine.model.config.scheduler.max_num_batched_tokens
    query, sentence, passage = (min(length, capacity.context) for length in (16, 32, depth))
    full = [StepShape(own, 0, max(1, min(budget // own, capacity.sequences))) for own in (sentence, passage)]
    return list(dict.fromkeys([StepShape(query, 0), *full]))


def python_seconds(engine: Engine) -> tuple[float, float]:
    """Returns the median time of a streamed decode step outside its plan, and in all."""
    plan, params = engine.model.runner.plan, SamplingParams(max_tokens=65, temperature=0, ignore_eos=True)
    moments = [(time.perf_counter(), plan.seconds_running)]
    for _ in engine.stream(Frontend.of(engine).inputs.request({"prompt_token_ids": [0]}, params)):
        moments.append((time.perf_counter(), plan.seconds_running))
    steps = [(end - start, after - before) for (start, before), (end, after) in pairwise(moments)]
    return median(whole - native for whole, native in steps), median(whole for whole, _ in steps)


def fits(capacity: Capacity, work: Work) -> bool:
    """Returns whether a workload runs without preemption."""
    length = work.prompt + work.steps + 1
    if work.sequences > 1:  # Prompts that finish early decode while the others are being prefilled.
        length += ceil_div(work.sequences * work.prompt, max(1, capacity.tokens - (work.sequences - 1)))
    max_sequences = min(capacity.sequences, capacity.states // 2 or capacity.sequences)
    has_pages = all(work.sequences * (length // PAGE_TOKENS + 1) <= pool for pool in capacity.pages[:1])
    return has_pages and length <= capacity.context and work.sequences <= max_sequences


def dummy_batch(capacity: Capacity, shape: StepShape, choice: bytes = GREEDY) -> Batch:
    """Makes a step of random tokens. Each sequence has pages of its own, as far as there are any."""
    tokens, position, sequences = shape
    batch, pages = Batch(capacity), ceil_div(position + tokens, PAGE_TOKENS)
    for sequence in range(sequences):
        own = [array("i", [(sequence * pages + n) % pool for n in range(pages)]) for pool in capacity.pages]
        ids = array("i", random.choices(range(capacity.vocabulary), k=tokens))
        state = sequence % max(1, capacity.states)
        row = batch.add_sequence(ids, position, *own, state=state, saves={position + tokens: state})
        if capacity.pooled_width:
            batch.add_pooled(row, tokens)
        else:
            batch.add_sample(row + tokens - 1, choice=choice)
    return batch


def load_step(binding: Binding, shape: StepShape) -> None:
    """Prepares the plan for a step of random tokens."""
    sequences, pages = shape.sequences, ceil_div(shape.position + shape.tokens, PAGE_TOKENS)
    # A page that was never written is the system's one page of zeros, which is always in the cache.
    for group, cache, size in zip(binding.program.groups, binding.caches, binding.program.page_bytes, strict=True):
        binding.device.fill(cache.slice(0, min(sequences * (1 if group.recurrent else pages) * size, cache.size)), 0x31)
    binding.load(dummy_batch(binding.capacity, shape))
