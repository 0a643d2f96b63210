"""Sends a load test's requests on schedule."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hotloop.core.errors import HotloopError
from hotloop.core.logging import progress
from hotloop.profiling.load.client import Answer, Client, RequestError
from hotloop.profiling.load.options import LoadOptions
from hotloop.profiling.load.prompts import Prompts


class Run(NamedTuple):
    """A finished load test."""

    model: str
    due: list[float]  # when each request should have been sent, which a limit on concurrency may have delayed
    answers: list[Answer]


def run_load(options: LoadOptions, seed: int | None) -> Run:
    """Runs the test. Two small requests come first, which measure the prompts and warm the server up."""
    client, prompts, arrivals = Client(options), Prompts(seed), random.Random(seed)

    def count_tokens(prompt: str) -> int:
        if (answer := client.ask(model, prompt, 1)).error:
            raise RequestError(answer.error)
        return answer.input_tokens

    try:
        model = options.served_model_name or client.first_model()
        words = prompts.words_for(options.input_len, count_tokens)
    except RequestError as error:
        raise HotloopError(f"cannot test the server at {options.url}: {error}") from error
    texts = [prompts.make(words) for _ in range(options.num_prompts)]
    with (
        progress(f"sending {len(texts)} requests", len(texts)) as advance,
        ThreadPoolExecutor(options.max_concurrency or len(texts)) as pool,
    ):
        futures, due = [], [time.perf_counter()]
        for text in texts:
            if (wait := due[-1] - time.perf_counter()) > 0:
                time.sleep(wait)
            try:
                futures.append(pool.submit(client.ask, model, text, options.output_len))
            except RuntimeError as error:  # Each open request has a thread.
                pool.shutdown(wait=False, cancel_futures=True)
                raise HotloopError("this machine cannot open so many requests; lower --max-concurrency") from error
            futures[-1].add_done_callback(lambda _: advance(1))
            due.append(due[-1] + (arrivals.expovariate(options.request_rate) if options.request_rate else 0))
    return Run(model, due[:-1], [future.result() for future in futures])
