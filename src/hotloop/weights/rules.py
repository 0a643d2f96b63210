"""Rules that turn a checkpoint's tensors, however they were saved, into those that a model's graph names.

A rule applies to each tensor whose name matches its pattern, and the next rule sees what it made.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from hotloop.core.errors import CheckpointError, brief
from hotloop.weights.tensors import Picked, StoredTensor

MAX_LAYERS = MAX_EXPERTS = 1024
_Named: TypeAlias = list[tuple[str, StoredTensor]]


class Rule(NamedTuple):
    pattern: str
    apply: Callable[[str, StoredTensor], _Named]


def drop(pattern: str) -> Rule:
    return Rule(pattern, lambda name, tensor: [])


def rename(pattern: str, new: str) -> Rule:
    return Rule(pattern, lambda name, tensor: [(re.sub(pattern, new, name), tensor)])


def shift(pattern: str, amount: float) -> Rule:
    """For vectors that are stored that much lower than they are used."""
    return Rule(pattern, lambda name, tensor: [(name, replace(tensor, shift=tensor.shift + amount))])


def transpose(pattern: str) -> Rule:
    """For matrices that are stored with a row per input."""

    def apply(name: str, tensor: StoredTensor) -> _Named:
        return [(name, replace(tensor, shape=tensor.shape[::-1], transposed=not tensor.transposed))]

    return Rule(pattern, apply)


def halve(pattern: str, first: str, second: str) -> Rule:
    """For two matrices that are stored as one."""

    def apply(name: str, tensor: StoredTensor) -> _Named:
        _require(len(tensor.shape) == 2 and tensor.shape[0] % 2 == 0, tensor, "two equal matrices")
        return [(re.sub(pattern, new, name), half) for new, half in zip((first, second), tensor.split(2), strict=True)]

    return Rule(pattern, apply)


def separate(pattern: str, first: str, second: str, run: int = 1) -> Rule:
    """For two tensors whose rows take turns, that many at a time."""

    def apply(name: str, tensor: StoredTensor) -> _Named:
        _require(bool(tensor.shape) and tensor.shape[0] % (2 * run) == 0, tensor, f"pairs of {run} rows")
        half = replace(tensor, shape=(tensor.shape[0] // 2, *tensor.shape[1:]))
        picks = (Picked(tensor.shape[0], start, run, 2 * run) for start in (0, run))
        return [
            (re.sub(pattern, new, name), replace(half, picked=p)) for new, p in zip((first, second), picks, strict=True)
        ]

    return Rule(pattern, apply)


def split(pattern: str, each: str, parts: int | None = None) -> Rule:
    """Into that many equal parts, or else row by row. `each` has `{}` for a part's number."""

    def apply(name: str, tensor: StoredTensor) -> _Named:
        rows = tensor.shape[0] if tensor.shape else 0
        _require(0 < (count := parts or rows) <= MAX_EXPERTS and rows > 0 == rows % count, tensor, "equal parts")
        return _numbered(re.sub(pattern, each, name), tensor.split(count))

    return Rule(pattern, apply)


def unstack(pattern: str, each: str, vectors: bool = False) -> Rule:
    """For all experts' matrices or vectors in one tensor. `each` has `{}` for the expert's number."""

    def apply(name: str, tensor: StoredTensor) -> _Named:
        content = f"a {'vector' if vectors else 'matrix'} for each expert"
        _require(len(tensor.shape) == 3 - vectors and 0 < tensor.shape[0] <= MAX_EXPERTS, tensor, content)
        parts = [replace(part, shape=tensor.shape[1:]) for part in tensor.split(tensor.shape[0])]
        return _numbered(re.sub(pattern, each, name), parts)

    return Rule(pattern, apply)


def by_tap(pattern: str, each: str) -> Rule:
    """For a convolution of each channel alone: a vector for each tap, oldest first."""

    def apply(name: str, tensor: StoredTensor) -> _Named:
        _require(
            len(tensor.shape) == 3 and tensor.shape[1] == 1 and tensor.shape[2] <= 16, tensor, "each channel's taps"
        )
        channels, _, taps = tensor.shape
        views = [replace(tensor, shape=(channels,), picked=Picked(channels * taps, n, 1, taps)) for n in range(taps)]
        return _numbered(re.sub(pattern, each, name), views)

    return Rule(pattern, apply)


def repeat(pattern: str, width: int) -> Rule:
    """For a number that is used as a vector."""

    def apply(name: str, tensor: StoredTensor) -> _Named:
        _require(tensor.shape in ((), (1,)), tensor, "one number")
        return [(name, replace(tensor, shape=(width,), picked=Picked(1, 0, 1, 0)))]

    return Rule(pattern, apply)


def _numbered(name: str, parts: Sequence[StoredTensor]) -> _Named:
    return [(name.replace("{}", str(number)), part) for number, part in enumerate(parts)]


def _require(holds: bool, tensor: StoredTensor, content: str) -> None:
    if not holds:
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but it should hold {content}")


def apply_rules(tensors: Mapping[str, StoredTensor], rules: Sequence[Rule]) -> dict[str, StoredTensor]:
    named = list(tensors.items())
    for rule in rules:
        matches = re.compile(rule.pattern).search
        named = [new for old in named for new in (rule.apply(*old) if matches(old[0]) else [old])]
    found: dict[str, StoredTensor] = {}
    for name, tensor in named:
        if found.setdefault(name, tensor) is not tensor:
            raise CheckpointError(f"the checkpoint has {brief(name, 200)} twice: as {found[name]} and as {tensor}")
    return found
