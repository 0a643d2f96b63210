"""Parses tool calls that are written as JSON objects with a name and arguments."""

import json
from contextlib import suppress

from hotloop.chat.answer import NAME, AnswerReader
from hotloop.chat.formats.base import ToolFormat
from hotloop.chat.reader import SPACE, Reading


class JsonFormat(ToolFormat):
    """A format whose calls are JSON objects, one after another or in a list."""

    def read_calls(self, reader: AnswerReader, marker: str, offered_only: bool = False) -> Reading[bool]:
        start, before = reader.at, reader.calls
        listed = marker.endswith("[") or (marker and (yield from reader.take("[")))
        while (yield from self.read_call(reader, announced=bool(marker) and not offered_only)):
            start = reader.at
            yield from reader.take(",", ";")
        reader.at = start
        if reader.calls > before:
            if listed:
                yield from reader.take("]")
            if (closing := self.tail.strip().removeprefix("]")) in self.markers:
                yield from reader.take(closing)
            yield from reader.run_of(SPACE)
        return reader.calls > before

    def read_call(self, reader: AnswerReader, announced: bool) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": ...}`. Unless a marker announced it, it must name a tool that was offered.

        Arguments that follow the name are passed on as they come.
        """
        start, name, arguments, begun = reader.at, "", "", False
        more = yield from reader.take("{")
        while more:
            key = _string((yield from reader.json_value()))
            if not (key and (yield from reader.take(":"))):
                break
            if key == "name" and not name:
                name = _string((yield from reader.json_value()))
                if not NAME.fullmatch(name) or not (announced or name in reader.spec.schemas):
                    name = ""
                    break
            elif key in ("arguments", "parameters") and not (arguments or begun):
                if begun := bool(name) and (yield from reader.is_next("{")):
                    reader.emit("call", name)
                arguments = yield from reader.json_value(reader.emit_arguments if begun else None)
            else:
                yield from reader.json_value()
            more = yield from reader.take(",")
        closed = bool(name and (yield from reader.take("}")))
        if closed and not begun:
            reader.emit("call", name)
            reader.emit_arguments(arguments if arguments.startswith("{") else _string(arguments) or "{}")
        elif not begun:
            reader.at = start
        return begun or closed


def _string(value: str) -> str:
    """Returns what a JSON string says, and an empty string for any other value."""
    with suppress(ValueError):
        if value.startswith('"'):
            return str(json.loads(value)).encode().decode()  # which a lone surrogate fails
    return ""
