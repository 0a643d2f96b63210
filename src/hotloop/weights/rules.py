"""Rules that turn a checkpoint's tensors, however they were saved, into those that a model's graph names.

A rule applies to each tensor whose name matches its pattern, and the next rule sees what it made.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from hotloop.core.errors import CheckpointError, brief
from hotloop.weights.tensors import StoredTensor

MOST_LAYERS = MOST_EXPERTS = 1024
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


def unstack(pattern: str, each: str) -> Rule:
    """For all experts' matrices in one tensor. `each` has `{}` for the expert's number."""

    def apply(name: str, tensor: StoredTensor) -> _Named:
        _require(len(tensor.shape) == 3 and 0 < tensor.shape[0] <= MOST_EXPERTS, tensor, "a matrix for each expert")
        new, parts = re.sub(pattern, each, name), tensor.split(tensor.shape[0])
        return [(new.replace("{}", str(n)), replace(part, shape=tensor.shape[1:])) for n, part in enumerate(parts)]

    return Rule(pattern, apply)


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
