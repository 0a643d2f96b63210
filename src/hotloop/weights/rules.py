"""Rules that turn a checkpoint's tensors, however they were saved, into those that a model's graph names.

A rule applies to each tensor whose name matches its pattern, and the next rule sees what it made.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

from hotloop.core.errors import CheckpointError, brief
from hotloop.weights.tensors import StoredTensor
from hotloop.weights.views import Collect, DeinterleaveHeads, Gather, Shift, Strided, Transpose

MAX_LAYERS = MAX_EXPERTS = 1024
MAX_CONV_KERNEL = 16
Named: TypeAlias = list[tuple[str, StoredTensor]]


class Rule(NamedTuple):
    """Replaces each tensor whose name matches `pattern` by the named tensors that `apply` returns."""

    pattern: str
    apply: Callable[[str, StoredTensor], Named]


def drop(pattern: str) -> Rule:
    """Discards tensors that the model does not use."""
    return Rule(pattern, lambda name, tensor: [])


def rename(pattern: str, new: str) -> Rule:
    """Renames tensors, as `re.sub` would."""
    return Rule(pattern, lambda name, tensor: [(re.sub(pattern, new, name), tensor)])


def shift(pattern: str, amount: float) -> Rule:
    """Adds a constant to each value of a vector."""
    return Rule(pattern, lambda name, tensor: [(name, tensor.viewed(Shift(amount)))])


def transpose(pattern: str, unless: tuple[int, int] | None = None) -> Rule:
    """Transposes matrices that are stored with a row for each input. Those of the shape `unless` are not."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        return [(name, tensor if tensor.shape == unless else tensor.viewed(Transpose(), tensor.shape[::-1]))]

    return Rule(pattern, apply)


def separate(pattern: str, first: str, second: str, run: int | None = 1) -> Rule:
    """Splits a tensor into two whose rows alternate, `run` at a time. With `run=None`, they are its two halves."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        _require(bool(tensor.shape), tensor, "rows")
        rows, *inner = tensor.shape
        step = run or rows // 2
        _require(step > 0 and rows % (2 * step) == 0, tensor, f"pairs of {run} rows" if run else "two equal matrices")
        halves = [tensor.viewed(Strided(rows, start, step, 2 * step), (rows // 2, *inner)) for start in (0, step)]
        return [(re.sub(pattern, new, name), half) for new, half in zip((first, second), halves, strict=True)]

    return Rule(pattern, apply)


def cut(pattern: str, parts: Mapping[str, int]) -> Rule:
    """Cuts a tensor into consecutive parts. `parts` gives each one's name, which replaces the match, and its rows."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        total, inner = sum(parts.values()), tensor.shape[1:]
        _require(tensor.shape[:1] == (total,), tensor, f"{' + '.join(map(str, parts.values()))} rows")
        return [
            (re.sub(pattern, new, name), tensor.viewed(Strided(total, end - rows, rows, rows), (rows, *inner)))
            for (new, rows), end in zip(parts.items(), accumulate(parts.values()), strict=True)
        ]

    return Rule(pattern, apply)


def collect(pattern: str, heads: int, parts: Mapping[str, Sequence[int]]) -> Rule:
    """Takes apart a tensor in which each head has a run of rows from each of several projections.

    `parts` gives the sizes of a head's runs, in order, under the name of the tensor that they go to. That tensor has
    every head's first run, then every head's second, and so on.
    """
    period = sum(map(sum, parts.values()))

    def apply(name: str, tensor: StoredTensor) -> Named:
        _require(tensor.shape[:1] == (heads * period,), tensor, f"{period} rows for each of {heads} heads")
        found, first = [], 0
        for new, sizes in parts.items():
            runs = tuple(range(*ends) for ends in pairwise(accumulate(sizes, initial=first)))
            first, shape = runs[-1].stop, (heads * sum(sizes), *tensor.shape[1:])
            found.append((re.sub(pattern, new, name), tensor.viewed(Collect(heads, period, runs), shape)))
        return found

    return Rule(pattern, apply)


