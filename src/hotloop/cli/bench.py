"""`hotloop bench`."""

from contextlib import closing
from statistics import median

from hotloop.cli.table import print_heading, print_table
from hotloop.config import EngineOptions
from hotloop.core.logging import notice, progress
from hotloop.engine.core import Engine
from hotloop.profiling.benchmark import Work, fits, tokens_per_second
from hotloop.profiling.roofline import Roofline


def report_speed(model: str, options: EngineOptions, repeats: int, depth: int) -> None:
    with closing(Engine(model, options)) as engine:
        works = []
        for work in Work(512), Work(1, 128), Work(128, 32, sequences=16), Work(depth, 32):
            if fits(engine, work):
                works.append(work)
            else:
                notice(f"skipping {work}: it does not fit max_model_len, max_num_seqs or the KV cache")
        rows = [["work", "limited by", "tokens/s", "limit", "share"]]
        with progress("measuring", len(works) * repeats) as advance:
            limits = Roofline(engine.model.runner.program, engine.model.device)
            if works:
                tokens_per_second(engine, works[0])  # brings the weights into memory
            for work in works:
                speeds = []
                for _ in range(repeats):
                    speeds.append(tokens_per_second(engine, work))
                    advance(1)
                best, cause = limits.best(work.average_step)
                rows.append([str(work), cause, f"{median(speeds):.1f}", f"{best:.1f}", f"{median(speeds) / best:.0%}"])
        print_heading(engine)
    print(f"{limits}\n")
    print_table(rows, text_columns=2)
