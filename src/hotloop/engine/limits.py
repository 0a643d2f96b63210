"""What the hardware allows: no step is quicker than reading its weights and KV, or than its multiply-adds."""

from typing import NamedTuple

from hotloop.core.batch import PAGE_TOKENS
from hotloop.graph.program import Program, Step
from hotloop.graph.runner import Runner
from hotloop.kernels.cpu.attention import Attention
from hotloop.kernels.cpu.matmul import Matmul
from hotloop.kernels.cpu.peak import peak_multiply_adds, peak_word_products
from hotloop.kernels.epilogue import count


class Shape(NamedTuple):
    """A step in which each sequence has that many new tokens from that position on, and draws one."""

    tokens: int
    position: int
    sequences: int = 1

    def rows(self, step: Step, program: Program) -> int:
        return self.sequences * (self.tokens if step.count == program.header.token_count else 1)

    def runs(self, step: Step, program: Program) -> bool:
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


def even_keys(program: Program) -> float:
    """The history at which a token's attention takes about as long as its matmuls, which multiply twice as fast."""
    kernels = [step.kernel for step in program.steps if step.least == 1]
    weights = sum(
        count(k.epilogue, "product") * k.matrix.outputs * k.matrix.inputs for k in kernels if isinstance(k, Matmul)
    )
    return weights / sum(4 * k.heads.queries * k.heads.size for k in kernels if isinstance(k, Attention))


class Limits:
    def __init__(self, runner: Runner) -> None:
        device, self._program = runner.device, runner.program
        kernels = [step.kernel for step in runner.program.steps]
        examples = {kernel.matrix.format: kernel.matrix for kernel in kernels if isinstance(kernel, Matmul)}
        integers = any(kernel.heads.integers for kernel in kernels if isinstance(kernel, Attention))
        self._rates = {str(format): peak_multiply_adds(device, matrix) for format, matrix in examples.items()}
        self._rates["attention"] = peak_word_products(device) if integers else device.peak_flops() / 2
        self._bandwidth = device.peak_bandwidth()

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:.0f} GMAC/s in {kind}" for kind, rate in self._rates.items())
        return f"measured limits: {self._bandwidth / 1e9:.1f} GB/s, {rates}"

    def need(self, step: Step, shape: Shape) -> Need:
        match step.kernel:
            case Matmul(matrix, epilogue=epilogue):
                matrices, rate = count(epilogue, "product"), self._rates[str(matrix.format)]
                read: float = matrices * matrix.size
                products: float = matrices * matrix.outputs * matrix.inputs * shape.rows(step, self._program)
            case Attention(heads):
                keys, rate = shape.position + shape.tokens, self._rates["attention"]
                seen = min(keys - (shape.tokens - 1) / 2, heads.window or keys)
                read = (
                    shape.sequences * min(keys, (heads.window or keys) + shape.tokens) * heads.page_bytes / PAGE_TOKENS
                )
                products = shape.sequences * shape.tokens * seen * 2 * heads.queries * heads.size
            case _:
                return Need()
        return Need(read, products, read / self._bandwidth, products / rate)

    def best(self, shape: Shape) -> tuple[float, str]:
        """Tokens per second, and which limit sets that."""
        needs = [self.need(step, shape) for step in self._program.steps if shape.runs(step, self._program)]
        whole = Need(*map(sum, zip(*needs, strict=True)))
        seconds, cause = max((whole.reading, "memory"), (whole.computing, "multiply-adds"))
        return shape.tokens * shape.sequences / seconds, cause
