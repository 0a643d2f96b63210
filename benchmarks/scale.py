"""What scheduling costs with many requests and many cached blocks, and whether memory stays flat.

    python benchmarks/scale.py

It needs Linux, for /proc.
"""

import argparse
import os
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import mean, median
from types import SimpleNamespace

from hotloop import SamplingParams
from hotloop.abi.batch import PAGE_TOKENS, Capacity, Sampled
from hotloop.config import EngineOptions
from hotloop.engine.core import EngineCore
from hotloop.engine.engine import Engine
from hotloop.engine.request import RequestState
from hotloop.frontend.frontend import Frontend
from hotloop.frontend.input_processor import InputProcessor
from hotloop.kv.block_pool import Tier
from hotloop.kv.manager import Layout
from hotloop.offload.disk import DiskConnector
from hotloop.offload.kv_cache import KVCache
from hotloop.profiling.benchmark import step_until

RUNNING = 256


def request(input_processor: InputProcessor, prompt: int, answer: int):
    tokens = random.choices(range(input_processor.capacity.vocabulary), k=prompt)
    return input_processor.request({"prompt_token_ids": tokens}, SamplingParams(max_tokens=answer, ignore_eos=True))


def python_share(engine: Engine) -> str:
    """All of a step that is not its native call, detokenising included. Means count the steps that fill blocks."""
    requests, plan = [request(Frontend.of(engine).inputs, 40, 200) for _ in range(RUNNING)], engine.model.runner.plan
    with engine.submitted(requests) as states:
        step_until(engine, states[-1], 1)
        start, native = time.perf_counter(), plan.seconds_running
        step_until(engine, states[-1], 1 + 2 * PAGE_TOKENS)
        whole, native = time.perf_counter() - start, plan.seconds_running - native
        assert engine.core.scheduler.queues.num_running == RUNNING
    step, python = (1e3 * seconds / (2 * PAGE_TOKENS) for seconds in (whole, whole - native))
    return f"{RUNNING} running: Python takes {python:.2f} ms of a step of {step:.0f} ms, {python / step:.1%}"


def loaded_scheduler(engine: Engine, waiting: int, cached: int):
    """Yields the seconds of each step. The model is left out, and so are the pages, which would take 70 GB."""
    vocabulary = engine.model.capacity.vocabulary
    capacity = Capacity(512, RUNNING, RUNNING, 8192, (cached + 5 * RUNNING,), vocabulary)
    cache = KVCache(
        Layout(capacity.pages, (0,)),
        b"root",
        {(0, 0): DiskConnector(engine.model.device, engine.model.runner.caches[0], 0, None)},
    )
    input_processor = InputProcessor(engine.model.tokenizer, engine.model.defaults, capacity)

    def run(batch):
        return [Sampled(1000 + n) for n in range(batch.sample_count)]

    model = SimpleNamespace(capacity=capacity, kv_cache=cache, tokenizer=engine.model.tokenizer, execute=run)
    model.speculation, model.even_keys = None, engine.model.even_keys
    core = EngineCore(model)
    while cache.manager.usage(Tier.FAST).free >= 16:
        core.add(RequestState(request(input_processor, 512, 1)))
        core.step()
    while True:
        arrivals = [
            request(input_processor, 100, random.randint(20, 60))
            for _ in range(waiting - core.scheduler.queues.num_waiting)
        ]
        start = time.perf_counter()
        for arrival in arrivals:
            core.add(RequestState(arrival))
        core.step()
        yield time.perf_counter() - start
        assert cache.manager.usage(Tier.FAST).cached >= cached


def queue_costs(engine: Engine) -> str:
    sizes = (1000, 10_000), (10_000, 100_000)
    steps = [loaded_scheduler(engine, *size) for size in sizes]
    times = zip(*[[next(step) for step in steps] for _ in range(2200)][200:], strict=True)
    return "\n".join(
        f"{waiting:,} waiting, {cached:,} cached blocks: scheduling takes a mean of {1e3 * mean(own):.2f} ms a step, "
        f"median {1e3 * median(own):.2f}"
        for (waiting, cached), own in zip(sizes, times, strict=True)
    )


def memory(engine: Engine, count: int) -> str:
    """Both tiers are full within the first tenth."""
    requests, sizes = (request(Frontend.of(engine).inputs, 36, 4) for _ in range(count)), []
    for done, _ in enumerate(engine.as_finished(requests), 1):
        if done % (count // 5) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes.append(f"{pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.1f} MB after {done:,}")
    return "resident memory: " + ", ".join(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=5000)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOTLOOP_CACHE_DIR"] = scratch
        small = EngineOptions(quantization="q4", speculative="none", kv_cache_tokens=8192, kv_swap_gb=0.2)
        with closing(Engine(flags.model, small)) as engine:
            print(memory(engine, flags.requests))
        with closing(Engine(flags.model, EngineOptions(quantization="q4", speculative="none"))) as engine:
            print(python_share(engine))
            print(queue_costs(engine))


if __name__ == "__main__":
    main()
