"""Turns a load test's answers into figures, under the names that `vllm bench serve` saves them with."""

from collections import Counter
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from hotloop.core.errors import InputError, brief
from hotloop.profiling.load.options import LoadOptions
from hotloop.profiling.load.run import Run

LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "time between events",
    "e2el": "whole request",
    "queue": "wait to be sent",
}


def parse_percentiles(text: str) -> list[float]:
    with suppress(ValueError):
        percentiles = [float(part) for part in text.split(",")]
        if all(0 <= percentile <= 100 for percentile in percentiles):
            return percentiles
    raise InputError(f"--metric-percentiles takes numbers from 0 to 100 with commas between them, not {brief(text)}")


def summarise(run: Run, options: LoadOptions) -> dict[str, Any]:
    """Returns the figures. A failed request adds to the duration, but to no count of tokens and no latency."""
    good = [answer for answer in run.answers if not answer.error]
    duration = max(answer.ended for answer in run.answers) - run.due[0]
    inputs, outputs = sum(answer.input_tokens for answer in good), sum(answer.output_tokens for answer in good)
    cached = [answer.cached_tokens for answer in good if answer.cached_tokens is not None]
    rate = None if options.request_rate == float("inf") else options.request_rate
    results: dict[str, Any] = {
        "model_id": run.model,
        "endpoint": options.endpoint,
        "num_prompts": options.num_prompts,
        "request_rate": rate,
        "max_concurrency": options.max_concurrency,
        "duration": duration,
        "completed": len(good),
        "failed": len(run.answers) - len(good),
        "failures": dict(Counter(answer.error for answer in run.answers if answer.error).most_common()),
        "total_input_tokens": inputs,
        "total_cached_tokens": sum(cached) if cached else None,
        "total_output_tokens": outputs,
        "request_throughput": len(good) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    seconds = {
        "ttft": [each.arrivals[0] - each.sent for each in good],
        "tpot": [
            (each.finished - each.arrivals[0]) / (each.output_tokens - 1) for each in good if each.output_tokens > 1
        ],
        "itl": [later - earlier for each in good for earlier, later in pairwise(each.arrivals)],
        "e2el": [each.finished - each.sent for each in good],
        "queue": [each.sent - due for each, due in zip(run.answers, run.due, strict=True)] if rate else [],
    }
    for name, values in seconds.items():
        if values:
            times = np.array(values) * 1000
            figures = {"mean": times.mean(), "median": np.median(times), "std": times.std()}
            figures |= {f"p{p:g}": np.percentile(times, p) for p in parse_percentiles(options.metric_percentiles)}
            results |= {f"{statistic}_{name}_ms": float(value) for statistic, value in figures.items()}
    return results
