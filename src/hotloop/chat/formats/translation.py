"""Supports formats whose arguments are not JSON, and are translated to it as they come, with the schema's types.

Arguments that go wrong are closed, and what follows is left unread. Those that are cut short are left open, as JSON
ones would be, so that no client takes half of a command for the whole.
"""

import json
from contextlib import suppress
from typing import Any

from hotloop.chat.answer import NAME, AnswerReader, AnswerSpec
from hotloop.chat.formats.base import ToolFormat, as_json
from hotloop.chat.histories import Messages, Preambles, with_function
from hotloop.chat.reader import SPACE, Reading
from hotloop.config import RequestLimits
from hotloop.core.nesting import check_nesting
from hotloop.structured_output.schema import Expected, types_of

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # which is how templates write them


def typed(text: str, expected: Expected) -> str:
    """Returns JSON for the value that the text spells, or for the text itself if it is better taken as a string."""
    spelled, types = _PYTHON.get(text.strip(), text.strip()), expected.types
    with suppress(ValueError):
        check_nesting(spelled.encode(), RequestLimits.max_json_depth)
        value = json.loads(spelled, parse_constant=int)  # which NaN and Infinity fail
        fits = not isinstance(value, str) and types & types_of(value) and text not in expected.values
        if fits or "string" not in types:
            return spelled
    return as_json(text)


def as_object(arguments: object) -> dict[str, Any]:
    """Wraps arguments that are no object, such as those of a call that was cut short. Only JSON can spell those."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def emit_escaped(reader: AnswerReader, text: str) -> None:
    """Emits text as a part of a JSON string."""
    reader.emit_arguments(as_json(text)[1:-1])


def give_up(reader: AnswerReader, start: int, closing: str) -> None:
    """Ends arguments that went wrong or were cut short at `start`, from where nothing has been emitted."""
    reader.at = len(reader.text) if reader.starved else start
    reader.emit_arguments(reader.text[start:].rstrip() if reader.starved else closing)


class TranslatedFormat(ToolFormat):
    """A format that writes a tool's name and then its arguments in a notation of its own."""

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        for message in messages:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [
                    with_function(call, arguments=as_object(call["function"]["arguments"])) for call in calls
                ]
        return super().fit_history(messages, template, preambles)

    def marker_in_reasoning(self, spec: AnswerSpec) -> str:
        return self.markers[0] if spec.schemas and not spec.guided else ""

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        start, schemas, announced = reader.at, reader.spec.schemas, marker == self.markers[0]
        opened = not announced or (yield from reader.take(self.head.removeprefix(marker).strip()))
        name = (yield from reader.run_of(NAME)) if opened else ""
        is_allowed = name in schemas or (announced and not offered_only)
        if not (name and (yield from self.opens_arguments(reader)) and is_allowed):
            reader.at = start
            return False
        reader.emit("call", name)
        reader.starved = False
        yield from self.read_arguments(reader, Expected.of(schemas.get(name, {})))
        yield from reader.take(self.tail.strip())
        yield from reader.run_of(SPACE)
        return True

    def opens_arguments(self, reader: AnswerReader) -> Reading[bool]:
        """Reads what ends a tool's name, and returns whether arguments come next."""
        raise NotImplementedError

    def read_arguments(self, reader: AnswerReader, expected: Expected) -> Reading[None]:
        """Reads a call's arguments, and emits them as JSON."""
        raise NotImplementedError
