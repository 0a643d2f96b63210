"""`hotloop bench` measures a model's throughput and compares it with the roofline, or load-tests a server."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import median
from typing import TYPE_CHECKING

from hotloop.cli.flags import add_options, from_flags, options_for_timing
from hotloop.cli.table import print_heading, print_table
from hotloop.config import EngineOptions
from hotloop.core import checks
from hotloop.core.logging import notice, progress
from hotloop.core.options import declared
from hotloop.profiling.load.options import LoadOptions

if TYPE_CHECKING:  # These are slow to import, and a load test needs none of them.
    from hotloop.engine.engine import Engine
    from hotloop.profiling.roofline import StepShape

_REPEATS, _DEPTH = 3, 4096
_POOLED_STEPS = 8  # A list of texts is timed over so many steps.
_OTHER_NAMES = {  # `vllm bench serve` has these too.
    "--base-url": ("url", str),
    "--model": ("served_model_name", str),
    "--random-input-len": ("input_len", int),
    "--random-output-len": ("output_len", int),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face model id, a folder or a GGUF file")
    parser.add_argument("--repeats", type=int, metavar="N", help=f"report a median of N runs; default: {_REPEATS}")
    parser.add_argument("--depth", type=int, metavar="N", help=f"long-context length; default: {_DEPTH}")
    add_options(parser, "engine", EngineOptions)
    add_options(parser, "load test of a server, in place of a model", LoadOptions)
    group = parser.add_argument_group("other names for the load test's flags")
    for flag, (name, kind) in _OTHER_NAMES.items():
        metavar = "N" if kind is int else name.rpartition("_")[2].upper()
        group.add_argument(flag, dest=name, type=kind, metavar=metavar, help=f"the same as {_flag(name)}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def main(flags: Namespace) -> None:
    for_model = ["repeats", "depth", *(each.name for each in declared(EngineOptions) if each.name != "seed")]
    unused = [each.name for each in declared(LoadOptions)] if flags.url is None else for_model
    if given := [name for name in unused if getattr(flags, name, None) is not None]:
        cause = "needs --url" if flags.url is None else "is for a local model, so it cannot go with --url"
        flags.parser.error(f"{_flag(given[0])} {cause}")
    if flags.url is not None:
        from hotloop.cli.load import load_test

        options = from_flags(LoadOptions, flags)
        load_test(replace(options, served_model_name=options.served_model_name or flags.model), flags.seed)
    elif flags.model is None:
        flags.parser.error("give a MODEL to measure, or the --url of a server")
    else:
        _measure_model(flags)


def _workloads(engine: "Engine", depth: int) -> Iterator[tuple[str, "StepShape", Callable[[], float]]]:
    """Yields each workload's name, its average step, and a function that measures its tokens per second."""
    from hotloop.profiling.benchmark import Work, fits, pooled_shapes, pooled_tokens_per_second, tokens_per_second

    if engine.model.checkpoint.pooling:
        for number, shape in enumerate(pooled_shapes(engine, depth)):
            texts = shape.sequences * _POOLED_STEPS if number else 1
            name = f"{texts} texts of {shape.tokens:,}" if number else f"one text of {shape.tokens}"
            yield name, shape, partial(pooled_tokens_per_second, engine, shape.tokens, texts)
        return
    for work in Work(512), Work(1, 128), Work(128, 32, sequences=16), Work(depth, 32):
        if fits(engine.model.capacity, work):
            yield str(work), work.average_step, partial(tokens_per_second, engine, work)
        else:
            notice(f"skipping {work}: it does not fit max_model_len, max_num_seqs or the KV cache")


def _measure_model(flags: Namespace) -> None:
    from hotloop.engine.engine import Engine
    from hotloop.profiling.roofline import Roofline

    repeats = checks.integer("repeats", _REPEATS if flags.repeats is None else flags.repeats, 1)
    depth = checks.integer("depth", _DEPTH if flags.depth is None else flags.depth, 1)
    with closing(Engine(flags.model, options_for_timing(flags, allow_ranks=True))) as engine:
        works, rows = list(_workloads(engine, depth)), [["work", "limited by", "tokens/s", "limit", "share"]]
        with progress("measuring", len(works) * repeats) as advance:
            roofline = Roofline(engine.model.program, engine.model.device)
            for _, _, measure in works[:1]:
                measure()  # brings the weights into memory
            for name, step, measure in works:
                speeds = []
                for _ in range(repeats):
                    speeds.append(measure())
                    advance(1)
                best, cause = roofline.best(step)
                rows.append([name, cause, f"{median(speeds):.1f}", f"{best:.1f}", f"{median(speeds) / best:.0%}"])
        print_heading(engine.model)
    print(f"{roofline}\n")
    print_table(rows, text_columns=2)
