"""Reads llama-server's LLAMA_ARG_* variables, which its containers are configured with."""

from collections.abc import Collection, Mapping

from hotloop.compat.rules import VARIABLE_PREFIX, Argument, Flag, ignored
from hotloop.compat.values import truth
from hotloop.core.errors import InputError

# These are read for any command line, so that a server is never left with less protection than it had.
_PROTECTIONS = "LLAMA_ARG_API_KEY_FILE", "LLAMA_ARG_SSL_CERT_FILE", "LLAMA_ARG_SSL_KEY_FILE"


def variable_arguments(variables: Mapping[str, str], flags: Collection[Flag], read_all: bool) -> list[Argument]:
    """Returns an argument for each variable. One that is unknown, or is not to be read, becomes an ignored flag."""
    positive = {flag.variable: flag for flag in flags if flag.variable}
    negative = {
        flag.variable.replace(VARIABLE_PREFIX, VARIABLE_PREFIX + "NO_"): flag for flag in flags if not flag.arity
    }
    arguments = []
    for name in sorted(variables, key=lambda name: (name in negative, name)):
        flag, text = positive.get(name) or negative.get(name), variables[name]
        if flag is None or not (read_all or name in _PROTECTIONS):
            arguments.append(Argument(name, Flag((f"--{name}",), ignored("", "")), True))
        elif name not in positive:  # As in llama-server, any value turns the switch off.
            arguments.append(Argument(name, flag, False))
        elif text or name in (*_PROTECTIONS, "LLAMA_ARG_HOST", "LLAMA_ARG_CORS_ORIGINS"):
            try:
                arguments.append(Argument(name, flag, text if flag.arity else truth(text)))
            except ValueError as error:
                raise InputError(f"{name} {error}", flag.keyword) from None
    return arguments
