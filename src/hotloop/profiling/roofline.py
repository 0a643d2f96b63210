"""What the hardware allows: no step is quicker than reading its weights and KV, or than its multiply-adds."""

from typing import NamedTuple

from hotloop.abi.batch import PAGE_TOKENS
from hotloop.device.device import Device
from hotloop.graph.cost import matrices_and_rows
from hotloop.graph.program import Program, Step
from hotloop.kernels.cpu.peak import peak_multiply_adds, peak_word_products
from hotloop.kernels.epilogue import count
from hotloop.kernels.gated_delta import Delta
from hotloop.kernels.operations import AttentionOperation, MatmulOperation


class StepShape(NamedTuple):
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


class Cost(NamedTuple):
    bytes: float = 0  # of weights or KV, which is what comes from memory rather than from a cache
    multiply_adds: float = 0
    reading: float = 0  # seconds
    computing: float = 0


class Roofline:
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

    def need(self, step: Step, shape: StepShape) -> Cost:
        match step.kernel:
            case MatmulOperation(matrix, epilogue=epilogue):
                matrices, rate = count(epilogue, "product"), self._rates[str(matrix.format)]
                used, rows = matrices_and_rows(step, shape.rows(step, self._program))
                read, products = (
                    matrices * matrix.size * used,
                    matrices * matrix.out_features * matrix.in_features * rows,
                )
            case AttentionOperation(heads):
                keys, rate = shape.position + shape.tokens, self._rates["attention"]
                seen = min(keys - (shape.tokens - 1) / 2, heads.window or keys)
                read = (
                    shape.sequences * min(keys, (heads.window or keys) + shape.tokens) * heads.page_bytes / PAGE_TOKENS
                )
                products = shape.sequences * shape.tokens * seen * 2 * heads.num_heads * heads.head_dim
            case Delta(own):
                read, rate = shape.sequences * own.data_bytes, self._rates["delta"]
                products = shape.sequences * shape.tokens * 4 * own.keys * own.matrix_floats
            case _:
                return Cost()
        return Cost(read, products, read / self._bandwidth, products / rate)

    def best(self, shape: StepShape) -> tuple[float, str]:
        """Tokens per second, and which limit sets that."""
        needs = [self.need(step, shape) for step in self._program.steps if shape.runs(step, self._program)]
        whole = Cost(*map(sum, zip(*needs, strict=True)))
        seconds, cause = max((whole.reading, "memory"), (whole.computing, "multiply-adds"))
        return shape.tokens * shape.sequences / seconds, cause
