"""Decides each parameter's format, and its place among the packed weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from hotloop.abi.dtypes import DType
from hotloop.core.sizes import round_up
from hotloop.graph.ops import Parameter
from hotloop.kernels.formats import GROUP, Q4, Q8, Q16, ROTATED_Q4, Floats, Matrix, WeightFormat
from hotloop.weights.tensors import StoredTensor

HEADER_BYTES = 4096
AS_STORED = "stored"  # in place of a quantisation, for a GGUF file that keeps its own
ALIGNMENT = 128


@dataclass(frozen=True)
class Entry:
    """Says where one parameter's packed bytes go, in which format, and from which stored tensors."""

    parameter: Parameter
    sources: tuple[StoredTensor, ...]
    matrix: Matrix | None  # a vector is float32, padded to whole groups
    offset: int
    size: int

    @property
    def is_experts(self) -> bool:
        """Whether it holds a matrix for each expert. Its `size` then includes the gaps between them."""
        return bool(self.matrix and self.parameter.experts)

    @property
    def stacks(self) -> list[tuple[StoredTensor, ...]]:
        """The sources of each matrix. Experts have one each, and other sources stack into one matrix."""
        return [(source,) for source in self.sources] if self.parameter.experts else [self.sources]

    @property
    def repacked(self) -> bool:
        """Whether the sources are already in the entry's format, so that packing only moves their bits."""
        return bool(self.matrix and {s.method.kept_format for s in self.sources} == {self.matrix.format})

    @property
    def calibrated(self) -> bool:
        """Whether the matrix is fitted to sample inputs (GPTQ), since rounding to nearest would be too coarse."""
        return bool(self.matrix and self.matrix.format in (Q4, ROTATED_Q4) and not self.repacked)


def packed_bytes(parameter: Parameter, matrix: Matrix | None) -> int:
    """Returns the packed size of a parameter, with all its experts."""
    return max(1, parameter.experts) * (matrix.size if matrix else 4 * round_up(parameter.out_features, GROUP))


def lay_out(
    parameters: Sequence[Parameter], tensors: Mapping[str, StoredTensor], quantization: str, wanted: WeightFormat | None
) -> list[Entry]:
    """Chooses each parameter's format, and places the parameters behind the header.

    `wanted` is the format that the quantisation stands for on this target, or None if that is floats of 16 bits.
    """
    *_, head = None, *(parameter for parameter in parameters if parameter.is_vocabulary)

    def unplaced(parameter: Parameter) -> Entry:
        sources, matrix = tuple(tensors[name] for name, _ in parameter.parts), None
        if parameter.in_features:
            format = _format(parameter, sources, quantization, wanted, parameter is head)
            matrix = Matrix(parameter.out_features, parameter.in_features, format)
        return Entry(parameter, sources, matrix, 0, packed_bytes(parameter, matrix))

    # A head that is tied to the embedding is fitted last, once its inputs are known.
    ordered, entries = sorted(parameters, key=lambda parameter: parameter is head), list[Entry]()
    for are_experts, run in groupby(map(unplaced, ordered), lambda entry: bool(entry.parameter.experts)):
        groups = [[entry] for entry in run]
        if are_experts:  # A layer's vectors come first, and then all its matrices together.
            groups = [own for own in groups if not own[0].matrix] + [[own for (own,) in groups if own.matrix]]
        for group in groups:
            entries += _placed(group, round_up(packed_size(entries), ALIGNMENT) if entries else HEADER_BYTES)
    return entries


def _placed(group: Sequence[Entry], offset: int) -> Iterator[Entry]:
    """Places one entry, or interleaves those of a layer's experts, so that one read from disk brings a whole expert."""
    rooms = [round_up(entry.matrix.size, ALIGNMENT) if entry.matrix else 0 for entry in group]
    for entry, start in zip(group, accumulate(rooms, initial=offset), strict=False):
        if entry.is_experts and entry.matrix:
            matrix = replace(entry.matrix, gap=sum(rooms) - entry.matrix.size)
            entry = replace(entry, matrix=matrix, size=matrix.extent(entry.parameter.experts))
        yield replace(entry, offset=start)


def interleaved(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Groups the entries whose bytes lie among one another. Those are the matrices of a layer's experts."""
    runs = groupby(entries, lambda entry: entry.is_experts)
    return [group for are_experts, run in runs for group in ([list(run)] if are_experts else [[own] for own in run])]


def _format(
    parameter: Parameter, sources: Sequence[StoredTensor], quantization: str, wanted: WeightFormat | None, is_head: bool
) -> WeightFormat:
    if not all(source.dtype for source in sources):
        first, *others = {source.method.kept_format for source in sources}
        return first if first and not others else Q8
    dtype = DType.F16 if any(source.method.is_narrow for source in sources) else common_type(sources)
    if quantization in ("none", AS_STORED):
        return Floats(dtype)
    # A table is not multiplied, and a head's matrix takes only a part of a row, which cannot have one scale for it all.
    needs_groups = parameter.is_table or bool(parameter.head_outputs)
    if parameter.keep_float or not wanted or (wanted == Q16 and (needs_groups or parameter.is_vocabulary)):
        return Floats(DType.F16 if dtype is DType.F32 else dtype)
    # No later layer averages out the head's error, so it needs the rotation to do with 4 bits.
    keeps_8_bits = needs_groups or (parameter.is_vocabulary and not (is_head and wanted == ROTATED_Q4))
    return Q8 if keeps_8_bits else wanted


def converted_types(entries: Sequence[Entry]) -> list[str]:
    """Lists the quantised types that must be converted to q8, because they cannot be kept as they are."""
    sources = [source for entry in entries if entry.matrix and not entry.repacked for source in entry.sources]
    return sorted({source.type_name for source in sources if not source.dtype})


def common_type(sources: Sequence[StoredTensor]) -> DType:
    """Returns the float type that all sources share, or else float32."""
    first, *others = {source.dtype for source in sources}
    return first if first and not others else DType.F32


def matrices_of(entries: Sequence[Entry]) -> dict[Parameter, Matrix]:
    return {entry.parameter: entry.matrix for entry in entries if entry.matrix}


def packed_size(entries: Sequence[Entry]) -> int:
    return entries[-1].offset + entries[-1].size
