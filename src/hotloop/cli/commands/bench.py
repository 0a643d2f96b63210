"""`hotloop bench` measures throughput, and compares it with the roofline."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from statistics import median

from hotloop.cli.flags import add_engine_arguments, options_for_timing
from hotloop.cli.table import print_heading, print_table
from hotloop.core import checks
from hotloop.core.logging import notice, progress
from hotloop.engine.engine import Engine
from hotloop.profiling.benchmark import Work, fits, tokens_per_second
from hotloop.profiling.roofline import Roofline


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="report a median of N runs; default: 3")
    parser.add_argument("--depth", type=int, default=4096, metavar="N", help="long-context length; default: 4096")
    add_engine_arguments(parser)


def main(flags: Namespace) -> None:
    repeats, depth = checks.integer("repeats", flags.repeats, 1), checks.integer("depth", flags.depth, 1)
    with closing(Engine(flags.model, options_for_timing(flags, allow_ranks=True))) as engine:
        works = []
        for work in Work(512), Work(1, 128), Work(128, 32, sequences=16), Work(depth, 32):
            if fits(engine.model.capacity, work):
                works.append(work)
            else:
                notice(f"skipping {work}: it does not fit max_model_len, max_num_seqs or the KV cache")
        rows = [["work", "limited by", "tokens/s", "limit", "share"]]
        with progress("measuring", len(works) * repeats) as advance:
            roofline = Roofline(engine.model.program, engine.model.device)
            if works:
                tokens_per_second(engine, works[0])  # brings the weights into memory
            for work in works:
                speeds = []
                for _ in range(repeats):
                    speeds.append(tokens_per_second(engine, work))
                    advance(1)
                best, cause = roofline.best(work.average_step)
                rows.append([str(work), cause, f"{median(speeds):.1f}", f"{best:.1f}", f"{median(speeds) / best:.0%}"])
        print_heading(engine.model)
    print(f"{roofline}\n")
    print_table(rows, text_columns=2)
