"""The roofline model: no step is quicker than reading its weights and KV, or than its multiply-adds."""

from typing import NamedTuple

from hotloop.device.device import Device
from hotloop.graph.backend import backend_for
from hotloop.graph.cost import matrices_and_rows
from hotloop.graph.program import KernelCall, Program
from hotloop.kernels.epilogue import count
from hotloop.kernels.operations import AttentionOperation, MatmulOperation


class StepShape(NamedTuple):
    """A step in which each sequence has `tokens` new tokens from `position` on, and samples one."""

    tokens: int
    position: int
    sequences: int = 1

    def rows(self, call: KernelCall, program: Program) -> int:
        counted = call.mixture.rows if call.mixture else call.count
        return self.sequences * (self.tokens if counted == program.header.token_count else 1)

    def runs(self, call: KernelCall, program: Program) -> bool:
        if call.mixture:
            return call.mixture.min_rows <= self.rows(call, program)
        return call.min_rows <= min(self.rows(call, program), call.count.capacity) <= call.max_rows

    def __str__(self) -> str:
        work = f"Prefill of {self.tokens:,} tokens" if self.tokens > 1 else "Decode"
        if self.sequences > 1:
            work += f" {'in each of' if self.tokens > 1 else 'of'} {self.sequences} sequences"
        return f"{work} after {self.position:,}" if self.position else work


class Cost(NamedTuple):
    """The work of a call, and the seconds that each kind of work takes at the hardware's limit."""

    bytes: float = 0  # of weights or KV, which is what comes from memory rather than from a cache
    multiply_adds: float = 0
    reading: float = 0  # seconds
    computing: float = 0


class Roofline:
    """A device's measured bandwidth and peak rates, for the formats that a program uses."""

    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        kernels = [call.kernel for call in program.calls]
        examples = {kernel.matrix.format: kernel.matrix for kernel in kernels if isinstance(kernel, MatmulOperation)}
        backend = backend_for(device.properties.target)
        self._rates = {str(format): backend.peak_matmul_rate(device, matrix) for format, matrix in examples.items()}
        if heads := next((kernel.heads for kernel in kernels if isinstance(kernel, AttentionOperation)), None):
            self._rates["attention"] = backend.peak_attention_rate(device, heads)
        for label in {call.label for call in program.calls if call.stateful} - self._rates.keys():
            self._rates[label] = device.peak_flops() / 2
        self._bandwidth = device.peak_bandwidth()

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:.0f} GMAC/s in {kind}" for kind, rate in self._rates.items())
        return f"measured limits: {self._bandwidth / 1e9:.1f} GB/s, {rates}"

    def cost(self, call: KernelCall, shape: StepShape) -> Cost:
        if isinstance(call.kernel, MatmulOperation):
            matrix, matrices = call.kernel.matrix, count(call.kernel.epilogue, "product")
            used, rows = matrices_and_rows(call, shape.rows(call, self._program))
            read, products = matrices * matrix.size * used, matrices * matrix.out_features * matrix.in_features * rows
            rate = self._rates[str(matrix.format)]
        elif call.stateful:
            read, products = (shape.sequences * each for each in call.stateful.cost(shape.tokens, shape.position))
            rate = self._rates[call.label]
        else:
            return Cost()
        return Cost(read, products, read / self._bandwidth, products / rate)

    def best(self, shape: StepShape) -> tuple[float, str]:
        """Returns the most tokens per second for steps of that shape, and which limit sets that."""
        costs = [self.cost(call, shape) for call in self._program.calls if shape.runs(call, self._program)]
        whole = Cost(*map(sum, zip(*costs, strict=True)))
        seconds, cause = max((whole.reading, "memory"), (whole.computing, "multiply-adds"))
        return shape.tokens * shape.sequences / seconds, cause
