"""Turns arguments that are not spelled as JSON into JSON as they come, with the types that the tool's schema gives.

Arguments that go wrong are closed, and what follows is left unread. Those that are cut short are left open, as JSON
ones would be, so that no client takes half of a command for the whole.
"""

import json
import re
from contextlib import suppress

from hotloop.chat.formats.notations import BARE_KEY, END_FUNCTION, END_PARAMETER, PARAMETER, QUOTE, TAG_KEY, as_json
from hotloop.chat.reader import SPACE, Reader, Reading, Sink
from hotloop.config import RequestLimits
from hotloop.core.nesting import check_nesting
from hotloop.structured_output.json_schema import Expected, types_of

_BARE_VALUE = re.compile(r"[^<,{}\[\]]*")
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # which is how templates write them


def typed(text: str, expected: Expected) -> str:
    """As JSON: what the text spells, unless it is better taken as a string."""
    spelled, types = _PYTHON.get(text.strip(), text.strip()), expected.types
    with suppress(ValueError):
        check_nesting(spelled.encode(), RequestLimits.max_json_depth)
        value = json.loads(spelled, parse_constant=int)  # which NaN and Infinity fail
        fits = not isinstance(value, str) and types & types_of(value) and text not in expected.values
        if fits or "string" not in types:
            return spelled
    return as_json(text)


class Translation:
    def __init__(self, reader: Reader, sink: Sink) -> None:
        self._reader, self._sink = reader, sink
        reader.starved = False

    def _escaped(self, text: str) -> None:
        self._sink(as_json(text)[1:-1])

    def _give_up(self, start: int, closing: str) -> None:
        """Nothing from `start` on has been passed on."""
        reader = self._reader
        reader.at = len(reader.text) if reader.starved else start
        self._sink(reader.text[start:].rstrip() if reader.starved else closing)

    def tags(self, expected: Expected, end_call: str, lenient: bool) -> Reading[None]:
        """`<parameter=key>value</parameter>` up to `</function>`. Unless `lenient`, a grammar has been followed."""
        reader, separator = self._reader, ""
        self._sink("{")
        while not ((yield from reader.take(END_FUNCTION)) or (yield from reader.is_next(end_call))):
            start = reader.at
            key = (yield from reader.take(PARAMETER)) and (yield from reader.run_of(TAG_KEY))
            if not (key and (yield from reader.take(">"))):
                return self._give_up(start, "}")
            self._sink(f"{separator}{as_json(key)}: ")
            separator, inner = ", ", expected.inside(key)
            reader.at += (yield from reader.peek()) == "\n"
            if (types := inner.types) == {"string"}:
                self._sink('"')
                closed = yield from self._tag_value(self._escaped, end_call, lenient)
                self._sink('"' * closed)
            else:
                is_json = not lenient and types and "string" not in types  # whose own strings may hold any tag
                pieces = [(yield from reader.json_value())] if is_json else []
                closed = yield from self._tag_value(pieces.append, end_call, lenient)
                self._sink(typed("".join(pieces), inner) if closed else "".join(pieces))
            if not closed:
                return None
        self._sink("}")
        return None

    def _tag_value(self, sink: Sink, end_call: str, lenient: bool) -> Reading[bool]:
        """Nothing in a value is escaped, so a closing tag counts only if the right thing follows it."""
        reader, ends = self._reader, (END_PARAMETER, END_FUNCTION)[: 1 + lenient]
        while found := (yield from reader.until((*ends, *("\n" + end for end in ends)), sink)):
            if found.endswith(END_PARAMETER):
                if (yield from reader.is_next(PARAMETER, END_FUNCTION, end_call)) or reader.starved:
                    return True
            elif (yield from reader.is_next(end_call)):
                return True
            sink(found)
        return False

    def literals(self, expected: Expected) -> Reading[None]:
        """`{key:<|"|>text<|"|>,other:[1,true]}`."""
        yield from self._literal(expected, "", self._reader.at, "")

    def _literal(self, expected: Expected, before: str, start: int, closing: str) -> Reading[bool]:
        """`before` is what the text from `start` has come to. It is held back until a value is sure to follow."""
        reader = self._reader
        opening = yield from reader.take(QUOTE, "{", "[")
        if opening == QUOTE:
            self._sink(before)
            return (yield from self._quoted(expected))
        if opening and len(closing) < RequestLimits.max_json_depth:
            self._sink(before + opening)
            return (yield from self._members(expected, ("}" if opening == "{" else "]") + closing))
        if opening:
            text = ""
        elif (yield from reader.is_next('"')):
            text = typed((yield from reader.json_value()), Expected.of({}))
        elif text := (yield from reader.run_of(_BARE_VALUE)).strip():
            text = "null" if text in ("null", "None") else typed(text, expected)
        if not text or reader.starved:
            self._give_up(start, closing)
            return False
        self._sink(before + text)
        return True

    def _quoted(self, expected: Expected) -> Reading[bool]:
        if "string" in (types := expected.types) or not types:
            self._sink('"')
            closed = yield from self._reader.until((QUOTE,), self._escaped)
            self._sink('"' * bool(closed))
        else:
            pieces: list[str] = []
            closed = yield from self._reader.until((QUOTE,), pieces.append)
            self._sink(typed("".join(pieces), expected) if closed else "".join(pieces))
        return bool(closed)

    def _members(self, expected: Expected, closing: str) -> Reading[bool]:
        """Of an object or an array. `closing` has its bracket, and then those of all that it is in."""
        reader, count = self._reader, 0
        while True:
            start = reader.at
            separated = not count or (yield from reader.take(","))
            if (yield from reader.take(closing[0])):
                self._sink(closing[0])
                return True
            key = (yield from self._key()) if closing[0] == "}" else count
            if key is None or not separated:
                self._give_up(start, closing)
                return False
            before = ", " * bool(count) + (f"{as_json(key)}: " if isinstance(key, str) else "")
            if not (yield from self._literal(expected.inside(key), before, start, closing)):
                return False
            count += 1

    def _key(self) -> Reading[str | None]:
        reader, pieces = self._reader, list[str]()
        if quote := (yield from reader.take(QUOTE, '"')):
            yield from reader.until((quote,), pieces.append)
        else:
            yield from reader.run_of(SPACE)
            pieces.append((yield from reader.run_of(BARE_KEY)).rstrip())
        return "".join(pieces) if (quote or pieces[0]) and (yield from reader.take(":")) else None
