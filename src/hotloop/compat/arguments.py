"""Turns the keyword arguments of `LLM` into options. They may be hotloop's own, or those of vLLM's `LLM`."""

import re
from typing import Any

from hotloop.compat.own_options import from_python, own_flag
from hotloop.compat.rules import (
    ENVIRONMENT,
    Argument,
    Flag,
    Settings,
    flags_of,
    merge,
    report_ignored,
    suggestion,
    translate,
)
from hotloop.config import EngineOptions
from hotloop.core.errors import InputError, brief
from hotloop.core.options import declared


def engine_options(**options: Any) -> EngineOptions:
    """Checks the keyword arguments of `LLM`, and gives one notice for those of vLLM that have no effect here."""
    own = {declaration.name: own_flag(declaration, from_python) for declaration in declared(EngineOptions)}
    flags = own if options.keys() <= own.keys() else vllm_keywords() | own
    for name in options:
        if name not in flags:
            raise InputError(f"{brief(name)} is not an option{suggestion(name, flags)}", name)
    try:
        outcomes = translate(Argument(name, flags[name], value) for name, value in options.items())
    except InputError as error:  # The tables' remedies name flags.
        message = re.sub(r"(?<=[ `])--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise InputError(message, error.param) from None
    settings, ignored = merge((name, _for_engine(name, outcome, own)) for name, outcome in outcomes)
    checked = EngineOptions(**settings)
    report_ignored(ignored)
    return checked


def vllm_keywords() -> dict[str, Flag]:
    """Returns the keywords of vLLM's `LLM` and `EngineArgs`, apart from the model."""
    from hotloop.compat.vllm_engine import KEYWORD_ROWS, ROWS

    return {flag.keyword: flag for flag in flags_of(*ROWS, *KEYWORD_ROWS) if flag.keyword != "model"}


def _for_engine(name: str, settings: Settings | None, own: dict[str, Flag]) -> Settings | None:
    """Refuses or ignores a keyword whose settings only a server has."""
    if not settings or settings.keys() <= own.keys():
        return settings
    if ENVIRONMENT in settings:  # One engine must not change them for the whole program.
        variable = next(iter(settings[ENVIRONMENT]))
        raise InputError(f"{name} is not supported: set the variable {variable} before Python starts", name)
    if "replicas" in settings:
        raise InputError(f"{name} is not supported with this value: use `hotloop serve --replicas`", name)
    return None
