"""Checks a GPU against the CPU on a model of Llama 3.2 1B's shape with random weights, then times each kernel.

    python benchmarks/gpu.py

It needs no network. Where torch can use the GPU too, its bfloat16 matmul and attention are timed on the same shapes.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from hotloop.cli.explain import explain_step
from hotloop.cli.table import print_table
from hotloop.core.batch import PAGE_TOKENS, Capacity
from hotloop.core.dtypes import DType
from hotloop.device.device import Device
from hotloop.device.select import open_device
from hotloop.engine.limits import Limits, Shape
from hotloop.engine.measure import load_step
from hotloop.engine.self_test import compare_with_cpu, random_runner
from hotloop.graph.runner import Runner
from hotloop.kernels.epilogue import count
from hotloop.kernels.formats import Q4, Q8, Floats, WeightFormat
from hotloop.kernels.operations import AttentionOperation, MatmulOperation

FORMATS: list[WeightFormat] = [Floats(DType.BF16), Q8, Q4]
MODEL = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
MODEL |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
SHAPES = [Shape(1, 128), Shape(1, 32000), Shape(1, 2000, 16), Shape(1, 500, 64), Shape(512, 0), Shape(2048, 0)]
_CALLS = 16  # of torch's, each on other data, as a model's layers are


def best_seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def torch_seconds(torch: Any, kernel: MatmulOperation | AttentionOperation, shape: Shape, rows: int) -> float:
    """Of one call, replayed from a graph."""

    def random(*sizes: int) -> Any:
        return torch.randn(sizes, dtype=torch.bfloat16, device="cuda")

    functional = torch.nn.functional
    if isinstance(kernel, MatmulOperation):
        outputs, inputs = count(kernel.epilogue, "product") * kernel.matrix.outputs, kernel.matrix.inputs
        function, options = functional.linear, {}
        calls = [(random(rows, inputs), random(outputs, inputs)) for _ in range(_CALLS)]
    else:
        heads, (tokens, position, sequences) = kernel.heads, shape
        sizes = [(heads.queries, tokens), *[(heads.kv, position + tokens)] * 2]
        function, options = functional.scaled_dot_product_attention, {"is_causal": tokens > 1, "enable_gqa": True}
        calls = [[random(sequences, *own, heads.size) for own in sizes] for _ in range(_CALLS)]
    function(*calls[0], **options)  # loads its libraries, which a capture may not
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for operands in calls:
            function(*operands, **options)
    return best_seconds(lambda: (graph.replay(), torch.cuda.synchronize())) / _CALLS


def beside_torch(torch: Any, runner: Runner, shape: Shape) -> None:
    timed: dict[tuple[str, object], list[tuple[Any, float]]] = {}
    for step, timing in zip(runner.program.steps, runner.plan.profile(), strict=True):
        if step.operation and shape.runs(step, runner.program):
            timed.setdefault((step.label, step.kernel), []).append((step, timing.seconds))
    rows = [["call", "us", "torch's us", "of torch's speed"]]
    for (label, _), calls in timed.items():
        step, ours = calls[0][0], median(seconds for _, seconds in calls)
        theirs = torch_seconds(torch, step.kernel, shape, shape.rows(step, runner.program))
        rows.append([label, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.0%}"])
    print_table(rows)


def find_torch() -> Any:
    try:
        import torch
    except ImportError:
        return None
    return torch if torch.cuda.is_available() else None


def check(gpu: Device, model: dict[str, object], shapes: list[Shape], formats: list[WeightFormat]) -> None:
    context, torch = max(shape.position + shape.tokens for shape in shapes), find_torch()
    sequences = max(shape.sequences for shape in shapes)
    pages = max(shape.sequences * ((shape.position + shape.tokens) // PAGE_TOKENS + 1) for shape in shapes)
    tokens = max(shape.tokens * shape.sequences for shape in shapes)
    capacity = Capacity(tokens, sequences, sequences, context, (pages,), model["vocab_size"])
    for format in formats:
        if fault := compare_with_cpu(gpu, model | {"num_hidden_layers": 2}, [format]):
            raise SystemExit(f"{format} is wrong: {fault}")
        with random_runner(gpu, model, [format], capacity) as runner:
            limits = Limits(runner.program, runner.device)
            print(f"\n== {format} on {gpu.properties.name}: two layers agree with the CPU; {limits}")
            for shape in shapes:
                explain_step(runner, limits, shape)
                load_step(runner, shape)
                speed, (best, cause) = (
                    shape.tokens * shape.sequences / best_seconds(runner.plan.run),
                    limits.best(shape),
                )
                print(
                    f"As one launch: {speed:,.0f} tokens/s, at {speed / best:.0%} of the limit of {cause}", flush=True
                )
                if torch:
                    beside_torch(torch, runner, shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    with open_device(parser.parse_args().device) as gpu:
        check(gpu, MODEL, SHAPES, FORMATS)


if __name__ == "__main__":
    main()
