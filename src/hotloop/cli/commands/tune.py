"""`hotloop tune` times each kernel's tilings, and stores the fastest."""

from argparse import Namespace
from contextlib import closing
from itertools import groupby

from hotloop.cli.flags import add_engine_arguments, options_for_timing
from hotloop.cli.table import print_heading, print_table
from hotloop.core.logging import notice
from hotloop.engine.engine import Engine
from hotloop.profiling.autotune import Tuner

add_arguments = add_engine_arguments


def main(flags: Namespace) -> None:
    with closing(Engine(flags.model, options_for_timing(flags, allow_ranks=False))) as engine:
        engine.model.device.tuning.add({})  # fails now, rather than after minutes of timing
        results = Tuner(engine.model).run()
        engine.model.device.tuning.add({result.operation: result.best for result in results})
        print_heading(engine.model)
    for shape, group in groupby(results, key=lambda result: result.shape):
        rows, by_rule, at_best = [["operation", "tiling", "ms by the rule", "ms tuned"]], 0.0, 0.0
        for result in group:
            rule, best = (result.calls * timed.seconds for timed in (result.rule, result.best))
            rows.append([result.operation, result.best.tiling, f"{rule * 1e3:.3f}", f"{best * 1e3:.3f}"])
            by_rule, at_best = by_rule + rule, at_best + best
        print(f"\n{shape}: the untuned rule takes {by_rule / at_best - 1:.1%} longer")
        print_table(rows, text_columns=2)
    notice(f"stored the tuning in {engine.model.device.tuning.path}")
