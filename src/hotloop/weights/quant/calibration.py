"""Runs sample tokens through a model while it is being packed, so that each matrix can be fitted to its inputs.

The model advances one call at a time, on the weights packed so far, and lets go of each after its last use.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hotloop.abi.batch import PAGE_TOKENS, Batch, Capacity, even_pools
from hotloop.core.sizes import ceil_div
from hotloop.device.buffer import Buffer
from hotloop.device.device import Device
from hotloop.device.plan import Call
from hotloop.graph.binding import Binding
from hotloop.graph.lower import lower
from hotloop.graph.ops import Parameter, Tensor, padding_token, parameters
from hotloop.graph.page import lay_out_pages
from hotloop.graph.passes.fusion import untie
from hotloop.graph.program import KernelCall, Region
from hotloop.kernels.cpu.correlate import MAX_TOKENS, STRIDE, Correlate, span_length
from hotloop.kernels.cpu.matmul import Matmul
from hotloop.kernels.cpu.products import product_for
from hotloop.kernels.formats import GROUP, Q8, Matrix
from hotloop.kernels.moe import SortByExpert
from hotloop.kernels.rows import QuantizedRows, RotatedRows, row_bytes
from hotloop.weights.layout import Entry, matrices_of, packed_bytes

_MAX_SAMPLED = 512  # tokens that the head is fitted to; each takes address space for a row of logits


class CalibrationSample(NamedTuple):
    """The graph and the tokens whose activations q4 matrices are fitted to."""

    graph: Tensor
    tokens: "array[int]"
    vocabulary: int


def sample_tokens(encode: Callable[[str], list[int]], vocabulary: int, context: int) -> "array[int]":
    """Tokenises `sample.txt`, a page of prose, code and several languages that was written for calibration."""
    text, tokens = Path(__file__).with_name("sample.txt").read_text("utf-8"), list(range(vocabulary))
    with suppress(ValueError):  # a tokenizer with no token for unknown words
        tokens = encode(text)
    return array("i", [token for token in tokens if token < vocabulary][: min(MAX_TOKENS, context)] or [0])


class Calibration:
    """Runs the sample through the model, only as far as the matrix that is being packed."""

    def __init__(self, device: Device, entries: Sequence[Entry], sample: CalibrationSample) -> None:
        # The head comes last. If the embedding is tied to it, the sample is looked up in a copy that is not stored.
        graph, tokens, self.stand_ins = sample.graph, sample.tokens, list[Entry]()
        self._head = entries[-1].parameter if entries[-1].parameter.is_vocabulary else None  # An encoder has none.
        if self._head:
            table = replace(self._head, is_table=True)
            matrix = Matrix(table.out_features, table.in_features or 0, Q8)
            if table in parameters(graph := untie(graph, self._head, table)):
                self.stand_ins.append(Entry(table, entries[-1].sources, matrix, 0, matrix.size))
        self._sampled = range(len(tokens))[:: ceil_div(len(tokens), _MAX_SAMPLED)]
        pages = ceil_div(len(tokens), PAGE_TOKENS)
        pools = even_pools(lay_out_pages(graph).groups, pages)
        capacity = Capacity(len(tokens), 1, len(self._sampled), len(tokens), vocabulary=sample.vocabulary, **pools)
        capacity = replace(capacity, segments=1, padding_token=padding_token(graph))
        matrices = {own: replace(matrix, gap=0) for own, matrix in matrices_of([*self.stand_ins, *entries]).items()}
        program = lower(graph, matrices, capacity, device.properties, keeps_state=False)
        self._device, self._tokens = device, len(tokens)
        self._starts = array("i")  # each expert's first slot, in the layer that has been reached
        self._weights: dict[Parameter, Buffer] = {}
        self._binding = Binding(program, device, self._weights)
        batch = Batch(capacity)
        batch.add_sequence(tokens, 0, *[array("i", range(pages)) for _ in capacity.pages])
        for row in self._sampled:
            batch.add_sample(row)
        self._binding.load(batch)
        self._steps = [step for step in program.calls if step.max_rows >= len(tokens)]
        self._last_use = {parameter: step for step in self._steps for parameter in _parameters(step)}
        if self._head:
            del self._last_use[self._head]

    def keep(self, entry: Entry) -> Buffer | None:
        """Returns a buffer for the entry's packed bytes if a later call reads them. Fill it before the next fit."""
        if entry.parameter not in self._last_use:
            return None
        size = packed_bytes(entry.parameter, entry.matrix)
        self._weights[entry.parameter] = buffer = self._device.allocate(size, "packing")
        return buffer

    @contextmanager
    def inputs_of(self, entry: Entry, expert: int) -> Iterator[dict[str, Buffer | int]]:
        """Yields the arguments that `Fit` takes from `Correlate`. An expert is fitted to the rows that chose it."""
        device, parameter, matrix = self._device, entry.parameter, entry.matrix
        assert matrix
        while parameter not in _parameters(step := self._steps[0]):
            device.launch(self._binding.call(step))
            del self._steps[0]
            if isinstance(step.kernel, SortByExpert) and isinstance(starts := step.arguments["starts"], Region):
                device.read(self._binding.region(starts), data := bytearray(starts.size))
                self._starts = array("i", data)
            for used in _parameters(step):
                if self._last_use[used] is step:
                    device.free(self._weights.pop(used))
        x, format = step.arguments["x"], product_for(matrix, device.properties.target).rows
        assert isinstance(step.kernel, Matmul) and isinstance(x, Region)
        assert isinstance(format, QuantizedRows | RotatedRows)
        width, span = matrix.blocks * GROUP, span_length(matrix)
        count = len(self._sampled) if parameter == self._head else self._tokens
        first, stop = self._starts[expert : expert + 2] if parameter.experts else (0, count)
        with ExitStack() as stack:
            found: dict[str, Buffer | int] = {"span": span}
            for name, words in ("order", width), ("costs", width), ("feedback", width * STRIDE):
                found[name] = stack.enter_context(device.temporary(4 * words, "packing"))
            rows = self._binding.region(x).slice(first * row_bytes(format, width))
            given: dict[str, Buffer | int] = {"x": rows, "tokens": stop - first}
            device.launch(Call(Correlate(format, width), found | given, ceil_div(width, span)))
            yield found

    def close(self) -> None:
        self._binding.close()
        for buffer in self._weights.values():
            self._device.free(buffer)


def _parameters(step: KernelCall) -> list[Parameter]:
    return [source for source in step.arguments.values() if isinstance(source, Parameter)]
