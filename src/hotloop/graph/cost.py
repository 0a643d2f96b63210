"""Estimates from a program how a step's cost grows with its tokens and their history."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache

from hotloop.graph.program import KernelCall, Program
from hotloop.kernels.epilogue import count
from hotloop.kernels.operations import AttentionOperation, MatmulOperation


def matrices_and_rows(call: KernelCall, rows: int) -> tuple[float, float]:
    """Returns how many sets of a matmul's matrices are read, and how many rows they multiply."""
    return call.mixture.expected(rows) if call.mixture else (1, rows)


def _matmuls(program: Program) -> Iterator[tuple[KernelCall, float]]:
    """Yields the matmuls that a single row runs, each with the number of weights that it multiplies."""
    for call in program.calls:
        if isinstance(kernel := call.kernel, MatmulOperation) and call.min_rows == 1:
            weights = count(kernel.epilogue, "product") * kernel.matrix.out_features * kernel.matrix.in_features
            yield call, weights * matrices_and_rows(call, 1)[1]


def even_keys(program: Program) -> float:
    """Returns the context length at which a token's attention takes about as long as its matmuls.

    Matmuls are taken to multiply twice as fast as attention. With no attention, the length is infinite.
    """
    layers = [call.kernel.heads for call in program.calls if isinstance(call.kernel, AttentionOperation)]
    per_key = sum(4 * heads.num_heads * heads.head_dim for heads in layers)
    return sum(weights for _, weights in _matmuls(program)) / per_key if per_key else math.inf


def weights_read(program: Program) -> Callable[[int], float]:
    """Returns a function that gives the weights read by a step of some tokens, relative to a step of one.

    More tokens choose more experts. Each draft token also writes a recurrent state, which counts twice, because a cache
    line is read before it is written.
    """
    by_chance: dict[float, float] = defaultdict(float)
    for call, weights in _matmuls(program):
        by_chance[call.mixture.top_k / call.mixture.experts if call.mixture else 1] += weights
    whole = sum(by_chance.values())
    layers = [call.stateful for call in program.calls if call.stateful]
    states = 2 * sum(op.heads.data_bytes for op in layers if op.cache_spec().recurrent)

    @cache
    def read(tokens: int) -> float:
        experts = sum(own * (1 - (1 - chance) ** tokens) / chance for chance, own in by_chance.items())
        return (experts + (tokens - 1) * states) / whole

    return read
