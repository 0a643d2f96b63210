"""Supports formats whose arguments are not JSON, and are translated to it as they come, with the schema's types.

Arguments that go wrong are closed, and what follows is left unread. Those that are cut short are left open, as JSON
ones would be, so that no client takes half of a command for the whole.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from hotloop.chat.answer import NAME, AnswerReader
from hotloop.chat.formats.base import ToolFormat, as_json
from hotloop.chat.histories import Messages, Preambles, with_function
from hotloop.chat.reader import SPACE, Reading
from hotloop.config import RequestLimits
from hotloop.core.nesting import check_nesting
from hotloop.structured_output.schema import Expected, types_of

# Reads a key and what parts it from its value. It returns None if no key comes next.
KeyReader: TypeAlias = Callable[[AnswerReader], Reading[str | None]]
# Reads a value, and returns whether it was whole. After the reader and what is expected, it takes the JSON that is held
# back until a value is sure to follow, the place where the text of that began, and the brackets that JSON still needs.
ValueReader: TypeAlias = Callable[[AnswerReader, Expected, str, int, str], Reading[bool]]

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


def read_members(
    reader: AnswerReader, expected: Expected, closing: str, end: str, read_key: KeyReader, read_value: ValueReader
) -> Reading[bool]:
    """Reads the members of an object or an array up to `end`, and returns whether they were whole.

    `closing` has its bracket in JSON, and then those of all that it is in.
    """
    count = 0
    while True:
        start = reader.at
        separated = not count or (yield from reader.take(","))
        if (yield from reader.take(end)):
            reader.emit_arguments(closing[0])
            return True
        key = (yield from read_key(reader)) if closing[0] == "}" else count
        if key is None or not separated:
            give_up(reader, start, closing)
            return False
        before = (", " if count else "") + (f"{as_json(key)}: " if isinstance(key, str) else "")
        if not (yield from read_value(reader, expected.inside(key), before, start, closing)):
            return False
        count += 1


class TranslatedFormat(ToolFormat):
    """A format that writes a tool's name and then its arguments in a notation of its own."""

    calls_end_reasoning = True

    def fit_history(self, messages: Messages, template: str, preambles: Preambles) -> Messages:
        for message in messages:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [
                    with_function(call, arguments=as_object(call["function"]["arguments"])) for call in calls
                ]
        return super().fit_history(messages, template, preambles)

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        announced = marker == self.markers[0]
        opening = self.head.removeprefix(marker).strip() if announced else ""
        if found := (yield from self.read_call(reader, opening, offered_only or not announced)):
            yield from reader.take(self.tail.strip())
            yield from reader.run_of(SPACE)
        return found

    def read_call(self, reader: AnswerReader, opening: str, offered_only: bool) -> Reading[bool]:
        """Reads and emits a call that has `opening` before its name. If none comes next, it reads nothing."""
        start, schemas = reader.at, reader.spec.schemas
        name = (yield from self.read_name(reader)) if not opening or (yield from reader.take(opening)) else ""
        if not (name and (yield from self.opens_arguments(reader)) and (name in schemas or not offered_only)):
            reader.at = start
            return False
        reader.emit("call", name)
        reader.starved = False
        yield from self.read_arguments(reader, Expected.of(schemas.get(name, {})))
        return True

    def read_name(self, reader: AnswerReader) -> Reading[str]:
        return reader.run_of(NAME)

    def opens_arguments(self, reader: AnswerReader) -> Reading[bool]:
        """Reads what ends a tool's name, and returns whether arguments come next."""
        raise NotImplementedError

    def read_arguments(self, reader: AnswerReader, expected: Expected) -> Reading[None]:
        """Reads a call's arguments, and emits them as JSON."""
        raise NotImplementedError
