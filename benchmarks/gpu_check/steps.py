"""The stages that time hotloop's steps and kernels on the GPU.

The weights are made up on the card, already packed. A checkpoint of 8B would take minutes to write and to pack.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, groupby, islice
from unittest.mock import patch

import numpy as np

from gpu_check.stage import Record
from gpu_check.workloads import KERNEL_CALLS, SAMPLINGS, WORKLOADS, Step, Workload, median_seconds
from hotloop.abi.batch import PAGE_TOKENS, Capacity, choice_record
from hotloop.abi.dtypes import DType
from hotloop.core.sizes import ceil_div
from hotloop.device.device import Device
from hotloop.device.select import open_device
from hotloop.executor.gpu_check import random_runner
from hotloop.executor.model_runner import ModelRunner
from hotloop.graph import program
from hotloop.graph.ops import Parameter
from hotloop.kernels.formats import Q4, Q8, Floats
from hotloop.profiling.benchmark import dummy_batch
from hotloop.profiling.roofline import Roofline, StepShape
from hotloop.weights.dummy import fill_with_pattern

FORMATS = {"bf16": Floats(DType.BF16), "q8": Q8, "q4": Q4}


@contextmanager
def _runner(gpu: Device, workload: Workload, format: str, steps: Sequence[Step], pages: int) -> Iterator[ModelRunner]:
    sequences, vocabulary = max(step.sequences for step in steps), workload.config["vocab_size"]
    sizes = max(step.rows for step in steps), sequences, sequences, max(step.length for step in steps)
    vocabulary_format = Q8 if format == "q4" else None  # A real checkpoint is packed that way too.
    capacity = Capacity(*sizes, (pages,), vocabulary)
    with random_runner(gpu, workload.config, [FORMATS[format]], capacity, vocabulary_format) as runner:
        history = np.random.default_rng(0).normal(size=100_000).astype(np.float16).tobytes()
        for cache in runner.caches:
            fill_with_pattern(gpu, cache, history)
        yield runner


def compile_kernels(gpu: Device, workload: Workload, format: str) -> None:
    """Runs each step once. The sequences share a few pages, so that many stages fit on the card at once."""
    with _runner(gpu, workload, format, workload.steps, pages=128) as runner:
        for step in workload.steps:
            runner.run(dummy_batch(runner.capacity, StepShape(*step)))


def time_model(record: Record, model: str, format: str) -> None:
    workload = WORKLOADS[model]
    with open_device("cuda") as gpu:
        steps = [step for step in workload.steps if workload.memory(step) < gpu.free_memory()]
        if not steps:
            record("skipped", reason="the GPU has too little free memory")
            return
        for step in set(workload.steps) - set(steps):
            record("too large", model=model, engine=format, step=str(step))
        pages = max(step.sequences * ceil_div(step.length, PAGE_TOKENS) for step in steps)
        with _runner(gpu, workload, format, steps, pages) as runner:
            limits = Roofline(runner.program, gpu)
            for step in steps:
                _time_step(partial(record, model=model, engine=format, step=str(step)), runner, limits, step)
            for step in filter(steps.__contains__, workload.kernel_steps):
                _time_kernels(partial(record, model=model, engine=format, step=str(step)), runner, step)


def _time_step(record: Record, runner: ModelRunner, limits: Roofline, step: Step) -> None:
    """A step uploads its batch, runs the model and the sampler, and reads the tokens back."""
    best, cause = limits.best(StepShape(*step))
    for sampling in step.samplings:
        batch = dummy_batch(runner.capacity, StepShape(*step), choice_record(**SAMPLINGS[sampling]))
        if any(sample.token < 0 for sample in runner.run(batch)):
            raise SystemExit(f"the logits of {step} are not finite")
        seconds = median_seconds(partial(runner.run, batch))
        speed = step.rows / seconds
        record("step", sampling=sampling, seconds=seconds, tokens_per_second=speed, limit=best, limited_by=cause)


def _time_kernels(record: Record, runner: ModelRunner, step: Step) -> None:
    """Each kernel is called many times in a row, as torch's is. An event around each call would slow the short ones."""
    shape, device = StepShape(*step), runner.device
    running = [call for call in runner.program.calls if shape.runs(call, runner.program)]
    # Torch's attention includes the merging of its parts, so here the two are timed together.
    grouped = groupby(running, lambda call: "attention" if call.label == "merge" else call.label)
    groups = [(name, list(calls)) for name, calls in grouped]
    runner.load(dummy_batch(runner.capacity, shape, choice_record(**SAMPLINGS["top-p"])))
    for name in dict(groups):
        first, *others = (calls for own, calls in groups if own == name)
        # The calls before the first leave its inputs in place. Only the weights and the KV change from call to call.
        with closing(device.plan([runner.call(call) for call in running[: running.index(first[0])]])) as before:
            before.run()
        alike = [calls for calls in others if [call.kernel for call in calls] == [call.kernel for call in first]]
        layers = islice(cycle([first, *alike]), KERNEL_CALLS)
        calls = [runner.call(_with_data(*pair)) for layer in layers for pair in zip(first, layer, strict=True)]
        # A plan of many rows is usually launched call by call. Here it is replayed from a graph, as torch's calls are.
        with closing(device.plan(calls)) as plan, patch("hotloop.device.cuda.plan.GRAPH_ROWS", 2**31):
            record("kernel", name=name, seconds=median_seconds(plan.run) / KERNEL_CALLS, calls=1 + len(others))


def _with_data(call: program.KernelCall, other: program.KernelCall) -> program.KernelCall:
    """The call, with the weights and the KV of another layer's."""
    data = {
        name: source for name, source in other.arguments.items() if isinstance(source, Parameter | program.CacheOffset)
    }
    return replace(call, arguments={**call.arguments, **data})
