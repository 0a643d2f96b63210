"""Splits an answer into reasoning, text and tool calls as it comes. The result never depends on where it was cut.

It reads like a parser of whole texts: wherever that would run out of characters, it yields until more have come.
"""

import json
import re
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from hotloop.text.stream import open_start
from hotloop.text.tools import END_THINK, MISTRAL_ARGS, THINK, ToolFormat

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Kind: TypeAlias = Literal["reasoning", "text", "call", "arguments"]

NAME = re.compile(r"[\w.:/-]*")
_SPACE, _NEWLINES = re.compile(r"\s*"), re.compile(r"\n*")


class Event(NamedTuple):
    kind: Kind
    text: str  # of a call, its name


@dataclass(frozen=True)
class Style:
    """What an answer may hold besides text."""

    thinking: Literal["never", "maybe", "begun"] = "never"
    format: ToolFormat | None = None
    names: frozenset[str] = frozenset()
    parallel: bool = True
    shaped: bool = False  # whether a grammar decides its text, which must then be left exactly as it is


class Parser:
    def __init__(self, style: Style) -> None:
        self._style = style
        self._text, self._at, self._ended, self._calls = "", 0, False, 0
        self._events: list[Event] = []
        self._reading = self._answer()

    def push(self, text: str, last: bool = False) -> list[Event]:
        self._text += text
        self._ended = last
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _emit(self, kind: Kind, text: str) -> None:
        self._calls += kind == "call"
        if not text or (kind in ("call", "arguments") and self._calls > 1 and not self._style.parallel):
            return
        if self._events and self._events[-1].kind == kind != "call":
            text = self._events.pop().text + text
        self._events.append(Event(kind, text))

    def _answer(self) -> Reading[None]:
        thinking, format, shaped = self._style.thinking, self._style.format, self._style.shaped
        if thinking == "begun" or (thinking == "maybe" and (yield from self._take(THINK))):
            yield from self._run_of(_SPACE)
            yield from self._pass_on("reasoning", [END_THINK])
            yield from self._run_of(_NEWLINES if shaped else _SPACE)
        if format and format.bare:
            yield from self._some_calls(format, announced=False)
        markers = format.markers[:1] + (() if shaped else format.aliases) if format else ()
        if shaped and markers and not (yield from self._is_next(markers[0])):
            markers = ()
        while marker := (yield from self._pass_on("text", markers)):
            assert format
            if not (yield from self._some_calls(format, announced=True)):
                self._emit("text", marker)

    def _pass_on(self, kind: Kind, markers: Sequence[str]) -> Reading[str]:
        """Emits all up to a marker or the end. Returns the marker, with the white space before it."""
        while True:
            text = self._text[self._at :]
            found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
            start, marker = min(found or [(open_start(text, marker), "") for marker in markers] or [(0, "")])
            cut = len(text[:start].rstrip()) if found or (markers and not self._ended) else len(text)
            self._emit(kind, text[:cut])
            self._at += start + len(marker) if found else cut
            if found or self._ended:
                return text[cut : start + len(marker)] if found else ""
            yield

    def _some_calls(self, format: ToolFormat, announced: bool) -> Reading[bool]:
        """Reads nothing unless there is a call."""
        start, before = self._at, self._calls
        listed = announced and (yield from self._take("["))
        while (yield from self._object(announced)) or (format is MISTRAL_ARGS and (yield from self._named())):
            start = self._at
            _ = (yield from self._take(",")) or (yield from self._take(";"))
        self._at = start
        if self._calls > before:
            if listed:
                yield from self._take("]")
            if format.tail.strip() in format.markers:
                yield from self._take(format.tail.strip())
            yield from self._run_of(_SPACE)
        return self._calls > before

    def _object(self, announced: bool) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`. Arguments that follow the name are passed on as they come."""
        start, name, arguments, begun = self._at, "", "", False
        more = yield from self._take("{")
        while more:
            key = _string((yield from self._value()))
            if not (key and (yield from self._take(":"))):
                break
            if key == "name" and not name:
                name = _string((yield from self._value()))
                if not NAME.fullmatch(name) or not (announced or name in self._style.names):
                    name = ""
                    break
            elif key in ("arguments", "parameters") and not (arguments or begun):
                if begun := bool(name) and (yield from self._is_next("{")):
                    self._emit("call", name)
                arguments = yield from self._value(passed_on=begun)
            else:
                yield from self._value()
            more = yield from self._take(",")
        closed = bool(name) and (yield from self._take("}"))
        if closed and not begun:
            self._emit("call", name)
            self._emit("arguments", arguments if arguments.startswith("{") else _string(arguments) or "{}")
        elif not begun:
            self._at = start
        return begun or closed

    def _named(self) -> Reading[bool]:
        """`name[ARGS]{...}`."""
        yield from self._run_of(_SPACE)
        name = yield from self._run_of(NAME)
        if name and (yield from self._take("[CALL_ID]")):
            yield from self._run_of(NAME)
        if not (name and (yield from self._take("[ARGS]")) and (yield from self._is_next("{"))):
            return False
        self._emit("call", name)
        yield from self._value(passed_on=True)
        return True

    def _value(self, passed_on: bool = False) -> Reading[str]:
        """The extent of a JSON value. It also ends at a tag, in case the model forgot a bracket."""
        yield from self._run_of(_SPACE)
        start, depth, quoted, escaped = self._at, 0, False, False
        while True:
            while self._at == len(self._text) and not self._ended:
                yield
            character = self._text[self._at : self._at + 1]
            if not character or (not quoted and character in ("<" if depth else "<,:]}")):
                break
            self._at += 1
            if passed_on:
                self._emit("arguments", character)
            if not quoted:
                depth += (character in "[{") - (character in "]}")
            quoted ^= character == '"' and not escaped
            escaped = quoted and character == "\\" and not escaped
            if not (depth or quoted) and character in '"]}':
                break
        return self._text[start : self._at]

    def _take(self, literal: str) -> Reading[bool]:
        """With any white space before it, or else nothing."""
        start = self._at
        yield from self._run_of(_SPACE)
        while (next_ := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(next_):
                self._at = start
                return False
            yield
        self._at += len(literal)
        return True

    def _is_next(self, literal: str) -> Reading[bool]:
        start = self._at
        found = yield from self._take(literal)
        self._at = start
        return found

    def _run_of(self, characters: re.Pattern[str]) -> Reading[str]:
        start = self._at
        while found := characters.match(self._text, self._at):
            self._at = found.end()
            if self._at < len(self._text) or self._ended:
                break
            yield
        return self._text[start : self._at]


def _string(value: str) -> str:
    """What a JSON string says. Empty for anything else."""
    with suppress(ValueError):
        if value.startswith('"'):
            return str(json.loads(value)).encode().decode()  # which a lone surrogate fails
    return ""
