"""Divides a test's variants between `make test` and `make test-long`."""

import pytest
from conftest import TARGETS


def quick(values, *chosen):
    """All of the values as parameters, of which only the chosen are in `make test`."""
    assert all(value in values for value in chosen)
    return [value if value in chosen else pytest.param(value, marks=pytest.mark.long) for value in values]


def is_slow(target):
    """Spelling out dot products makes kernels several times slower, to compile and to run."""
    return target != TARGETS[0] and target.name.endswith(("portable", "emulated"))


def on_targets(name, values, *everywhere):
    """Each value on each `device`. The slow targets have only the values of `everywhere` in `make test`."""
    cases = [
        pytest.param(
            target,
            value,
            id=f"{target.name}-{value}",
            marks=[pytest.mark.long] * (is_slow(target) and value not in everywhere),
        )
        for target in TARGETS
        for value in values
    ]
    return pytest.mark.parametrize(("device", name), cases, indirect=["device"])
