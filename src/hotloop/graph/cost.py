"""What the hardware allows: no step is quicker than reading its weights and KV, or than its multiply-adds."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.device.device import Device
from hotloop.graph.program import Program, Step
from hotloop.kernels.cpu.peak import peak_multiply_adds, peak_word_products
from hotloop.kernels.epilogue import count
from hotloop.kernels.gated_delta import Delta
from hotloop.kernels.operations import AttentionOperation, MatmulOperation


class Shape(NamedTuple):
    """A step in which each sequence has that many new tokens from that position on, and draws one."""

    tokens: int
    position: int
    sequences: int = 1

    def rows(self, step: Step, program: Program) -> int:
        counted = step.mixture.rows if step.mixture else step.count
        return self.sequences * (self.tokens if counted == program.header.token_count else 1)

    def runs(self, step: Step, program: Program) -> bool:
        if step.mixture:
            return step.mixture.least <= self.rows(step, program)
        return step.least <= min(self.rows(step, program), step.count.capacity) <= step.most

    def __str__(self) -> str:
        work = f"Prefill of {self.tokens:,} tokens" if self.tokens > 1 else "Decode"
        return (
            work
            + f" of {self.sequences} sequences" * (self.sequences > 1)
            + f" after {self.position:,}" * (self.position > 0)
        )


class Need(NamedTuple):
    bytes: float = 0  # of weights or KV, which is what comes from memory rather than from a cache
    multiply_adds: float = 0
    reading: float = 0  # seconds
    computing: float = 0


def _served(step: Step, rows: int) -> tuple[float, float]:
    """How many sets of a matmul's matrices are read, and how many rows meet them."""
    return step.mixture.expected(rows) if step.mixture else (1, rows)


def _matmuls(program: Program) -> Iterator[tuple[Step, float]]:
    """Those of a single row, each with the weights that the row meets."""
    for step in program.steps:
        if isinstance(kernel := step.kernel, MatmulOperation) and step.least == 1:
            weights = count(kernel.epilogue, "product") * kernel.matrix.outputs * kernel.matrix.inputs
            yield step, weights * _served(step, 1)[1]


def even_keys(program: Program) -> float:
    """The history at which a token's attention takes about as long as its matmuls, which multiply twice as fast."""
    layers = [step.kernel.heads for step in program.steps if isinstance(step.kernel, AttentionOperation)]
    return sum(weights for _, weights in _matmuls(program)) / sum(4 * heads.queries * heads.size for heads in layers)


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


class Limits:
    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        kernels = [step.kernel for step in program.steps]
        examples = {kernel.matrix.format: kernel.matrix for kernel in kernels if isinstance(kernel, MatmulOperation)}
        integers = any(kernel.heads.integers for kernel in kernels if isinstance(kernel, AttentionOperation))
        if device.properties.target.is_gpu:  # every product is one of 16-bit floats
            self._rates = dict.fromkeys([*map(str, examples), "attention"], device.peak_flops() / 2)
        else:
            self._rates = {str(format): peak_multiply_adds(device, matrix) for format, matrix in examples.items()}
            self._rates["attention"] = peak_word_products(device) if integers else device.peak_flops() / 2
        if any(isinstance(kernel, Delta) for kernel in kernels):
            self._rates["delta"] = device.peak_flops() / 2
        self._bandwidth = device.peak_bandwidth()

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:.0f} GMAC/s in {kind}" for kind, rate in self._rates.items())
        return f"measured limits: {self._bandwidth / 1e9:.1f} GB/s, {rates}"

    def need(self, step: Step, shape: Shape) -> Need:
        match step.kernel:
            case MatmulOperation(matrix, epilogue=epilogue):
                matrices, rate = count(epilogue, "product"), self._rates[str(matrix.format)]
                used, rows = _served(step, shape.rows(step, self._program))
                read, products = matrices * matrix.size * used, matrices * matrix.outputs * matrix.inputs * rows
            case AttentionOperation(heads):
                keys, rate = shape.position + shape.tokens, self._rates["attention"]
                seen = min(keys - (shape.tokens - 1) / 2, heads.window or keys)
                read = (
                    shape.sequences * min(keys, (heads.window or keys) + shape.tokens) * heads.page_bytes / PAGE_TOKENS
                )
                products = shape.sequences * shape.tokens * seen * 2 * heads.queries * heads.size
            case Delta(own):
                read, rate = shape.sequences * own.data_bytes, self._rates["delta"]
                products = shape.sequences * shape.tokens * 4 * own.keys * own.matrix_floats
            case _:
                return Need()
        return Need(read, products, read / self._bandwidth, products / rate)

    def best(self, shape: Shape) -> tuple[float, str]:
        """Tokens per second, and which limit sets that."""
        needs = [self.need(step, shape) for step in self._program.steps if shape.runs(step, self._program)]
        whole = Need(*map(sum, zip(*needs, strict=True)))
        seconds, cause = max((whole.reading, "memory"), (whole.computing, "multiply-adds"))
        return shape.tokens * shape.sequences / seconds, cause
