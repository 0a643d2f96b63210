"""Reads the YAML file of `--config`, whose keys are flags, as the words of a command line."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from hotloop.compat.values import truth
from hotloop.core.errors import InputError, brief, reason

# Any other flag with no value has its default, but a key that failed to arrive must not leave the server open.
_EMPTY = {"--api-key": "", "--api-key-file": "", "--allowed-origins": "[]"}


def config_words(path: str, is_switch: Callable[[str], bool]) -> list[str]:
    """Returns a word of the form `--flag=value` for each value in the file, and a flag alone for each switch."""
    where = f"--config {brief(path, 300)}"
    try:
        data = Path(path).read_bytes()
        # A value stays as it was typed, since YAML would read a key of 0123 as 83, and a revision of 1.10 as 1.1.
        typed, texts = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a secret.
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where} is not valid YAML{line}: {error.problem}", "config") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"cannot read {where}: {reason(error)}", "config") from None
    if not isinstance(typed, dict):
        raise InputError(f"{where} must hold lines such as `port: 8000`", "config")
    words = []
    for key, value in typed.items():
        flag = "--" + str(key).removeprefix("--").replace("_", "-") if "." not in str(key) else f"--{key}"
        try:
            words += _words(flag, value, texts.get(key, value), is_switch(flag))
        except (ValueError, TypeError) as error:
            raise InputError(f"in {where}, {brief(key)} {reason(error)}", "config") from None
    return words


def _words(flag: str, value: Any, text: Any, is_switch: bool) -> list[str]:
    if flag == "--config":
        raise ValueError("cannot name another file")
    if value in (None, []):
        return [f"{flag}={_EMPTY[flag]}"] if flag in _EMPTY else []
    if is_switch:
        return [flag if truth(value) else f"--no-{flag[2:]}"]
    if isinstance(value, dict):
        return [f"{flag}={json.dumps(value, default=str)}"]
    if not isinstance(value, list):
        return [f"{flag}={text}"]
    if any(isinstance(item, list | dict) for item in value):
        return [f"{flag}={json.dumps(value, default=str)}"]
    return [f"{flag}={item}" for item in text]
