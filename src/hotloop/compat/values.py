"""Reads an option's value, which is text on a command line and may be a Python object in a call.

A wrong value raises `ValueError` with the rest of a sentence that starts with the flag's name.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

from hotloop.core.errors import brief, reason

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgt])", re.IGNORECASE)
_TRUTHS = dict.fromkeys(("true", "on", "yes", "enabled", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "off", "no", "disabled", "0"), False)


def integer(value: Any) -> int:
    """Reads a whole number. As in vLLM, `8k` is 8,000 and `8K` is 8,192."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str):
        if size := _SIZE.fullmatch(value.strip()):
            whole, _, fraction = size[1].partition(".")
            unit: int = (1000 if size[2].islower() else 1024) ** ("kmgt".index(size[2].lower()) + 1)
            return int(whole + fraction) * unit // int("1" + "0" * len(fraction))
        with suppress(ValueError):
            return int(value)
    raise ValueError(f"needs a whole number, not {brief(value)}")


def number(value: Any) -> float:
    with suppress(ValueError, TypeError, OverflowError):
        return float(value)
    raise ValueError(f"needs a number, not {brief(value)}")


def truth(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in _TRUTHS:
        raise ValueError(f"needs true or false, not {brief(value)}")
    return _TRUTHS[word]


def json_object(value: Any) -> dict[str, Any]:
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"needs a JSON object: {reason(error)}") from None
    if not isinstance(found, Mapping):
        raise ValueError("needs a JSON object")
    return dict(found)


def decoded(value: Any) -> Any:
    """Returns what a text means as JSON, or else the value as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def comma_separated(text: str) -> list[str]:
    """Splits one of llama-server's lists, in which quotes protect a comma."""
    import csv

    return [item.strip() for row in csv.reader(text.splitlines()) for item in row if item.strip()]
