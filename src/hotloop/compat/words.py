"""Reads the words of a command line as vLLM does: with underscores, `--flag=value` and dotted keys of JSON objects."""

import re
from typing import Any

from hotloop.compat.values import decoded, integer
from hotloop.core.errors import InputError, brief

_FLAG = re.compile(r"(--?[A-Za-z][^\s=]*)(?:=(.*))?", re.DOTALL)


def split_flag(word: str) -> tuple[str, str | None] | None:
    """Returns a flag's name, with any dotted keys, and the value that is attached to it. A value gives None."""
    if level := re.fullmatch(r"-O(\d)", word):
        return "-O", level[1]
    if not (match := _FLAG.fullmatch(word)):
        return None
    name, dot, keys = match[1].partition(".")
    return name.replace("_", "-") + dot + keys, match[2]


def set_key(target: dict[str, Any], flag: str, text: str) -> None:
    """Stores the value of a flag such as `--name.a.b` under its keys. With a `+` at its end, it extends a list."""
    *parents, last = flag.split(".")[1:]
    for key in parents:
        if not isinstance(target := target.setdefault(key, {}), dict):
            raise InputError(f"{brief(flag)} sets a key of a value that is not a JSON object")
    if last.endswith("+"):
        earlier = target.get(last[:-1])
        target[last[:-1]] = (earlier if isinstance(earlier, list) else []) + text.split(",")
        return
    try:
        target[last] = integer(text)
    except ValueError:
        target[last] = {"True": True, "False": False}.get(text, decoded(text))