def deinterleave(pattern: str, head_dim: int, skipped: int) -> Rule:
    """Parts the pairs that RoPE turns into two halves, in the last `head_dim` rows after every `skipped`."""
    return Rule(pattern, lambda name, tensor: [(name, tensor.viewed(DeinterleaveHeads(head_dim, skipped)))])


def split(pattern: str, each: str, parts: int | None = None) -> Rule:
    """Splits a tensor into that many equal parts, or else row by row. `each` has `{}` for a part's number."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        rows = tensor.shape[0] if tensor.shape else 0
        count = parts or rows
        _require(rows > 0 and count <= MAX_EXPERTS and rows % count == 0, tensor, "equal parts")
        return _numbered(re.sub(pattern, each, name), tensor.split(count))

    return Rule(pattern, apply)


def unstack(pattern: str, each: str, vectors: bool = False) -> Rule:
    """Splits a tensor that holds all experts' matrices or vectors. `each` has `{}` for the expert's number."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        dimensions, content = (2, "a vector for each expert") if vectors else (3, "a matrix for each expert")
        _require(len(tensor.shape) == dimensions and 0 < tensor.shape[0] <= MAX_EXPERTS, tensor, content)
        parts = [replace(part, shape=tensor.shape[1:]) for part in tensor.split(tensor.shape[0])]
        return _numbered(re.sub(pattern, each, name), parts)

    return Rule(pattern, apply)


def split_conv(pattern: str, each: str) -> Rule:
    """Splits a depthwise convolution into a vector for each position of its kernel, oldest first."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        is_depthwise = len(tensor.shape) == 3 and tensor.shape[1] == 1
        _require(is_depthwise and tensor.shape[2] <= MAX_CONV_KERNEL, tensor, "a convolution kernel for each channel")
        channels, _, width = tensor.shape
        vectors = [tensor.viewed(Strided(channels * width, n, 1, width), (channels,)) for n in range(width)]
        return _numbered(re.sub(pattern, each, name), vectors)

    return Rule(pattern, apply)


def repeat(pattern: str, width: int) -> Rule:
    """Broadcasts a single number to a vector of that width."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        _require(tensor.shape in ((), (1,)), tensor, "one number")
        return [(name, tensor.viewed(Strided(1, 0, 1, 0), (width,)))]

    return Rule(pattern, apply)


def skip_rows(pattern: str, count: int) -> Rule:
    """Leaves out a matrix's first rows."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        _require(len(tensor.shape) == 2 and tensor.shape[0] > count, tensor, f"more than {count} rows")
        return [(name, tensor.part(count, tensor.shape[0] - count, tensor.shape[0]))]

    return Rule(pattern, apply)


def gather(name: str, shape: tuple[int, ...], places: Sequence[int]) -> Rule:
    """Makes a vector of the elements at those places of a tensor that has that name and shape."""

    def apply(name: str, tensor: StoredTensor) -> Named:
        _require(tensor.shape == shape, tensor, " by ".join(map(str, shape)) + " values")
        return [(name, tensor.viewed(Gather(tuple(places)), (len(places),)))]

    return Rule(f"^{re.escape(name)}$", apply)


def _numbered(name: str, parts: Sequence[StoredTensor]) -> Named:
    return [(name.replace("{}", str(number)), part) for number, part in enumerate(parts)]


def _require(holds: bool, tensor: StoredTensor, content: str) -> None:
    if not holds:
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but it should hold {content}")


def transform(named: Named, rules: Sequence[Rule]) -> Named:
    """Applies each rule in turn to the tensors whose names it matches."""
    for rule in rules:
        matches = re.compile(rule.pattern).search
        named = [new for old in named for new in (rule.apply(*old) if matches(old[0]) else [old])]
    return named


def apply_rules(tensors: Mapping[str, StoredTensor], rules: Sequence[Rule]) -> dict[str, StoredTensor]:
    """Returns a checkpoint's tensors under the graph's names. It is an error if two end up with one name."""
    found: dict[str, StoredTensor] = {}
    for name, tensor in transform(list(tensors.items()), rules):
        if found.setdefault(name, tensor) is not tensor:
            raise CheckpointError(f"the checkpoint has {brief(name, 200)} twice: as {found[name]} and as {tensor}")
    return found
