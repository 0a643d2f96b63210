"""Runs a chat template's source as transformers would, in Jinja's sandbox, which keeps it from files and modules."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hotloop.core.errors import CheckpointError, InputError, RejectionError, reason


def render(source: str, context: Mapping[str, Any], max_chars: int | None = None) -> str:
    """Returns a template's output, which is cut off as soon as it has more than `max_chars` characters."""
    pieces, length = [], 0
    try:
        for piece in _compile(source).generate(context):
            pieces.append(piece)
            length += len(piece)
            if max_chars is not None and length > max_chars:
                return "".join(pieces)[: max_chars + 1]
    except TemplateSyntaxError as error:
        raise CheckpointError(f"line {error.lineno}: {reason(error)}") from error
    except MemoryError:
        raise InputError("the chat template ran out of memory", "messages") from None
    except Exception as error:  # a template is a program, and can fail as any program can
        raise RejectionError(f"the chat template rejected these messages: {reason(error)}", "messages") from error
    return "".join(pieces)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _reject(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own `tojson`, which escapes for HTML in a way that no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compile(source: str) -> Template:
    extensions: list[str | type[Extension]] = ["jinja2.ext.loopcontrols", _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_reject, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    return environment.from_string(source)
