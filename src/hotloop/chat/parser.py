"""Splits an answer into reasoning, text and tool calls as it comes. The result never depends on where it was cut.

It reads like a parser of whole texts: wherever that would run out of characters, it yields until more have come.
"""

import json
import re
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from hotloop.chat.formats.headers import read_header
from hotloop.chat.formats.notations import END_FUNCTION, PARAMETER
from hotloop.chat.formats.translation import Translation
from hotloop.chat.parser_config import ParserConfig
from hotloop.chat.reader import SPACE, Reader, Reading
from hotloop.chat.tools import END, MISTRAL_ARGS, ToolFormat
from hotloop.structured_output.json_schema import Expected

Kind: TypeAlias = Literal["reasoning", "text", "call", "arguments"]

NAME = re.compile(r"[\w.:/-]*")
_NEWLINES = re.compile(r"\n*")


class Event(NamedTuple):
    kind: Kind
    text: str  # of a call, its name


class Parser:
    def __init__(self, style: ParserConfig) -> None:
        self._style, self._reader, self._calls = style, Reader(), 0
        self._events: list[tuple[Kind, list[str]]] = []
        self._last: Kind | None = None
        self._gap = ""  # goes before the next text, if that is of the last one's kind
        self._arguments = partial(self._emit, "arguments")
        self._reading = self._messages() if style.framing.headed else self._answer()

    def push(self, text: str, last: bool = False) -> list[Event]:
        self._reader.add(text, last)
        next(self._reading, None)
        events, self._events = self._events, []
        return [Event(kind, "".join(texts)) for kind, texts in events]

    def _emit(self, kind: Kind, text: str) -> None:
        self._calls += kind == "call"
        if not text or (kind in ("call", "arguments") and self._calls > 1 and not self._style.parallel):
            return
        if not (self._events and self._events[-1][0] == kind != "call"):
            self._events.append((kind, []))
        self._events[-1][1].append(self._gap + text if kind == self._last else text)
        self._last, self._gap = kind, ""

    def _answer(self) -> Reading[None]:
        style, reader = self._style, self._reader
        format, framing, shaped = style.format, style.framing, style.shaped
        strays = framing.markers if framing.recurs and not shaped else ()
        may_think = style.thinking == "maybe" or strays
        if style.thinking == "begun" or (may_think and (yield from reader.take(framing.open))):
            yield from self._thought()
            if self._calls:  # which ended the thought, so its own end may yet come
                strays = strays or (framing.close,)
        if format and format.bare:
            yield from self._json_calls(format, announced=False)
        markers = format.markers[:1] + (() if shaped else format.aliases) if format else ()
        if shaped and markers and not (yield from reader.is_next(markers[0])):
            markers = ()
        while found := (yield from reader.until(markers + strays, partial(self._emit, "text"), trim=True)):
            if (marker := found.lstrip()) in strays:
                self._emit("text", found.removesuffix(marker))
                if marker != framing.close and (yield from reader.take(framing.open.removeprefix(marker))):
                    yield from self._thought()
            elif not (yield from self._calls_after(marker)):
                self._emit("text", found)

    def _thought(self) -> Reading[None]:
        style, reader = self._style, self._reader
        # The families that have a notation of their own are known to call without ending their thought.
        calls = style.format.markers[:1] if style.format and style.format.notation != "json" else ()
        ends = (style.framing.close, *(() if style.guided else calls))
        yield from reader.run_of(SPACE)
        while found := (yield from reader.until(ends, partial(self._emit, "reasoning"), trim=True)):
            if found.lstrip() == ends[0] or (yield from self._calls_after(ends[1], known=True)):
                break
            self._emit("reasoning", found)
        yield from reader.run_of(_NEWLINES if style.shaped else SPACE)

    def _messages(self) -> Reading[None]:
        """Harmony's. Each has a header, which says whether it is reasoning, text or a call."""
        style, reader = self._style, self._reader
        ends, in_header = (END, *style.framing.stops), style.in_header
        while True:
            kind: Kind = "text"
            if in_header:
                header = yield from read_header(reader)
                name = header.recipient.removeprefix("functions.")
                is_tool = style.format and name and (name != header.recipient or name in style.names)
                if is_tool and NAME.fullmatch(name) and (yield from reader.is_next("{")):
                    self._emit("call", name)
                    yield from reader.json_value(self._arguments)
                    yield from reader.run_of(SPACE)
                else:
                    kind = "reasoning" if header.channel == "analysis" else "text"
                    self._gap = "\n\n" if header.whole else self._gap
                    self._emit(kind, header.recipient and f"to={header.recipient} ")
            verbatim = style.shaped and kind == "text" and (in_header or not (yield from reader.is_next(END)))
            markers = () if verbatim else (*style.framing.markers, *ends)
            if not (marker := (yield from reader.until(markers, partial(self._emit, kind)))):
                return
            reader.at -= 0 if marker in ends else len(marker)
            in_header = True

    def _calls_after(self, marker: str, known: bool = False) -> Reading[bool]:
        """Reads nothing unless there is a call; with `known`, of a tool that was offered."""
        style, reader, start = self._style, self._reader, self._reader.at
        format = style.format
        assert format
        if format.notation == "json":
            return (yield from self._json_calls(format, announced=True))
        announced, end = marker == format.markers[0], format.tail.strip()
        opened = not announced or (yield from reader.take(format.head.removeprefix(marker).strip()))
        name = (yield from reader.run_of(NAME)) if opened else ""
        if format.notation == "tags":
            begun = name and (yield from reader.take(">")) and (yield from reader.is_next(PARAMETER, END_FUNCTION, end))
        else:
            begun = name and (yield from reader.is_next("{"))
        if not (begun and (name in style.names or (announced and not known))):
            reader.at = start
            return False
        self._emit("call", name)
        translation, expected = Translation(reader, self._arguments), Expected.of(style.schemas.get(name, {}))
        if format.notation == "tags":
            yield from translation.tags(expected, end, lenient=not style.guided)
        else:
            yield from translation.literals(expected)
        yield from reader.take(end)
        yield from reader.run_of(SPACE)
        return True

    def _json_calls(self, format: ToolFormat, announced: bool) -> Reading[bool]:
        """Reads nothing unless there is a call."""
        reader = self._reader
        start, before = reader.at, self._calls
        listed = announced and (yield from reader.take("["))
        while (yield from self._object(announced)) or (format is MISTRAL_ARGS and (yield from self._named())):
            start = reader.at
            yield from reader.take(",", ";")
        reader.at = start
        if self._calls > before:
            if listed:
                yield from reader.take("]")
            if format.tail.strip() in format.markers:
                yield from reader.take(format.tail.strip())
            yield from reader.run_of(SPACE)
        return self._calls > before

    def _object(self, announced: bool) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`. Arguments that follow the name are passed on as they come."""
        reader = self._reader
        start, name, arguments, begun = reader.at, "", "", False
        more = yield from reader.take("{")
        while more:
            key = _string((yield from reader.json_value()))
            if not (key and (yield from reader.take(":"))):
                break
            if key == "name" and not name:
                name = _string((yield from reader.json_value()))
                if not NAME.fullmatch(name) or not (announced or name in self._style.names):
                    name = ""
                    break
            elif key in ("arguments", "parameters") and not (arguments or begun):
                if begun := bool(name) and (yield from reader.is_next("{")):
                    self._emit("call", name)
                arguments = yield from reader.json_value(self._arguments if begun else None)
            else:
                yield from reader.json_value()
            more = yield from reader.take(",")
        closed = bool(name and (yield from reader.take("}")))
        if closed and not begun:
            self._emit("call", name)
            self._emit("arguments", arguments if arguments.startswith("{") else _string(arguments) or "{}")
        elif not begun:
            reader.at = start
        return begun or closed

    def _named(self) -> Reading[bool]:
        """`name[ARGS]{...}`."""
        reader = self._reader
        yield from reader.run_of(SPACE)
        name = yield from reader.run_of(NAME)
        if name and (yield from reader.take("[CALL_ID]")):
            yield from reader.run_of(NAME)
        if not (name and (yield from reader.take("[ARGS]")) and (yield from reader.is_next("{"))):
            return False
        self._emit("call", name)
        yield from reader.json_value(self._arguments)
        return True


def _string(value: str) -> str:
    """What a JSON string says. Empty for anything else."""
    with suppress(ValueError):
        if value.startswith('"'):
            return str(json.loads(value)).encode().decode()  # which a lone surrogate fails
    return ""
