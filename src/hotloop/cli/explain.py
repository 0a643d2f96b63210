"""`hotloop explain`."""

from array import array
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

from hotloop.cli.table import print_heading, print_table
from hotloop.core.batch import PAGE_TOKENS, Batch
from hotloop.core.errors import InputError, reason
from hotloop.core.settings import EngineOptions
from hotloop.core.sizes import ceil_div, format_bytes
from hotloop.device.cpu.device import describe_cpu
from hotloop.device.select import choose_target
from hotloop.engine.engine import Engine
from hotloop.engine.loader import Checkpoint
from hotloop.engine.measure import python_seconds
from hotloop.kernels.cpu.attention import Attention
from hotloop.kernels.cpu.matmul import Matmul
from hotloop.kernels.cpu.rows import FLOAT_ROWS
from hotloop.kernels.cpu.rowwise import Elementwise
from hotloop.kernels.epilogue import PRODUCT, count
from hotloop.lang.llvm import compile_kernel
from hotloop.lang.tracer import Kernel


def explain_plan(model: str, options: EngineOptions) -> None:
    with closing(Engine(model, options)) as engine:
        program, capacity = engine.runner.program, engine.runner.capacity
        print_heading(engine)
        print(
            f"{len(program.steps)} calls of {len({step.kernel for step in program.steps})} kernels; "
            f"weights {format_bytes(engine.checkpoint.packed_bytes)}, arena {format_bytes(program.layout()[1])}, "
            f"KV {format_bytes(program.page_bytes / PAGE_TOKENS)} a token"
        )
        prompt = min(512, capacity.tokens, capacity.context - 1)
        _explain_step(engine, f"Prefill of {prompt} tokens", prompt, position=0, repeats=3)
        _explain_step(engine, f"Decode after {prompt} tokens", 1, position=prompt, repeats=31)
        python, step = python_seconds(engine)
        print(f"\nPython takes {python * 1e6:.0f} us of a streamed decode step, which is {python / step:.1%}.")


def _explain_step(engine: Engine, title: str, tokens: int, position: int, repeats: int) -> None:
    runner, device = engine.runner, engine.device
    batch = Batch(runner.capacity)
    pages = array("i", range(ceil_div(position + tokens, PAGE_TOKENS)))
    batch.add_sequence(array("i", [n % runner.capacity.vocabulary for n in range(tokens)]), position, pages)
    batch.add_sample(tokens - 1)
    runner.load(batch)
    times = [median(call) for call in zip(*[runner.plan.profile() for _ in range(repeats)], strict=True)]

    groups: dict[tuple[str, Kernel], list[float]] = defaultdict(list)
    for step, seconds in zip(runner.program.steps, times, strict=True):
        if step.least <= (tokens if step.count == runner.program.header.token_count else 1) <= step.most:
            groups[step.label, step.kernel].append(seconds)
    rows = [["call", "fused", "tiling", "workspace", "count", "ms", "share", "GB/s"]]
    for (label, kernel), calls in groups.items():
        seconds = sum(calls)
        read = len(calls) * _bytes_read(kernel, position + tokens)
        workspace = device.kernels.get(kernel, device.properties.target).workspace_bytes
        figures = [format_bytes(workspace), str(len(calls)), f"{seconds * 1e3:.3f}", f"{seconds / sum(times):.1%}"]
        rows.append([label, *_describe(kernel), *figures, f"{read / seconds / 1e9:.1f}" if read and seconds else ""])
    print(f"\n{title}: {sum(times) * 1e3:.2f} ms")
    print_table(rows, text_columns=3)


def _bytes_read(kernel: Kernel, keys: int) -> int:
    """Of weights or KV, which is what comes from memory rather than from a cache."""
    if isinstance(kernel, Matmul):
        return count(kernel.epilogue, "product") * kernel.matrix.size
    return keys * kernel.heads.page_bytes // PAGE_TOKENS if isinstance(kernel, Attention) else 0


def _describe(kernel: Kernel) -> tuple[str, str]:
    """What is fused into the kernel, and how it is tiled."""
    fused = ["quantise"] * any(format != FLOAT_ROWS for format in getattr(kernel, "outputs", ()))
    if isinstance(kernel, Matmul):
        fused = [str(kernel.epilogue)] * (kernel.epilogue != PRODUCT) + fused
        return ", ".join(fused), f"{kernel.matrix.format}, {kernel.tiling}"
    if isinstance(kernel, Attention):
        return "RoPE", f"{kernel.tiling.item_tokens} tokens in tiles of {kernel.tiling.tile_rows[0]} rows"
    return ", ".join([str(kernel.expression), *fused] if isinstance(kernel, Elementwise) else fused), ""


def dump_kernels(model: str, options: EngineOptions, folder: Path) -> None:
    target = choose_target(options.target)
    program = Checkpoint(model, options).program(describe_cpu(target, options.threads), free_memory=1 << 50)
    labels = {step.kernel: step.label for step in program.steps}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for number, (kernel, label) in enumerate(labels.items()):
            compiled = compile_kernel(kernel, target, assembly=True)
            name = f"{compiled.entry}-{label}" if isinstance(kernel, Matmul) else compiled.entry
            path = folder / f"{number:02}-{name}.s"
            path.write_bytes(compiled.code)
            print(path)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({reason(error)}); give --dump another folder", "dump") from error
