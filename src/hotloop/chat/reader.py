"""Reads a text that is still arriving, with generators that yield while more text could change their result."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

from hotloop.tokenizer.detokenizer import open_start

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

SPACE, NEWLINES = re.compile(r"\s*"), re.compile(r"\n*")


class Reader:
    """A position in a growing text.

    Call its reading methods with `yield from`, and resume the caller after each `add`.
    """

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False
        self.starved = False  # whether the text has ended in the midst of something that was looked for

    def add(self, text: str, last: bool) -> None:
        whole, self.text = self.text, ""
        whole += text  # A string with no other reference grows in place, which keeps a long answer linear.
        self.text, self.ended = whole, last

    def until(self, markers: tuple[str, ...], sink: Sink, trim: bool = False) -> Reading[str]:
        """Gives `sink` the text up to a marker or the end, and returns the marker.

        With `trim`, the white space before the marker is returned with it, instead of being passed on.
        """
        searched = self.at
        while True:
            start, marker = self._find(markers, searched)
            cut = start
            if trim and markers and (marker or not self.ended):
                solid = len(self.text[searched:start].rstrip())
                cut = searched + solid if solid else self.at
            sink(self.text[self.at : cut])
            self.at, searched = start + len(marker) if marker else cut, start
            if marker or self.ended:
                self.starved |= not marker
                return self.text[cut : self.at]
            yield

    def _find(self, markers: tuple[str, ...], start: int) -> tuple[int, str]:
        """Returns the position of the first marker and that marker, or else the position from which one could come."""
        if markers and (found := _any_of(markers).search(self.text, start)):
            return found.start(), found[0]
        if self.ended or not markers:
            return len(self.text), ""
        start = max(start, len(self.text) - max(map(len, markers)))
        return start + min(open_start(self.text[start:], marker) for marker in markers), ""

    def json_value(self, sink: Sink | None = None) -> Reading[str]:
        """Reads one JSON value without checking it. It also ends at a tag, in case the model forgot a bracket."""
        yield from self.run_of(SPACE)
        start, depth, quoted, escaped = self.at, 0, False, False
        while character := (yield from self.peek()):
            if not quoted and character in ("<" if depth else "<,:]}"):
                break
            self.at += 1
            if sink:
                sink(character)
            if not quoted:
                depth += (character in "[{") - (character in "]}")
            quoted ^= character == '"' and not escaped
            escaped = quoted and character == "\\" and not escaped
            if not (depth or quoted) and character in '"]}':
                break
        return self.text[start : self.at]

    def peek(self) -> Reading[str]:
        """Returns the next character, if there is one."""
        while self.at == len(self.text) and not self.ended:
            yield
        self.starved |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def take(self, *literals: str) -> Reading[str]:
        """Reads one of the literals, with any white space before it. If none is next, it reads nothing."""
        start = self.at
        yield from self.run_of(SPACE)
        for literal in literals:
            while (next_ := self.text[self.at : self.at + len(literal)]) != literal and literal.startswith(next_):
                if self.ended:
                    self.starved = True
                    break
                yield
            if next_ == literal:
                self.at += len(literal)
                return literal
        self.at = start
        return ""

    def is_next(self, *literals: str) -> Reading[bool]:
        start = self.at
        found = yield from self.take(*literals)
        self.at = start
        return bool(found)

    def run_of(self, characters: re.Pattern[str]) -> Reading[str]:
        start = self.at
        while self._skip(characters) == len(self.text) and not self.ended:
            yield
        self.starved |= self.at == len(self.text)
        return self.text[start : self.at]

    def _skip(self, characters: re.Pattern[str]) -> int:
        """Moves past a run of the characters.

        It is a method of its own so that no match holds on to the text while `run_of` waits.
        """
        if found := characters.match(self.text, self.at):
            self.at = found.end()
        return self.at


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
