"""Declares an option once, with its type, default, bounds and help. Its check and its flag both come from that."""

import os
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from hotloop.core import checks

_T = TypeVar("_T")


def option(
    default: _T, help: str, low: float = 0, high: float = 2**31 - 1, *, choices: Sequence[str] = (), metavar: str = ""
) -> _T:
    """Declares a field of an `Options` class. `low` and `high` bound a number, and `metavar` names a flag's value."""
    metadata = {"help": help, "bounds": (low, high), "choices": choices, "metavar": metavar}
    return field(default=default, metadata=metadata)


def declared(options: "type[Options]") -> list[Field[Any]]:
    """Lists the fields that users may set, which are those made by `option`."""
    return [each for each in fields(options) if each.metadata]


def value_type(declaration: Field[Any]) -> Any:
    """Returns the type of an option's value: `int` for `int | None`."""
    return get_args(declaration.type)[0] if isinstance(declaration.type, UnionType) else declaration.type


@dataclass(frozen=True)
class Options:
    """The base of a record of options. It checks each value against its declaration, and stores it as a plain type."""

    def __post_init__(self) -> None:
        for declaration in declared(type(self)):
            value = getattr(self, declaration.name)
            if value is not None or declaration.default is not None:
                object.__setattr__(self, declaration.name, _checked(declaration, value))


def _checked(declaration: Field[Any], value: object) -> object:
    name, kind = declaration.name, value_type(declaration)
    if choices := declaration.metadata["choices"]:
        return checks.choice(name, value, choices)
    if kind is str:
        return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if kind is bool:
        return checks.flag(name, value)
    if get_origin(kind) is dict:
        return checks.json_object(name, value)
    if kind in (int, float):
        check = checks.integer if kind is int else checks.number
        return check(name, value, *declaration.metadata["bounds"])
    return value
