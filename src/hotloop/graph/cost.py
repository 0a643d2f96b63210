"""Estimates from a program how a step's cost grows with its tokens and their history."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache

from hotloop.graph.program import Program, Step
from hotloop.kernels.epilogue import count
from hotloop.kernels.gated_delta import Delta
from hotloop.kernels.operations import AttentionOperation, MatmulOperation


def matrices_and_rows(step: Step, rows: int) -> tuple[float, float]:
    """How many sets of a matmul's matrices are read, and how many rows meet them."""
    return step.mixture.expected(rows) if step.mixture else (1, rows)


def _matmuls(program: Program) -> Iterator[tuple[Step, float]]:
    """Those of a single row, each with the weights that the row meets."""
    for step in program.steps:
        if isinstance(kernel := step.kernel, MatmulOperation) and step.least == 1:
            weights = count(kernel.epilogue, "product") * kernel.matrix.out_features * kernel.matrix.in_features
            yield step, weights * matrices_and_rows(step, 1)[1]


def even_keys(program: Program) -> float:
    """The history at which a token's attention takes about as long as its matmuls, which multiply twice as fast."""
    layers = [step.kernel.heads for step in program.steps if isinstance(step.kernel, AttentionOperation)]
    return sum(weights for _, weights in _matmuls(program)) / sum(
        4 * heads.num_heads * heads.head_dim for heads in layers
    )


def weights_read(program: Program) -> Callable[[int], float]:
    """By a step of that many tokens, relative to a step of one. More tokens choose more experts.

    Each guess also writes a recurrent state, and a line that is written is read first.
    """
    by_chance: dict[float, float] = defaultdict(float)
    for step, weights in _matmuls(program):
        by_chance[step.mixture.chosen / step.mixture.experts if step.mixture else 1] += weights
    whole = sum(by_chance.values())
    states = 2 * sum(step.kernel.heads.data_bytes for step in program.steps if isinstance(step.kernel, Delta))

    @cache
    def read(tokens: int) -> float:
        experts = sum(own * (1 - (1 - chance) ** tokens) / chance for chance, own in by_chance.items())
        return (experts + (tokens - 1) * states) / whole

    return read
