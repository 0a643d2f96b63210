"""hotloop's KL divergence from the log-probabilities that llama-perplexity saved, by that tool's own method."""

from array import array
from pathlib import Path

import numpy as np

from hotloop.core.batch import PAGE_TOKENS, Batch
from hotloop.graph.runner import Runner

_STRIP = 64
_FLOOR = -16.0  # the file holds nothing finer below this, and llama-perplexity leaves such tokens out


def mean_divergence(runner: Runner, saved: Path) -> float:
    """Over the second half of each chunk. For models that add no BOS, as the saved tokens have none."""
    length, vocabulary, chunks = map(int, np.fromfile(saved, np.int32, 3, offset=8))
    tokens = np.fromfile(saved, np.int32, chunks * length, offset=20).reshape(chunks, length)
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    first, pages = length // 2, array("i", range(length // PAGE_TOKENS))
    rows = np.memmap(saved, row, "r", offset=20 + tokens.nbytes, shape=(chunks, length - 1 - first))

    divergences = []
    for chunk, base_rows in zip(tokens, rows, strict=True):
        context = Batch(runner.capacity)
        context.add_sequence(array("i", chunk[:first]), 0, pages)
        runner.run(context)
        for start in range(0, len(base_rows), _STRIP):
            strip, batch = base_rows[start : start + _STRIP], Batch(runner.capacity)
            batch.add_sequence(array("i", chunk[first + start :][: len(strip)]), first + start, pages)
            for index in range(len(strip)):
                batch.add_sample(index)
            runner.run(batch)
            logits = runner.output(len(strip), vocabulary)
            logits = logits - logits.max(1, keepdims=True)
            ours = logits - np.log(np.exp(logits).sum(1, keepdims=True))
            base = strip["steps"][:, :vocabulary] * strip["scale"][:, None] + strip["least"][:, None]
            divergences += list(np.where(base > _FLOOR, np.exp(base) * (base - ours), 0).sum(1, dtype=np.float64))
    return float(np.mean(divergences))
