"""KL divergence from the log-probabilities that llama-perplexity saved, by that tool's own method. Needs only NumPy."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

CHUNKS, CHUNK_TOKENS = 8, 512
_FLOOR = -16.0  # the file holds nothing finer below this, and llama-perplexity leaves such tokens out

Logits = Callable[[np.ndarray, int], np.ndarray]  # of those tokens, from that one on


def mean_divergence(logits_of: Logits, saved: Path) -> float:
    """Over the second half of each chunk. For models that add no BOS, as the saved tokens have none."""
    length, vocabulary, chunks = map(int, np.fromfile(saved, np.int32, 3, offset=8))
    tokens = np.fromfile(saved, np.int32, chunks * length, offset=20).reshape(chunks, length)
    row = np.dtype([("scale", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.memmap(saved, row, "r", offset=20 + tokens.nbytes, shape=(chunks, length - 1 - length // 2))

    divergences = []
    for chunk, saved_rows in zip(tokens, rows, strict=True):
        logits = logits_of(chunk[:-1], length // 2)
        logits = logits - logits.max(1, keepdims=True)
        ours = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        base = saved_rows["steps"][:, :vocabulary] * saved_rows["scale"][:, None] + saved_rows["least"][:, None]
        divergences += list(np.where(base > _FLOOR, np.exp(base) * (base - ours), 0).sum(1, dtype=np.float64))
    return float(np.mean(divergences))
