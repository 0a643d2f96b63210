"""Gives a call with wrong arguments an `InputError`, and lets it pass arguments that only vLLM has a use for."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from hotloop.core.errors import InputError, brief

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
ANY: tuple[object, ...] = ()  # This stands for all values of an argument that cannot matter.


def unknown_argument(name: str, owner: str, known: list[str]) -> InputError:
    from difflib import get_close_matches

    nearest = get_close_matches(name, known, 1)
    remedy = f"did you mean {nearest[0]}?" if nearest else f"it takes {', '.join(known)}"
    return InputError(f"{brief(name)} is not an argument of {owner}; {remedy}", name)


def checked_call(owner: str, foreign: Mapping[str, tuple[object, ...]] | None = None) -> Callable[[_F], _F]:
    """Decorates a method. `foreign` has arguments that it lacks, each with the values that may be passed over."""

    def decorate(method: _F) -> _F:
        signature = inspect.signature(method)
        parameters = signature.parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

        @wraps(method)
        def call(*arguments: Any, **named: Any) -> Any:
            for name in named.keys() - parameters.keys():
                if foreign and name in foreign:
                    _check_neutral(name, named.pop(name), foreign[name])
                elif not takes_any:
                    raise unknown_argument(name, owner, list(parameters)[1:])
            try:
                return method(*arguments, **named)
            except TypeError:
                try:
                    signature.bind(*arguments, **named)
                except TypeError as error:
                    raise InputError(f"the arguments of {owner} are wrong: {error}") from None
                raise

        return cast(_F, call)

    return decorate


def checks_arguments(**foreign: tuple[object, ...]) -> Callable[[type[_T]], type[_T]]:
    """Applies `checked_call` to a dataclass. `foreign` has the fields that only vLLM's class has."""

    def decorate(record: type[_T]) -> type[_T]:
        record.__init__ = checked_call(record.__name__, foreign)(record.__init__)  # type: ignore[method-assign]
        return record

    return decorate


def _check_neutral(name: str, value: object, neutral: tuple[object, ...]) -> None:
    if neutral is not ANY and not any(type(value) is type(own) and value == own for own in (None, *neutral)):
        raise InputError(f"{name} of {brief(value)} is not supported; leave it out", name)
