"""What the hardware allows: no step is quicker than reading its weights and KV, or than its multiply-adds."""

from typing import NamedTuple

from hotloop.device.device import Device
from hotloop.graph.cost import matrices_and_rows
from hotloop.graph.program import KernelCall, Program
from hotloop.kernels.cpu.peak import peak_multiply_adds, peak_word_products
from hotloop.kernels.epilogue import count
from hotloop.kernels.operations import AttentionOperation, MatmulOperation


class StepShape(NamedTuple):
    """A step in which each sequence has that many new tokens from that position on, and draws one."""

    tokens: int
    position: int
    sequences: int = 1

    def rows(self, step: KernelCall, program: Program) -> int:
        counted = step.mixture.rows if step.mixture else step.count
        return self.sequences * (self.tokens if counted == program.header.token_count else 1)

    def runs(self, step: KernelCall, program: Program) -> bool:
        if step.mixture:
            return step.mixture.min_rows <= self.rows(step, program)
        return step.min_rows <= min(self.rows(step, program), step.count.capacity) <= step.max_rows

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
        kernels = [step.kernel for step in program.calls]
        examples = {kernel.matrix.format: kernel.matrix for kernel in kernels if isinstance(kernel, MatmulOperation)}
        integers = any(kernel.heads.integers for kernel in kernels if isinstance(kernel, AttentionOperation))
        if device.properties.target.is_gpu:  # every product is one of 16-bit floats
            self._rates = dict.fromkeys([*map(str, examples), "attention"], device.peak_flops() / 2)
        else:
            self._rates = {str(format): peak_multiply_adds(device, matrix) for format, matrix in examples.items()}
            self._rates["attention"] = peak_word_products(device) if integers else device.peak_flops() / 2
        for label in {call.label for call in program.calls if call.stateful} - self._rates.keys():
            self._rates[label] = device.peak_flops() / 2
        self._bandwidth = device.peak_bandwidth()

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:.0f} GMAC/s in {kind}" for kind, rate in self._rates.items())
        return f"measured limits: {self._bandwidth / 1e9:.1f} GB/s, {rates}"

    def need(self, step: KernelCall, shape: StepShape) -> Cost:
        match step.kernel:
            case MatmulOperation(matrix, epilogue=epilogue):
                matrices, rate = count(epilogue, "product"), self._rates[str(matrix.format)]
                used, rows = matrices_and_rows(step, shape.rows(step, self._program))
                read, products = (
                    matrices * matrix.size * used,
                    matrices * matrix.out_features * matrix.in_features * rows,
                )
            case _ if step.stateful:
                read, products = (shape.sequences * each for each in step.stateful.cost(shape.tokens, shape.position))
                rate = self._rates[step.label]
            case _:
                return Cost()
        return Cost(read, products, read / self._bandwidth, products / rate)

    def best(self, shape: StepShape) -> tuple[float, str]:
        """Tokens per second, and which limit sets that."""
        needs = [self.need(step, shape) for step in self._program.calls if shape.runs(step, self._program)]
        whole = Cost(*map(sum, zip(*needs, strict=True)))
        seconds, cause = max((whole.reading, "memory"), (whole.computing, "multiply-adds"))
        return shape.tokens * shape.sequences / seconds, cause
