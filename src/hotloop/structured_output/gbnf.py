"""Parses GBNF, the grammar format of llama.cpp."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from hotloop.core.errors import InputError, brief

LAST_CHARACTER = 0x10FFFF
_SPACE = re.compile(r"(?:\s+|#[^\r\n]*)*+")
_NAME = re.compile(r"[a-zA-Z0-9_-]++")
_HEAD = re.compile(rf"({_NAME.pattern})\s*::=")
_REPEAT = re.compile(r"[*+?]|\{\s*(\d{1,9})\s*(,\s*(\d{0,9})\s*)?\}")
_CHARACTER = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn]|[^a-zA-Z0-9])|[^\\]")
_COUNTS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}


@dataclass(eq=False)
class Expression:
    """A part of a grammar. A rule has its body as its one part, so expressions may form cycles."""

    kind: Literal["class", "sequence", "choice", "repeat", "rule"]
    parts: list["Expression"] = field(default_factory=list)
    ranges: list[tuple[int, int]] = field(default_factory=list)  # of code points, in a class
    least: int = 1
    most: float = 1


def is_gbnf(text: str) -> bool:
    """Returns whether the first rule is written with `::=`, which Lark does not have."""
    return bool(re.match(r'(?:\s+|#[^\n]*)*+[^:"/]*::=', text))


def parse(text: str) -> Expression:
    """Returns the rule `root`. Raises `InputError` with the line of a mistake."""
    return _Parser(text).grammar()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._rules: dict[str, Expression] = {}

    def grammar(self) -> Expression:
        while self._next():
            if not (head := self._take(_HEAD)):
                raise self._error("a rule such as name ::= ...")
            self._rule(head[1]).parts = [self._choice()]
        self._rule("root")
        for name, rule in self._rules.items():
            if not rule.parts:
                raise InputError(f"it has no rule {brief(name)}; define it with ::=")
        return self._rules["root"]

    def _rule(self, name: str) -> Expression:
        return self._rules.setdefault(name, Expression("rule"))

    def _error(self, expected: str) -> InputError:
        line, rest = self._text.count("\n", 0, self._at) + 1, self._text[self._at : self._at + 20]
        return InputError(f"line {line} has {brief(rest) if rest else 'nothing more'} where it needs {expected}")

    def _take(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        if found := regex.match(self._text, self._at):
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _next(self) -> str:
        self._take(_SPACE)
        return self._text[self._at : self._at + 1]

    def _choice(self) -> Expression:
        options = [self._sequence()]
        while self._skip("|"):
            options.append(self._sequence())
        return Expression("choice", options) if options[1:] else options[0]

    def _sequence(self) -> Expression:
        parts = []
        while self._next() not in ("", "|", ")") and not _HEAD.match(self._text, self._at):
            parts.append(self._atom())
            while self._next() and (found := self._take(_REPEAT)):
                least, most = _COUNTS.get(found[0]) or (
                    int(found[1]),
                    float(found[3] or "inf" if found[2] else found[1]),
                )
                if least > most:
                    self._at = found.start()
                    raise self._error("the smaller count first")
                parts[-1] = Expression("repeat", [parts[-1]], least=least, most=most)
        return parts[0] if len(parts) == 1 else Expression("sequence", parts)

    def _atom(self) -> Expression:
        if self._skip('"'):
            points = []
            while not self._skip('"'):
                points.append(self._character('a closing "'))
            return Expression("sequence", [Expression("class", ranges=[(point, point)]) for point in points])
        if self._skip("["):
            return self._class()
        if self._skip("."):
            return Expression("class", ranges=[(0, LAST_CHARACTER)])
        if self._skip("("):
            inner = self._choice()
            if not self._skip(")"):
                raise self._error("a closing )")
            return inner
        if name := self._take(_NAME):
            return self._rule(name[0])
        if self._text.startswith(("<", "!<"), self._at):
            raise self._error("text in double quotes, since a grammar cannot name tokens")
        raise self._error("text in double quotes, a [class], a (group) or a rule's name")

    def _class(self) -> Expression:
        is_negated, ranges = self._skip("^"), []
        while not self._skip("]"):
            low = self._character("a closing ]")
            is_range = not self._text.startswith("-]", self._at) and self._skip("-")
            ranges.append((low, self._character("a closing ]") if is_range else low))
        ranges = sorted((low, high) for low, high in ranges if low <= high)
        if not is_negated:
            return Expression("class", ranges=ranges)
        gaps, start = [], 0
        for low, high in [*ranges, (LAST_CHARACTER + 1, 0)]:
            gaps += [(start, low - 1)] if start < low else []
            start = max(start, high + 1)
        return Expression("class", ranges=gaps)

    def _character(self, closing: str) -> int:
        if not (found := self._take(_CHARACTER)):
            raise self._error(r"an escape such as \n, \x7f or \u00e9" if self._text[self._at :] else closing)
        escape = found[1] or ""
        point = int(escape[1:], 16) if escape[1:] else ord({"t": "\t", "r": "\r", "n": "\n"}.get(escape, found[0][-1]))
        if point > LAST_CHARACTER:
            self._at = found.start()
            raise self._error("a Unicode character")
        return point
