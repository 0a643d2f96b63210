"""Divides a test's variants between `make test` and `make test-long`."""

import pytest

from support.targets import TARGETS


def quick(values, *chosen):
    """All of the values as parameters, of which only the chosen are in `make test`."""
    assert all(value in values for value in chosen)
    return [value if value in chosen else pytest.param(value, marks=pytest.mark.long) for value in values]


def _is_slow(target):
    """Spelling out dot products makes kernels several times slower, to compile and to run."""
    return target != TARGETS[0] and target.name.endswith(("portable", "emulated"))


def with_targets(values, *everywhere):
    """Each target with each value. The slow targets have only the values of `everywhere` in `make test`."""
    return [
        pytest.param(
            target,
            value,
            id=f"{target.name}-{value}",
            marks=[pytest.mark.long] * (_is_slow(target) and value not in everywhere),
        )
        for target in TARGETS
        for value in values
    ]


def on_targets(name, values, *everywhere):
    """The same, for a test that takes the target as an open `device`."""
    return pytest.mark.parametrize(("device", name), with_targets(values, *everywhere), indirect=["device"])
