"""Checks the values that users pass. A check raises `InputError`, or returns the value as a plain Python type."""

import json
import math
from collections.abc import Collection, Sized
from numbers import Integral, Real
from typing import Any

from hotloop.core.errors import InputError, brief, reason


def integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}, not {brief(value)}", name)
    return int(value)


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """Accepts a real number in [low, high], or in (low, high] with `above`."""
    try:
        result = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        result = math.nan
    if not low <= result <= high or (above and result == low):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a number {bounds}, not {brief(value)}", name)
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {brief(value)}", name)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {brief(value)}", name)
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}", name)
    return value


def json_object(name: str, value: object) -> dict[str, Any]:
    """Returns a copy of a dict that holds only what JSON can."""
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object, not {brief(value)}", name)
    try:
        return dict(json.loads(json.dumps(value, ensure_ascii=False).encode()))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} must hold only what JSON can: {reason(error)}", name) from None


def length(name: str, values: Sized, limit: int) -> None:
    if len(values) > limit:
        raise InputError(f"{name} holds {len(values)} entries, and the limit is {limit}", name)


def token_ids(name: str, values: Collection[Any], vocabulary: int) -> list[int]:
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) < vocabulary:
        return list(values)  # the usual case, at native speed
    ids = []
    for value in values:
        if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < vocabulary:
            raise InputError(f"{name} holds {brief(value)}, but token ids run from 0 to {vocabulary - 1}", name)
        ids.append(int(value))
    return ids
