"""Makes flags of hotloop's own options, which also take the values that vLLM and llama-server give the same names."""

import re
from argparse import ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable, Sequence
from dataclasses import Field
from functools import partial
from pathlib import Path
from typing import Any, get_origin

from hotloop.compat.rules import Flag, sets, works
from hotloop.compat.values import decoded, integer, json_object, number
from hotloop.config import QUANTIZATIONS
from hotloop.core.errors import brief
from hotloop.core.options import value_type

_READERS: dict[Any, Callable[[str], Any]] = {int: integer, float: number, dict: json_object, Path: Path}
_METAVARS = {int: "N", float: "X", dict: "JSON", Path: "FILE"}
# The other tools ask for the default with these values.
_DEFAULTS = {
    "max_model_len": ("auto", "-1"),
    "threads": ("-1",),
    "seed": ("-1",),
    "quantization": ("gguf",),
    "thinking_token_budget": ("-1",),
}


def _quantization(value: str) -> str:
    if value not in QUANTIZATIONS:
        remedy = "give a checkpoint that is not quantised, or a GGUF file"
        raise ValueError(f"must be one of {', '.join(QUANTIZATIONS)}, not {brief(value)}; {remedy}")
    return value


def _kv_cache_dtype(value: str) -> str:
    if value.startswith("fp8"):
        raise ValueError(f"cannot be {brief(value)}; the 8-bit format here is int8")
    return "float16" if value == "bfloat16" else value


def _device(value: str) -> str:
    if "," in value:
        raise ValueError("names one device; to use several GPUs, add --tensor-parallel-size")
    return "cpu" if value == "none" else re.sub(r"^CUDA(?=\d+$)", "cuda:", value)


def _host(value: str) -> str:
    if "," in value or value.endswith(".sock"):
        raise ValueError("takes one TCP address, not a list or a Unix socket; 0.0.0.0 is every interface")
    return value


_RESPELLINGS = {"quantization": _quantization, "kv_cache_dtype": _kv_cache_dtype, "device": _device, "host": _host}


def from_python(declaration: Field[Any], value: Any) -> Any:
    """Returns a keyword argument in hotloop's spelling, or None for the default. The option checks it later."""
    if isinstance(value, int | str) and value in map(decoded, _DEFAULTS.get(declaration.name, ())):
        return None
    respell = _RESPELLINGS.get(declaration.name)
    return respell(value) if respell and isinstance(value, str) else value


def from_text(declaration: Field[Any], value: Any) -> Any:
    """Returns the value of a flag. A switch, a list and a JSON object from dotted flags are already read."""
    kind = value_type(declaration)
    if kind == Sequence[str]:
        return _strings(value) if declaration.name == "allowed_origins" else value
    if not isinstance(value, str):
        return value
    if (value == "None" and declaration.default is None and kind is not Path) or (
        value.lower() in _DEFAULTS.get(declaration.name, ())
    ):
        return None
    return from_python(declaration, _READERS.get(get_origin(kind) or kind, str)(value))


def _strings(values: list[str]) -> list[str]:
    """Unpacks each value that is a JSON list, as vLLM's are."""
    lists = [decoded(value) if value.lstrip().startswith("[") else [value] for value in values]
    if not all(isinstance(each, list) and all(isinstance(item, str) for item in each) for each in lists):
        raise ValueError('needs plain values, or a JSON list of strings such as ["*"]')
    return [item for each in lists for item in each]


def flag_name(declaration: Field[Any]) -> str:
    return "--" + declaration.name.replace("_", "-")


def own_flag(declaration: Field[Any], read: Callable[[Field[Any], Any], Any] = from_text) -> Flag:
    kind = value_type(declaration)
    row = works("", "", sets(declaration.name, partial(read, declaration)))
    return Flag((flag_name(declaration),), row, "" if kind is bool else "X..." if kind == Sequence[str] else "X")


def argparse_keywords(declaration: Field[Any]) -> dict[str, Any]:
    """Returns the keywords of `add_argument` for an option. A flag that is left out parses as None."""

    def read(text: str) -> Any:
        try:
            return from_text(declaration, text)
        except ValueError as error:
            raise ArgumentTypeError(f"it {error}") from None

    kind, default, details = value_type(declaration), declaration.default, declaration.metadata
    metavar = details["metavar"] or "|".join(details["choices"]) or _METAVARS.get(get_origin(kind) or kind, "NAME")
    keywords: dict[str, Any] = {"type": read, "metavar": metavar}
    if kind is bool:
        keywords, default = {"action": BooleanOptionalAction}, "on" if default else "off"
    elif kind == Sequence[str]:
        keywords = {"nargs": "+", "action": "extend", "metavar": metavar}
    return keywords | {"help": f"{details['help']}; default: {default}" if default else details["help"]}
